"""Erases what a change to a record's items leaves behind: dead rows, merged segments and failed uploads.

A write registers itself in a global index before it stores anything. Its own worker cleans up after it within
seconds. If that worker dies, another finds the registration.
"""

import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from relfeed_service.domain.errors import ServiceError
from relfeed_service.domain.item_table import ItemTable
from relfeed_service.domain.items import Segment, SegmentMetadata
from relfeed_service.methods.arrays import IndexArray
from relfeed_service.storage import format1
from relfeed_service.storage.matrix_file_cache import MatrixFileCache
from relfeed_service.storage.record_index import RecordIndex
from relfeed_service.storage.record_log import LogState, read_entries
from relfeed_service.storage.schema import decode_table
from relfeed_service.storage.segments import (
    BATCH_BLOB_COUNT,
    ID_CHUNK_ROWS,
    STAGED_TTL,
    SegmentLoader,
    encode_erased_rows,
    get_chunk_prefix,
    get_erased_blob_name,
)
from relfeed_service.storage.serialization import HEADER_BYTES, decode_value, encode_value
from relfeed_service.storage.store import Store
from relfeed_service.storage.tenant_store import TenantStore

_INDEX_KEY = "cleanup"
_TAKEOVER_SECONDS = 20.0

logger = logging.getLogger(__name__)


class WriteRegistration(NamedTuple):
    record_key: str
    write_id: str  # the prefix of the names of the write's segments
    started_at: int

    @classmethod
    def from_record_key(cls, record_key: str) -> WriteRegistration:
        return cls(record_key, os.urandom(12).hex(), int(time.time()))

    @classmethod
    def from_member(cls, member: str) -> WriteRegistration:
        record_key, write_id, started_at = member.split(" ")
        return cls(record_key, write_id, int(started_at))

    @property
    def member(self) -> str:
        return f"{self.record_key} {self.write_id} {self.started_at}"


class RecordCleaner:
    def __init__(self, store: Store, loader: SegmentLoader, files: MatrixFileCache) -> None:
        self._store, self._loader, self._files = store, loader, files
        self._index, self._lock = RecordIndex(store, _INDEX_KEY), threading.Lock()
        self._finished_writes: set[WriteRegistration] = set()

    def register_write(self, write: WriteRegistration) -> None:
        self._index.add_member(write.member)

    def finish_write(self, write: WriteRegistration) -> None:
        """Note that a write makes no further attempt, whatever its outcome."""
        with self._lock:
            self._finished_writes.add(write)

    def list_due_keys(self) -> set[str]:
        """Return the records with a write that this worker finished, or that another abandoned."""
        with self._lock:
            keys = {write.record_key for write in self._finished_writes}
        writes = map(WriteRegistration.from_member, self._index.iterate_members())
        return keys | {
            write.record_key for write in writes if time.time() - write.started_at > _TAKEOVER_SECONDS
        }

    def clean_record(self, tenant: TenantStore, key: str) -> None:
        """Clean up once. On a conflict or an error the registrations stay, so a later call does the rest."""
        try:
            self._clean_record(tenant, key)
        except ServiceError as error:
            logger.warning("a clean-up is postponed: %s", error)

    def erase_matrix_files(self) -> None:
        """Remove the files of deleted segments from this host, and zero the erased rows in the others."""
        for path, header in self._files.list_files():
            with suppress(ServiceError):
                erased_rows = self._loader.read_erased_rows(header.record_key, header.segment_name)
                if erased_rows is None:
                    path.unlink(missing_ok=True)
                elif len(erased_rows) > header.erased_count:
                    self._files.erase_rows(path, erased_rows)

    def _clean_record(self, tenant: TenantStore, key: str) -> None:
        # The order matters. A write registers, stores blobs, and then appends. So a blob that is listed here,
        # whose write is not running a moment later, and that the log doesn't name after that, is garbage.
        blob_names = self._store.list_blob_names(key)
        writes = [*map(WriteRegistration.from_member, self._index.iterate_members(f"{key} "))]
        with self._lock:
            ended_writes = {write for write in self._finished_writes if write.record_key == key}
        table, log = self._read_table(tenant, key)
        live_names = {segment.metadata.name for segment in table.segments}
        ended_writes.update(write for write in writes if time.time() - write.started_at > STAGED_TTL)
        running_ids = tuple(write.write_id for write in writes if write not in ended_writes)

        garbage = [
            n for n in blob_names if n.partition("/")[0] not in live_names and not n.startswith(running_ids)
        ]
        is_clean = self._delete_garbage(garbage, log)
        for segment in table.segments:
            is_clean &= self._erase_dead_rows(key, segment.metadata, table.get_dead_rows(segment))
        if not is_clean:
            return
        if not tenant.index.remove_if_deleted(key) and log.entry_count and not running_ids:
            tenant.reserve_quota(key, table.stored_bytes + log.reserved_bytes, is_enforced=False)
        for write in ended_writes:
            self._store.remove_member(_INDEX_KEY, write.member)
        with self._lock:
            self._finished_writes -= ended_writes

    def _read_table(self, tenant: TenantStore, key: str) -> tuple[ItemTable, LogState]:
        table = ItemTable()
        if (new := read_entries(tenant, LogState(key))) is None:
            return table, LogState(key)
        if new.log.is_format1:
            return table.apply_change(format1.convert_table(new.entries, 0, Segment)), new.log
        for entry in new.entries:
            if change := decode_table(entry, Segment):
                table = table.apply_change(change)
        return table, new.log

    def _delete_garbage(self, blob_names: list[str], log: LogState) -> bool:
        if not blob_names:
            return True
        segment_names = {name.partition("/")[0] for name in blob_names}
        # An append of unknown outcome may still arrive. It requires the first blob, so it now fails.
        if not self._store.delete_blobs(log.key, [*map(get_erased_blob_name, segment_names)], log.end):
            return False
        self._store.delete_blobs(log.key, blob_names)
        for name in segment_names:
            self._files.remove_segment_files(name)
        return True

    def _erase_dead_rows(self, key: str, metadata: SegmentMetadata, dead_rows: IndexArray) -> bool:
        """Rewrite the chunks that hold dead rows, and return whether no other worker got in between."""
        erased_name = get_erased_blob_name(metadata.name)
        if not len(dead_rows) or (erased_blob := self._store.get_blobs(key, [erased_name])[0]) is None:
            return True
        pending_rows = dead_rows[len(decode_value(erased_blob).arrays["rows"]) :]
        if not len(pending_rows):
            return True
        for batch in itertools.batched(
            _group_by_chunk(metadata, pending_rows), BATCH_BLOB_COUNT, strict=False
        ):
            blobs = self._store.get_blobs(key, [name for name, _ in batch])
            swaps = {
                name: (blob[:HEADER_BYTES], erased_chunk)
                for (name, rows), blob in zip(batch, blobs, strict=True)
                if blob and (erased_chunk := _erase_chunk_rows(blob, rows)) != blob
            }
            if not self._store.swap_blobs(key, swaps):
                return False
        return self._store.swap_blobs(
            key, {erased_name: (erased_blob[:HEADER_BYTES], encode_erased_rows(dead_rows))}
        )


def _group_by_chunk(metadata: SegmentMetadata, rows: IndexArray) -> Iterator[tuple[str, list[int]]]:
    """Yield the name of each chunk that holds some of `rows`, with their indices in the chunk."""
    sorted_rows = sorted(rows.tolist())
    for field_index, step in [(None, ID_CHUNK_ROWS), *enumerate(metadata.chunk_row_counts)]:
        for chunk_index, group in itertools.groupby(sorted_rows, step.__rfloordiv__):
            yield (
                f"{get_chunk_prefix(metadata.name, field_index)}{chunk_index}",
                [row % step for row in group],
            )


def _erase_chunk_rows(blob: bytes, rows: list[int]) -> bytes:
    fields, arrays, _ = decode_value(blob)
    if "ids" in fields:
        for row in rows:
            fields["ids"][row] = None
    elif "indices" in arrays:
        row_lengths = np.diff(arrays["row_offsets"])
        is_kept = np.repeat(~np.isin(np.arange(len(row_lengths)), rows), row_lengths)
        row_lengths[rows] = 0
        arrays["values"], arrays["indices"] = arrays["values"][is_kept], arrays["indices"][is_kept]
        arrays["row_offsets"] = np.cumulative_sum(row_lengths, dtype="<i4", include_initial=True)
    elif "values" in arrays:
        arrays["values"] = arrays["values"].copy()
        arrays["values"][rows] = 0
    return encode_value(fields, arrays)
