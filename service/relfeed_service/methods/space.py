"""The map from a caller's vectors of one name to the unit-free space in which the methods work."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import FloatArray, Matrix, compute_row_lengths, divide_rows, to_dense
from relfeed_service.methods.parameters import Parameters

type Metric = Literal["cosine", "euclidean", "dot"]

MAX_DENSE_COLUMN_COUNT = 8192  # a wider sparse matrix is never converted to a dense one


@dataclass(frozen=True, eq=False)
class Space:
    """x -> (x - origin) / feature_scales, then normalized under cosine, then divided by `unit`."""

    metric: Metric
    is_sparse: bool  # whether projected points are sparse; `origin` is then None
    origin: FloatArray | None
    feature_scales: FloatArray | None
    unit: float

    @classmethod
    def from_sample(cls, sample: Matrix, metric: Metric, parameters: Parameters, name_count: int) -> Self:
        """Fit a space in which the mean squared length of `sample` is 1 / `name_count`.

        Under euclidean, lengths are measured from the mean. Sparse vectors are centered only if a method
        depends on the origin, since that makes them dense.
        """
        standardize = parameters.standardize
        needs_origin = standardize or (metric == "euclidean" and parameters.kernel == "linear")
        if needs_origin and sample.shape[1] <= MAX_DENSE_COLUMN_COUNT:
            sample = to_dense(sample)
        is_sparse = not isinstance(sample, np.ndarray)
        if metric == "cosine" and not standardize:
            return cls(metric, is_sparse, None, None, name_count**0.5)

        peak = float(abs(sample).max()) or 1.0
        scaled = sample.astype(np.float64) / peak
        mean = scaled.mean(axis=0)
        variance = (
            np.maximum((scaled * scaled).mean(axis=0) - mean**2, 0) if is_sparse else scaled.var(axis=0)
        )
        is_constant = variance <= (1e-14 * len(mean) ** 0.5 + 1e-13) ** 2 * mean**2
        variance[is_constant] = 0
        squares = variance + mean**2 if metric == "dot" else variance
        origin, feature_scales, scale = None if is_sparse or metric == "dot" else mean * peak, None, peak
        if standardize:
            variance = np.where(is_constant, 1, variance)
            squares, feature_scales, scale = squares / variance, np.sqrt(variance) * peak, 1.0
        unit = 1.0 if metric == "cosine" else scale * (float(squares.sum()) ** 0.5 or 1.0)
        return cls(metric, is_sparse, origin, feature_scales, unit * name_count**0.5)

    def project_vectors(self, vectors: Matrix, lengths: FloatArray | None = None) -> Matrix:
        """Return a float32 copy in this space. Known row `lengths` save time. Zero vectors are not scaled."""
        if self.is_sparse:
            vectors = sparse.csr_array(vectors)
        else:
            vectors = to_dense(vectors) if self.origin is None else to_dense(vectors) - self.origin
        if self.feature_scales is not None:
            vectors = (
                sparse.csr_array(vectors / self.feature_scales)
                if self.is_sparse
                else vectors / self.feature_scales
            )
        if self.metric != "cosine":
            lengths = np.ones(vectors.shape[0])
        elif lengths is None or self.feature_scales is not None:
            lengths = compute_row_lengths(vectors)
        return divide_rows(vectors, lengths * self.unit)

    def restore_vector(self, point: FloatArray) -> FloatArray:
        """Return the caller's vector for a dense point of this space."""
        vector = point.astype(np.float64) * self.unit
        if self.feature_scales is not None:
            vector *= self.feature_scales
        return vector if self.origin is None else vector + self.origin
