import sys

import numpy as np
import pytest

from relfeed_service.methods.design import newton, sdp
from relfeed_service.methods.parameters import MethodError
from tests.methods.problems import fit_model, make_clusters, make_objective, select_questions


@pytest.mark.parametrize("options", [{}, {"test_count": 8}, {"rank": 3}], ids=str)
@pytest.mark.parametrize(("seed", "fraction"), [(0, 2), (1, 0.3), (2, 0.01)])
def test_sdp_agrees_with_newton(seed, fraction, options):
    objective = make_objective(seed, 16, **options)
    gamma = fraction * objective.max_gamma
    design, expected = sdp.solve_design(objective, gamma), newton.solve_design(objective, gamma, 1e-10)
    assert design.compute_value(gamma) == pytest.approx(expected.compute_value(gamma), rel=1e-6)
    weights = expected.get_dense_weights()
    np.testing.assert_allclose(design.get_dense_weights(), weights, atol=1e-3 * weights.max())


@pytest.mark.parametrize(("shortlist", "test_count"), [(sdp.MAX_POINTS + 1, 5), (5, sdp.MAX_POINTS + 1)])
def test_sdp_with_too_many_points_raises_method_error(shortlist, test_count):
    model = fit_model(make_clusters()[0], method=("covted", "ridge"), solver="sdp", shortlist=shortlist)
    with pytest.raises(MethodError, match=f'not {shortlist} and {test_count}: .* solver="newton"'):
        select_questions(model, test_rows=np.arange(test_count))


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_sdp_without_convergence_raises_method_error(monkeypatch):
    monkeypatch.setattr(sdp, "MAX_SECONDS", 1e-3)
    objective = make_objective(0, 50)
    with pytest.raises(MethodError, match='solver="newton"'):
        sdp.solve_design(objective, objective.max_gamma / 100)


def test_sdp_without_cvxpy_raises_method_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(MethodError, match=r"relfeed\[sdp\]"):
        sdp.solve_design(make_objective(0, 5), 1.0)
