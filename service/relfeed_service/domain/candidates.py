"""A session's pool: some or all of a collection's items, then the session's own."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from relfeed_service.domain.collection import Collection
from relfeed_service.domain.ids import Id, compute_id_checksums
from relfeed_service.domain.item_table import ItemTable, TableChange
from relfeed_service.domain.items import NO_ROWS, ItemList
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import FloatArray, IndexArray

FIRST_OWN_SERIAL = 1 << 48
"""A session numbers its own items from here, and a collection from 0, so that both share one range."""
NO_SCORES: FloatArray = np.zeros(0)
_HEAP_BYTES_PER_ROW = 24


@dataclass(frozen=True, eq=False)
class PoolChange:
    revision: str  # random; names the pool after this change
    growth_count: int  # how many changes have added candidates
    table: TableChange | None = None
    joined_serials: IndexArray = field(default_factory=NO_ROWS.view)  # items of the collection
    removed_serials: IndexArray = field(default_factory=NO_ROWS.view)
    example_serials: IndexArray = field(default_factory=NO_ROWS.view)
    scored_serials: IndexArray = field(default_factory=NO_ROWS.view)
    scores: FloatArray = field(default_factory=NO_SCORES.view)  # one for each of `scored_serials`


@dataclass(frozen=True, eq=False)
class Pool:
    collection: Collection | None = None
    follows_collection: bool = False  # whether the collection's items belong to the pool by default
    exception_serials: IndexArray = field(default_factory=NO_ROWS.view)  # exceptions to that default
    table: ItemTable = field(default_factory=lambda: ItemTable(next_serial=FIRST_OWN_SERIAL))
    example_serials: IndexArray = field(default_factory=NO_ROWS.view)  # never ranked or asked about
    scored_serials: IndexArray = field(default_factory=NO_ROWS.view)
    scores: FloatArray = field(default_factory=NO_SCORES.view)
    revision: str = ""
    growth_count: int = 0

    @cached_property
    def collection_items(self) -> ItemList:
        """The collection's items in the pool. The session's own item hides one with the same id."""
        if self.collection is None:
            return ItemList([])
        items, own_items = self.collection.table.items, self.table.items
        rows = items.find_serial_rows(self.exception_serials)
        if not self.follows_collection:
            return items.select_rows(rows[rows >= 0])
        rows = np.concatenate([rows, items.find_rows(own_items.get_ids(np.arange(own_items.item_count)))])
        return items.drop_rows(rows[rows >= 0])

    @cached_property
    def items(self) -> ItemList:
        if not self.table.segments:
            return self.collection_items
        return (
            ItemList(self.collection_items.parts + self.table.items.parts)
            if self.collection
            else self.table.items
        )

    @cached_property
    def example_rows(self) -> IndexArray:
        rows = self.items.find_serial_rows(self.example_serials)
        return rows[rows >= 0]

    @property
    def fields(self) -> tuple[VectorField, ...]:
        return (self.collection.table if self.collection else self.table).fields

    @property
    def heap_bytes(self) -> int:
        """Not counting what the sessions on a collection share."""
        is_shared = self.collection is not None and self.items is self.collection.table.items
        return self.table.heap_bytes + (0 if is_shared else _HEAP_BYTES_PER_ROW * self.items.item_count)

    @property
    def epoch(self) -> int:
        """Grows whenever the pool gains a candidate."""
        followed = self.collection if self.follows_collection else None
        return self.growth_count + (followed.table.next_serial if followed else 0)

    @property
    def array_bytes(self) -> int:
        arrays = (self.exception_serials, self.example_serials, self.scored_serials, self.scores)
        return sum(array.nbytes for array in arrays) + self.table.removed_id_checksums.nbytes

    def build_first_stage_scores(self) -> FloatArray | None:
        """Return the score of each row, NaN for an item without one, or None if no item has one."""
        rows = self.items.find_serial_rows(self.scored_serials)
        if not (rows >= 0).any():
            return None
        scores = np.full(self.items.item_count, np.nan)
        scores[rows[rows >= 0]] = self.scores[rows >= 0]
        return scores

    def select_new_ids(self, ids: list[Id]) -> list[Id]:
        """Return the ids that the pool doesn't have, and that were not removed from it or its collection."""
        missing_ids = list(itertools.compress(ids, (self.items.find_rows(ids) < 0).tolist()))
        tables = [self.table, self.collection.table] if self.collection else [self.table]
        removed_checksums = np.concatenate([table.removed_id_checksums for table in tables])
        is_new = ~np.isin(compute_id_checksums(missing_ids), removed_checksums)
        return list(itertools.compress(missing_ids, is_new.tolist()))

    def apply_change(self, change: PoolChange) -> Pool:
        joined, removed = change.joined_serials, change.removed_serials
        if self.follows_collection:
            exceptions = np.union1d(
                np.setdiff1d(self.exception_serials, joined), removed[removed < FIRST_OWN_SERIAL]
            )
        else:
            exceptions = np.union1d(np.setdiff1d(self.exception_serials, removed), joined)
        has_score = ~np.isin(self.scored_serials, removed)
        return replace(
            self,
            exception_serials=exceptions,
            table=self.table.apply_change(change.table) if change.table else self.table,
            example_serials=np.concatenate(
                [np.setdiff1d(self.example_serials, removed), change.example_serials]
            ),
            scored_serials=np.concatenate([self.scored_serials[has_score], change.scored_serials]),
            scores=np.concatenate([self.scores[has_score], change.scores]),
            revision=change.revision,
            growth_count=change.growth_count,
        )

    def to_snapshot(self) -> PoolChange:
        """Return the change that turns an empty pool into this one."""
        exceptions = (
            (NO_ROWS, self.exception_serials)
            if self.follows_collection
            else (self.exception_serials, NO_ROWS)
        )
        return PoolChange(
            self.revision,
            self.growth_count,
            self.table.to_snapshot(),
            *exceptions,
            self.example_serials,
            self.scored_serials,
            self.scores,
        )
