"""Decides which of an engine's hits join the pool.

Each addition makes the server build a new model, so the pool grows in a few large steps: only when
much of a neighborhood is missing, and then by all that is missing.
"""

import itertools
from collections.abc import Iterable, Sequence

from relfeed._conversion import Id

ANCHOR_COUNT = 8  # the latest relevant items, whose neighbors are looked up

_MIN_ANCHOR_DEPTH = 100
_MIN_UNJUDGED_COUNT = 100
_HITS_PER_RELEVANT_ITEM = 5
_REMAINING_PER_RELEVANT_ITEM = 15  # for rankers that don't estimate how many relevant items remain
_MAX_MISSING_FRACTION = 0.2  # of the nearer half of a neighborhood
_MIN_CAPACITY_FRACTION = 0.05  # of the maximum pool size


def has_capacity(unjudged_count: int, max_pool_size: int) -> bool:
    return max_pool_size - unjudged_count >= _MIN_CAPACITY_FRACTION * max_pool_size


def compute_search_depths(
    initial_pool_size: int, max_pool_size: int, relevant_count: int, remaining_estimate: float | None
) -> tuple[int, int]:
    """Return how many neighbors to look up for the refined query and for each anchor."""
    if remaining_estimate is None:
        remaining_estimate = _REMAINING_PER_RELEVANT_ITEM * relevant_count
    depth = round(_HITS_PER_RELEVANT_ITEM * (relevant_count + remaining_estimate))
    depth = min(max(initial_pool_size, depth), max_pool_size)
    return depth, max(depth // 3, _MIN_ANCHOR_DEPTH)


def should_expand(hit_lists: Sequence[Sequence[Id]], missing_ids: set[Id], unjudged_count: int) -> bool:
    """Return whether the pool is nearly exhausted, or lacks much of the nearer half of a list."""
    nearer_halves = [hits[: len(hits) // 2] for hits in hit_lists]
    return unjudged_count < _MIN_UNJUDGED_COUNT or any(
        len(missing_ids.intersection(hits)) > _MAX_MISSING_FRACTION * len(hits) for hits in nearer_halves
    )


def interleave_unique(hit_lists: Iterable[Sequence[Id]]) -> list[Id]:
    """Return each list's first id, then each one's second, and so on, without duplicates."""
    merged = itertools.chain.from_iterable(itertools.zip_longest(*hit_lists))
    return [item_id for item_id in dict.fromkeys(merged) if item_id is not None]
