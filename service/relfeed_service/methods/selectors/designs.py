"""I-optimal designs: ask about the items whose answers would lower the predictive variance most."""

from relfeed_service.methods.arrays import IndexArray
from relfeed_service.methods.base import (
    Design,
    EffectiveParameters,
    Selection,
    SelectionRequest,
    TrainingData,
)
from relfeed_service.methods.design import newton, rounding, sdp
from relfeed_service.methods.design.greedy import select_greedily
from relfeed_service.methods.design.objective import DesignState, Objective
from relfeed_service.methods.parameters import MAX_SHORTLIST
from relfeed_service.methods.priors import LaplacianPrior, RidgePrior

DEFAULT_SHORTLIST = 100
GAMMA_DIVISOR = 3.0
MAX_GAMMA_STEPS = 12
MAX_REQUIRED_SUPPORT = 500  # the cost is cubic in the support, so gamma is not lowered beyond this one
MIN_RELATIVE_GAMMA = 1e-8  # below it, rounding errors exceed the gradient


def select_claprid(data: TrainingData, request: SelectionRequest) -> Selection:
    """Convex Laplacian regularized I-optimal design (Zhang et al. 2009; problems 19 and 27)."""
    return _select_convex(data, request, LaplacianPrior(data))


def select_covted(data: TrainingData, request: SelectionRequest) -> Selection:
    """Convex transductive experimental design (Yu et al. 2008; problem 11)."""
    return _select_convex(data, request, RidgePrior(data))


def select_lod(data: TrainingData, request: SelectionRequest) -> Selection:
    """Laplacian optimal design (He et al. 2007): problem 18, greedily."""
    return _select_sequential(data, request, LaplacianPrior(data))


def select_ted(data: TrainingData, request: SelectionRequest) -> Selection:
    """Sequential transductive experimental design (Yu et al. 2006): problem 9, greedily."""
    return _select_sequential(data, request, RidgePrior(data))


def _select_sequential(data: TrainingData, request: SelectionRequest, prior: RidgePrior) -> Selection:
    rows, parameters = _select_shortlist(data, request)
    if not len(rows):
        return Selection(rows)
    objective = prior.build_objective(rows, request.test_rows)
    indices = select_greedily(objective.C, min(request.count, len(rows)), 1.0, cross=objective.B)
    return Selection(rows[indices], parameters={**prior.parameters, **parameters})


def _select_convex(data: TrainingData, request: SelectionRequest, prior: RidgePrior) -> Selection:
    rows, parameters = _select_shortlist(data, request)
    if not len(rows):
        return Selection(rows)
    count = min(request.count, len(rows))
    gamma = data.parameters.gamma
    uses_sdp = data.parameters.solver == "sdp"
    if uses_sdp:
        sdp.check_size(len(rows), len(rows if request.test_rows is None else request.test_rows))
    objective = prior.build_objective(rows, request.test_rows)
    if gamma is None:
        gamma, design = _search_gamma(objective, count)
        design = sdp.solve_design(objective, gamma) if uses_sdp else design
    else:
        gamma = max(gamma, MIN_RELATIVE_GAMMA * objective.max_gamma)
        design = sdp.solve_design(objective, gamma) if uses_sdp else newton.solve_design(objective, gamma)
    weights, support = design.get_dense_weights(), len(design.support)
    indices = rounding.round_to_batch(objective, weights, count)
    reason = f"the convex design holds {support} items: greedy selection filled the batch"
    return Selection(
        rows[indices],
        Design(weights[indices], design.compute_gap(gamma), support),
        fallback_reason=reason if support < count else "",
        parameters={**prior.parameters, **parameters, "gamma": gamma},
    )


def _search_gamma(objective: Objective, count: int) -> tuple[float, DesignState]:
    """Return a gamma whose support has at least `count` items, if there is one, and its design.

    No trial is warm-started, so that a caller who sets this gamma gets exactly this design.
    """
    gamma = objective.max_gamma or 1.0
    for _ in range(MAX_GAMMA_STEPS):
        gamma /= GAMMA_DIVISOR
        design = newton.solve_design(objective, gamma)
        if len(design.support) >= min(count, MAX_REQUIRED_SUPPORT):
            break
    return gamma, design


def _select_shortlist(
    data: TrainingData, request: SelectionRequest
) -> tuple[IndexArray, EffectiveParameters]:
    """Return the top of the ranking, at least as long as the batch, or a sample if there is no ranking."""
    default_size = min(max(DEFAULT_SHORTLIST, 2 * request.count), MAX_SHORTLIST)
    size = max(data.parameters.shortlist or default_size, request.count)
    if len(data.examples) or data.dataset.first_stage_scores is not None:
        return request.candidates.select_best(request.scores, size), {"shortlist": size}
    return request.candidates.sample_rows(size), {"shortlist": size}
