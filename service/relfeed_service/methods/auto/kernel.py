"""The prior correlation of relevance between any two points: a weighted sum of three kernels."""

from typing import NamedTuple

import numpy as np

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.auto.geometry import (
    BAND_HEIGHT,
    Geometry,
    compute_upper_products,
    mirror_upper_triangle,
    normalize_rows,
)
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.graph import NeighborGraph

LANDMARK_COUNT = 128  # the highest rank of the overlap kernel
NEIGHBORHOOD_SIZE = 170
MAX_NEIGHBORHOOD_FRACTION = 0.4
WIDTH_NEIGHBOR_COUNT = 300
SELF_LOOP_WEIGHT = 0.4  # in the first of the two smoothing steps


class KernelWeights(NamedTuple):
    """They sum to 1."""

    overlap: float  # the two points' neighborhoods, smoothed over the neighbor graph, hold the same landmarks
    radial: float  # (1 + d^2 / (2 width))^-4 of their distance d
    cosine: float  # their centered vectors have the same direction


class Kernel:
    def __init__(self, geometry: Geometry, weights: KernelWeights, neighbor_count: int) -> None:
        self._geometry, self._weights, distances = geometry, weights, geometry.distances
        self._width = max(float(np.sort(distances[::16])[:, : WIDTH_NEIGHBOR_COUNT + 1].mean()), 1e-4)
        self._edge_weights = 1 / np.arange(2, neighbor_count + 2, dtype=np.float32)
        graph, depths = NeighborGraph(distances, self._edge_weights), _compute_landmark_depths(distances)
        self._smoothed = graph.sum_neighbors(depths) / (graph.degrees + 1e-9) + SELF_LOOP_WEIGHT * depths
        self._features = self._scale_features(graph.sum_neighbors(self._smoothed))

    def compute_matrix(self) -> FloatArray:
        """Return the kernel between the pool's points: float32, exactly symmetric, with a unit diagonal."""
        geometry = self._geometry
        matrix = compute_upper_products(self._features)
        for start in range(0, len(matrix), BAND_HEIGHT):
            check_deadline()
            rows = slice(start, start + BAND_HEIGHT)
            cosines = geometry.products[rows, start:] * geometry.inverse_lengths[start:]
            cosines *= geometry.inverse_lengths[rows, None]
            matrix[rows, start:] += self._combine_pointwise_kernels(cosines, geometry.distances[rows, start:])
        np.fill_diagonal(matrix, 1)
        return mirror_upper_triangle(matrix)

    def compute_rows(self, points: FloatArray) -> FloatArray:
        """Return the kernel between new `points` and the pool's. Each links to its nearest neighbors."""
        cosines, distances = self._geometry.compare_points(points)
        sums, remaining = np.zeros((len(points), self._smoothed.shape[1]), np.float32), distances.copy()
        for weight in self._edge_weights[: len(self._smoothed)]:
            nearest = remaining.argmin(axis=1)
            remaining[np.arange(len(points)), nearest] = np.inf
            sums += weight * self._smoothed[nearest]
        overlaps = self._scale_features(sums) @ self._features.T
        return np.asarray(overlaps + self._combine_pointwise_kernels(cosines, distances))

    def _scale_features(self, features: FloatArray) -> FloatArray:
        return np.asarray(self._weights.overlap**0.5 * normalize_rows(features))

    def _combine_pointwise_kernels(self, cosines: FloatArray, distances: FloatArray) -> FloatArray:
        """Overwrite `cosines` with the weighted sum of the cosine and radial kernels."""
        radial = distances + 2 * self._width
        np.divide(2 * self._width * self._weights.radial**0.25, radial, out=radial)
        radial *= radial
        radial *= radial
        cosines *= self._weights.cosine
        cosines += radial
        return cosines


def _compute_landmark_depths(distances: FloatArray) -> FloatArray:
    """Return how far inside the boundary of each point's neighborhood each landmark lies, as unit rows."""
    step = -(-len(distances) // LANDMARK_COUNT)
    depths = distances[:, ::step].copy()
    boundary = int(min(MAX_NEIGHBORHOOD_FRACTION, NEIGHBORHOOD_SIZE / len(distances)) * depths.shape[1])
    np.subtract(np.partition(depths, boundary)[:, boundary, None] + 1e-6, depths, out=depths)
    np.maximum(depths, 0, out=depths)
    # A landmark counts for itself as its nearest other one does, and a hub counts less.
    np.fill_diagonal(landmarks := depths[::step], 0)
    np.fill_diagonal(landmarks, landmarks.max(axis=1, initial=1e-6))
    depths = normalize_rows(depths)
    return normalize_rows(depths * (depths.sum(axis=0) + 1e-3) ** -0.5)
