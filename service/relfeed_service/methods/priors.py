"""Ridge regression and LapRLS as Gaussian processes in which a label of weight w has the noise 1 / w.

Minimizing  sum w_i (y_i - f(z_i))^2 + alpha f'Lf + beta |f|^2  (equations 12 and 22) gives the posterior
mean under the prior covariance  C = (beta I + alpha K L)^-1 K.  Ridge regression has alpha = 0.

The graph covers the working set X. For any two points, inside it or not (Sindhwani et al. 2005),

    C(x, y) = (K(x, y) - K(x, X) Q K(X, y)) / beta,    Q = alpha (L - alpha L C L) / beta
"""

import numpy as np
from scipy import sparse
from scipy.linalg import get_lapack_funcs

from relfeed_service.methods import linalg
from relfeed_service.methods.arrays import FloatArray, IndexArray, NamedArrays
from relfeed_service.methods.base import EffectiveParameters, TrainingData
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.design.objective import Objective
from relfeed_service.methods.graph import build_laplacian
from relfeed_service.methods.kernels import Kernel, KernelExpansion
from relfeed_service.methods.points import Points

DEFAULT_NEIGHBOR_COUNT = 5
DEFAULT_ALPHA = 1e-2
DEFAULT_BETA = 1e-1
BETA_RANGE = (1e-9, 1e9)
MAX_ALPHA_PER_BETA = 1e9


class RidgePrior:
    """C = K / beta. Rows are those of the dataset."""

    def __init__(self, data: TrainingData, gain: float = 1.0) -> None:
        self.beta, caller_beta = _resolve_beta(data)
        self.data, self.kernel = data, Kernel.from_data(data, max(1 / self.beta, 1) * gain)
        self.parameters: EffectiveParameters = {**self.kernel.parameters, "beta": caller_beta}

    def compute_covariance(self, left: IndexArray, right: IndexArray) -> FloatArray:
        return self.kernel.compute_matrix(*self._take_pair(left, right)) / self.beta

    def fit_mean(self, targets: FloatArray) -> tuple[KernelExpansion, FloatArray | None]:
        """Return the posterior mean for the kernel examples' `targets`, and any known values on the pool."""
        basis, coefficients = self.data.kernel_examples[1], self._solve_coefficients(targets)
        return KernelExpansion(self.kernel, [(basis, coefficients / self.beta)]), None

    def build_objective(self, rows: IndexArray, test_rows: IndexArray | None = None) -> Objective:
        """Return the design on `rows` after the examples Z.

        C becomes  C - C[:, Z] (C[Z, Z] + noise)^-1 C[Z, :].
        """
        examples, (R, scales) = self.data.kernel_examples[0].rows, self._factor_examples()
        check_deadline()
        W = linalg.solve_lower(R, scales[:, None] * self.compute_covariance(examples, rows))
        C = linalg.make_positive_definite(self.compute_covariance(rows, rows) - W.T @ W)
        if test_rows is None:
            return Objective(C, C, float(np.trace(C)))
        V = linalg.solve_lower(R, scales[:, None] * self.compute_covariance(examples, test_rows))
        blocks = np.array_split(test_rows, len(test_rows) // 64 + 1)
        variance = sum(
            float(np.trace(self.compute_covariance(block, block), dtype=np.float64)) for block in blocks
        )
        return Objective(
            C, self.compute_covariance(rows, test_rows) - W.T @ V, variance - float(np.vdot(V, V))
        )

    def _factor_examples(self) -> tuple[FloatArray, FloatArray]:
        """Return R and s, the roots of the weights, with R R' = diag(s) C[Z, Z] diag(s) + I."""
        examples = self.data.kernel_examples[0]
        scales = np.sqrt(examples.weights)
        covariance = self.compute_covariance(examples.rows, examples.rows)
        check_deadline()
        return linalg.factor_cholesky(covariance * scales * scales[:, None], 1.0), scales

    def _solve_coefficients(self, targets: FloatArray) -> FloatArray:
        R, scales = self._factor_examples()
        return scales * linalg.solve_cholesky(R, scales * targets)

    def _take_pair(self, left: IndexArray, right: IndexArray) -> tuple[Points, Points]:
        examples, example_points = self.data.kernel_examples
        left_points = example_points if left is examples.rows else self.data.dataset.take_points(left)
        return left_points, left_points if right is left else self.data.dataset.take_points(right)


class LaplacianPrior(RidgePrior):
    """C is cached for the working set, and extended to other points on demand."""

    def __init__(self, data: TrainingData) -> None:
        beta, parameters = _resolve_beta(data)[0], data.parameters
        self.alpha = min(
            DEFAULT_ALPHA if parameters.alpha is None else parameters.alpha, MAX_ALPHA_PER_BETA * beta
        )
        super().__init__(data, max(self.alpha / beta, 1))
        self._neighbor_count = parameters.neighbours or DEFAULT_NEIGHBOR_COUNT
        self.parameters = {**self.parameters, "alpha": self.alpha, "neighbours": self._neighbor_count}
        self._C = data.pool.get_shared_symmetric("laprls", self._build_covariance)

    def compute_covariance(self, left: IndexArray, right: IndexArray) -> FloatArray:
        pool = self.data.pool
        left_indices, right_indices = pool.find_indices(left), pool.find_indices(right)
        if (left_indices >= 0).all() and (right_indices >= 0).all():
            return self._C[left_indices].take(right_indices, axis=1)
        left_points, right_points = self._take_pair(left, right)
        left_kernel = self.kernel.compute_matrix(pool.vectors, left_points)
        right_kernel = (
            left_kernel if right is left else self.kernel.compute_matrix(pool.vectors, right_points)
        )
        check_deadline()
        correction = self._multiply_by_q(left_kernel).T @ right_kernel
        return np.asarray(self.kernel.compute_matrix(left_points, right_points) - correction) / self.beta

    def fit_mean(self, targets: FloatArray) -> tuple[KernelExpansion, FloatArray | None]:
        pool, (examples, points) = self.data.pool, self.data.kernel_examples
        coefficients, indices = self._solve_coefficients(targets), pool.find_indices(examples.rows)
        is_inside = indices >= 0
        values = coefficients[is_inside] @ self._C[indices[is_inside]]
        if not is_inside.all():
            outside_kernel = self.kernel.compute_matrix(pool.vectors, points[np.flatnonzero(~is_inside)])
            sums = (outside_kernel @ coefficients[~is_inside]) / self.beta
            values += sums - self.alpha * (self._C @ (self._get_laplacian() @ sums).astype(self._C.dtype))
        # By the representer theorem, the coefficient of a graph node is -alpha (L f) / beta.
        node_coefficients = -self.alpha / self.beta * (self._get_laplacian() @ values)
        terms = [(points, coefficients / self.beta), (pool.vectors, node_coefficients)]
        return KernelExpansion(self.kernel, terms), values[: pool.item_count]

    def _multiply_by_q(self, matrix: FloatArray) -> FloatArray:
        L = self._get_laplacian()
        smoothed = L @ matrix
        return np.asarray(self.alpha / self.beta * (smoothed - self.alpha * (L @ (self._C @ smoothed))))

    def _get_laplacian(self, distances: FloatArray | None = None) -> sparse.csr_array:
        points = self.data.pool.vectors

        def build_arrays() -> NamedArrays:
            known = self.kernel.compute_distances(points, points) if distances is None else distances
            L = build_laplacian(known, self._neighbor_count)
            return {
                "values": L.data,
                "columns": L.indices.astype(np.int32),
                "offsets": L.indptr.astype(np.int32),
            }

        arrays = self.data.pool.get_shared("laplacian", build_arrays)
        return sparse.csr_array((arrays["values"], arrays["columns"], arrays["offsets"]), (len(points),) * 2)

    def _build_covariance(self) -> FloatArray:
        """Return (beta I + alpha K L)^-1 K, exactly symmetric."""
        points = self.data.pool.vectors
        distances = self.kernel.compute_distances(points, points)
        check_deadline()
        L = self._get_laplacian(distances)
        K = self.kernel.compute_matrix(points, points, distances)
        check_deadline()
        system = (self.alpha * L.astype(K.dtype)) @ K  # LAPACK reads its transpose, alpha K L
        system[np.diag_indices(len(K))] += self.beta
        C = get_lapack_funcs("gesv", (K,))(system.T, K.T, overwrite_a=True, overwrite_b=True)[2].T
        symmetric: FloatArray = np.add(C, C.T, out=system)
        symmetric *= 0.5
        return symmetric


def _resolve_beta(data: TrainingData) -> tuple[float, float]:
    """Return beta in the unit-free space and in the caller's. They differ under the linear kernel."""
    unit = Kernel.from_data(data).unit
    beta = min(max(data.parameters.beta or DEFAULT_BETA * unit, BETA_RANGE[0] * unit), BETA_RANGE[1] * unit)
    return beta / unit, beta
