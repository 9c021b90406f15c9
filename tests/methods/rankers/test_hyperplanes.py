import numpy as np
import pytest

from relfeed_service.methods.rankers.minimax import solve_hyperplane
from tests.methods import oracles


@pytest.mark.parametrize("beta0", [None, 0.0, 0.3, 0.9])
@pytest.mark.parametrize(("seed", "size"), [(0, 1), (1, 2), (2, 5), (3, 20)])
def test_hyperplane_matches_the_cone_program(seed, size, beta0):
    d, Sx, Sy = oracles.make_random_moments(seed, size)
    plane, (a, alpha) = solve_hyperplane(d, Sx, Sy, beta0), oracles.solve_cone_program(d, Sx, Sy, beta0)
    assert plane.alpha == pytest.approx(alpha, abs=1e-7)
    assert plane.beta == pytest.approx(alpha if beta0 is None else beta0, abs=1e-7)
    np.testing.assert_allclose(plane.normal, a, atol=1e-4)


@pytest.mark.parametrize("beta0", [None, 0.6])
def test_hyperplane_accuracies_are_the_one_sided_chebyshev_bounds(beta0):
    d, Sx, Sy = oracles.make_random_moments(0, 6)
    plane = solve_hyperplane(d, Sx, Sy, beta0)
    a = plane.normal
    for margin, S, accuracy in ((a @ d - plane.offset, Sx, plane.alpha), (plane.offset, Sy, plane.beta)):
        assert margin > 0
        assert accuracy == pytest.approx(margin**2 / (margin**2 + a @ S @ a))


def test_hyperplane_with_unreachable_beta0_has_the_highest_beta():
    d, Sx, Sy = oracles.make_random_moments(0, 6)
    plane, limit = solve_hyperplane(d, Sx, Sy, 0.9999), d @ np.linalg.solve(Sy, d)
    assert plane.alpha == 0
    assert plane.beta == pytest.approx(limit / (1 + limit))
