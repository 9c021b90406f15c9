"""Items in memory: immutable segments, and lists of rows drawn from them.

Each item has a serial number. It stays the same when the item's vectors are replaced, and is never reused.
Logs refer to items by serial number, so erasing an item from its segment erases its id everywhere.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.domain.ids import Id, IdIndex, compute_id_checksums, swap_id_type
from relfeed_service.domain.vectors import VectorField, compute_row_checksums, find_changed_rows
from relfeed_service.methods.arrays import BoolArray, IndexArray, Matrix, NamedVectors
from relfeed_service.methods.corpus import Block, Corpus, Part
from relfeed_service.methods.deadline import check_deadline

NO_ROWS: IndexArray = np.zeros(0, np.intp)
SLICE_ROWS = 1024
"""Bounds the temporary arrays of a pass over many items."""


@dataclass(frozen=True)
class SegmentMetadata:
    """What a log entry says about a segment."""

    name: str
    row_count: int
    fields: tuple[VectorField, ...]
    stored_bytes: int = 0
    nonzero_count: int = 0  # of the sparse fields
    chunk_row_counts: tuple[int, ...] = ()  # for each field, the rows in one blob
    format1_checksum: int | None = None  # set for a segment that is still in the layout of format 1
    format1_first_serial: int = 0


@dataclass(eq=False)
class Segment:
    """The items of one write. The storage layer fills in the ids and the vectors when a call needs them."""

    metadata: SegmentMetadata
    id_index: IdIndex | None = None
    serials: IndexArray | None = None
    block: Block | None = None
    heap_bytes: int = 0  # of the loaded ids and vectors, without memory maps

    def get_id_index(self) -> IdIndex:
        assert self.id_index is not None, "the ids of the segment are not loaded"
        return self.id_index

    def get_block(self) -> Block:
        assert self.block is not None, "the vectors of the segment are not loaded"
        return self.block


class SegmentRows(NamedTuple):
    segment: Segment
    rows: IndexArray | None = None  # ascending; None is all

    @property
    def row_count(self) -> int:
        return self.segment.metadata.row_count if self.rows is None else len(self.rows)

    @property
    def serials(self) -> IndexArray:
        assert self.segment.serials is not None, "the ids of the segment are not loaded"
        return self.segment.serials if self.rows is None else self.segment.serials[self.rows]

    def to_segment_rows(self, indices: IndexArray) -> IndexArray:
        return indices if self.rows is None else self.rows[indices]


class ItemList:
    """Rows of segments, concatenated. A row of the list is an index in that order."""

    def __init__(self, parts: Sequence[SegmentRows]) -> None:
        self.parts = [part for part in parts if part.row_count]
        self._starts = [0, *itertools.accumulate(part.row_count for part in self.parts)]
        self.item_count = self._starts[-1]

    @cached_property
    def serials(self) -> IndexArray:
        serials = [part.serials for part in self.parts]
        return serials[0] if len(serials) == 1 else np.concatenate([NO_ROWS, *serials])

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus([Part(part.segment.get_block(), part.rows) for part in self.parts])

    @cached_property
    def checksum(self) -> int:
        """A checksum of the ids and vectors that doesn't depend on their order."""
        return sum(
            int(compute_row_checksums(vectors, compute_id_checksums(self.get_ids(rows))).sum())
            for rows, vectors in self.iterate_slices()
        )

    @cached_property
    def _serial_order(self) -> IndexArray | None:
        is_ascending = bool((self.serials[1:] > self.serials[:-1]).all())
        return None if is_ascending else np.argsort(self.serials, kind="stable")

    def find_rows(self, ids: Sequence[Id]) -> IndexArray:
        """Return the row of each id, or -1."""
        rows = np.full(len(ids), -1, np.intp)
        for start, part in zip(self._starts, self.parts, strict=False):
            indices = part.segment.get_id_index().find_rows(ids)
            if part.rows is not None:
                indices = find_indices(part.rows, indices)
            np.add(indices, start, out=rows, where=indices >= 0)
        return rows

    def require_rows(self, ids: Sequence[Id], field: str, owner: str = "session") -> IndexArray:
        """Return the row of each id, or raise UNKNOWN_ID that names `field`."""
        rows = self.find_rows(ids)
        if not len(rows) or rows.min() >= 0:
            return rows
        missing_ids = [ids[index] for index in np.flatnonzero(rows < 0).tolist()]
        message = f"{field}: the {owner} has no items with the ids {format_ids(missing_ids)}"
        if self.find_rows([other_id := swap_id_type(missing_ids[0])])[0] >= 0:
            kinds = ("integer", "string") if isinstance(other_id, int) else ("string", "integer")
            message += (
                f". It has the {kinds[0]} id {format_ids([other_id])}, which differs in type from the "
                f"{kinds[1]} {format_ids(missing_ids[:1])}: convert the ids"
            )
        raise ServiceError(ErrorReason.UNKNOWN_ID, message)

    def find_serial_rows(self, serials: IndexArray) -> IndexArray:
        """Return the row of each serial number, or -1."""
        return find_indices(self.serials, serials, self._serial_order) if len(serials) else NO_ROWS

    def get_ids(self, rows: IndexArray) -> list[Id]:
        if len(self.parts) == 1:
            ids = self.parts[0].segment.get_id_index().ids
            return [ids[row] for row in self.parts[0].to_segment_rows(rows).tolist()]
        result = np.empty(len(rows), object)
        for indices, segment, segment_rows in self._group_by_segment(rows):
            ids = segment.get_id_index().ids
            result[indices] = np.fromiter((ids[row] for row in segment_rows.tolist()), object)
        return list(result)

    def get_serial_ids(self, serials: IndexArray) -> list[Id]:
        return self.get_ids(self.find_serial_rows(serials))

    def select_rows(self, rows: IndexArray) -> ItemList:
        """Return the list of these distinct rows, in ascending order."""
        groups = self._group_by_segment(np.sort(rows))
        return ItemList([SegmentRows(segment, segment_rows) for _, segment, segment_rows in groups])

    def drop_rows(self, rows: IndexArray) -> ItemList:
        return self.select_rows(np.delete(np.arange(self.item_count), rows)) if len(rows) else self

    def iterate_slices(self) -> Iterator[tuple[IndexArray, dict[str, Matrix]]]:
        """Yield consecutive rows with their vectors. A slice lies in one segment."""
        for start, part in zip(self._starts, self.parts, strict=False):
            vectors = part.segment.get_block().vectors
            for offset in range(0, part.row_count, SLICE_ROWS):
                check_deadline()
                indices = np.arange(offset, min(offset + SLICE_ROWS, part.row_count))
                yield start + indices, take_rows(vectors, part.to_segment_rows(indices))

    def find_changed_vectors(self, rows: IndexArray, vectors: NamedVectors) -> BoolArray:
        """Return whether each row of `vectors` differs from the item at `rows`; False where that is -1."""
        is_changed, existing = np.zeros(len(rows), bool), np.flatnonzero(rows >= 0)
        for start in range(0, len(existing), SLICE_ROWS):
            check_deadline()
            batch = existing[start : start + SLICE_ROWS]
            for indices, segment, segment_rows in self._group_by_segment(rows[batch]):
                stored_vectors = take_rows(segment.get_block().vectors, segment_rows)
                is_changed[batch[indices]] = find_changed_rows(
                    take_rows(vectors, batch[indices]), stored_vectors
                )
        return is_changed

    def _group_by_segment(self, rows: IndexArray) -> Iterator[tuple[IndexArray, Segment, IndexArray]]:
        """Yield indices into `rows`, the segment that those rows lie in, and their rows there."""
        part_indices = np.searchsorted(self._starts, rows, side="right") - 1
        for part_index in np.flatnonzero(np.bincount(part_indices)).tolist():
            indices, part = np.flatnonzero(part_indices == part_index), self.parts[part_index]
            yield indices, part.segment, part.to_segment_rows(rows[indices] - self._starts[part_index])


def take_rows(vectors: NamedVectors, rows: IndexArray | slice) -> dict[str, Matrix]:
    return {name: matrix[rows] for name, matrix in vectors.items()}


def find_indices(values: IndexArray, requested: IndexArray, order: IndexArray | None = None) -> IndexArray:
    """Return the index of each requested value, or -1. `values` ascend, or `order` sorts them."""
    if not len(values):
        return np.full(len(requested), -1, np.intp)
    indices = np.minimum(values.searchsorted(requested, sorter=order), len(values) - 1)
    if order is not None:
        indices = order[indices]
    return np.where(values[indices] == requested, indices, -1)
