import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relfeed_service.methods.design import newton
from relfeed_service.methods.design.objective import Objective
from tests.methods import oracles
from tests.methods.problems import make_objective


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 120),
    test_count=st.none() | st.integers(1, 40),
    rank=st.none() | st.integers(1, 8),
    decades=st.floats(0, 6),
)
def test_newton_reaches_a_gap_of_one_in_a_million(seed, size, test_count, rank, decades):
    objective = make_objective(seed, size, test_count, rank)
    gamma = objective.max_gamma / 10**decades
    design = newton.solve_design(objective, gamma)
    assert design.compute_gap(gamma) <= 1e-6
    assert (design.weights > 0).all()


@pytest.mark.parametrize(("seed", "fraction"), [(0, 0.5), (1, 0.125), (2, 0.01)])
def test_newton_agrees_with_multi_task_lasso(seed, fraction):
    objective = make_objective(seed)
    gamma, A = fraction * objective.max_gamma, oracles.compute_square_root(objective.C)
    lasso = oracles.make_group_lasso(A, gamma, tol=1e-12, max_iter=10**5).fit(A, A)
    expected = oracles.get_lasso_weights(lasso, gamma)
    weights = newton.solve_design(objective, gamma, 1e-10).get_dense_weights()
    np.testing.assert_allclose(weights, expected, atol=1e-5 * expected.max())
    assert ((weights > 0) == (expected > 0)).all()


@pytest.mark.parametrize("seed", range(3))
def test_newton_agrees_with_problem_11(seed):
    X = np.random.default_rng(seed).normal(size=(6, 15))
    design = newton.solve_design(Objective(X.T @ X, X.T @ X, np.vdot(X, X)), 10.0, 1e-10)
    weights, value = oracles.solve_convex_ted(X, 10.0)
    assert design.compute_value(10.0) == pytest.approx(value, rel=1e-6)
    np.testing.assert_allclose(design.get_dense_weights(), weights, atol=1e-3)


def test_design_from_the_max_gamma_up_is_empty():
    objective = make_objective(0)
    assert len(newton.solve_design(objective, objective.max_gamma).support) == 0
    assert len(newton.solve_design(objective, 0.99 * objective.max_gamma).support) == 1
