from itertools import product

import numpy as np
import pytest

from relfeed_service.methods.arrays import select_top_k
from relfeed_service.methods.design import newton, rounding
from relfeed_service.methods.design.greedy import select_greedily
from tests.methods.problems import make_objective


def compute_batch_variance(objective, rows):
    rows = list(rows)
    C, B = objective.C[np.ix_(rows, rows)], objective.B[rows]
    return objective.prior_variance - np.trace(B.T @ np.linalg.solve(C + np.eye(len(rows)), B))


def solve_and_round(objective, count):
    weights = newton.solve_design(objective, objective.max_gamma / 10).get_dense_weights()
    return weights, rounding.round_to_batch(objective, weights, count)


@pytest.mark.parametrize("options", [{}, {"test_count": 20}, {"rank": 3}], ids=str)
def test_rounded_batch_has_no_more_variance_than_greedy_or_the_largest_weights(options):
    wins = 0
    for seed, count in product(range(15), (2, 5, 15)):
        objective = make_objective(seed, **options)
        weights, rows = solve_and_round(objective, count)
        baselines = [select_greedily(objective.C, count, 1.0, cross=objective.B)]
        baselines += [select_top_k(weights, count)] if np.count_nonzero(weights) >= count else []
        variance, baseline_variance = (
            compute_batch_variance(objective, rows),
            min(compute_batch_variance(objective, baseline) for baseline in baselines),
        )
        assert len(set(rows)) == count
        assert (np.diff(weights[rows]) <= 0).all()
        assert variance <= baseline_variance * (1 + 1e-9)
        wins += variance < baseline_variance * (1 - 1e-6)
    assert wins >= 10


@pytest.mark.parametrize("seed", range(5))
def test_rounded_batch_is_not_improved_by_any_swap(seed):
    objective = make_objective(seed, 25, test_count=seed % 2 * 10)
    rows = set(solve_and_round(objective, 4)[1])
    swaps = [rows - {old} | {new} for old, new in product(rows, set(range(25)) - rows)]
    assert compute_batch_variance(objective, rows) <= min(
        compute_batch_variance(objective, swap) for swap in swaps
    )
