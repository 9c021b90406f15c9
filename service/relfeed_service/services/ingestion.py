"""Validates a stream of items and holds it on this host, so that the store sees only valid uploads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relfeed_service.domain.additions import ItemBatch
from relfeed_service.domain.candidates import NO_SCORES
from relfeed_service.domain.errors import format_ids, make_field_error
from relfeed_service.domain.ids import Id, IdIndex, compute_id_checksums
from relfeed_service.domain.limits import Limits
from relfeed_service.domain.vectors import (
    VectorField,
    check_vector_limits,
    compute_row_checksums,
    count_matrix_bytes,
    count_nonzeros,
    count_rows,
    describe_vectors,
    require_equal_row_counts,
    require_finite,
    require_matching_fields,
)
from relfeed_service.methods.arrays import FloatArray, NamedVectors
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.storage.spool import VectorSpool


@dataclass(frozen=True, eq=False)
class ItemMessage:
    ids: list[Id] | None
    vectors: NamedVectors | None  # without them, the ids name items of a collection
    scores: FloatArray
    examples_only: bool = False


class _MessageBoundary(NamedTuple):
    ids: list[Id] | None
    examples_only: bool
    row_count: int
    dtype: str


class Upload:
    """The items of one call."""

    def __init__(self, spool: VectorSpool, limits: Limits, declared_item_count: int = 0) -> None:
        limits.check_item_count(declared_item_count)
        self.spool, self._limits, self._declared_item_count = spool, limits, declared_item_count
        self.checksum = 0  # a sum over the items, so neither their order nor the message boundaries matter
        self._fields: tuple[VectorField, ...] = ()
        self._row_count = self._id_bytes = self._vector_bytes = self._nonzero_count = 0
        self._ids, self._example_ids = list[Id](), list[Id]()
        self._member_ids: list[Id] | None = None
        self._vector_scores = [NO_SCORES]
        self._member_scores = [NO_SCORES]
        self._collection_scores = [NO_SCORES]
        self._boundaries: list[_MessageBoundary] = []

    def add_message(self, message: ItemMessage) -> None:
        check_deadline()
        ids, vectors, scores = message.ids or [], message.vectors or {}, message.scores
        row_count, dtype = count_rows(vectors), next((m.dtype.str for m in vectors.values()), "<f4")
        self._boundaries.append(_MessageBoundary(message.ids, message.examples_only, row_count, dtype))
        self._check_ids(ids)
        if message.examples_only:
            if row_count and not ids:
                raise make_field_error("ids: examples need ids, so that they can be labeled")
            self._example_ids += ids
        names: Sequence[Id] = ids
        if message.vectors is None and message.ids is not None:
            self._member_ids = self._member_ids or []
            self._member_ids += ids
            self._limits.check_item_count(len(self._member_ids))
            target_scores = self._member_scores
        elif row_count or ids:
            names = ids or range(self._row_count, self._row_count + row_count)
            self._add_vectors(vectors, ids, names)
            target_scores = self._vector_scores
        else:
            first_index = sum(map(len, self._collection_scores))
            names, target_scores = range(first_index, first_index + len(scores)), self._collection_scores
            self._limits.check_item_count(first_index + len(scores))
        if names:
            _check_scores(scores, names)
            target_scores.append(scores if len(scores) else np.full(len(names), np.nan))
            checksums = compute_id_checksums(names) + np.uint32(message.examples_only)
            if len(scores):
                checksums = compute_row_checksums({"": scores[:, None]}, checksums)
            self.checksum += int(compute_row_checksums(vectors, checksums).sum())

    def finish_batch(self, expected_fields: Sequence[VectorField]) -> ItemBatch:
        """Return the items once the stream has ended. They must match `expected_fields`, if there are any."""
        if expected_fields and self._row_count:
            require_matching_fields(self._fields, expected_fields, "vectors", allow_subset=False)
            dense_columns = sum(field.column_count for field in expected_fields if not field.is_sparse)
            self._limits.check_item_bytes(4 * dense_columns * self._row_count)
            for field in expected_fields:
                self.spool.matrices[field.name].convert_rows(field.is_sparse)
        id_index = IdIndex(self._ids)
        (IdIndex(self._ids + self._member_ids) if self._member_ids else id_index).require_unique()
        return ItemBatch(
            self.spool.get_vectors(),
            id_index if self._ids else None,
            np.concatenate(self._vector_scores),
            self._member_ids,
            np.concatenate(self._member_scores),
            np.concatenate(self._collection_scores),
            self._example_ids,
        )

    def iterate_format1_messages(self) -> Iterator[tuple[list[Id] | None, bool, bytes]]:
        """Yield the messages as format 1 computed their checksum."""
        matrix, start = self.spool.get_vectors().get(""), 0
        for ids, examples_only, row_count, dtype in self._boundaries:
            rows = matrix[start : start + row_count] if isinstance(matrix, np.ndarray) else NO_SCORES
            yield ids, examples_only, rows.astype(dtype).tobytes()
            start += row_count

    def _check_ids(self, ids: list[Id]) -> None:
        sizes = [
            len(item_id.encode()) if isinstance(item_id, str) else item_id.bit_length() // 8
            for item_id in ids
        ]
        if (max_size := max(sizes, default=0)) > self._limits.max_id_bytes:
            self._limits.check_id_bytes(max_size, format_ids([ids[sizes.index(max_size)]]))
        self._id_bytes += sum(sizes)
        self._limits.check_item_bytes(self._id_bytes)

    def _add_vectors(self, vectors: NamedVectors, ids: list[Id], names: Sequence[Id]) -> None:
        row_count, fields = count_rows(vectors), describe_vectors(vectors)
        check_vector_limits(vectors, "vectors", self._limits)
        require_equal_row_counts(vectors, "vectors")
        if ids and len(ids) != row_count:
            raise make_field_error(f"there are {len(ids)} ids for {row_count} vectors")
        if self._row_count:
            if bool(ids) != bool(self._ids):
                raise make_field_error("ids: give them in every message of the stream, or in none")
            require_matching_fields(fields, self._fields, "vectors", allow_subset=False)
            if [f.is_sparse for f in fields] != [f.is_sparse for f in self._fields]:
                raise make_field_error("vectors: make them sparse in every message of the stream, or in none")
        self._fields, self._row_count = fields, self._row_count + row_count
        self._nonzero_count += count_nonzeros(vectors)
        self._vector_bytes += sum(map(count_matrix_bytes, vectors.values()))
        # The declared count lets the first message show that the dense vectors will exceed the limit.
        expected_count = max(self._row_count, 0 if self._member_ids else self._declared_item_count)
        dense_row_bytes = sum(f.column_count * np.dtype(f.dtype).itemsize for f in fields if not f.is_sparse)
        self._limits.check_item_count(self._row_count)
        self._limits.check_nonzero_count(self._nonzero_count)
        self._limits.check_item_bytes(
            max(expected_count * dense_row_bytes, self._vector_bytes) + self._id_bytes
        )
        require_finite(vectors, "vectors", names, "items with the ids")
        self.spool.append_vectors(vectors)
        self._ids += ids


def _check_scores(scores: FloatArray, names: Sequence[Id]) -> None:
    if len(scores) not in (0, len(names)):
        detail = f": the item {format_ids([names[len(scores)]])} has none" if len(scores) < len(names) else ""
        raise make_field_error(f"there are {len(scores)} scores for {len(names)} items{detail}")
    if invalid_indices := np.flatnonzero(~np.isfinite(scores)).tolist():
        invalid_names = format_ids([names[index] for index in invalid_indices])
        raise make_field_error(f"scores: NaN or infinity for the items with the ids {invalid_names}")
