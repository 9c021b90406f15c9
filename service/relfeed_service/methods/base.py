"""The inputs and outputs of rankers and selectors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray, NamedArrays, iterate_slices
from relfeed_service.methods.dataset import Dataset
from relfeed_service.methods.duplicates import QuestionCandidates
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.points import Points
from relfeed_service.methods.pool import Pool

type EffectiveParameters = Mapping[str, float | int]
"""The values that a method ran with, by their names in `Parameters`, in the caller's units."""

MAX_KERNEL_EXAMPLE_COUNT = 2000


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A dataset and its labels. Either class may be missing, or both."""

    dataset: Dataset
    labels: Labels  # in content order
    parameters: Parameters
    get_pool: Callable[[], Pool]
    warm_starts: dict[str, NamedArrays]  # the previous solutions of iterative solvers, which replace them

    @property
    def nbytes(self) -> int:
        return self.example_points.nbytes if "example_points" in vars(self) else 0

    @cached_property
    def pool(self) -> Pool:
        return self.get_pool()

    @cached_property
    def examples(self) -> Labels:
        """The query vectors, as certain labels, and then the labels."""
        grades, labels = self.dataset.query_grades, self.labels
        return Labels(
            np.concatenate([self.dataset.item_count + np.arange(len(grades)), labels.rows]),
            np.concatenate([grades, labels.grades]),
            np.concatenate([np.ones(len(grades)), labels.weights]),
        )

    @cached_property
    def example_points(self) -> Points:
        return self.dataset.take_points(self.examples.rows)

    @cached_property
    def kernel_examples(self) -> tuple[Labels, Points]:
        """The examples, reduced to as many as a dense kernel matrix allows, and their points.

        Past MAX_KERNEL_EXAMPLE_COUNT, each example is merged into the nearest retained one of its class,
        whose weight becomes the sum of theirs and whose grade becomes their weighted mean.
        """
        examples, points = self.examples, self.example_points
        if len(examples) <= MAX_KERNEL_EXAMPLE_COUNT:
            return examples, points
        indices = examples.sample_by_class(MAX_KERNEL_EXAMPLE_COUNT)
        retained, retained_points = examples[indices], points[indices]
        nearest = np.empty(len(examples), np.intp)
        for rows in iterate_slices(len(examples), len(retained)):
            distances = points[rows].compute_squared_distances(retained_points)
            distances[examples.is_relevant[rows, None] != retained.is_relevant] = np.inf
            nearest[rows] = distances.argmin(axis=1)
        nearest[indices] = np.arange(len(indices))
        weights = np.bincount(nearest, examples.weights)
        grades = np.bincount(nearest, examples.weights * examples.grades) / weights
        return Labels(retained.rows, grades, weights), retained_points


@dataclass(frozen=True)
class WorstCase:
    """A minimax machine's lower bounds on its accuracy for each class, from estimated moments."""

    relevant: float
    irrelevant: float


@dataclass(frozen=True, eq=False)
class RankerResult:
    scores: FloatArray  # finite, one for each item; higher is better
    score_points: Callable[[Points], FloatArray]  # the same function, for points outside the corpus
    boundary: float | None = None  # the score that separates the classes, if the model has one
    is_log_odds: bool = False  # whether the scores are log-odds of relevance, given any first-stage scores
    worst_case: WorstCase | None = None
    fallback_reason: str = ""  # which model replaced the requested one, and why
    parameters: EffectiveParameters = field(default_factory=dict)
    model: object = None  # lets a selector of the same family reuse the fit


@dataclass(frozen=True, eq=False)
class SelectionRequest:
    result: RankerResult  # of whichever ranker the session uses
    scores: FloatArray  # the order of the ranking: `result.scores` combined with the first-stage scores
    candidates: QuestionCandidates
    count: int
    test_rows: IndexArray | None = None  # where a design lowers the variance; by default, its shortlist


@dataclass(frozen=True, eq=False)
class Design:
    """The solution of the convex design that a batch was rounded from."""

    weights: FloatArray  # lambda, for each selected row
    gap: float  # relative duality gap
    support: int


@dataclass(frozen=True, eq=False)
class Selection:
    rows: IndexArray  # at most `count` distinct candidates, most informative first
    design: Design | None = None
    fallback_reason: str = ""
    parameters: EffectiveParameters = field(default_factory=dict)


type Ranker = Callable[[TrainingData], RankerResult]
type Selector = Callable[[TrainingData, SelectionRequest], Selection]
