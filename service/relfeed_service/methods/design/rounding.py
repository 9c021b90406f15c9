"""From convex weights to a batch: the discrete design (18), improved by exchanges."""

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.design.greedy import select_greedily
from relfeed_service.methods.design.objective import DesignState, Objective

MAX_EXCHANGES = 20
EXCHANGE_BUDGET = 1000  # exchanges times the batch size, since each one costs more in a large batch


def round_to_batch(objective: Objective, weights: FloatArray, count: int) -> IndexArray:
    """Return `count` candidates, by descending weight, that leave no more variance than the greedy batch.

    The exchanges start from the paper's batch, the largest weights. The greedy batch completes it if the
    support is too small, and is the second starting point if the first ends with a higher variance.
    """
    selected = select_greedily(objective.C, count, 1.0, cross=objective.B)
    greedy_ranks = np.full(len(weights), count)
    greedy_ranks[selected] = np.arange(count)
    order = np.lexsort((greedy_ranks, -weights))
    design = _apply_exchanges(_observe_rows(objective, order[:count]))
    greedy_design = _observe_rows(objective, selected)
    if design.variance > greedy_design.variance:
        design = _apply_exchanges(greedy_design)
    is_selected = np.zeros(len(weights), bool)
    is_selected[design.support] = True
    return order[is_selected[order]]


def _observe_rows(objective: Objective, rows: IndexArray) -> DesignState:
    return DesignState(objective, rows, np.ones(len(rows)))


def _apply_exchanges(design: DesignState) -> DesignState:
    """Apply Fedorov's method: swap a member for the best non-member while the variance decreases."""
    for _ in range(min(MAX_EXCHANGES, EXCHANGE_BUDGET // len(design.support))):
        check_deadline()
        gains = _compute_swap_gains(design)
        leaving, entering = divmod(int(gains.argmax()), gains.shape[1])
        if gains[leaving, entering] <= 1e-9 * abs(design.variance):
            break
        rows = design.support.copy()
        rows[leaving] = entering
        swapped = _observe_rows(design.objective, rows)
        if swapped.variance >= design.variance:
            break
        design = swapped
    return design


def _compute_swap_gains(design: DesignState) -> FloatArray:
    """Return the decrease in variance if candidate i replaces member a, for every a and i.

    Without a, S gains z z' / M_aa, where z is row a of Z. Then i lowers the variance by q_i / (1 + S_ii).
    """
    M, Z = design.M, design.Z
    pivots = np.maximum(M.diagonal(), 1e-100)[:, None]
    losses = np.einsum("ab,ab->a", M @ design.G_AA, M)[:, None] / pivots
    shifts = Z / pivots
    q = design.q + shifts * (Z * losses - 2 * M @ (2 * design.Y + design.G_A))
    variances = np.maximum(design.objective.C.diagonal() - np.einsum("ai,ai->i", Z, design.C_A), 0)
    gains: FloatArray = q / (1 + variances + shifts * Z) - losses
    gains[:, design.support] = -np.inf
    return gains
