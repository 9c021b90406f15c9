"""Label odds, regression and the gain of a question, against slow references."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit

from relfeed_service.methods.auto.acquisition import compute_precision_gains, sample_shortlist
from relfeed_service.methods.auto.coefficients import (
    compute_label_log_odds,
    fit_calibration_offset,
    fit_score_discount,
)
from relfeed_service.methods.auto.prior import compute_ranks
from relfeed_service.methods.auto.regression import NOISE, KernelRegression


def make_kernel(size, seed):
    points = np.random.default_rng(seed).normal(size=(size, 3))
    return np.exp(-np.square(points[:, None] - points).sum(axis=2) / 4)


def test_label_log_odds_grow_with_grade_and_weight():
    grades, weights = np.meshgrid(np.linspace(0, 1, 5), np.linspace(0.1, 1, 4))
    log_odds = compute_label_log_odds(grades, weights)
    assert log_odds == pytest.approx(-log_odds[:, ::-1])
    assert (np.diff(log_odds, axis=1) > 0).all()
    assert (np.diff(log_odds[:, -1]) > 0).all()


@pytest.mark.parametrize("true_offset", [-0.8, 0.5])
def test_calibration_offset_with_many_labels_approaches_the_true_offset(true_offset):
    rng, weights = np.random.default_rng(0), np.ones(5000)
    scores = rng.normal(size=5000)
    log_odds = compute_label_log_odds(1.0 * (rng.random(5000) < expit(scores + true_offset)), weights)
    assert fit_calibration_offset(scores, log_odds, weights, False) == pytest.approx(true_offset, abs=0.1)


def test_score_discount_undoes_only_a_first_stage_that_the_labels_contradict():
    effects = np.array([3.0, 2, 4, -3, -2])
    agreeing = compute_label_log_odds(1.0 * (effects > 0), np.ones(5))
    assert fit_score_discount(effects - 1, effects, agreeing) < 0.01
    assert fit_score_discount(effects - 1, effects, -agreeing) > 1


def test_kernel_regression_matches_dense_formulas():
    rng, kernel, rows = np.random.default_rng(0), make_kernel(30, 0), np.arange(0, 30, 3)
    targets, weights = rng.normal(size=10), rng.uniform(0.3, 1, 10)
    regression = KernelRegression(kernel.astype(np.float32), rows, weights)
    coefficients, held_out = regression.fit_targets(targets)
    noisy = kernel[np.ix_(rows, rows)] + np.diag(NOISE / weights)
    assert coefficients == pytest.approx(np.linalg.solve(noisy, targets), abs=1e-4)
    expected = kernel - kernel[:, rows] @ np.linalg.solve(noisy, kernel[rows])
    assert regression.compute_covariance(np.arange(30), np.arange(7)) == pytest.approx(
        expected[:, :7], abs=1e-4
    )
    assert regression.compute_covariance(rows, rows) == pytest.approx(expected[np.ix_(rows, rows)], abs=1e-4)
    assert held_out[0] == pytest.approx(noisy[0, 1:] @ np.linalg.solve(noisy[1:, 1:], targets[1:]), abs=1e-4)


@pytest.mark.parametrize("confirmed_count", [0, 3])
def test_precision_gains_equal_the_expectation_over_all_outcomes(confirmed_count):
    def sum_precisions(relevance):
        hits = np.array([1] * confirmed_count + relevance)
        return (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum()

    probabilities, expected = np.array([0.9, 0.7, 0.6, 0.3, 0.2, 0.05]), np.zeros(6)
    for outcome, index in product(map(list, product([0, 1], repeat=6)), range(6)):
        labeled = [1] * outcome[index] + outcome[:index] + outcome[index + 1 :]
        likelihood = np.where(outcome, probabilities, 1 - probabilities).prod()
        expected[index] += likelihood * (sum_precisions(labeled) - sum_precisions(outcome))
    assert compute_precision_gains(probabilities, confirmed_count) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (50, 5), (131, 5), (500, 5), (500, 200), (500, 500)])
def test_sample_shortlist_returns_enough_distinct_ranks(size, count):
    ranks, weights = sample_shortlist(size, count)
    assert len(set(ranks) & set(range(size))) == len(ranks) >= count
    assert weights.sum() == pytest.approx(1)


def test_compute_ranks_gives_ties_their_mean_rank():
    values = np.array([1.0, 2, 2, 5])
    assert compute_ranks(values, values).tolist() == [3, 1.5, 1.5, 0]
