"""The fitted constants of the local model. docs/auto.md describes the data and the objective."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.auto.kernel import KernelWeights

QUERY_LABEL_WEIGHT = 4.9  # in the mean of the relevant examples
_COMPRESSION_SCALE = 0.15
_LABEL_EXPONENT = 1.75
_MAX_RELIABILITY = 0.999
_CALIBRATION_OFFSET = -0.3
_CALIBRATION_SCORE_OFFSET = 1.4
_MISLEADING_LOG_ODDS = -5.0  # of a first stage, before any label
_MISLEADING_DISCOUNT = 1.2


class Coefficients(NamedTuple):
    """The slope of a point's score in each feature. A "mean" is that of its kernel with other points."""

    intercept: float
    query_rank: float  # the log rank by similarity to the query
    score_intercept: float  # with first-stage scores, as are the other `score_` terms
    score_rank_gain: float  # the log rank in the first stage, less that by similarity
    relevant: float  # the compressed mean with the query and the relevant labels, less `compressed_query`
    irrelevant: float  # the mean with the irrelevant labels
    residual: float  # the error of the probability from all other features, as regression predicts it
    query: float = 4.11  # the kernel with the query
    compressed_query: float = 2.12
    query_hits: float = 4.36  # the mean with the query's top hits
    score_rank: float = 0.56  # the log rank in the first stage
    score_hits: float = 10.1  # the mean with the first stage's top hits, less that with the query's
    confirmed_rank: float = 0.38  # the log rank, as relevant labels accumulate


_NARROW_COEFFICIENTS = Coefficients(
    intercept=-7.5,
    query_rank=0.26,
    score_intercept=0.17,
    score_rank_gain=0.35,
    relevant=4.92,
    irrelevant=0.0,
    residual=5.6,
)
_BROAD_COEFFICIENTS = Coefficients(
    intercept=-6.46,
    query_rank=-0.06,
    score_intercept=-1.51,
    score_rank_gain=-0.25,
    relevant=3.38,
    irrelevant=-8.86,
    residual=8.8,
)
_NARROW_KERNEL_WEIGHTS = KernelWeights(overlap=0.13, radial=0.487, cosine=0.383)
_BROAD_KERNEL_WEIGHTS = KernelWeights(overlap=0.214, radial=0.771, cosine=0.015)


def interpolate_coefficients(breadth: float) -> Coefficients:
    """`breadth` is 0 for a narrow query and 1 for a broad one."""
    pairs = zip(_NARROW_COEFFICIENTS, _BROAD_COEFFICIENTS, strict=True)
    return Coefficients._make(narrow + breadth * (broad - narrow) for narrow, broad in pairs)


def interpolate_kernel_weights(breadth: float) -> KernelWeights:
    weights = np.power(_NARROW_KERNEL_WEIGHTS, 1 - breadth) * np.power(_BROAD_KERNEL_WEIGHTS, breadth)
    return KernelWeights(*(weights / weights.sum()).tolist())


def compress_correlations(correlations: FloatArray) -> FloatArray:
    """Return a logarithm that is linear near 0, so that the points far from every example keep an order."""
    scaled = correlations / _COMPRESSION_SCALE
    return np.asarray(np.log(scaled + np.sqrt(scaled * scaled + 1)))  # several times faster than np.arcsinh


def compute_label_log_odds(grades: FloatArray, weights: FloatArray) -> FloatArray:
    """Return ln(P(label | relevant) / P(label | irrelevant)), which is 0 at the grade 0.5 and bounded."""
    return np.asarray(2 * _LABEL_EXPONENT * np.arctanh(2 * _MAX_RELIABILITY * weights * (grades - 0.5)))


def compute_label_errors(log_odds: FloatArray, label_log_odds: FloatArray) -> FloatArray:
    """Return how far each label moves its item's probability: the gradient of its log likelihood."""
    return np.asarray(expit(log_odds + label_log_odds) - expit(log_odds))


def fit_calibration_offset(
    held_out: FloatArray, label_log_odds: FloatArray, weights: FloatArray, has_scores: bool
) -> float:
    """Return the offset that turns scores into log-odds, so that each session learns its own base rate.

    It takes one Newton step from a standard normal prior, on the labeled items' `held_out` scores.
    """
    offset = _CALIBRATION_OFFSET + _CALIBRATION_SCORE_OFFSET * has_scores
    log_odds = held_out + offset
    p = expit(log_odds)
    return offset + float(compute_label_errors(log_odds, label_log_odds).sum() / (1 + weights @ (p - p * p)))


def fit_score_discount(means: FloatArray, effects: FloatArray, label_log_odds: FloatArray) -> float:
    """Return the fraction of the first stage's `effects` on the labeled items' `means` to undo.

    The labels decide between a first stage that is as good as usual, and one that is misleading.
    """
    log_odds = (
        means + _CALIBRATION_OFFSET + _CALIBRATION_SCORE_OFFSET - np.outer([0, _MISLEADING_DISCOUNT], effects)
    )
    usual, misleading = (np.logaddexp(0, log_odds + label_log_odds) - np.logaddexp(0, log_odds)).sum(axis=1)
    return _MISLEADING_DISCOUNT * float(expit(_MISLEADING_LOG_ODDS + misleading - usual))
