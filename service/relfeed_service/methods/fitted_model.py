"""A method's ranking and questions for one set of labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relfeed_service.methods import refine
from relfeed_service.methods.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    Matrix,
    NamedVectors,
    compute_probabilities,
    iterate_slices,
    sample_evenly,
    select_top_k,
)
from relfeed_service.methods.base import RankerResult, Selection, SelectionRequest, TrainingData
from relfeed_service.methods.duplicates import QuestionCandidates
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.pool import MAX_FULL_POOL_SIZE
from relfeed_service.methods.registry import SELECTORS, Method

# The weight of a standard deviation of the ranker's scores against a factor of e in first-stage rank.
_WEIGHT_PER_RELEVANT_LABEL = 0.3
_WEIGHT_PER_IRRELEVANT_LABEL = 0.03


@dataclass(frozen=True, eq=False)
class RowFilter:
    """The rows that one call may return."""

    excluded: IndexArray
    included: IndexArray | None = None

    def to_mask(self, item_count: int) -> BoolArray:
        is_allowed = np.full(item_count, self.included is None)
        if self.included is not None:
            is_allowed[self.included] = True
        is_allowed[self.excluded] = False
        return is_allowed


@dataclass(frozen=True, eq=False)
class RankingPage:
    rows: IndexArray
    scores: FloatArray
    probabilities: FloatArray | None
    total_count: int


class FittedModel:
    """A label of weight 1 pins its item first or last. All other items are ranked by score."""

    def __init__(self, labels: Labels, data: TrainingData, result: RankerResult, method: Method) -> None:
        self.labels, self.result = labels, result
        self._data, self._dataset, self._method = data, data.dataset, method
        self._pinned = labels[labels.weights >= 1]

    @property
    def nbytes(self) -> int:
        return 16 * self._dataset.item_count + self._data.nbytes

    @cached_property
    def _model_scores(self) -> FloatArray:
        """The ranker's scores, with zero vectors last."""
        scores = self.result.scores
        if len(zero_rows := self._dataset.zero_rows):
            scores = scores.copy()
            scores[zero_rows] = self._zero_vector_score
        return scores

    @property
    def _zero_vector_score(self) -> float:
        return min(float(self.result.scores.min()), 0.0) - (30 if self.result.is_log_odds else 1)

    @cached_property
    def _scores(self) -> FloatArray:
        """The scores of the ranking, which account for the first-stage scores."""
        scores, first_stage, labels = self._model_scores, self._dataset.first_stage_scores, self._data.labels
        if first_stage is None:
            return scores
        if not len(labels):
            unscored = np.flatnonzero(np.isnan(first_stage))
            unscored = unscored[select_top_k(scores[unscored], len(unscored))]
            scores, floor = first_stage.astype(np.float64), float(np.nanmin(first_stage))
            scores[unscored] = floor - max(1.0, 1e-6 * abs(floor)) * np.arange(1, len(unscored) + 1)
            return scores
        if self.result.is_log_odds or (prior := self._dataset.first_stage_prior) is None:
            return scores
        weights = np.where(labels.is_relevant, _WEIGHT_PER_RELEVANT_LABEL, _WEIGHT_PER_IRRELEVANT_LABEL)
        prior_weight = (float(scores.std()) or 1.0) / max(float(weights @ labels.weights), 1e-6)
        return scores + prior_weight * prior.astype(np.float64)

    @cached_property
    def _probabilities(self) -> FloatArray | None:
        if not self.result.is_log_odds:
            return None
        probabilities = compute_probabilities(self._model_scores)
        if self._scores is not self._model_scores:  # they must not rise along the first-stage order
            probabilities[select_top_k(self._scores, len(probabilities))] = np.sort(probabilities)[::-1]
        return probabilities

    def get_ranking_page(
        self,
        row_filter: RowFilter,
        start: int,
        stop: int,
        include_labeled: bool,
        min_probability: float | None,
    ) -> RankingPage:
        is_allowed, pinned = row_filter.to_mask(self._dataset.item_count), self._pinned
        is_listed = is_allowed[pinned.rows] & (pinned.grades >= (min_probability or 0)) & include_labeled
        is_allowed[pinned.rows] = False
        if min_probability and self._probabilities is not None:
            is_allowed &= self._probabilities >= np.float64(min_probability)
        rows = np.flatnonzero(is_allowed)
        total_count = len(rows) + int(np.count_nonzero(is_listed))
        rows = rows[select_top_k(self._scores[rows], stop)] if stop else rows[:0]
        scores = self._scores[rows].astype(np.float64)
        probabilities = np.zeros(len(rows)) if self._probabilities is None else self._probabilities[rows]
        if is_listed.any():
            pinned = pinned[is_listed]
            pinned = pinned[np.lexsort((-self._scores[pinned.rows], -pinned.grades))]
            head, tail = pinned[pinned.is_relevant], pinned[~pinned.is_relevant]
            ceiling, floor = float(self._scores.max()), float(self._scores.min())
            rows = np.concatenate([head.rows, rows, tail.rows])
            scores = np.concatenate([ceiling + head.grades, scores, floor - 1 + tail.grades])
            probabilities = np.concatenate([head.grades, probabilities, tail.grades])
        page = slice(start, stop)
        page_probabilities = None if self._probabilities is None else probabilities[page].astype(np.float64)
        return RankingPage(rows[page], scores[page], page_probabilities, total_count)

    def select_questions(
        self, row_filter: RowFilter, count: int, test_rows: IndexArray | None
    ) -> tuple[Selection, bool]:
        """Return the questions, and whether they are the last. Duplicates and zero vectors are asked last."""
        dataset, is_unlabeled = self._dataset, self._get_unlabeled_mask(row_filter)
        unlabeled_count = int(np.count_nonzero(is_unlabeled))
        candidates = QuestionCandidates(dataset, is_unlabeled.copy(), self.labels.rows)
        candidates.is_open[dataset.zero_rows] = False
        rows = np.zeros(0, np.intp)
        if self._method.parameters.goal == "find":  # a copy of a confirmed item is certain to be relevant
            rows = candidates.find_copies(self._pinned.rows[self._pinned.is_relevant])[:count]
        if test_rows is not None:
            test_rows = np.unique(test_rows)
            test_rows = test_rows[np.argsort(dataset.compute_content_keys(test_rows))]
            test_rows = sample_evenly(test_rows, MAX_FULL_POOL_SIZE)
        selection, copy_count = Selection(rows[:0]), len(rows)
        if len(rows) < count:
            request = SelectionRequest(self.result, self._scores, candidates, count - len(rows), test_rows)
            selection = SELECTORS[self._method.selector](self._data, request)
            rows = np.concatenate([rows, selection.rows])
        if len(rows) < min(count, unlabeled_count):
            candidates = replace(candidates, labeled_rows=np.concatenate([self.labels.rows, rows]))
            rows = np.concatenate([rows, candidates.select_best(self._scores, count - len(rows))])
            is_unlabeled[rows] = False
            remaining = np.flatnonzero(is_unlabeled)
            rows = np.concatenate([rows, remaining[select_top_k(self._scores[remaining], count - len(rows))]])
        if (design := selection.design) and len(design.weights) < len(rows):
            padding = copy_count, len(rows) - copy_count - len(design.weights)
            design = replace(design, weights=np.pad(design.weights, padding))
        return replace(selection, rows=rows, design=design), unlabeled_count <= count

    def estimate_relevant_left(self, row_filter: RowFilter) -> float | None:
        """Return the expected number of relevant items among the allowed ones that have no certain label."""
        if self._probabilities is None:
            return None
        is_allowed = row_filter.to_mask(self._dataset.item_count)
        is_allowed[self._pinned.rows] = False
        return float((self._probabilities * is_allowed).sum())

    def compute_refined_query(self) -> dict[str, Matrix]:
        """Return one row for each name, to be searched for in the caller's index."""
        return refine.compute_refined_query(self._data, self._scores)

    def score_vectors(self, vectors: NamedVectors) -> tuple[FloatArray, FloatArray | None]:
        """Return the scores and probabilities of vectors that have no first-stage score and are not items."""
        row_count = next(iter(vectors.values())).shape[0]
        scores = np.empty(row_count)
        for rows in iterate_slices(row_count, MAX_FULL_POOL_SIZE):
            points = self._dataset.project_vectors({name: matrix[rows] for name, matrix in vectors.items()})
            scores[rows] = self.result.score_points(points)
            if self._dataset.metric == "cosine":
                scores[rows][points.squared_lengths == 0] = self._zero_vector_score
        return scores, compute_probabilities(scores) if self.result.is_log_odds else None

    def _get_unlabeled_mask(self, row_filter: RowFilter) -> BoolArray:
        is_allowed = row_filter.to_mask(self._dataset.item_count)
        is_allowed[self.labels.rows] = False
        return is_allowed
