"""Rocchio's query point movement."""

import numpy as np

from relfeed_service.methods.base import RankerResult, TrainingData
from relfeed_service.methods.points import LinearFunction
from relfeed_service.methods.rankers.fallbacks import keep_order

DEFAULT_PUSH = 0.5


def fit_rocchio(data: TrainingData) -> RankerResult:
    """Rank by similarity, under the metric, to  relevant mean + push (relevant mean - irrelevant mean).

    `push` is reduced in proportion while the irrelevant examples have a total weight below 1.
    """
    examples, push = data.examples, DEFAULT_PUSH if data.parameters.push is None else data.parameters.push
    parameters, reason = {"push": push}, ""
    if not len(examples):
        return keep_order(data, parameters)
    positive, negative = examples.compute_class_fractions(True), examples.compute_class_fractions(False)
    if positive.any():
        push *= min(float(examples.weights[~examples.is_relevant].sum()), 1.0)
        # The similarity is divided by 1 + push, so that no value of `push` overflows.
        coefficients, scale = positive - push / (1 + push) * negative, 1 / (1 + push)
    else:
        coefficients = -negative
        scale = -1.0
        reason = "no relevant example: ranked away from the irrelevant mean"
    directions = data.example_points.sum_rows(coefficients)
    curvature = -0.5 * scale if data.dataset.metric == "euclidean" else 0.0
    function = LinearFunction(directions, (curvature,) * len(directions))
    scores = data.dataset.evaluate_function(function).astype(np.float64)
    return RankerResult(scores, function.compute_values, fallback_reason=reason, parameters=parameters)
