"""The default selector: it divides a batch between the local model and the items outside its working set."""

from dataclasses import replace

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray, compute_probabilities, select_top_k
from relfeed_service.methods.auto.ensemble import Ensemble
from relfeed_service.methods.auto.local_model import LocalModel
from relfeed_service.methods.base import Selection, SelectionRequest, TrainingData
from relfeed_service.methods.duplicates import group_duplicates
from relfeed_service.methods.selectors.designs import select_ted

UNCERTAIN_ITEM_COUNT = 100


def select_auto(data: TrainingData, request: SelectionRequest) -> Selection:
    """Select the top of the ranking for the goal "find", and else the questions that improve it most."""
    candidates, count = request.candidates, request.count
    has_ranking = data.examples.is_relevant.any() or data.dataset.first_stage_scores is not None
    if has_ranking and data.parameters.goal == "find":
        return Selection(candidates.select_best(request.scores, count))
    model = request.result.model if isinstance(request.result.model, Ensemble) else Ensemble(data)
    if request.test_rows is not None:
        if model.local_model and (data.pool.find_indices(request.test_rows) >= 0).all():
            return _select_locally(data, model.local_model, request)
        return select_ted(data, replace(request, scores=-np.abs(model.log_odds)))
    if not model.local_model:
        if has_ranking:
            return Selection(candidates.select_best(-np.abs(model.log_odds), count))
        return Selection(candidates.sample_rows(count))
    if data.pool.is_complete or not (has_ranking and len(data.labels)):
        return _select_locally(data, model.local_model, request)
    outside = _select_uncertain_outside(data, model.log_odds, request)
    selection = _select_locally(data, model.local_model, replace(request, count=count - len(outside)))
    return replace(selection, rows=candidates.remove_duplicates(np.concatenate([selection.rows, outside])))


def _select_locally(data: TrainingData, model: LocalModel, request: SelectionRequest) -> Selection:
    pool, candidates = data.pool, request.candidates
    groups = pool.get_local("duplicates", lambda: {"firsts": group_duplicates(data.dataset, pool.rows)})
    firsts, indices = groups["firsts"], np.flatnonzero(candidates.is_open[pool.rows])
    if (firsts != np.arange(pool.item_count)).any():
        labeled = pool.find_indices(candidates.labeled_rows)
        indices = indices[~np.isin(firsts[indices], firsts[labeled[labeled >= 0]])]
        indices = np.sort(indices[np.unique(firsts[indices], return_index=True)[1]])
    if not (count := min(request.count, len(indices))):
        return Selection(indices[:0])
    test_indices = None if request.test_rows is None else pool.find_indices(request.test_rows)
    selection = model.select_questions(indices, count, test_indices)
    return replace(selection, rows=pool.rows[selection.rows])


def _select_uncertain_outside(
    data: TrainingData, log_odds: FloatArray, request: SelectionRequest
) -> IndexArray:
    """Give the items outside the working set the same fraction of the batch as of the uncertainty."""
    is_open, count = request.candidates.is_open, max(UNCERTAIN_ITEM_COUNT, request.count)
    rows = select_top_k(np.where(is_open, -np.abs(log_odds), -np.inf), count)
    rows = rows[is_open[rows]]
    probabilities, is_outside = compute_probabilities(log_odds[rows]), data.pool.find_indices(rows) < 0
    variances = probabilities * (1 - probabilities)
    return rows[is_outside][: int(request.count * variances[is_outside].sum() / (variances.sum() or 1.0))]
