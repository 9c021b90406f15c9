"""MPM (Lanckriet et al. 2002) and BMPM (Peng and King 2006) in the span of the labeled items.

The relevant class x and the irrelevant class y have means that differ by d, and covariances Sx and Sy.
Along a direction a they have standard deviations sx and sy. With kappa(p) = sqrt(p / (1 - p)), some
threshold gives worst-case accuracies alpha and beta if and only if

    kappa(alpha) sx + kappa(beta) sy <= a . d

The optimal trade-offs lie on the path a = ((1 - w) Sx + w Sy)^-1 d for w from 0 to 1, where
kappa(alpha) = (1 - w) sx decreases and kappa(beta) = w sy increases. So each cone program is a root in w.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from relfeed_service.methods import linalg
from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.base import RankerResult, TrainingData, WorstCase
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.kernels import Kernel, KernelExpansion
from relfeed_service.methods.points import Points
from relfeed_service.methods.rankers.fallbacks import rank_by_similarity
from relfeed_service.methods.rankers.scoring import score_corpus

DEFAULT_BETA0 = 0.5
SHRINKAGE = 0.1  # the ridge on both covariances, relative to the labeled items' mean variance
MAX_BASIS_SIZE = 400
JITTER = 100  # machine epsilons, on the diagonal of the basis's Gram matrix


def fit_mpm(data: TrainingData) -> RankerResult:
    return _fit_minimax(data, None)


def fit_bmpm(data: TrainingData) -> RankerResult:
    return _fit_minimax(data, DEFAULT_BETA0 if data.parameters.beta0 is None else data.parameters.beta0)


def _fit_minimax(data: TrainingData, beta0: float | None) -> RankerResult:
    kernel, (examples, points) = Kernel.from_data(data), data.kernel_examples
    parameters = kernel.parameters if beta0 is None else {**kernel.parameters, "beta0": beta0}
    if not examples.has_both_classes:
        return rank_by_similarity(data, kernel, parameters)
    indices = examples.sample_by_class(MAX_BASIS_SIZE)
    basis = points[indices]
    K = kernel.compute_matrix(points, basis)
    check_deadline()
    gram = K[indices]
    R = linalg.factor_cholesky(gram, JITTER * float(np.finfo(K.dtype).eps * gram.diagonal().max()))
    features = linalg.solve_lower(R, K.T).T  # in orthonormal coordinates of the span
    check_deadline()
    (x, Sx), (y, Sy) = (
        _compute_moments(features, examples.compute_class_fractions(side)) for side in (True, False)
    )
    d = x - y
    if d @ d <= 1e-12 * (x @ x + np.trace(Sx)):
        return rank_by_similarity(data, kernel, parameters)
    variance = (np.trace(Sx) + np.trace(Sy)) / 2 + d @ d / 4
    ridge = (
        SHRINKAGE * variance / min(len(d), len(d) if kernel.width else points.column_count) * np.eye(len(d))
    )
    plane = solve_hyperplane(d, Sx + ridge, Sy + ridge, beta0)
    expansion = KernelExpansion(kernel, [(basis, linalg.solve_cholesky(R, R @ plane.normal))])
    threshold = float(plane.normal @ y + plane.offset)

    def score_points(points: Points) -> FloatArray:
        return expansion.compute_values(points) - threshold

    reason = ""
    if beta0 is not None and plane.alpha == 0:
        reason = f"no hyperplane reaches beta0 = {beta0:g}: ranked by the one that comes closest"
    return RankerResult(
        score_corpus(data, score_points, len(basis)),
        score_points,
        boundary=0.0,
        worst_case=WorstCase(plane.alpha, plane.beta),
        fallback_reason=reason,
        parameters=parameters,
    )


def _compute_moments(features: FloatArray, fractions: FloatArray) -> tuple[FloatArray, FloatArray]:
    mean = fractions @ features
    deviations = (features - mean) * np.sqrt(fractions)[:, None]
    return mean, deviations.T @ deviations


@dataclass(frozen=True, eq=False)
class Hyperplane:
    """z is relevant if  normal . (z - irrelevant mean) >= offset.  normal . d is 1."""

    normal: FloatArray
    offset: float
    alpha: float
    beta: float


def solve_hyperplane(d: FloatArray, Sx: FloatArray, Sy: FloatArray, beta0: float | None) -> Hyperplane:
    """Maximize alpha subject to beta = alpha (MPM), or to beta >= `beta0` (BMPM).

    If no hyperplane reaches `beta0`, the result has the highest beta, and alpha = 0.
    """
    from scipy.optimize import brentq

    e, V = eigh(Sx, Sy, check_finite=False)  # V'SxV = diag(e) and V'SyV = I
    c = d @ V

    def evaluate_path(w: float) -> tuple[FloatArray, float, float]:
        a = c / ((1 - w) * e + w)
        return a, (1 - w) * math.sqrt((a * a) @ e), w * math.sqrt(a @ a)

    def compute_excess(w: float) -> float:
        _, kappa_x, kappa_y = evaluate_path(w)
        return kappa_y - (kappa_x if beta0 is None else math.sqrt(beta0 / (1 - beta0)))

    a, kappa_x, kappa_y = evaluate_path(
        brentq(compute_excess, 0, 1, xtol=1e-14) if compute_excess(1) > 0 else 1
    )
    a /= a @ c
    alpha, beta = (kappa**2 / (1 + kappa**2) for kappa in (kappa_x, kappa_y))
    return Hyperplane(V @ a, kappa_y * math.sqrt(a @ a), alpha, beta)
