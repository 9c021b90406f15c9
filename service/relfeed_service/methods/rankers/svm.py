"""A soft-margin support vector machine.

It is trained here by sequential minimal optimization, because libsvm cannot be stopped at a deadline.
"""

import numpy as np

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.base import RankerResult, TrainingData
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.kernels import Kernel, KernelExpansion
from relfeed_service.methods.points import Points
from relfeed_service.methods.rankers.fallbacks import rank_by_similarity
from relfeed_service.methods.rankers.scoring import score_corpus

DEFAULT_C = 10.0
C_RANGE = (1e-9, 1e9)
TOLERANCE = 1e-5
MAX_ITERATIONS = 50_000


def fit_svm(data: TrainingData) -> RankerResult:
    kernel, (examples, points) = Kernel.from_data(data), data.kernel_examples
    unit = kernel.unit
    cost = min(max(data.parameters.svm_c or DEFAULT_C / unit, C_RANGE[0] / unit), C_RANGE[1] / unit)
    parameters = {**kernel.parameters, "svm_c": cost}
    if not examples.has_both_classes:
        return rank_by_similarity(data, kernel, parameters)
    signs = np.where(examples.is_relevant, 1.0, -1.0)
    K = kernel.compute_matrix(points, points)
    coefficients, offset, has_converged = solve_dual(K, signs, cost * unit * examples.class_weights)
    support = np.flatnonzero(coefficients)
    expansion = KernelExpansion(kernel, [(points[support], coefficients[support])])

    def score_points(points: Points) -> FloatArray:
        return expansion.compute_values(points) + offset

    reason = "" if has_converged else "the SVM solver did not converge: lower parameters.svm_c"
    scores = score_corpus(data, score_points, len(support))
    return RankerResult(scores, score_points, boundary=0.0, fallback_reason=reason, parameters=parameters)


def solve_dual(K: FloatArray, signs: FloatArray, costs: FloatArray) -> tuple[FloatArray, float, bool]:
    """Maximize  signs . a - a'Ka / 2  subject to  sum(a) = 0  and  0 <= signs_i a_i <= costs_i.

    Return a, the offset of the decision function, and whether the solver converged. Each step optimizes
    the pair that the second-order rule of Fan, Chen and Lin (2005) selects.
    """
    lower, upper = np.minimum(signs * costs, 0), np.maximum(signs * costs, 0)
    a, gradient, diagonal = np.zeros(len(K)), signs.copy(), K.diagonal().astype(np.float64)
    for _ in range(MAX_ITERATIONS):
        check_deadline()
        i = np.where(a < upper, gradient, -np.inf).argmax()
        violations = np.where(a > lower, gradient[i] - gradient, -np.inf)
        if (largest := float(violations.max())) < TOLERANCE:
            break
        curvatures = np.maximum(diagonal[i] + diagonal - 2 * K[i], 1e-12)
        j = (violations / np.sqrt(curvatures)).argmax()
        step = min(violations[j] / curvatures[j], upper[i] - a[i], a[j] - lower[j])
        a[i], a[j] = min(a[i] + step, upper[i]), max(a[j] - step, lower[j])
        gradient -= step * np.subtract(K[i], K[j], dtype=np.float64)
    return a, float(gradient[i]) - largest / 2, largest < TOLERANCE
