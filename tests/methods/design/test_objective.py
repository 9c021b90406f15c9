import numpy as np
import pytest

from relfeed_service.methods.design import newton
from relfeed_service.methods.design.objective import Objective
from tests.methods import oracles
from tests.methods.problems import make_objective


def test_objective_variance_is_the_trace_in_problem_18():
    rng = np.random.default_rng(0)
    X, V, weights = rng.normal(size=(5, 20)), rng.normal(size=(5, 7)), np.maximum(rng.normal(size=20), 0)
    design = Objective(X.T @ X, X.T @ V, np.vdot(V, V)).evaluate_design(weights)
    assert design.variance == pytest.approx(oracles.compute_variance(X, V, np.eye(5), weights))


@pytest.mark.parametrize("test_count", [None, 9])
def test_objective_derivatives_match_finite_differences(test_count):
    objective = make_objective(1, 12, test_count)
    weights, step = np.maximum(np.random.default_rng(0).normal(size=12), 0), 1e-7
    here, moved = (
        objective.evaluate_design(weights),
        [objective.evaluate_design(weights + step * unit) for unit in np.eye(12)],
    )
    np.testing.assert_allclose([(here.variance - there.variance) / step for there in moved], here.q, 1e-3)
    hessian = here.compute_hessian(np.arange(12))
    slopes = [(here.q - there.q) / step for there in moved]
    np.testing.assert_allclose(slopes, hessian, atol=1e-4 * hessian.max())


@pytest.mark.parametrize("seed", range(10))
def test_duality_gap_bounds_the_distance_from_the_optimum(seed):
    objective, rng = make_objective(seed, test_count=seed % 2 * 15), np.random.default_rng(seed)
    gamma = objective.max_gamma / 20
    optimum = newton.solve_design(objective, gamma, 1e-10)
    for noise in (1e-3, 1e-1, 10):
        design = objective.evaluate_design(optimum.get_dense_weights() * np.exp(noise * rng.normal(size=40)))
        assert 0 < 1 - optimum.compute_value(gamma) / design.compute_value(gamma) <= design.compute_gap(gamma)
