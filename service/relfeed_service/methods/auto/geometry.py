"""A metric in which classes are compact, learned from a pool without labels."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, lapack

from relfeed_service.methods.arrays import FloatArray, select_top_k
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.graph import NeighborGraph, convert_to_squared_distances

SAMPLE_SIZE = 128  # points from which a center or a scale is estimated
TOP_HIT_COUNT = 10  # items that locate a query on the manifold
OFF_MANIFOLD_RATIO = 1.5  # of a query's squared distance from its top hits' mean to their variance
LOW_DIMENSION = 7
SCATTER_NEIGHBOR_COUNT = 8
WHITENING_RIDGE = 1.5  # in mean eigenvalues
UNWHITENED_WEIGHT = 0.2
QUERY_TIE_BREAK_FACTOR = 1.001
BAND_HEIGHT = 64  # rows that fit in the CPU cache


class Geometry:
    """The inner products and distances of `points`: `item_count` items, then the query vectors.

    The points are centered, their tails compressed and their lengths normalized, which gives X. Directions
    in which near neighbors differ are noise, so with L the Laplacian of their graph, W = X (X'LX + ridge
    I)^-1. A squared distance is that between rows of W, plus UNWHITENED_WEIGHT times that between rows of X.
    """

    def __init__(self, points: FloatArray, item_count: int) -> None:
        sample = _sample_rows(points)
        self._median = np.sort(sample.T)[:, len(sample) // 2]
        deviations = np.abs(sample - self._median).mean(axis=1)
        scale = max(float(np.median(deviations)) or float(deviations.max()), 1e-10)
        self._scale = scale * (1 + 32 / points.shape[1])  # few features are compressed less
        centered = self._compress_tails(points)
        self._mean = centered.mean(axis=0)
        centered -= self._mean
        self._normalizer = _SoftNormalizer(centered)
        self._centered = self._normalizer.normalize_rows(centered)
        self.products = mirror_upper_triangle(compute_upper_products(self._centered))
        squares = self.products.diagonal().copy()
        self.inverse_lengths: FloatArray = (squares + 1e-12) ** -0.5
        check_deadline()

        distances = convert_to_squared_distances(self.products.copy(), squares, squares)
        _break_query_ties(distances, item_count)
        graph = NeighborGraph(distances, np.ones(SCATTER_NEIGHBOR_COUNT))
        self._whiten_rows = fit_whitening(self._centered, self.products, graph)
        check_deadline()
        whitened = self._whiten_rows(self._centered)
        self._whitened_normalizer = _SoftNormalizer(whitened)
        self._whitened = self._whitened_normalizer.normalize_rows(whitened)
        self._squares = _sum_squares(self._whitened) + UNWHITENED_WEIGHT * squares
        products = np.multiply(self.products, UNWHITENED_WEIGHT, out=distances)
        products = mirror_upper_triangle(compute_upper_products(self._whitened, products))
        self.distances = convert_to_squared_distances(products, self._squares, self._squares)
        _break_query_ties(self.distances, item_count)

    def compare_points(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the centered cosines and the squared distances between new `points` and the pool's."""
        centered = self._normalizer.normalize_rows(self._compress_tails(points) - self._mean)
        whitened = self._whitened_normalizer.normalize_rows(self._whiten_rows(centered))
        products, squares = centered @ self._centered.T, _sum_squares(centered)
        distances = convert_to_squared_distances(
            whitened @ self._whitened.T + UNWHITENED_WEIGHT * products,
            _sum_squares(whitened) + UNWHITENED_WEIGHT * squares,
            self._squares,
        )
        return products * self.inverse_lengths / np.sqrt(squares + 1e-12)[:, None], distances

    def _compress_tails(self, points: FloatArray) -> FloatArray:
        """Return sign(x) ln(1 + |x|) of the scaled deviations, so that no single feature dominates."""
        deviations = points - self._median
        magnitudes: FloatArray = np.abs(deviations)
        magnitudes *= 1 / self._scale
        magnitudes += 1
        return np.copysign(np.log(magnitudes, out=magnitudes), deviations, out=magnitudes)


def fit_whitening(
    X: FloatArray, products: FloatArray, graph: NeighborGraph
) -> Callable[[FloatArray], FloatArray]:
    """Return the map x -> x (I + X'LX / ridge)^-1, given the `products` X X'.

    The ridge bounds the condition number by the rank, so float32 suffices.
    """
    is_wide = X.shape[1] > len(X)
    system = graph.multiply_laplacian(products) if is_wide else X.T @ graph.multiply_laplacian(X)
    ridge = WHITENING_RIDGE * float(system.diagonal().mean()) + 1e-3
    system /= ridge
    system[np.diag_indices(len(system))] += 1
    if is_wide:  # by the Woodbury identity
        laplacian = graph.multiply_laplacian(np.eye(len(X), dtype=np.float32) / ridge)
        correction = lapack.sgesv(system, laplacian)[2]
        return lambda rows: rows - rows @ X.T @ correction @ X
    factor = lapack.spotrf(system.T, lower=True, overwrite_a=True)[0]
    inverse = mirror_upper_triangle(lapack.spotri(factor, lower=True, overwrite_c=True)[0].T)
    return lambda rows: rows @ inverse


class _SoftNormalizer:
    """Divides rows by sqrt(|x|^2 + c), and scales those of `points` to a mean squared length of 1.

    In many effective dimensions length only creates hubs, so c is small. In few it is position, so c is
    large.
    """

    def __init__(self, points: FloatArray) -> None:
        sample, squares = _sample_rows(points), _sum_squares(points)
        gram = sample @ sample.T
        gram /= gram.trace() + 1e-20
        self._offset = float(squares.mean() * (LOW_DIMENSION * np.vdot(gram, gram)) ** 2) + 1e-12
        self._scale = float(np.mean(squares / (squares + self._offset))) or 1.0

    def normalize_rows(self, points: FloatArray) -> FloatArray:
        """Overwrite `points` with the result."""
        points *= (((_sum_squares(points) + self._offset) * self._scale) ** -0.5)[:, None]
        return points


def project_queries(points: FloatArray, query_similarities: FloatArray) -> FloatArray:
    """Return `points` with each query that is off the items' manifold moved toward the mean of its top hits.

    The queries are the last points. `query_similarities` has a row for each, and a column for each item.
    """
    points = points.copy()
    for query, similarities in zip(points[query_similarities.shape[1] :], query_similarities, strict=True):
        mean, ratio = compare_to_top_hits(points, similarities, query)
        if ratio > OFF_MANIFOLD_RATIO:
            query[:] = mean + (OFF_MANIFOLD_RATIO / ratio) ** 1.5 * (query - mean)
    return points


def compare_to_top_hits(
    items: FloatArray, similarities: FloatArray, query: FloatArray
) -> tuple[FloatArray, float]:
    """Return the mean of the top hits, and the squared distance of `query` from it over their variance."""
    hits = items[select_top_k(similarities, TOP_HIT_COUNT)]
    mean = hits.mean(axis=0)
    return mean, float(np.square(query - mean).sum()) / (float(_sum_squares(hits - mean).mean()) + 1e-12)


def compute_upper_products(rows: FloatArray, addend: FloatArray | None = None) -> FloatArray:
    """Return a matrix whose upper triangle is that of `rows` `rows`' + `addend`. Overwrites `addend`."""
    options = {} if addend is None else {"beta": 1.0, "c": addend.T, "overwrite_c": True}
    return np.asarray(blas.ssyrk(1.0, rows.T, trans=True, lower=True, **options).T)


def mirror_upper_triangle(matrix: FloatArray) -> FloatArray:
    """Overwrite the lower triangle of `matrix` with its upper one, and return it."""
    for start in range(0, len(matrix), BAND_HEIGHT):
        rows, stop = slice(start, start + BAND_HEIGHT), start + BAND_HEIGHT
        matrix[stop:, rows] = matrix[rows, stop:].T
        corner = matrix[rows, rows]
        np.copyto(corner, corner.T, where=np.tri(len(corner), dtype=bool))
    return matrix


def normalize_rows(points: FloatArray) -> FloatArray:
    """Return the rows of `points` at length 1. A zero row stays zero."""
    return np.asarray(points * ((_sum_squares(points) + 1e-30) ** -0.5)[:, None])


def _break_query_ties(distances: FloatArray, item_count: int) -> None:
    """A query is often a copy of an item, and rounding must not decide which of the two is a neighbor."""
    distances[item_count:] *= QUERY_TIE_BREAK_FACTOR
    distances[:, item_count:] *= QUERY_TIE_BREAK_FACTOR


def _sample_rows(points: FloatArray) -> FloatArray:
    return points[:: -(-len(points) // SAMPLE_SIZE)]


def _sum_squares(points: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("ij,ij->i", points, points))
