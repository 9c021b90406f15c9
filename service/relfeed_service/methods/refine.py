"""A query vector that makes the caller's own index rank as the model does.

It starts at the mean of the relevant items and moves away from the near misses, along Fisher's
discriminant. It uses only the order of the scores, so it serves every ranker.
"""

from functools import partial

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    Matrix,
    NamedArrays,
    compute_gram,
    sample_evenly,
    select_top_k,
)
from relfeed_service.methods.base import TrainingData
from relfeed_service.methods.linalg import center_gram_matrix, factor_cholesky, solve_cholesky
from relfeed_service.methods.space import MAX_DENSE_COLUMN_COUNT

MAX_HIT_COUNT = 50  # the model's top items, at most a twentieth of all, count as relevant
MISS_RANGE = (2, 12)  # and those ranked between these multiples of the hit count, as irrelevant
EXAMPLE_FRACTION = 0.4  # of each class mean; the model's items are the remainder
STEP_SIZE = 1.8
SAMPLE_SIZE = 384  # points that estimate the covariance
RIDGE = 0.02  # relative to the trace of the covariance


def compute_refined_query(data: TrainingData, scores: FloatArray) -> dict[str, Matrix]:
    """Return one row for each name, in the caller's units, to be searched for under the session's metric."""
    dataset, pool = data.dataset, data.pool
    hit_count = min(max(dataset.item_count // 20, 1), MAX_HIT_COUNT)
    order = select_top_k(scores, MISS_RANGE[1] * hit_count)
    hits, misses = order[:hit_count], order[MISS_RANGE[0] * hit_count :]
    positive = _compute_class_mean(data, hits, np.linspace(hit_count, 1, hit_count), True)
    negative = _compute_class_mean(data, misses, np.ones(len(misses)), False) if len(misses) else positive
    sample = pool.vectors[sample_evenly(np.arange(pool.item_count), SAMPLE_SIZE)]
    templates, query = dataset.corpus.take_rows(hits[:0]), {}
    for index, (name, space) in enumerate(dataset.spaces.items()):
        Z = sample.matrices[index]
        R = pool.get_local(f"refine/{name}", partial(_factor_covariance, Z))["R"]
        point = positive[index] + STEP_SIZE * _compute_discriminant(Z, R, positive[index] - negative[index])
        vector = space.restore_vector(point)
        query[name] = (
            vector[None] if isinstance(templates[name], np.ndarray) else _keep_largest_values(vector)
        )
    return query


def _compute_class_mean(
    data: TrainingData, rows: IndexArray, weights: FloatArray, is_relevant: bool
) -> tuple[FloatArray, ...]:
    mean = data.dataset.take_points(rows).sum_rows(weights / weights.sum())
    fractions = data.examples.compute_class_fractions(is_relevant)
    if not fractions.any():
        return mean
    pairs = zip(mean, data.example_points.sum_rows(fractions), strict=True)
    return tuple((1 - EXAMPLE_FRACTION) * ranked + EXAMPLE_FRACTION * labeled for ranked, labeled in pairs)


def _factor_covariance(Z: Matrix) -> NamedArrays:
    """Return the Cholesky factor R of the centered sample's Gram matrix plus a ridge."""
    gram = center_gram_matrix(compute_gram(Z).astype(np.float64))
    return {"R": factor_cholesky(gram, RIDGE * float(gram.trace()) + 1e-9)}


def _compute_discriminant(Z: Matrix, R: FloatArray, difference: FloatArray) -> FloatArray:
    """Return (Z'Z + ridge I)^-1 difference for the centered Z, rescaled to the length of `difference`."""
    products = Z @ difference
    coefficients = solve_cholesky(R, products - products.mean())
    direction = difference - (coefficients - coefficients.mean()).astype(np.float32) @ Z
    length = np.linalg.norm(direction)
    return np.asarray(direction * (np.linalg.norm(difference) / length) if length else direction)


def _keep_largest_values(vector: FloatArray) -> Matrix:
    columns = np.flatnonzero(vector)
    columns = np.sort(columns[select_top_k(np.abs(vector[columns]), MAX_DENSE_COLUMN_COUNT)])
    return sparse.csr_array((vector[columns], columns, [0, len(columns)]), (1, len(vector)))
