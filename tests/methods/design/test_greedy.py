import numpy as np
import pytest

from relfeed_service.methods.design.greedy import select_greedily
from tests.methods.problems import make_objective


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("test_count", [None, 13])
def test_greedy_selection_maximizes_the_gain_at_each_step(seed, test_count):
    objective, rng, noise = make_objective(seed, test_count=test_count), np.random.default_rng(seed), 0.3
    S, B = objective.C, objective.B
    u, w = rng.random(len(S)), rng.random(B.shape[1])
    selected = select_greedily(
        S, 12, noise, cross=B if test_count else None, test_weights=w, candidate_weights=u
    )
    for step, index in enumerate(selected):
        gains = u * (B**2 @ w) / (S.diagonal() + noise)
        gains[selected[:step]] = 0
        assert index == gains.argmax()
        gain = S[:, [index]] / (S[index, index] + noise)
        S, B = S - gain * S[index], B - gain * B[index]


def test_greedy_selection_without_remaining_variance_is_distinct():
    assert sorted(select_greedily(np.zeros((6, 6)), 6, 1.0)) == list(range(6))
    assert sorted(select_greedily(np.ones((6, 6)), 6, 1e-9)) == list(range(6))
