"""The part of the prior mean that the query and the first-stage scores determine.

Similarities and scores enter only through their ranks, so every metric and every monotone scale works alike.
"""

from typing import NamedTuple

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.auto.coefficients import Coefficients, compress_correlations

RANK_OFFSET = 3
TOP_HIT_RANK_OFFSET = 4
SIMILARITY_TOLERANCE = 2e-6  # rounding must not separate a vector from its copy


class PriorTerms(NamedTuple):
    """Each has one float32 value for each point."""

    means: FloatArray
    query_correlations: FloatArray  # the kernel with the nearest query vector
    compressed_correlations: FloatArray
    log_ranks: FloatArray  # in the first stage; higher is better
    score_effects: FloatArray  # the part of `means` by which the first stage departs from plain search


class QueryPrior:
    """Without a query vector, a weighted mean of pool points in the kernel's feature space replaces it.

    Those points are the first stage's top hits or, without scores, `relevant_rows`.
    """

    def __init__(
        self,
        coefficients: Coefficients,
        kernel: FloatArray,
        item_count: int,
        similarities: FloatArray | None,
        scores: FloatArray | None,
        relevant_rows: IndexArray,
    ) -> None:
        """`similarities` (to the nearest query vector) and `scores` (NaN: none) cover the rows of `kernel`.

        With `similarities`, `relevant_rows` are the rows of the query vectors.
        """
        self._coefficients, self._item_count, self._query_rows = coefficients, item_count, relevant_rows
        self._scores = None if scores is None else np.sort(scores[~np.isnan(scores)])
        self._query_weights: FloatArray | None = None
        if similarities is None:
            weights: FloatArray = np.zeros(len(kernel), np.float32)
            if scores is None:
                weights[relevant_rows] = 1
            else:
                weights = self._weigh_top_hits(np.nan_to_num(self._rank_scores(scores), nan=np.inf))
            correlations = weights @ kernel
            length = float(np.sqrt(max(weights @ correlations, 1e-12)))
            self._query_weights, similarities = weights / length, correlations / length
        self._similarities = np.sort(similarities[:item_count])
        ranks = self._compute_ranks(similarities, scores)
        self._weights = np.array([*map(self._weigh_top_hits, ranks)])
        # Each point's mean kernel with the top hits omits the point itself.
        averages = (self._weights @ kernel - self._weights) / (1.001 - self._weights)
        self.terms = self._compute_terms(self._correlate_with_query(kernel), averages, *ranks)

    def evaluate_points(self, kernel: FloatArray, similarities: FloatArray | None) -> PriorTerms:
        """`kernel` has a row for each pool point and a column for each new point, which has no score."""
        correlations = self._correlate_with_query(kernel)
        ranks = self._compute_ranks(correlations if similarities is None else similarities, None)
        return self._compute_terms(correlations, self._weights @ kernel, *ranks)

    def _compute_terms(
        self, correlations: FloatArray, averages: FloatArray, query_ranks: FloatArray, ranks: FloatArray
    ) -> PriorTerms:
        c, (query_hits, first_stage_hits) = self._coefficients, averages
        query_log_ranks, log_ranks = (np.log(100 / (values + RANK_OFFSET)) for values in (query_ranks, ranks))
        compressed = compress_correlations(correlations)
        means = (
            c.intercept
            + c.query * correlations
            + c.compressed_query * compressed
            + c.query_rank * query_log_ranks
            + c.query_hits * query_hits
        )
        effects = (c.score_rank + c.score_rank_gain) * (log_ranks - query_log_ranks)
        effects += c.score_hits * (first_stage_hits - query_hits)
        if self._scores is not None:
            means += c.score_intercept + c.score_rank * query_log_ranks + effects
        return PriorTerms(*np.array([means, correlations, compressed, log_ranks, effects], np.float32))

    def _correlate_with_query(self, kernel: FloatArray) -> FloatArray:
        weights = self._query_weights
        return np.asarray(kernel[self._query_rows].max(axis=0) if weights is None else weights @ kernel)

    def _compute_ranks(
        self, similarities: FloatArray, scores: FloatArray | None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the ranks by similarity and in the first stage. Without a score, the two are equal."""
        ranks = compute_ranks(similarities, self._similarities, SIMILARITY_TOLERANCE)
        if scores is None:
            return ranks, ranks
        return ranks, np.where(np.isnan(scores), ranks, self._rank_scores(scores))

    def _rank_scores(self, scores: FloatArray) -> FloatArray:
        assert self._scores is not None
        return np.where(np.isnan(scores), np.nan, compute_ranks(scores, self._scores))

    def _weigh_top_hits(self, ranks: FloatArray) -> FloatArray:
        weights = ((ranks + TOP_HIT_RANK_OFFSET) ** -2).astype(np.float32)
        weights[self._item_count :] = 0
        return np.asarray(weights / weights.sum())


def compute_ranks(values: FloatArray, ascending: FloatArray, tolerance: float = 0.0) -> FloatArray:
    """Return the rank of each of `values` among `ascending`: 0 for the highest, and the mean for ties."""
    starts = ascending.searchsorted(values - tolerance)
    stops = ascending.searchsorted(values + tolerance, side="right")
    return np.maximum(len(ascending) - (starts + stops + 1) / 2, 0)
