"""Pairwise distances, nearest neighbors and the graph Laplacian of the CLapRID paper."""

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import FloatArray, IndexArray

_BAND_HEIGHT = 128  # rows that fit in the CPU cache


def compute_squared_distances(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return |left_i - right_j|^2, clipped at 0."""
    squares = (np.einsum("ij,ij->i", points, points) for points in (left, right))
    return convert_to_squared_distances(left @ right.T, *squares)


def convert_to_squared_distances(
    products: FloatArray, left_squares: FloatArray, right_squares: FloatArray
) -> FloatArray:
    """Overwrite inner `products` with squared distances, given the squared lengths of both sides."""
    products *= -2
    products += left_squares.astype(products.dtype)[:, None]
    products += right_squares.astype(products.dtype)
    return np.maximum(products, 0, out=products)


def find_nearest_neighbors(distances: FloatArray, count: int) -> IndexArray:
    """Return each point's nearest other points, nearest first, from an n x n matrix.

    The result has min(count, n - 1) columns. Ties go to the lower index.
    """
    neighbors = np.empty((len(distances), max(min(count, len(distances) - 1), 0)), np.intp)
    for start in range(0, len(neighbors), _BAND_HEIGHT):
        remaining = distances[start : start + _BAND_HEIGHT].copy()
        points = np.arange(len(remaining))
        remaining[points, start + points] = np.inf
        # For a small `count`, repeated minima are faster than a partition.
        for column in neighbors[start : start + _BAND_HEIGHT].T:
            column[:] = remaining.argmin(axis=1)
            remaining[points, column] = np.inf
    return neighbors


class NeighborGraph:
    """The adjacency A + A', where A links each point to its i-th nearest neighbor with `weights[i]`."""

    def __init__(self, distances: FloatArray, weights: FloatArray) -> None:
        neighbors = find_nearest_neighbors(distances, len(weights))
        size, count = neighbors.shape
        values, columns = np.tile(weights[:count].astype(np.float32), size), neighbors.ravel()
        self._directed = sparse.csr_array((values, columns, np.arange(size + 1) * count), (size, size))
        degrees = np.bincount(columns, values, size) + weights[:count].sum()
        self.degrees: FloatArray = degrees.astype(np.float32)[:, None]

    def sum_neighbors(self, values: FloatArray) -> FloatArray:
        """Return the adjacency times `values`, which has a row for each point."""
        sums: FloatArray = self._directed @ values
        sums += self._directed.T @ values
        return sums

    def multiply_laplacian(self, values: FloatArray) -> FloatArray:
        products = self.degrees * values
        products -= self.sum_neighbors(values)
        return products


def build_laplacian(distances: FloatArray, neighbor_count: int) -> sparse.csr_array:
    """Return L = D - W, where W_ij = 1 if either point is among the other's nearest (equation 13)."""
    neighbors = find_nearest_neighbors(distances, neighbor_count)
    offsets = np.arange(len(neighbors) + 1) * neighbors.shape[1]
    directed = sparse.csr_array(
        (np.ones(neighbors.size, np.float32), neighbors.ravel(), offsets), distances.shape
    )
    W = directed.maximum(directed.T)
    return sparse.csr_array(sparse.diags_array(W.sum(axis=1)) - W)
