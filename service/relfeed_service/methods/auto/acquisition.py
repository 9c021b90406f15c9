"""The value of a question: what its answer does for the item itself, and for the order of the others."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import expit

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.auto.regression import NOISE, KernelRegression
from relfeed_service.methods.design.greedy import select_greedily

SHORTLIST_RANGE = (130, 500)
SHORTLIST_PER_RELEVANT_ITEM = 2
SAMPLE_SIZE = 100  # items that represent the shortlist
TOP_HIT_DECAY = 0.83  # for each label
FIRST_MIN_REORDERING_WEIGHT = 0.25
MIN_REORDERING_WEIGHT = 0.45
REFERENCE_RELEVANT_COUNT = 33
RELEVANT_COUNT_SLOPE = 1.6


def compute_precision_gains(probabilities: FloatArray, confirmed_count: int) -> FloatArray:
    """Return the expected gain in the sum of the relevant items' precisions from labeling each item.

    The items are in ranking order, after `confirmed_count` relevant ones, and are relevant independently. One
    that proves relevant moves to the top and delays those above it. Any other leaves, and advances those
    below.
    """
    p, ranks = probabilities, confirmed_count + np.arange(1, len(probabilities) + 1)
    precisions = (1 + confirmed_count + p.cumsum() - p) / ranks  # of each item, if it is relevant
    when_overtaken = p * (1 - precisions) / (ranks + 1)
    if_relevant = 1 - precisions + when_overtaken.cumsum() - when_overtaken
    advances = p / (ranks * np.maximum(ranks - 1, 1))  # for each relevant item at or above that rank
    if_irrelevant = _sum_following(advances * precisions * ranks) - p * _sum_following(advances)
    return np.asarray(p * if_relevant + (1 - p) * if_irrelevant)


def _sum_following(values: FloatArray) -> FloatArray:
    return np.asarray(values.sum() - values.cumsum())


def compute_own_gains(probabilities: FloatArray, confirmed_count: int, label_count: int) -> FloatArray:
    """The first answers also test the query itself, for which the most probable items serve best."""
    weight = TOP_HIT_DECAY**label_count
    return weight * probabilities / 2 + (1 - weight) * compute_precision_gains(probabilities, confirmed_count)


def compute_reordering_weight(relevant_count: float, separation: float, label_count: int) -> float:
    """Return the weight, up to 1, of the other items' order against the item's own gain.

    It grows with the size of the relevant class, and with the `separation` of the query's top hits.
    """
    minimum = MIN_REORDERING_WEIGHT if label_count else FIRST_MIN_REORDERING_WEIGHT
    log_odds = separation + RELEVANT_COUNT_SLOPE * math.log(relevant_count / REFERENCE_RELEVANT_COUNT + 1e-9)
    return minimum + (1 - minimum) * float(expit(log_odds))


def choose_shortlist_size(relevant_count: float) -> int:
    """The shortlist must extend past the boundary of the relevant class."""
    return min(max(int(SHORTLIST_PER_RELEVANT_ITEM * relevant_count), SHORTLIST_RANGE[0]), SHORTLIST_RANGE[1])


@lru_cache(512)
def sample_shortlist(size: int, count: int) -> tuple[IndexArray, FloatArray]:
    """Return at least `count` ranks below `size`, densest at the top, and their weights, which sum to 1."""
    sample_size = min(max(SAMPLE_SIZE, 2 * count), size)
    indices = np.arange(sample_size)
    ranks = indices + (size - sample_size) * indices**2 // sample_size**2
    spacings = 1 + 2 * (size - sample_size) * indices / sample_size**2
    weights = spacings * (ranks + 10.0) ** -0.25
    return ranks, (weights / weights.sum()).astype(np.float32)


def compute_answer_variances(scores: FloatArray) -> FloatArray:
    """Return p (1 - p), with p flatter than the model's probability so that questions also test the model."""
    p = expit(0.5 * scores + 0.3)
    return np.asarray(np.maximum(p - p * p, 0.01))


def select_by_gain(
    regression: KernelRegression,
    rows: IndexArray,
    count: int,
    *,
    factors: FloatArray,
    row_weights: FloatArray,
    test_rows: IndexArray | None,
) -> IndexArray:
    """Return `count` of `rows`, each the i that maximizes  factors_i Var_j(S_ij) / (S_ii + noise).

    An answer about i moves item j in proportion to their covariance S_ij. A move that all items share changes
    no order, hence the variance over j, weighted by `row_weights`. With `test_rows`, the sum of S_ij^2 over
    them replaces it.
    """
    S = regression.compute_covariance(rows, rows)
    if test_rows is None:
        cross, test_weights = S - (S @ row_weights)[:, None], row_weights
    else:
        cross, test_weights = regression.compute_covariance(rows, test_rows), None
    return rows[
        select_greedily(S, count, NOISE, cross=cross, test_weights=test_weights, candidate_weights=factors)
    ]
