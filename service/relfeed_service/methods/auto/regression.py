"""Gaussian-process regression on the labeled points. Its mean spreads their evidence to similar points, and
its covariance shows where a question would add the most.
"""

import numpy as np
from scipy.linalg import lapack

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.linalg import factor_cholesky

NOISE = 0.12  # the variance of a label with weight 1


class KernelRegression:
    """With R R' = K[rows, rows] + noise and U = R^-1 K[rows, :], the posterior covariance is K - U'U."""

    def __init__(self, kernel: FloatArray, rows: IndexArray, weights: FloatArray) -> None:
        self._kernel, self.kernel_rows = kernel, kernel.take(rows, axis=0)
        covariance = self.kernel_rows.take(rows, axis=1) + np.diag(NOISE / np.maximum(weights, 1e-6))
        inverse = lapack.dtrtri(factor_cholesky(covariance), lower=True)[0] if len(rows) else covariance
        self._inverse_factor = inverse.astype(np.float32)

    def fit_targets(self, targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients of `kernel_rows`, and each target's prediction from all the others."""
        inverse = self._inverse_factor
        coefficients = inverse @ targets.astype(np.float32) @ inverse
        return coefficients, targets - coefficients / np.vecdot(inverse, inverse, axis=0)

    def compute_covariance(self, left: IndexArray, right: IndexArray) -> FloatArray:
        """Return the posterior covariance between two sets of points."""
        left_factor = self._inverse_factor @ self.kernel_rows.take(left, axis=1)
        right_factor = left_factor if right is left else self._inverse_factor @ self.kernel_rows[:, right]
        covariance: FloatArray = self._kernel.take(left[:, None] * len(self._kernel) + right)
        covariance -= left_factor.T @ right_factor
        return covariance
