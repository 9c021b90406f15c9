"""Works out what an upload adds to a session's pool."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relfeed_service.domain.candidates import FIRST_OWN_SERIAL, NO_SCORES, Pool, PoolChange
from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids, make_field_error
from relfeed_service.domain.ids import Id, IdIndex
from relfeed_service.domain.items import NO_ROWS, ItemList
from relfeed_service.domain.vectors import count_rows
from relfeed_service.methods.arrays import FloatArray, IndexArray, NamedVectors


@dataclass(frozen=True, eq=False)
class ItemBatch:
    """The items of one call. A score is NaN for an item without one."""

    vectors: NamedVectors = field(default_factory=dict)
    id_index: IdIndex | None = None  # of the vectors; without it they are numbered
    vector_scores: FloatArray = field(default_factory=NO_SCORES.view)
    member_ids: Sequence[Id] | None = None  # items of the collection, named without vectors
    member_scores: FloatArray = field(default_factory=NO_SCORES.view)
    collection_scores: FloatArray = field(default_factory=NO_SCORES.view)  # one for each collection item
    example_ids: Sequence[Id] = ()


@dataclass(frozen=True, eq=False)
class NewItems:
    """Rows of a batch that enter an item table."""

    rows: IndexArray
    id_index: IdIndex
    serials: IndexArray

    @classmethod
    def from_rows(cls, id_index: IdIndex, rows: IndexArray, serials: IndexArray) -> NewItems:
        is_complete = len(rows) == len(id_index.ids)
        return cls(
            rows, id_index if is_complete else IdIndex([id_index.ids[r] for r in rows.tolist()]), serials
        )


@dataclass(frozen=True, eq=False)
class Addition:
    change: PoolChange  # without the change to the table, which stores `new_items`
    new_items: NewItems
    first_generated_id: int | None

    @property
    def added_count(self) -> int:
        return len(self.new_items.rows) + len(self.change.joined_serials)

    @property
    def is_no_op(self) -> bool:
        return not (self.added_count or len(self.change.scores))


def generate_revision() -> str:
    return os.urandom(8).hex()


def plan_addition(pool: Pool, batch: ItemBatch, query_ids: Sequence[Id] = ()) -> Addition:
    """Leave out the items that the pool has. The vectors of the pool and its collection are loaded."""
    collection_items = pool.collection.table.items if pool.collection else ItemList([])
    if pool.collection is None and (batch.member_ids or len(batch.collection_scores)):
        raise make_field_error("vectors are missing: only the items of a collection can be given by id alone")
    id_index = batch.id_index or IdIndex(_generate_ids(pool, collection_items, count_rows(batch.vectors)))

    serials = np.full(len(id_index.ids), -1, np.intp)
    for items in (pool.items, collection_items):
        rows = np.where(serials < 0, items.find_rows(id_index.ids), -1)
        if len(changed_rows := np.flatnonzero(items.find_changed_vectors(rows, batch.vectors))):
            changed_ids = format_ids([id_index.ids[row] for row in changed_rows.tolist()])
            raise ServiceError(
                ErrorReason.REPEATED_ID,
                f"the ids {changed_ids} already exist with other vectors: use new ids",
            )
        serials[rows >= 0] = items.serials[rows[rows >= 0]]
    new_rows = np.flatnonzero(serials < 0)
    serials[new_rows] = pool.table.next_serial + np.arange(len(new_rows))

    member_ids = batch.member_ids or []
    member_serials = collection_items.serials[collection_items.require_rows(member_ids, "ids", "collection")]
    query_rows = collection_items.find_rows(query_ids)  # a query item needn't be among the members
    named_serials = np.r_[serials, member_serials, collection_items.serials[query_rows[query_rows >= 0]]]
    named_serials = np.unique(named_serials[named_serials < FIRST_OWN_SERIAL])
    joined_serials = named_serials[pool.items.find_serial_rows(named_serials) < 0]
    added_serials, given_serials = np.r_[serials[new_rows], joined_serials], np.r_[serials, member_serials]

    example_serials = NO_ROWS
    if example_ids := set(batch.example_ids):
        example_serials = given_serials[[i in example_ids for i in itertools.chain(id_index.ids, member_ids)]]
        if pool.revision:  # a candidate of an open session stays one
            example_serials = np.intersect1d(example_serials, added_serials)
    scored_serials, scores = given_serials, np.r_[batch.vector_scores, batch.member_scores]
    if len(batch.collection_scores):
        scored_serials, scores = _match_collection_scores(collection_items, batch), batch.collection_scores
    has_new_score = ~np.isnan(scores) & ~np.isin(scored_serials, pool.scored_serials)

    has_grown = len(np.setdiff1d(added_serials, example_serials, assume_unique=True)) > 0
    change = PoolChange(
        generate_revision(), pool.growth_count + has_grown, None, joined_serials, NO_ROWS, example_serials
    )
    change = replace(change, scored_serials=scored_serials[has_new_score], scores=scores[has_new_score])
    generated_ids = id_index.ids if batch.id_index is None else ()
    new_items = NewItems.from_rows(id_index, new_rows, serials[new_rows])
    return Addition(change, new_items, int(generated_ids[0]) if generated_ids else None)


def _generate_ids(pool: Pool, collection_items: ItemList, count: int) -> range:
    """Number new items by their position. If that repeats an id, continue after the largest integer id."""
    start = pool.collection_items.item_count + pool.table.next_serial - FIRST_OWN_SERIAL
    item_lists = (pool.table.items, collection_items)
    if any((items.find_rows(range(start, start + count)) >= 0).any() for items in item_lists):
        ids = (i for items in item_lists for part in items.parts for i in part.segment.get_id_index().ids)
        start = max(item_id for item_id in ids if isinstance(item_id, int)) + 1
    return range(start, start + count)


def _match_collection_scores(collection_items: ItemList, batch: ItemBatch) -> IndexArray:
    """Return the serial numbers for scores without ids, which are in the order of the items' first upload."""
    if len(batch.collection_scores) != collection_items.item_count or batch.vectors or batch.member_ids:
        raise make_field_error(
            f"there are {len(batch.collection_scores)} scores for the {collection_items.item_count} items of "
            "the collection: give one for each item, or name the scored items with ids"
        )
    return np.sort(collection_items.serials)
