"""A logistic model of relevance on the working set, corrected by Gaussian-process regression.

A point's score is linear in features of the query, the first-stage scores and the labels. Where a label
contradicts the probability that this implies, regression spreads the error to similar points: one Newton step
of a Gaussian-process classifier. The coefficients depend on the query's breadth.
"""

import numpy as np
from scipy.special import expit

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    sample_evenly,
    select_top_k,
)
from relfeed_service.methods.auto import acquisition
from relfeed_service.methods.auto.coefficients import (
    QUERY_LABEL_WEIGHT,
    compress_correlations,
    compute_label_errors,
    compute_label_log_odds,
    fit_calibration_offset,
    fit_score_discount,
)
from relfeed_service.methods.auto.context import QueryContext
from relfeed_service.methods.auto.prior import PriorTerms
from relfeed_service.methods.auto.regression import NOISE, KernelRegression
from relfeed_service.methods.base import Selection
from relfeed_service.methods.design.greedy import select_greedily
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.pool import Pool

NEIGHBOR_COUNT = 10
COVERING_SAMPLE_SIZE = 400
FULL_EVIDENCE = 4.0  # in irrelevant labels; below it the ranking stays close to the first-stage order


class LocalModel:
    """The rows of `examples` index `pool.points`: first the query vectors, and then the labeled items."""

    def __init__(self, pool: Pool, examples: Labels, parameters: Parameters) -> None:
        self._context = context = QueryContext(pool, parameters.neighbours or NEIGHBOR_COUNT)
        self.parameters, self._shortlist = {"neighbours": context.neighbor_count}, parameters.shortlist
        self._rows, query_count = examples.rows, len(pool.query_grades)
        self._labels = labels = examples[query_count:]
        self._relevant_rows = labels.rows[labels.grades > 0.5]
        self._regression = KernelRegression(context.kernel, examples.rows, examples.weights)
        terms = context.get_terms(self._relevant_rows)

        log_odds = compute_label_log_odds(examples.grades, examples.weights)
        # Each example's weight as a relevant and as an irrelevant label. Positive queries are in the prior.
        self._class_weights = np.maximum(np.tanh(log_odds / 2) * [[1], [-1]], 0, dtype=np.float32)
        self._class_weights[0, :query_count] = 0
        scores = self._compute_means(terms, self._regression.kernel_rows, examples.rows)
        self._discount = 0.0
        if context.scores is not None and len(labels):
            effects = terms.score_effects
            self._discount = fit_score_discount(
                scores[labels.rows], effects[labels.rows], log_odds[query_count:]
            )
            scores -= self._discount * effects
        means = scores[examples.rows]
        errors = compute_label_errors(means, log_odds)
        errors[:query_count] = (pool.query_grades - 1) / 2
        self._coefficients, held_out = self._regression.fit_targets(context.coefficients.residual * errors)
        scores += self._coefficients @ self._regression.kernel_rows
        scores[examples.rows] = means + held_out
        self._scores = scores[: pool.item_count]

        held_out, log_odds = scores[labels.rows], log_odds[query_count:]
        self._offset = fit_calibration_offset(held_out, log_odds, labels.weights, context.scores is not None)
        self.logits = self._keep_first_stage_order(terms.log_ranks[: pool.item_count]) + self._offset
        self.logits[labels.rows] += log_odds * (labels.weights < 1)  # a certain label pins its item instead

    def score_points(self, points: FloatArray) -> FloatArray:
        """Return the log-odds of `points` in the pool's space that are not items and have no score."""
        kernel, terms = self._context.evaluate_points(points, self._relevant_rows)
        kernel = kernel[self._rows]
        means = self._compute_means(terms, kernel) - self._discount * terms.score_effects
        return np.asarray(means + self._coefficients @ kernel + self._offset)

    def select_questions(self, open_rows: IndexArray, count: int, test_rows: IndexArray | None) -> Selection:
        """A question's gain is a weighted geometric mean of its effects on its item and on the others."""
        context, labels = self._context, self._labels
        if not (context.has_query or context.scores is not None or len(self._relevant_rows)):
            return self._select_covering(open_rows, count, test_rows)
        length = max(self._shortlist or 0, acquisition.SHORTLIST_RANGE[1], count)
        ranked = open_rows[select_top_k(self._scores[open_rows], length)]
        scores = self._scores[ranked].astype(np.float64)
        probabilities = expit(scores)
        relevant_count = float(probabilities.sum())
        size = self._shortlist or acquisition.choose_shortlist_size(relevant_count)
        ranks, row_weights = acquisition.sample_shortlist(min(max(size, count), len(ranked)), count)
        factors = acquisition.compute_answer_variances(scores[ranks])
        if test_rows is None:
            confirmed_count = int(np.count_nonzero(labels.is_relevant & (labels.weights >= 1)))
            gains = acquisition.compute_own_gains(probabilities, confirmed_count, len(labels))[ranks] + 1e-12
            weight = acquisition.compute_reordering_weight(relevant_count, context.separation, len(labels))
            factors *= (gains / gains.max()) ** (1 / weight - 1)
        rows = acquisition.select_by_gain(
            self._regression,
            ranked[ranks],
            count,
            factors=factors,
            row_weights=row_weights,
            test_rows=test_rows,
        )
        return Selection(rows, parameters=self.parameters | {"shortlist": size})

    def _select_covering(self, open_rows: IndexArray, count: int, test_rows: IndexArray | None) -> Selection:
        """With nothing relevant to start from, I-optimal design visits each cluster, the large ones first."""
        size = self._shortlist or COVERING_SAMPLE_SIZE
        rows, regression = sample_evenly(open_rows, max(size, count)), self._regression
        cross = None if test_rows is None else regression.compute_covariance(rows, test_rows)
        indices = select_greedily(regression.compute_covariance(rows, rows), count, NOISE, cross=cross)
        return Selection(rows[indices], parameters=self.parameters | {"shortlist": size})

    def _compute_means(
        self, terms: PriorTerms, kernel: FloatArray, example_columns: IndexArray | None = None
    ) -> FloatArray:
        """Add the labels' features to the prior mean. `kernel` has a row for each example.

        The points at `example_columns` are the examples themselves, and each omits its own label.
        """
        sums = self._class_weights @ kernel
        totals = self._class_weights.sum(axis=1, keepdims=True).repeat(kernel.shape[1], axis=1)
        if example_columns is not None:
            sums[:, example_columns] -= self._class_weights
            totals[:, example_columns] -= self._class_weights
        c, query = self._context.coefficients, terms.query_correlations
        relevant = (sums[0] + QUERY_LABEL_WEIGHT * query) / (totals[0] + QUERY_LABEL_WEIGHT)
        return np.asarray(
            terms.means
            + c.relevant * (compress_correlations(relevant) - terms.compressed_correlations)
            + c.irrelevant * sums[1] / (totals[1] + 2)
            + c.confirmed_rank * terms.log_ranks * totals[0] / (totals[0] + 3)
        )

    def _keep_first_stage_order(self, log_ranks: FloatArray) -> FloatArray:
        """Return the scores, moved toward the first-stage order while the labels are few."""
        scores, labels = self._scores, self._labels
        if self._context.scores is None:
            return scores
        if (evidence := float(np.sqrt(labels.weights) @ (1 + 4 * labels.grades)) / FULL_EVIDENCE) >= 1:
            return scores
        arranged = np.empty_like(scores)
        arranged[np.lexsort((scores, log_ranks))] = np.sort(scores)
        return arranged + evidence**2 * (scores - arranged)
