"""Vector similarity and score arithmetic for the first stage and the peers."""

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from relfeed_service.methods.arrays import FloatArray, IndexArray


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit length. An all-zero row is unchanged."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1))


def compute_squared_distances(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return an array of shape (len(left), len(right))."""
    return np.asarray(euclidean_distances(left.astype(right.dtype, copy=False), right, squared=True))


def compute_similarity(vectors: FloatArray, query: FloatArray, metric: str) -> FloatArray:
    """Return a score for each row. Under the cosine metric, `vectors` must have unit length."""
    if metric == "euclidean":
        return np.asarray(-compute_squared_distances(query[None], vectors)[0])
    return np.asarray(vectors @ query.astype(vectors.dtype))


def standardize_scores(scores: FloatArray) -> FloatArray:
    """Shift and scale to mean 0 and standard deviation 1. Constant scores become 0."""
    centered = scores.astype(np.float64) - scores.mean(dtype=np.float64)
    return np.asarray(centered / (centered.std() or 1))


def argsort_descending(scores: FloatArray) -> IndexArray:
    """Return the indices from the highest score to the lowest, with ties in index order."""
    return np.argsort(-scores, kind="stable")


def exclude_rows(order: IndexArray, excluded: IndexArray) -> IndexArray:
    return order[~np.isin(order, excluded)]
