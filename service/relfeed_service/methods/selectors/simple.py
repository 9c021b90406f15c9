"""Selectors that need no design."""

import numpy as np

from relfeed_service.methods.base import Selection, SelectionRequest, TrainingData


def select_top(data: TrainingData, request: SelectionRequest) -> Selection:
    return Selection(request.candidates.select_best(request.scores, request.count))


def select_near_boundary(data: TrainingData, request: SelectionRequest) -> Selection:
    """Select the items nearest to the ranker's decision boundary (Tong and Chang 2001)."""
    result = request.result
    if result.boundary is None:
        reason = "the ranker has no boundary between the classes: asked about its top hits"
        return Selection(select_top(data, request).rows, fallback_reason=reason)
    return Selection(request.candidates.select_best(-np.abs(result.scores - result.boundary), request.count))


def select_random(data: TrainingData, request: SelectionRequest) -> Selection:
    """Select the next candidates in one seeded shuffle of the items."""
    seed, keys = data.parameters.seed, np.empty(data.dataset.item_count)
    keys[data.dataset.content_order] = np.random.default_rng(seed % 2**64).random(len(keys))
    return Selection(request.candidates.select_best(keys, request.count), parameters={"seed": seed})
