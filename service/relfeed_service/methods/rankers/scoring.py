"""Evaluates a kernel model on every item of a corpus at a bounded cost."""

from collections.abc import Callable

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray, iterate_slices, sample_evenly, select_top_k
from relfeed_service.methods.base import TrainingData
from relfeed_service.methods.linear.stacking import fit_global_model
from relfeed_service.methods.points import Points

OPERATION_BUDGET = 1 << 26  # multiplications for the items outside the working set
MIN_EXACT_COUNT = 400
_REFERENCE_COUNT = 100
_KERNEL_VALUE_COST = 32  # of the exponential, in multiplications


def score_corpus(
    data: TrainingData,
    score_points: Callable[[Points], FloatArray],
    basis_size: int,
    pool_scores: FloatArray | None = None,
) -> FloatArray:
    """Return `score_points` of every item, for a model with `basis_size` kernel terms.

    If that exceeds OPERATION_BUDGET, the global linear model scans the corpus. Its top items and
    the working set are scored exactly, and the others by a monotone regression on the linear scores.
    """
    dataset, pool = data.dataset, data.pool
    scores = np.empty(dataset.item_count)
    scores[pool.rows] = (score_points(pool.vectors) if pool_scores is None else pool_scores)[
        : pool.item_count
    ]
    if pool.is_complete:
        return scores

    def score_rows(rows: IndexArray) -> FloatArray:
        slices = iterate_slices(len(rows), basis_size + pool.vectors.values_per_row)
        return np.concatenate([score_points(dataset.take_points(rows[part])) for part in slices])

    is_outside = np.ones(dataset.item_count, bool)
    is_outside[pool.rows] = False
    outside = np.flatnonzero(is_outside)
    # The cost is that of the dense form, so that a sparse matrix gives the same result.
    item_cost = (basis_size + _KERNEL_VALUE_COST) * (
        min(pool.vectors.column_count, 2048) + _KERNEL_VALUE_COST
    )
    exact_count = max(OPERATION_BUDGET // item_cost, MIN_EXACT_COUNT)
    if len(outside) <= exact_count:
        scores[outside] = score_rows(outside)
        return scores
    linear_scores = fit_global_model(data).score_corpus()
    top = outside[select_top_k(linear_scores[outside], exact_count)]
    reference = sample_evenly(dataset.sample_rows, _REFERENCE_COUNT)
    exact = np.union1d(top, reference[is_outside[reference]])
    scores[exact], is_outside[exact] = score_rows(exact), False
    scores[is_outside] = _interpolate_monotonically(
        linear_scores[exact], scores[exact], linear_scores[is_outside]
    )
    return scores


def _interpolate_monotonically(x: FloatArray, y: FloatArray, new_x: FloatArray) -> FloatArray:
    """Return an increasing estimate of y at `new_x`. A small slope keeps different `new_x` in order."""
    from scipy.optimize import isotonic_regression

    order = np.argsort(x)
    slope = 1e-6 * (float(np.ptp(y)) or 1.0) / (float(np.ptp(x)) or 1.0)
    estimates: FloatArray = np.interp(new_x, x[order], isotonic_regression(y[order]).x)
    return estimates + slope * new_x.astype(np.float64)
