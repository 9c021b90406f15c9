"""Ridge regression with a precision for each label, and its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray, Matrix, compute_gram
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.linalg import factor_cholesky, invert_cholesky

MAX_DIRECT_COUNT = 128  # more examples are solved by conjugate gradients
VARIANCE_SAMPLE_SIZE = 64
TOLERANCE = 3e-4
MAX_ITERATIONS = 300
BASE_RATE = 0.001  # the prior mean, so that irrelevant labels alone also have an effect
_MIN_WEIGHT = 1e-6


class CenteredMatrix:
    """The rows of X minus `center`, over the root of `variance`. A sparse X is centered implicitly."""

    def __init__(self, X: Matrix, center: FloatArray, variance: float) -> None:
        if isinstance(X, np.ndarray):
            X, center = X - center, np.zeros_like(center)
        self._X, self._transposed, self._center, self._variance = X, X.T, center, variance

    def compute_gram(self, indices: IndexArray) -> FloatArray:
        X, center = self._X[indices], self._center
        shifts = X @ center - center @ center / 2
        return np.asarray(compute_gram(X) - shifts - shifts[:, None]) / self._variance

    def compute_direction(self, dual: FloatArray) -> FloatArray:
        """Return the w for which w . (x - center) is the prediction of these dual coefficients."""
        coefficients = (dual / self._variance).astype(np.float32)
        direction: FloatArray = self._transposed @ coefficients
        direction -= coefficients.sum() * self._center
        return direction

    def compute_predictions(self, direction: FloatArray) -> FloatArray:
        return np.asarray(self._X @ direction - self._center @ direction, np.float64)


class RidgeSolution(NamedTuple):
    dual: FloatArray
    direction: FloatArray
    held_out: FloatArray  # each example's prediction from all the others


def solve_ridge(
    matrix: CenteredMatrix, examples: Labels, noises: tuple[float, float], initial_dual: FloatArray
) -> RidgeSolution:
    """`noises` are the variances of a relevant and of an irrelevant label.

    `initial_dual` affects the result only within TOLERANCE. Past MAX_DIRECT_COUNT examples, a sample
    estimates the leave-one-out variances.
    """
    relevant_precisions = examples.grades / noises[0]
    precisions = relevant_precisions + (1 - examples.grades) / noises[1]
    targets = relevant_precisions / precisions - BASE_RATE
    precisions *= np.maximum(examples.weights, _MIN_WEIGHT)
    scales = np.sqrt(precisions)
    if len(examples) <= MAX_DIRECT_COUNT:
        inverse, variances = _invert_system(matrix, np.arange(len(examples)), scales)
        dual = scales * (inverse @ (scales * targets))
        direction = matrix.compute_direction(dual)
        predictions = matrix.compute_predictions(direction)
    else:
        indices = examples.sample_by_class(VARIANCE_SAMPLE_SIZE)
        classes = examples.is_relevant.astype(np.intp)
        sample_counts = np.maximum(np.bincount(classes[indices], minlength=2), 1)
        sample_scales = scales * np.sqrt(np.bincount(classes, minlength=2) / sample_counts)[classes]
        sample_variances = _invert_system(matrix, indices, sample_scales[indices])[1]
        variances = (np.bincount(classes[indices], sample_variances, 2) / sample_counts)[classes]
        variances[indices] = sample_variances
        dual, direction, predictions = _solve_iteratively(matrix, targets, precisions, initial_dual)
    return RidgeSolution(dual, direction, predictions - variances * dual)


def _invert_system(
    matrix: CenteredMatrix, indices: IndexArray, scales: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return (I + S K S)^-1 for S = diag(scales), and each example's variance given the others."""
    inverse = invert_cholesky(factor_cholesky(matrix.compute_gram(indices) * scales * scales[:, None], 1.0))
    return inverse, (1 / inverse.diagonal() - 1) / scales**2


def _solve_iteratively(
    matrix: CenteredMatrix, targets: FloatArray, precisions: FloatArray, dual: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Solve (K + 1 / precisions) dual = targets by conjugate gradients, preconditioned as if K were I.

    Return the dual, its direction and its predictions. Updating all three saves passes over X.
    """
    direction = matrix.compute_direction(dual)
    predictions = matrix.compute_predictions(direction)
    step, previous_norm, max_error = np.zeros(len(dual)), np.inf, TOLERANCE**2 * (precisions @ targets**2)
    for _ in range(MAX_ITERATIONS):
        check_deadline()
        residuals = targets - predictions - dual / precisions
        if precisions @ residuals**2 <= max_error:
            break
        preconditioned = residuals * precisions / (1 + precisions)
        norm = residuals @ preconditioned
        step, previous_norm = preconditioned + norm / previous_norm * step, norm
        step_direction = matrix.compute_direction(step)
        step_predictions = matrix.compute_predictions(step_direction)
        length = float(norm / (step @ (step_predictions + step / precisions)))
        dual = dual + length * step
        direction += length * step_direction
        predictions += length * step_predictions
    return dual, direction, predictions
