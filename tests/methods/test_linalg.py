import numpy as np
import pytest

from relfeed_service.methods import linalg


def test_cholesky_factor_solves_and_inverts():
    rng = np.random.default_rng(0)
    A, b = np.cov(rng.normal(size=(6, 20))), rng.normal(size=(6, 3))
    R, inverse = linalg.factor_cholesky(A, 0.5), np.linalg.inv(A + 0.5 * np.eye(6))
    np.testing.assert_allclose(linalg.invert_cholesky(R), inverse)
    np.testing.assert_allclose(linalg.solve_cholesky(R, b[:, 0]), inverse @ b[:, 0])
    np.testing.assert_allclose(R @ linalg.solve_lower(R, b), b)


def test_make_positive_definite_on_a_rounded_covariance_changes_it_little():
    points = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    rounded = (points @ points.T).astype(np.float64)
    definite = linalg.make_positive_definite(rounded)
    assert np.linalg.eigvalsh(rounded)[0] < 0 < np.linalg.eigvalsh(definite)[0]
    np.testing.assert_allclose(definite, rounded, atol=1e-4)
    assert (linalg.make_positive_definite(definite) == definite).all()


@pytest.mark.parametrize("size", [1, 64, 150])
def test_symmetric_matrix_after_packing_and_unpacking_is_unchanged(size):
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    matrix += matrix.T.copy()
    np.testing.assert_array_equal(linalg.unpack_symmetric(linalg.pack_symmetric(matrix), size), matrix)
