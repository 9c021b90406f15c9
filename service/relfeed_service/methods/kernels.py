"""The linear and Gaussian kernels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relfeed_service.methods.arrays import FloatArray, NamedArrays, divide_rows, sample_evenly
from relfeed_service.methods.base import EffectiveParameters, TrainingData
from relfeed_service.methods.points import FloatType, Points
from relfeed_service.methods.pool import Pool

MAX_FLOAT32_GAIN = 1e4  # float32 suffices while its rounding errors are amplified by less than this
WIDTH_RANGE = (1e-12, 1e12)
WIDTH_NEIGHBOR_COUNT = 300
WIDTH_SAMPLE_SIZE = 64
MIN_EXPONENT = -40.0  # avoids subnormal numbers, which are slow


@dataclass(frozen=True, eq=False)
class Kernel:
    """K(x, y) = x . y, or exp(-|x - y|^2 / width).

    Under the dot metric, distances are between directions, and the Gaussian is multiplied by |x| |y|.
    """

    width: float | None  # None for the linear kernel
    is_dot_metric: bool
    precision: FloatType
    unit: float  # the caller's kernel is `unit` times this one
    parameters: EffectiveParameters

    @classmethod
    def from_data(cls, data: TrainingData, gain: float = 1.0) -> Self:
        """Return the session's kernel, precise enough for a model that amplifies its errors by `gain`."""
        pool, squared_unit = data.pool, data.dataset.unit**2
        default_width, max_square = pool.get_local("kernel", lambda: _measure_pool(pool))["scales"].tolist()
        width, parameters = None, {}
        if data.parameters.kernel == "gaussian":
            requested = data.parameters.kernel_width or default_width * squared_unit
            low, high = (limit * squared_unit for limit in WIDTH_RANGE)
            parameters["kernel_width"] = min(max(requested, low), high)
            width = parameters["kernel_width"] / squared_unit
            gain *= max(max_square / width, width / default_width)
        else:
            gain *= max(max_square, 1.0)
        precision = np.float32 if gain < MAX_FLOAT32_GAIN else np.float64
        return cls(width, pool.metric == "dot", precision, 1.0 if width else squared_unit, parameters)

    def compute_matrix(self, left: Points, right: Points, distances: FloatArray | None = None) -> FloatArray:
        """Return K(left, right). Overwrite their squared `distances`, if these are given."""
        if self.width is None:
            return left.compute_products(right, self.precision)
        values = self.compute_distances(left, right) if distances is None else distances
        values *= -1 / self.width
        np.exp(np.maximum(values, MIN_EXPONENT, out=values), out=values)
        if self.is_dot_metric:
            values *= np.sqrt(left.squared_lengths)[:, None]
            values *= np.sqrt(right.squared_lengths)
        return values

    def compute_distances(self, left: Points, right: Points) -> FloatArray:
        """Return the squared distances."""
        if self.is_dot_metric:
            left, right = _normalize_points(left), _normalize_points(right)
        return left.compute_squared_distances(right, self.precision)


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """f(x) = the sum over `terms` of  K(x, basis) coefficients."""

    kernel: Kernel
    terms: list[tuple[Points, FloatArray]]

    @property
    def basis_size(self) -> int:
        return sum(len(basis) for basis, _ in self.terms)

    def compute_values(self, points: Points) -> FloatArray:
        return np.asarray(
            sum(self.kernel.compute_matrix(points, basis) @ values for basis, values in self.terms)
        )


def _normalize_points(points: Points) -> Points:
    return Points(tuple(divide_rows(matrix, np.sqrt(points.squared_lengths)) for matrix in points.matrices))


def _measure_pool(pool: Pool) -> NamedArrays:
    """Return the default width and the largest squared length."""
    points = _normalize_points(pool.vectors) if pool.metric == "dot" else pool.vectors
    width = compute_default_width(points[: pool.item_count], points[pool.item_count :])
    return {"scales": np.array([width, points.squared_lengths.max()])}


def compute_default_width(items: Points, queries: Points) -> float:
    """Return the mean squared distance from the closest query to its nearest items. It is always positive.

    With no query, average over a sample of the items. A query far from all items would flatten the kernel,
    so it increases the width only enough to keep its own kernel values apart.
    """
    sample = items[sample_evenly(np.arange(len(items)), WIDTH_SAMPLE_SIZE)]
    nearest = np.sort(sample.compute_squared_distances(items))[:, 1 : WIDTH_NEIGHBOR_COUNT + 1]
    item_width = float(nearest.mean()) if nearest.size else 0.0
    item_width = item_width if item_width > 1e-6 else 1.0
    if not len(queries):
        return item_width
    nearest = np.sort(queries.compute_squared_distances(items, np.float64))[:, :WIDTH_NEIGHBOR_COUNT]
    query_width = float(nearest.mean(axis=1).min())
    return max(min(query_width, 4 * item_width), query_width / 8) if query_width > 1e-6 else item_width
