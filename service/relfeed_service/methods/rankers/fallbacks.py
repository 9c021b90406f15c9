"""Rankers for labels that do not suffice for the requested model."""

import numpy as np

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.methods.base import EffectiveParameters, RankerResult, TrainingData
from relfeed_service.methods.kernels import Kernel
from relfeed_service.methods.points import Points
from relfeed_service.methods.rankers.scoring import score_corpus


def keep_order(data: TrainingData, parameters: EffectiveParameters) -> RankerResult:
    has_scores = data.dataset.first_stage_scores is not None
    return RankerResult(
        np.zeros(data.dataset.item_count),
        lambda points: np.zeros(len(points)),
        fallback_reason="" if has_scores else "no query and no labels: the candidates keep their order",
        parameters=parameters,
    )


def rank_by_similarity(data: TrainingData, kernel: Kernel, parameters: EffectiveParameters) -> RankerResult:
    """Rank by mean similarity to the relevant examples or, without any, dissimilarity to the irrelevant."""
    examples, example_points = data.kernel_examples
    if not len(examples):
        return keep_order(data, parameters)
    has_relevant = bool(examples.is_relevant.any())
    members = np.flatnonzero(examples.is_relevant == has_relevant)
    basis, fractions = example_points[members], examples.compute_class_fractions(has_relevant)[members]

    def score_points(points: Points) -> FloatArray:
        if kernel.is_dot_metric:
            similarities = points.compute_products(basis, kernel.precision) @ fractions
        elif kernel.width is None:
            similarities = -kernel.compute_distances(points, basis) @ fractions
        else:  # the logarithm of the mean kernel value, which keeps distant items in order
            exponents = kernel.compute_distances(points, basis) / np.float64(kernel.width)
            minima = exponents.min(axis=1)
            similarities = np.log(np.exp(minima[:, None] - exponents) @ fractions + 1e-300) - minima
        return np.asarray(similarities if has_relevant else -similarities)

    reason = "no relevant example: ranked away from the irrelevant ones"
    if has_relevant:
        cause = "the classes have the same mean" if examples.has_both_classes else "no irrelevant example"
        reason = f"{cause}: ranked by similarity to the relevant ones"
    scores = score_corpus(data, score_points, len(basis))
    return RankerResult(scores, score_points, fallback_reason=reason, parameters=parameters)
