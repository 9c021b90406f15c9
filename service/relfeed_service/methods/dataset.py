"""A corpus and its query in the unit-free space: all that a session's models use besides the labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    NamedArrays,
    NamedVectors,
    compute_row_lengths,
    divide_rows,
    sample_evenly,
    sort_indices,
    to_dense,
)
from relfeed_service.methods.corpus import Corpus
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.points import LinearFunction, Points
from relfeed_service.methods.space import Metric, Space

SAMPLE_SIZE = 2000
_QUERY_SCAN_BUDGET = 8_000_000  # rows scanned for all query vectors together
_NEGATIVE_QUERY_WEIGHT = 0.5
_LENGTH_TOLERANCE = 0.01  # vectors whose lengths differ by a smaller fraction are normalized


@dataclass(frozen=True, eq=False)
class Query:
    """The caller's query vectors. Each side has any subset of the names, with any row count for each."""

    positive: NamedVectors
    negative: NamedVectors
    metric: Metric


class Dataset:
    """The rows from `item_count` up are the query vectors: the positive ones, then the negative ones.

    Every sample is taken by content, so that no result depends on the order of the corpus's rows.
    """

    def __init__(
        self, corpus: Corpus, query: Query, parameters: Parameters, first_stage_scores: FloatArray | None
    ) -> None:
        self.corpus, self.item_count, self.metric = corpus, corpus.item_count, query.metric
        self._derived: dict[str, NamedArrays] = {}
        self.spaces = {name: self._fit_space(name, parameters) for name in corpus.names}
        sides = [_omit_empty_names(query.negative), _omit_empty_names(query.positive)]
        negative, positive = map(self._project_queries, sides)
        self.queries = Points.from_parts([positive, negative])
        self.query_grades = np.repeat([1.0, 0.0], [len(positive), len(negative)])
        self._query_names = [set(side) for side in sides]  # by grade
        has_scores = first_stage_scores is not None and not np.isnan(first_stage_scores).all()
        self.first_stage_scores = first_stage_scores if has_scores else self._infer_first_stage_scores()

    @property
    def nbytes(self) -> int:
        values = [
            *vars(self).values(),
            *(array for arrays in self._derived.values() for array in arrays.values()),
        ]
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray | Points))

    @property
    def unit(self) -> float:
        """The caller's length for a length of 1 here. Named vectors have no common unit."""
        return next(iter(self.spaces.values())).unit if len(self.spaces) == 1 else 1.0

    def get_derived(self, name: str, build: Callable[[], NamedArrays]) -> NamedArrays:
        """Return arrays that depend only on this dataset, and build them on first use."""
        if name not in self._derived:
            self._derived[name] = build()
        return self._derived[name]

    def project_vectors(self, vectors: NamedVectors) -> Points:
        return Points(tuple(space.project_vectors(vectors[name]) for name, space in self.spaces.items()))

    def take_points(self, rows: IndexArray) -> Points:
        """Return the points of `rows`, in which any query rows must come first."""
        query_count = np.count_nonzero(rows >= self.item_count)
        item_rows, matrices = rows[query_count:], []
        for name, vectors in self.corpus.take_rows(item_rows).items():
            lengths = self._get_lengths(name, item_rows) if self.metric == "cosine" else None
            matrices.append(self.spaces[name].project_vectors(vectors, lengths))
        items = Points(tuple(matrices))
        if not query_count:
            return items
        return Points.from_parts([self.queries[rows[:query_count] - self.item_count], items])

    def evaluate_function(self, function: LinearFunction) -> FloatArray:
        """Return the float32 value of `function` on every item, by one exact scan."""
        values = np.full(self.item_count, function.offset, np.float32)
        terms = zip(self.spaces.items(), function.directions, function.curvatures, strict=True)
        for (name, space), direction, curvature in terms:
            if curvature or direction.any():
                values += self.corpus.evaluate_function(name, space, direction, curvature)
        return values

    def make_similarity_function(self, point: Points, names: set[str] | None = None) -> LinearFunction:
        """Return the similarity to one point under the metric, in the given `names` or in all."""
        directions = tuple(to_dense(matrix)[0] for matrix in point.matrices)
        if self.metric != "euclidean":
            return LinearFunction(directions, (0.0,) * len(directions))
        curvatures = tuple(-0.5 if names is None or name in names else 0.0 for name in self.spaces)
        return LinearFunction(directions, curvatures, -0.5 * float(point.squared_lengths[0]))

    def compute_query_similarities(
        self, evaluate: Callable[[LinearFunction], FloatArray], grade: int
    ) -> FloatArray:
        """Return the similarity to the nearest query vector of this grade, wherever `evaluate` evaluates."""
        names = self._query_names[grade]
        rows = sample_evenly(
            np.flatnonzero(self.query_grades == grade), max(_QUERY_SCAN_BUDGET // self.item_count, 1)
        )
        functions = (self.make_similarity_function(self.queries[row : row + 1], names) for row in rows)
        return reduce(np.maximum, map(evaluate, functions))

    @cached_property
    def query_similarities(self) -> FloatArray:
        """Each item's similarity to the nearest positive query vector. There must be one."""
        return self.compute_query_similarities(self.evaluate_function, 1)

    @cached_property
    def zero_rows(self) -> IndexArray:
        """The items that have no direction under the cosine metric."""
        if self.metric != "cosine" or any(space.origin is not None for space in self.spaces.values()):
            return np.zeros(0, np.intp)
        return np.flatnonzero(reduce(np.logical_and, (self._get_lengths(name) == 0 for name in self.spaces)))

    def compute_fingerprints(self, rows: IndexArray | None, columns: slice = slice(None)) -> FloatArray:
        """Return a few random projections of each item's point. Only near duplicates agree in all of them."""
        fingerprints = []
        for index, (name, space) in enumerate(self.spaces.items()):
            # Each name has its own factor, so that exchanging an item's vectors changes the sum.
            factor = (1 + 0.1 * index) / space.unit
            fingerprints.append(self._get_projections(name, rows, columns) * factor)
        return sum(fingerprints[1:], fingerprints[0])

    def compute_content_keys(self, rows: IndexArray | None) -> FloatArray:
        return self.compute_fingerprints(rows, slice(1))[:, 0]

    @cached_property
    def content_order(self) -> IndexArray:
        """All items by ascending content key."""
        return sort_indices(self.compute_content_keys(None))

    @cached_property
    def sorted_content_keys(self) -> FloatArray:
        return self.compute_content_keys(self.content_order)

    @cached_property
    def sample_rows(self) -> IndexArray:
        return sample_evenly(self.content_order, SAMPLE_SIZE)

    @cached_property
    def sample(self) -> Points:
        return self.take_points(self.sample_rows)

    @cached_property
    def first_stage_prior(self) -> FloatArray | None:
        """Minus the logarithm of each item's first-stage rank, relative to the median rank.

        Equal scores share a rank. An item without a score has the value 0.
        """
        if self.first_stage_scores is None:
            return None
        is_scored = ~np.isnan(self.first_stage_scores)
        _, groups, counts = np.unique(
            -self.first_stage_scores[is_scored], return_inverse=True, return_counts=True
        )
        ranks = (np.cumsum(counts) - counts / 2)[groups]
        prior = np.zeros(self.item_count, np.float32)
        prior[is_scored] = np.log((len(ranks) / 2 + 10) / (ranks + 10))
        return prior

    def _get_lengths(self, name: str, rows: IndexArray | None = None) -> FloatArray:
        return self.corpus.gather_values(name, lambda stored: stored.lengths, rows)

    def _get_projections(self, name: str, rows: IndexArray | None, columns: slice) -> FloatArray:
        projections = self.corpus.gather_values(name, lambda stored: stored.projections[:, columns], rows)
        if self.metric != "cosine":
            return projections
        lengths = self._get_lengths(name, rows)
        return projections / np.where(lengths > 0, lengths, 1)[:, None]

    def _fit_space(self, name: str, parameters: Parameters) -> Space:
        order = np.zeros(0, np.intp)
        if self.metric != "cosine" or parameters.standardize:  # plain cosine needs only the format
            order = sort_indices(self._get_projections(name, None, slice(1))[:, 0].copy())
        sample = self.corpus.gather_values(
            name, lambda stored: stored.vectors, sample_evenly(order, SAMPLE_SIZE)
        )
        return Space.from_sample(sample, self.metric, parameters, len(self.corpus.names))

    def _project_queries(self, vectors: NamedVectors) -> Points:
        """A name with fewer rows than another repeats them, and a missing name is zero."""
        count = max((matrix.shape[0] for matrix in vectors.values()), default=0)
        matrices = []
        for name, space in self.spaces.items():
            if name in vectors:
                points = space.project_vectors(vectors[name][np.arange(count) % vectors[name].shape[0]])
            else:
                zeros = sparse.csr_array((count, self.corpus.column_counts[name]), dtype=np.float32)
                points = zeros if space.is_sparse else zeros.toarray()
            if self.metric == "dot":  # the length of a query changes no order of inner products
                points = divide_rows(points, compute_row_lengths(points) * len(self.spaces) ** 0.5)
            matrices.append(points)
        return Points(tuple(matrices))

    def _infer_first_stage_scores(self) -> FloatArray | None:
        """Return the scores of plain search where distances between points would misrepresent the query.

        That is so if the query omits a name, and under dot if the items differ in length.
        """
        if not self.query_grades.any():
            return None
        is_partial = len(self._query_names[1]) < len(self.spaces)
        lengths = map(self._get_lengths, self.spaces if self.metric == "dot" else ())
        if not (is_partial or any(np.ptp(values) > _LENGTH_TOLERANCE * values.max() for values in lengths)):
            return None
        if self.query_grades.all():
            return self.query_similarities
        negative_similarities = self.compute_query_similarities(self.evaluate_function, 0)
        return self.query_similarities - _NEGATIVE_QUERY_WEIGHT * negative_similarities


def _omit_empty_names(vectors: NamedVectors) -> NamedVectors:
    return {name: matrix for name, matrix in vectors.items() if matrix.shape[0]}
