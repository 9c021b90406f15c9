"""The dedicated solver of the convex design: projected Newton steps on a growing support."""

import numpy as np

from relfeed_service.methods import linalg
from relfeed_service.methods.arrays import FloatArray, IndexArray, select_top_k
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.design.objective import DesignState, Objective

TOLERANCE = 1e-6
NEAR_OPTIMUM_GAP = 1e-2
MAX_STEPS = 100
MIN_ENTERING_COUNT = 48


def solve_design(objective: Objective, gamma: float, tolerance: float = TOLERANCE) -> DesignState:
    """Minimize v(lambda) + gamma sum(lambda) over lambda >= 0, until the duality gap is in `tolerance`."""
    design = objective.evaluate_design(np.zeros(len(objective.C)))
    for _ in range(MAX_STEPS):
        check_deadline()
        if design.compute_gap(gamma) <= tolerance or (improved := _take_step(design, gamma)) is None:
            break
        design = improved
    return design


def _take_step(design: DesignState, gamma: float) -> DesignState | None:
    """Return a design with a lower value, or None if rounding errors prevent progress.

    On the support the optimum has q = gamma. Along one weight 1 / sqrt(q) is exactly linear, so Newton's
    method is applied to that form, which converges in far fewer steps. The plain step is the safeguard.
    """
    entering = _select_entering(design, gamma)
    rows = np.concatenate([design.support, entering])
    weights = np.concatenate([design.weights, np.zeros(len(entering))])
    q, H = design.q[rows], design.compute_hessian(rows)
    descent = 2 * q * (np.sqrt(q / gamma) - 1)
    return _search_line(
        design, gamma, rows, weights, _minimize_clipped(H, H @ weights + descent), 3
    ) or _search_line(design, gamma, rows, weights, _minimize_exactly(H, H @ weights + q - gamma), 30)


def _select_entering(design: DesignState, gamma: float) -> IndexArray:
    """Return the candidates outside the support that violate the optimality condition q <= gamma most."""
    q = design.q.copy()
    q[design.support] = 0
    return select_top_k(
        q, min(int(np.count_nonzero(q > gamma)), max(MIN_ENTERING_COUNT, len(design.support)))
    )


def _minimize_clipped(H: FloatArray, b: FloatArray) -> FloatArray:
    """Approximately minimize x'Hx / 2 - b'x over x >= 0, by fixing negative components at zero."""
    x, free = np.zeros(len(b)), np.arange(len(b))
    while True:
        values = linalg.solve_cholesky(linalg.factor_cholesky(H), b)
        keep = (values > 0).nonzero()[0]
        if len(keep) == len(free):
            x[free] = values
            return x
        H, b, free = H[keep].take(keep, axis=1), b[keep], free[keep]


def _minimize_exactly(H: FloatArray, b: FloatArray) -> FloatArray:
    """Minimize x'Hx / 2 - b'x over x >= 0."""
    from scipy.optimize import nnls

    R = linalg.factor_cholesky(H, 1e-12 * float(H.diagonal().max()))
    x: FloatArray = nnls(R.T, linalg.solve_lower(R, b[:, None])[:, 0], maxiter=30 * len(b))[0]
    return x


def _search_line(
    design: DesignState,
    gamma: float,
    rows: IndexArray,
    weights: FloatArray,
    target: FloatArray,
    trial_count: int,
) -> DesignState | None:
    """Apply Armijo backtracking from `weights` towards `target`.

    Near the optimum the value changes by less than its rounding error, so there the gap decides too.
    """
    slope = float((gamma - design.q[rows]) @ (target - weights))
    for trial in range(trial_count if slope < 0 else 0):
        size = 0.5**trial
        moved = (1 - size) * weights + size * target
        candidate = DesignState(design.objective, rows[moved > 0], moved[moved > 0])
        if candidate.compute_value(gamma) < design.compute_value(gamma) + 1e-4 * size * slope:
            return candidate
        if not trial and 2 * candidate.compute_gap(gamma) < design.compute_gap(gamma) < NEAR_OPTIMUM_GAP:
            return candidate
    return None
