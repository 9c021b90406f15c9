"""The convex design as the paper solves it: a semidefinite program, through cvxpy and SCS."""

import numpy as np

from relfeed_service.methods.deadline import check_deadline, get_remaining_seconds
from relfeed_service.methods.design.objective import DesignState, Objective
from relfeed_service.methods.parameters import MethodError

MAX_POINTS = 100  # candidates, and test points
MAX_SECONDS = 30.0
TOLERANCE = 1e-4
HINT = 'use solver="newton", which solves the same problem'


def check_size(candidate_count: int, test_count: int) -> None:
    if max(candidate_count, test_count) > MAX_POINTS:
        raise MethodError(
            f"the sdp solver takes at most {MAX_POINTS} candidates and {MAX_POINTS} test points, not "
            f"{candidate_count} and {test_count}: lower parameters.shortlist, the count or the test points, "
            f"or {HINT}"
        )


def solve_design(objective: Objective, gamma: float) -> DesignState:
    """Problem 21, in coordinates where the candidates' prior is the identity.

    With C = X'X and B = X'V:  minimize tr P + gamma sum(lambda)  over lambda >= 0
    such that  [[I + X diag(lambda) X', V], [V', P]]  is positive semidefinite.
    """
    try:
        import cvxpy as cp
    except ImportError as error:
        raise MethodError(
            f"the sdp solver needs cvxpy: install relfeed[sdp] on Python 3.14, or {HINT}"
        ) from error
    if gamma >= objective.max_gamma:
        return objective.evaluate_design(np.zeros(len(objective.C)))

    e, U = np.linalg.eigh(objective.C)
    e, U = e[e > 1e-9 * e[-1]], U[:, e > 1e-9 * e[-1]]
    # SCS needs entries near 1: weights are in units of 1 / sqrt(gamma), and each row is scaled by what
    # it would be if all weights were 1.
    unit = gamma**0.5
    shrink = 1 / np.sqrt(1 + e / unit)
    X = (shrink * np.sqrt(e / unit))[:, None] * U.T
    V = (shrink / np.sqrt(e * unit))[:, None] * (U.T @ objective.B)
    weights, P = cp.Variable(len(U), nonneg=True), cp.Variable((V.shape[1],) * 2, symmetric=True)
    cone = cp.bmat([[np.diag(shrink**2) + X @ cp.diag(weights) @ X.T, V], [V.T, P]]) >> 0
    program = cp.Problem(cp.Minimize(cp.trace(P) + cp.sum(weights)), [cone])
    check_deadline()
    seconds = max(min(MAX_SECONDS, get_remaining_seconds()), 1e-3)
    try:
        program.solve(cp.SCS, eps=1e-8, time_limit_secs=seconds)
    except cp.SolverError as error:
        raise MethodError(f"SCS failed on this design: {HINT}") from error
    check_deadline()
    solution = np.zeros(len(U)) if weights.value is None else weights.value
    design = objective.evaluate_design(np.where(solution > 1e-6 * solution.max(), solution, 0) / unit)
    if not (gap := design.compute_gap(gamma)) <= TOLERANCE:
        raise MethodError(
            f"SCS stopped at a duality gap of {gap:.1e}, above {TOLERANCE:.0e} (it may take "
            f"{MAX_SECONDS:.0f} s): lower parameters.shortlist, or {HINT}"
        )
    return design
