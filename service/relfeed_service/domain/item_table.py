"""The items that a collection or a session owns, as a log-structured table.

A write adds one segment and marks replaced or removed rows as dead. It also absorbs small or mostly dead
segments into the new one, which bounds both the number of segments and the dead space.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from relfeed_service.domain.ids import ChecksumArray
from relfeed_service.domain.items import NO_ROWS, ItemList, Segment, SegmentRows
from relfeed_service.domain.limits import Limits
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import IndexArray

MAX_SMALL_SEGMENT_BYTES = 24 << 20
"""Segments up to this size are merged with later ones."""
NO_CHECKSUMS: ChecksumArray = np.zeros(0, np.uint32)
_MAX_DEAD_FRACTION = 0.25
_MAX_REMOVED_ID_COUNT = 1_000_000


@dataclass(frozen=True, eq=False)
class TableChange:
    fields: tuple[VectorField, ...]
    next_serial: int
    segments: tuple[Segment, ...] = ()  # added
    retired_names: tuple[str, ...] = ()  # of the segments that were merged
    dead_rows: Mapping[str, IndexArray] = field(default_factory=dict)  # by segment name
    removed_id_checksums: ChecksumArray = field(default_factory=NO_CHECKSUMS.view)

    def add_segment(self, segment: Segment) -> TableChange:
        if segment.serials is None or not len(segment.serials):
            return self
        next_serial = max(self.next_serial, int(segment.serials.max()) + 1)
        return replace(
            self, fields=self.fields or segment.metadata.fields, next_serial=next_serial, segments=(segment,)
        )


@dataclass(frozen=True, eq=False)
class ItemTable:
    fields: tuple[VectorField, ...] = ()
    next_serial: int = 0
    segments: tuple[Segment, ...] = ()
    dead_rows: Mapping[str, IndexArray] = field(default_factory=dict)  # by segment name
    # They tell a removed id from one that never existed, without keeping the id.
    removed_id_checksums: ChecksumArray = field(default_factory=NO_CHECKSUMS.view)

    @cached_property
    def items(self) -> ItemList:
        return ItemList([SegmentRows(s, _list_live_rows(s, self.get_dead_rows(s))) for s in self.segments])

    @property
    def item_count(self) -> int:
        return sum(s.metadata.row_count - len(self.get_dead_rows(s)) for s in self.segments)

    @property
    def stored_bytes(self) -> int:
        return sum(segment.metadata.stored_bytes for segment in self.segments)

    @property
    def heap_bytes(self) -> int:
        return sum(segment.heap_bytes for segment in self.segments) + self.removed_id_checksums.nbytes

    def get_dead_rows(self, segment: Segment) -> IndexArray:
        return self.dead_rows.get(segment.metadata.name, NO_ROWS)

    def check_limits(self, limits: Limits) -> None:
        """Check the live rows against the limits, taking each segment's rows as equal in size."""
        metadata = [segment.metadata for segment in self.segments]
        fractions = [1 - len(self.get_dead_rows(s)) / s.metadata.row_count for s in self.segments]
        limits.check_item_bytes(int(np.dot(fractions, [m.stored_bytes for m in metadata])))
        limits.check_nonzero_count(int(np.dot(fractions, [m.nonzero_count for m in metadata])))

    def apply_change(self, change: TableChange) -> ItemTable:
        segments = [s for s in self.segments if s.metadata.name not in change.retired_names]
        dead_rows = {name: rows for name, rows in self.dead_rows.items() if name not in change.retired_names}
        for name, rows in change.dead_rows.items():
            dead_rows[name] = np.concatenate([dead_rows.get(name, NO_ROWS), rows])
        checksums = np.concatenate([self.removed_id_checksums, change.removed_id_checksums])
        return ItemTable(
            change.fields,
            change.next_serial,
            (*segments, *change.segments),
            dead_rows,
            checksums[-_MAX_REMOVED_ID_COUNT:],
        )

    def to_snapshot(self) -> TableChange:
        """Return the change that turns an empty table into this one."""
        return TableChange(
            self.fields, self.next_serial, self.segments, (), self.dead_rows, self.removed_id_checksums
        )

    def plan_merge(self, dead_rows: IndexArray, added_count: int) -> tuple[TableChange, ItemList]:
        """Plan a write that deletes `dead_rows` of `self.items` and adds `added_count` items.

        Return the change without its new segment, and the existing items that move into that segment.
        """
        parts = self.items.select_rows(dead_rows).parts
        new_dead_rows = {p.segment.metadata.name: p.rows for p in parts if p.rows is not None}
        moved_parts, moved_count, is_tail = list[SegmentRows](), added_count, added_count > 0
        for segment in reversed(self.segments):
            metadata = segment.metadata
            dead = np.concatenate([self.get_dead_rows(segment), new_dead_rows.get(metadata.name, NO_ROWS)])
            is_tail &= (
                metadata.stored_bytes <= MAX_SMALL_SEGMENT_BYTES and metadata.row_count <= 2 * moved_count
            )
            # The layout of format 1 has one checksum for all rows, so none of them can be erased alone.
            max_dead_fraction = _MAX_DEAD_FRACTION if metadata.format1_checksum is None else 0
            if is_tail or len(dead) > max_dead_fraction * metadata.row_count:
                moved_parts.insert(0, SegmentRows(segment, _list_live_rows(segment, dead)))
                moved_count += moved_parts[0].row_count
                new_dead_rows.pop(metadata.name, None)
        retired_names = tuple(part.segment.metadata.name for part in moved_parts)
        change = TableChange(self.fields, self.next_serial, (), retired_names, new_dead_rows)
        return change, ItemList(moved_parts)


def _list_live_rows(segment: Segment, dead_rows: IndexArray) -> IndexArray | None:
    return np.delete(np.arange(segment.metadata.row_count), dead_rows) if len(dead_rows) else None
