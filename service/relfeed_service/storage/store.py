"""The protocol that every store implements.

A key names a record and an index. A record holds a log and named blobs, which expire and are deleted
together. A record without a log entry is staged. An index is a sorted set of members, each with a size.

Each call is atomic unless it says otherwise. A write to a log or an index is durable when it returns, and so
are all blobs that were put in that record before it. A call that fails raises `ServiceError`: STORE_FULL if
nothing was written, STORE_UNAVAILABLE if the outcome is unknown, and DAMAGED_DATA if the store is corrupt.
Deletions succeed on a full store, and erase the deleted bytes from its files within seconds.
"""

from collections.abc import Buffer, Mapping, Sequence
from typing import NamedTuple, Protocol

ENTRY_ID_BYTES = 8
"""Each log entry starts with this many random bytes."""


class LogPosition(NamedTuple):
    """The end of a log. `entry_id` distinguishes two logs of equal length, as after a failover."""

    version: int = 0  # the number of entries ever appended
    entry_id: bytes = b""  # of the last entry

    def advance_past(self, entry: bytes) -> LogPosition:
        return LogPosition(self.version + 1, entry[:ENTRY_ID_BYTES])


LOG_START = LogPosition()


class LogTail(NamedTuple):
    entries: list[bytes]
    end: LogPosition
    is_from_start: bool  # whether `entries` begin with the first entry that the log holds
    ttl: float | None  # seconds until the record expires


class Store(Protocol):
    def read_log(self, key: str, known: LogPosition = LOG_START) -> LogTail | None:
        """Return the entries after `known`, or all entries if the log doesn't hold the one at `known`.

        Return None if the record is missing or staged.
        """

    def read_log_ends(self, key: str) -> LogTail | None:
        """Return the first and the last entry, or the only one. Return None as `read_log` does."""

    def has_record(self, key: str) -> bool:
        """Return whether the record exists, staged or not."""

    def append_entry(
        self,
        key: str,
        end: LogPosition,
        entry: bytes,
        ttl: float | None,
        required_blob: str = "",
        truncate: bool = False,
    ) -> bool:
        """Append `entry` and set the expiry, if the log ends at `end` and the record has `required_blob`.

        With `truncate`, also delete all earlier entries. The version grows by one in both cases.
        """

    def confirm_durability(self, key: str, end: LogPosition = LOG_START) -> None:
        """Return once every earlier write to the record is as durable as an acknowledged one.

        A retry calls this when it finds its write in the log, since the first attempt may have failed while
        it waited for a replica. `end` is the log's end as the retry read it: if a failover has lost that
        entry since, this raises STORE_UNAVAILABLE.
        """

    def set_expiry(self, key: str, end: LogPosition, ttl: float | None) -> None:
        """Set the expiry, if the record exists and its log ends at `end`."""

    def delete_record(self, key: str) -> bool:
        """Delete the record, unless the index of the same key has members. Return False in that case."""

    def put_blobs(self, key: str, blobs: Mapping[str, Buffer], staged_ttl: float) -> None:
        """Add or replace blobs, not atomically. A staged record expires `staged_ttl` seconds later."""

    def get_blobs(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        """Return each blob, or None for a missing one."""

    def swap_blobs(self, key: str, swaps: Mapping[str, tuple[bytes, bytes]]) -> bool:
        """For each name: (expected_prefix, data), replace the blob if it exists and starts with the prefix.

        Each swap is atomic and durable, but not all of them together. Return whether all were made.
        """

    def list_blob_names(self, key: str) -> list[str]: ...

    def delete_blobs(self, key: str, names: Sequence[str], end: LogPosition | None = None) -> bool:
        """Delete blobs, not atomically, and a staged record with its last blob.

        With `end`, the call is atomic, and deletes only if the log ends there. Return whether it deleted.
        """

    def add_member(self, key: str, member: str, size: int, limit: int | None = None) -> bool:
        """Add or resize a member, unless that raises the index's total size above `limit`.

        A `size` above 0 may become durable only together with the next durable write.
        """

    def remove_member(self, key: str, member: str) -> int | None:
        """Remove a member and return its size, or None if it is missing."""

    def list_members(self, key: str, after: str, count: int) -> list[str]:
        """Return up to `count` members greater than `after`, in ascending order."""

    def get_total_size(self, key: str) -> int:
        """Return the sum of the sizes of the index's members."""

    def get_available_bytes(self, key: str) -> int:
        """Return the bytes that the record may grow by, without the reserve for feedback. May be negative."""

    def check_health(self) -> None:
        """Raise `ServiceError` unless every part of the store accepts durable writes now."""

    def run_maintenance(self) -> None:
        """Reclaim and erase what expired or was deleted. Each worker calls this about once a second."""

    def close(self) -> None: ...
