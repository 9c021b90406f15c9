"""Reading and appending the log of a session or a collection.

An append is conditional on the end of the log, which is all that orders concurrent writers. Once the later
entries outweigh the first, a write replaces the log with one entry that holds the whole state.
"""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage.segments import MissingBlobError, StagedSegment
from relfeed_service.storage.serialization import StoredValue, decode_value, encode_value
from relfeed_service.storage.store import ENTRY_ID_BYTES, LOG_START, LogPosition, LogTail
from relfeed_service.storage.tenant_store import TenantStore

_MIN_COMPACTION_BYTES = 8 << 10
_MAX_ENTRY_COUNT = 500
_MAX_LOAD_RETRIES = 3
_MIN_RESERVATION_STEP = 2 << 10


@dataclass(frozen=True)
class LogState:
    """What a worker knows about a log, up to `end`."""

    key: str
    end: LogPosition = LOG_START
    entry_count: int = 0
    first_entry_bytes: int = 0
    byte_count: int = 0
    reserved_bytes: int = 0  # charged to the quota. It grows in steps, so that few appends update the index
    is_format1: bool = False
    expires_at: float | None = None

    def needs_snapshot(self, max_log_bytes: int) -> bool:
        """Return whether the next entry should replace the log."""
        first_bytes = self.first_entry_bytes
        max_later_bytes = min(max(first_bytes, _MIN_COMPACTION_BYTES), (max_log_bytes - first_bytes) // 2)
        is_long = self.byte_count - first_bytes > max_later_bytes or self.entry_count > _MAX_ENTRY_COUNT
        return is_long or self.is_format1 or not self.entry_count


class Stored[State](NamedTuple):
    """A state, and the log that it was folded from."""

    state: State
    log: LogState


class NewEntries(NamedTuple):
    entries: list[StoredValue]
    is_from_start: bool
    log: LogState


class PendingEntry(NamedTuple):
    data: bytes
    previous_log: LogState
    log: LogState  # after the append
    segment: StagedSegment | None


def read_entries(tenant: TenantStore, log: LogState) -> NewEntries | None:
    """Return the entries after `log`, or None if the record doesn't exist."""
    if (tail := tenant.store.read_log(log.key, log.end)) is None:
        return None
    if not tail.entries:
        return NewEntries(
            [], False, log if tail.ttl is None and log.expires_at is None else set_ttl(log, tail.ttl)
        )
    entries = decode_entries(tail)
    if tail.is_from_start:
        log = LogState(
            log.key, first_entry_bytes=len(tail.entries[0]), is_format1=entries[0].format_version == 1
        )
    byte_count = log.byte_count + sum(map(len, tail.entries))
    log = replace(
        log,
        end=tail.end,
        entry_count=log.entry_count + len(entries),
        byte_count=byte_count,
        reserved_bytes=entries[-1].fields.get("reserved_bytes", byte_count),
    )
    return NewEntries(entries, tail.is_from_start, set_ttl(log, tail.ttl))


def decode_entries(tail: LogTail) -> list[StoredValue]:
    return [decode_value(memoryview(entry)[ENTRY_ID_BYTES:]) for entry in tail.entries]


def set_ttl(log: LogState, ttl: float | None) -> LogState:
    return replace(log, expires_at=None if ttl is None else time.time() + ttl)


def prepare_entry(
    log: LogState, value: StoredValue, is_snapshot: bool, segment: StagedSegment | None = None
) -> PendingEntry:
    """Encode an entry. It records the log's reservation, which it may have to raise."""
    entry_id, reserved_bytes = os.urandom(ENTRY_ID_BYTES), log.reserved_bytes
    while True:
        data = entry_id + encode_value(value.fields | {"reserved_bytes": reserved_bytes}, value.arrays)
        byte_count = len(data) + (0 if is_snapshot else log.byte_count)
        if byte_count <= reserved_bytes:
            break
        reserved_bytes = byte_count + max(byte_count // 4, _MIN_RESERVATION_STEP)
    entry_count, first_bytes = (1, len(data)) if is_snapshot else (log.entry_count + 1, log.first_entry_bytes)
    next_log = LogState(
        log.key, log.end.advance_past(data), entry_count, first_bytes, byte_count, reserved_bytes
    )
    return PendingEntry(data, log, next_log, segment)


def stage_entry(tenant: TenantStore, entry: PendingEntry, item_bytes: int, is_essential: bool) -> None:
    """Charge the record's new size and write the entry's segment.

    An essential write, such as ordinary feedback or a removal, succeeds at the quota and on a full store.
    """
    key, segment = entry.log.key, entry.segment
    growth = entry.log.reserved_bytes - entry.previous_log.reserved_bytes
    if segment is None and not growth:
        return
    unwritten = segment if segment and not segment.is_written else None
    if not is_essential:
        tenant.require_space(key, growth + (unwritten.segment.metadata.stored_bytes if unwritten else 0))
    if unwritten:
        # This creates the record, so no pruning removes its member.
        unwritten.write_first_blob(tenant.store, key)
    tenant.reserve_quota(key, item_bytes + entry.log.reserved_bytes, is_enforced=not is_essential)
    if unwritten:
        unwritten.write_items(tenant.store, key)


def append_entry(tenant: TenantStore, entry: PendingEntry, ttl: float | None) -> LogState | None:
    """Append durably. Return None if another write came first, or the segment's blobs are deleted."""
    log, required_blob = entry.previous_log, entry.segment.first_blob_name if entry.segment else ""
    is_snapshot = entry.log.entry_count == 1
    if not tenant.store.append_entry(log.key, log.end, entry.data, ttl, required_blob, is_snapshot):
        return None
    return entry.log if ttl is None else set_ttl(entry.log, ttl)


def make_upload_lost_error() -> ServiceError:
    return ServiceError(
        ErrorReason.STORE_UNAVAILABLE, "the store dropped the upload before it was complete: retry"
    )


def retry_on_missing_blobs[**P, T](load: Callable[P, T]) -> Callable[P, T]:
    """Repeat a function that reads a log and then its blobs, which a write may delete in between."""

    @functools.wraps(load)
    def load_with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_MAX_LOAD_RETRIES):
            try:
                return load(*args, **kwargs)
            except MissingBlobError:
                continue
        return load(*args, **kwargs)

    return load_with_retries
