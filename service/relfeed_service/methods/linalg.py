"""Linear algebra on covariance matrices that rounding may have left slightly indefinite.

LAPACK is called directly: on the small matrices of a round, the checks of scipy.linalg dominate the cost.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import blas, lapack

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.deadline import check_deadline

_JITTERS = [10.0**power for power in range(-13, 5)]  # relative to the matrix's largest entry
_BAND_HEIGHT = 64


def factor_cholesky(matrix: FloatArray, ridge: float = 0.0) -> FloatArray:
    """Return the lower float64 R with R R' = matrix + ridge I. `ridge` increases until R exists."""
    return _factor_with_jitter(matrix, ridge)[0]


def make_positive_definite(matrix: FloatArray) -> FloatArray:
    """Return `matrix` symmetrized, with jitter on its diagonal unless it is positive definite."""
    matrix = 0.5 * (matrix + matrix.T)
    jitter = _factor_with_jitter(matrix, 0.0)[1]
    return matrix + 3 * jitter * np.eye(len(matrix)) if jitter else matrix


def _factor_with_jitter(matrix: FloatArray, ridge: float) -> tuple[FloatArray, float]:
    for shift in _iterate_shifts(matrix, ridge):
        shifted = matrix.astype(np.float64, order="C")
        if shift:
            shifted.reshape(-1)[:: len(matrix) + 1] += shift
        R, failed = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        if not failed:
            return R, shift
        check_deadline()
    raise np.linalg.LinAlgError("the matrix is not positive semidefinite")


def _iterate_shifts(matrix: FloatArray, ridge: float) -> Iterator[float]:
    yield ridge
    peak = float(np.abs(matrix).max()) or 1e-30
    yield from (ridge + jitter * peak for jitter in _JITTERS if jitter * peak > ridge)


def solve_cholesky(R: FloatArray, vector: FloatArray) -> FloatArray:
    """Return (R R')^-1 vector."""
    solution: FloatArray = lapack.dpotrs(R, vector, lower=True)[0] if len(R) else vector
    return solution


def solve_lower(R: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return R^-1 matrix for a lower triangular R."""
    solution: FloatArray = (
        blas.dtrsm(1.0, R, matrix.T, side=1, lower=True, trans_a=True).T if len(R) else matrix
    )
    return solution


def invert_cholesky(R: FloatArray) -> FloatArray:
    """Return (R R')^-1."""
    half: FloatArray = lapack.dtrtri(R, lower=True)[0] if len(R) else R
    return np.asarray(half.T @ half)


def pack_symmetric(matrix: FloatArray) -> FloatArray:
    """Return the upper block triangle of a symmetric matrix as a vector, in bands of rows."""
    starts = range(0, len(matrix), _BAND_HEIGHT)
    return np.concatenate([matrix[start : start + _BAND_HEIGHT, start:].ravel() for start in starts])


def unpack_symmetric(packed: FloatArray, size: int) -> FloatArray:
    """Invert `pack_symmetric` for a `size` x `size` matrix."""
    matrix, offset = np.empty((size, size), packed.dtype), 0
    for start in range(0, size, _BAND_HEIGHT):
        band = matrix[start : start + _BAND_HEIGHT, start:]
        values = packed[offset : offset + band.size].reshape(band.shape)
        matrix[start:, start : start + _BAND_HEIGHT] = values.T
        band[:] = values
        offset += band.size
    return matrix


def center_gram_matrix(gram: FloatArray) -> FloatArray:
    """Return the Gram matrix of the same points after their mean is subtracted."""
    means = gram.mean(axis=0)
    return np.asarray(gram - means - means[:, None] + means.mean())
