"""Estimates, before any label, whether a query is narrow (a few relevant items) or broad (a whole class)."""

import math
from typing import NamedTuple

import numpy as np

from relfeed_service.methods.arrays import FloatArray, select_top_k
from relfeed_service.methods.auto.geometry import compare_to_top_hits, normalize_rows

PROFILE_HIT_COUNT = 20
PROFILE_LENGTH = 200


class Cues(NamedTuple):
    """Statistics of a pool around its query. None depends on the vectors' scale."""

    contrast: float  # ln of the top hits' distance to their 10 nearest items over that to all items
    peak: float  # ln of how fast that distance grows over the first 30 items, against the next 170
    query_offset: float  # ln of the query's squared distance from its top hits' mean over their variance
    pool_size: float  # ln(item count / 1,000)


# A logistic regression of whether relevance is a class label, and not a judgment of a search query.
BREADTH_INTERCEPT = -2.3
BREADTH_SLOPES = Cues(contrast=-3.6, peak=-3.6, query_offset=-1.0, pool_size=0.3)
# The same kind, with each query weighted by what the wrong kind of questions costs it.
SEPARATION_INTERCEPT = -11.0
SEPARATION_SLOPES = Cues(contrast=-15.0, peak=0.0, query_offset=-3.5, pool_size=0.0)
SEPARATION_SCORE_OFFSET = -4.0


def compute_cues(items: FloatArray, similarities: FloatArray, query: FloatArray | None) -> Cues:
    """The top hits are the `items` with the highest `similarities`."""
    directions = normalize_rows(items - items.mean(axis=0))
    hits = directions[select_top_k(similarities, PROFILE_HIT_COUNT)]
    profile = np.sort(np.maximum(1 - hits @ directions.T, 0)).mean(axis=0)[min(1, len(items) - 1) :]
    if len(profile) < PROFILE_LENGTH:
        profile = np.interp(
            np.linspace(0, len(profile) - 1, PROFILE_LENGTH), np.arange(len(profile)), profile
        )
    first, second, third = profile[:3].mean(), profile[15:30].mean(), profile[100:PROFILE_LENGTH].mean()
    offset = 1.0 if query is None else compare_to_top_hits(items, similarities, query)[1]
    return Cues(
        contrast=_clip_logarithm(profile[:10].mean() / (profile.mean() + 1e-6) + 0.03, -2, 0),
        peak=_clip_logarithm((second - first + 1e-3) / (third - second + 1e-3), -1.5, 1.5),
        query_offset=_clip_logarithm(offset, -1, 1),
        pool_size=_clip_logarithm(len(items) / 1000, -2, 0.5),
    )


def estimate_breadth(cues: Cues) -> float:
    """Return the probability that the query is broad."""
    return 1 / (1 + math.exp(-BREADTH_INTERCEPT - math.sumprod(BREADTH_SLOPES, cues)))


def estimate_separation(cues: Cues, has_scores: bool) -> float:
    """Return the log-odds that the top hits are so distinct a cluster that they are not worth a question."""
    intercept = SEPARATION_INTERCEPT + SEPARATION_SCORE_OFFSET * has_scores
    return intercept + math.sumprod(SEPARATION_SLOPES, cues)


def _clip_logarithm(value: float, minimum: float, maximum: float) -> float:
    return min(max(math.log(max(value, 1e-9)), minimum), maximum)
