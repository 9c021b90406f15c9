"""The embedded store: one SQLite file that the workers of a host share."""

import shutil
import time
from collections.abc import Buffer, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage.sqlite_cache import CacheDatabase
from relfeed_service.storage.sqlite_database import Database, WriteMode
from relfeed_service.storage.sqlite_files import translate_errors
from relfeed_service.storage.sqlite_schema import PAGE_BYTES, read_entries, write_blob, write_entry
from relfeed_service.storage.store import ENTRY_ID_BYTES, LOG_START, LogPosition, LogTail

_FEEDBACK_RESERVE_BYTES = 256 << 20  # disk space that uploads may not use
_DELETION_STEP_BYTES = 1 << 20  # bounds the WAL growth and the lock time of one transaction
_MAX_FREE_BYTES = 4 << 20  # of unused pages in the file
_MAINTENANCE_SECONDS = 2.0


class _Record(NamedTuple):
    id: int
    end: LogPosition
    expires_at: float | None

    @property
    def ttl(self) -> float | None:
        return self.expires_at and self.expires_at - time.time()


class SqliteStore:
    """Implements `Store`. Without `durable`, a power failure may lose the last writes."""

    def __init__(self, path: Path, durable: bool = True) -> None:
        self._database = Database(path, durable)

    def read_log(self, key: str, known: LogPosition = LOG_START) -> LogTail | None:
        def read_tail(db: Connection) -> LogTail | None:
            if not (record := _find_record(db, key)) or record.end == LOG_START:
                return None
            if record.end == known:
                return LogTail([], known, False, record.ttl)
            entries = read_entries(db, record.id, known.version, record.end.version)
            is_known = known.version in entries and entries[known.version][:ENTRY_ID_BYTES] == known.entry_id
            if known.version and not is_known:
                entries = read_entries(db, record.id, 0, record.end.version)
            first_version = known.version + 1 if is_known else min(entries, default=1)
            versions = range(first_version, record.end.version + 1)
            return LogTail(_select_entries(entries, versions), record.end, not is_known, record.ttl)

        return self._database.run_read(read_tail)

    def read_log_ends(self, key: str) -> LogTail | None:
        def read_ends(db: Connection) -> LogTail | None:
            if not (record := _find_record(db, key)) or record.end == LOG_START:
                return None
            query, last = "SELECT coalesce(min(version), 1) FROM log WHERE record = ?", record.end.version
            (first,) = db.execute(query, (record.id,)).fetchone()
            entries = read_entries(db, record.id, first, first) | read_entries(db, record.id, last, last)
            return LogTail(_select_entries(entries, sorted({first, last})), record.end, True, record.ttl)

        return self._database.run_read(read_ends)

    def has_record(self, key: str) -> bool:
        return self._database.run_read(lambda db: _find_record(db, key) is not None)

    def append_entry(
        self,
        key: str,
        end: LogPosition,
        entry: bytes,
        ttl: float | None,
        required_blob: str = "",
        truncate: bool = False,
    ) -> bool:
        def insert_entry(db: Connection) -> bool:
            record = _find_record(db, key)
            if (record.end if record else LOG_START) != end:
                return False
            if required_blob and not (record and _find_blob(db, record, required_blob)):
                return False
            record, new_end = record or _create_record(db, key), end.advance_past(entry)
            if truncate:
                db.execute("DELETE FROM log WHERE record = ?", (record.id,))
                self._database.schedule_erasure()
            write_entry(db, record.id, new_end.version, entry)
            db.execute("UPDATE records SET version = ?, stamp = ? WHERE id = ?", (*new_end, record.id))
            _update_expiry(db, record, ttl)
            return True

        return self._database.run_write(insert_entry)

    def confirm_durability(self, key: str, end: LogPosition = LOG_START) -> None:
        self._database.sync_wal()  # the first attempt's process may have died before its fsync

    def set_expiry(self, key: str, end: LogPosition, ttl: float | None) -> None:
        def update_record(db: Connection) -> None:
            if (record := _find_record(db, key)) and record.end == end:
                _update_expiry(db, record, ttl)

        self._database.run_write(update_record)

    def delete_record(self, key: str) -> bool:
        def start_deletion(db: Connection) -> tuple[bool, int | None]:
            """Return whether the record may be deleted, and its id if it has rows left."""
            if db.execute("SELECT 1 FROM members WHERE key = ?", (key,)).fetchone():
                return False, None
            record_id = _mark_deleted(db, key)
            return True, record_id if record_id and _reclaim_rows(db, record_id) else None

        is_deleted, record_id = self._database.run_write(start_deletion, WriteMode.DELETION)
        while record_id and self._run_reclaim_step(record_id):
            pass
        return is_deleted

    def put_blobs(self, key: str, blobs: Mapping[str, Buffer], staged_ttl: float) -> None:
        def insert_blobs(db: Connection) -> None:
            record = _find_record(db, key) or _create_record(db, key)
            for name, data in blobs.items():
                if _find_blob(db, record, name):
                    self._database.schedule_erasure()
                write_blob(db, record.id, name, data)
            if record.end == LOG_START:
                _update_expiry(db, record, staged_ttl)

        if blobs:
            self._database.run_write(insert_blobs, WriteMode.UNSYNCED)

    def get_blobs(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        def read_blobs(db: Connection) -> list[bytes | None]:
            record = _find_record(db, key)
            return [
                _read_blob(db, row) if record and (row := _find_blob(db, record, n)) else None for n in names
            ]

        return self._database.run_read(read_blobs)

    def swap_blobs(self, key: str, swaps: Mapping[str, tuple[bytes, bytes]]) -> bool:
        def swap_batch(names: Sequence[str], db: Connection) -> int:
            if not (record := _find_record(db, key)):
                return 0
            swap_count = 0
            for name in names:
                prefix, data = swaps[name]
                row_id = _find_blob(db, record, name)
                if row_id and _read_blob(db, row_id, len(prefix)) == prefix:
                    write_blob(db, record.id, name, data)
                    swap_count += 1
            return swap_count

        max_blob_bytes = max((len(data) for _, data in swaps.values()), default=0)
        batches = batched(swaps, 1 + _DELETION_STEP_BYTES // (max_blob_bytes + PAGE_BYTES), strict=False)
        counts = [self._database.run_write(partial(swap_batch, b), WriteMode.DELETION) for b in batches]
        return sum(counts) == len(swaps)

    def list_blob_names(self, key: str) -> list[str]:
        def read_names(db: Connection) -> list[str]:
            record, query = _find_record(db, key), "SELECT name FROM blobs WHERE record = ?"
            return [name for (name,) in db.execute(query, (record.id,))] if record else []

        return self._database.run_read(read_names)

    def delete_blobs(self, key: str, names: Sequence[str], end: LogPosition | None = None) -> bool:
        def delete_rows(start: int, db: Connection) -> int | None:
            """Delete from `names[start]` on. Return the next index, or None if the log is not at `end`."""
            record, deleted_bytes = _find_record(db, key), 0
            if end is not None and (record.end if record else LOG_START) != end:
                return None
            if not record:
                return len(names)
            for index in range(start, len(names)):
                if end is None and deleted_bytes >= _DELETION_STEP_BYTES:
                    return index
                query = "SELECT rowid, length(data) FROM blobs WHERE record = ? AND name = ?"
                if row := db.execute(query, (record.id, names[index])).fetchone():
                    db.execute("DELETE FROM blobs WHERE rowid = ?", row[:1])
                    deleted_bytes += row[1] + PAGE_BYTES
            has_blobs = db.execute("SELECT 1 FROM blobs WHERE record = ?", (record.id,)).fetchone()
            if record.end == LOG_START and not has_blobs:
                db.execute("DELETE FROM records WHERE id = ?", (record.id,))
            return len(names)

        next_index = self._database.run_write(partial(delete_rows, 0), WriteMode.DELETION)
        while next_index is not None and next_index < len(names):
            next_index = self._database.run_write(partial(delete_rows, next_index), WriteMode.DELETION)
        return next_index is not None

    def add_member(self, key: str, member: str, size: int, limit: int | None = None) -> bool:
        def insert_member(db: Connection) -> bool:
            growth = size - (_get_member_size(db, key, member) or 0)
            if limit is not None and growth > 0 and _get_total_size(db, key) + growth > limit:
                return False
            db.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?)", (key, member, size))
            _add_to_total_size(db, key, growth)
            return True

        return self._database.run_write(insert_member, WriteMode.UNSYNCED if size else WriteMode.DELETION)

    def remove_member(self, key: str, member: str) -> int | None:
        def delete_member(db: Connection) -> int | None:
            if (size := _get_member_size(db, key, member)) is not None:
                db.execute("DELETE FROM members WHERE key = ? AND member = ?", (key, member))
                _add_to_total_size(db, key, -size)
            return size

        return self._database.run_write(delete_member, WriteMode.DELETION)

    def list_members(self, key: str, after: str, count: int) -> list[str]:
        query = "SELECT member FROM members WHERE key = ? AND member > ? ORDER BY member LIMIT ?"
        return self._database.run_read(lambda db: [row[0] for row in db.execute(query, (key, after, count))])

    def get_total_size(self, key: str) -> int:
        return self._database.run_read(lambda db: _get_total_size(db, key))

    def get_available_bytes(self, key: str) -> int:
        with translate_errors(self._database.path):
            disk = shutil.disk_usage(self._database.path.parent)
        unused_bytes = self._database.run_read(_get_unused_bytes)
        return disk.free + unused_bytes - min(_FEEDBACK_RESERVE_BYTES, disk.total // 5)

    def check_health(self) -> None:
        self._database.check_health()
        self.has_record("")

    def run_maintenance(self) -> None:
        deadline = time.monotonic() + _MAINTENANCE_SECONDS
        try:
            while time.monotonic() < deadline:
                if record_id := self._database.run_read(_find_expired_record):
                    self._run_reclaim_step(record_id)
                elif self._database.run_read(_get_unused_bytes) > _MAX_FREE_BYTES:
                    self._database.release_free_pages(_DELETION_STEP_BYTES // PAGE_BYTES)
                else:
                    break
        finally:
            self._database.run_checkpoint()

    def close(self) -> None:
        self._database.close()

    def _run_reclaim_step(self, record_id: int) -> bool:
        return self._database.run_write(lambda db: _reclaim_rows(db, record_id), WriteMode.ERASING)


class SqliteCacheStore(SqliteStore):
    """A store for values that can be recomputed. It discards its content if its file is corrupt."""

    def __init__(self, path: Path) -> None:
        self._database = CacheDatabase(path)

    def delete_record(self, key: str) -> bool:
        with suppress(ServiceError):  # the first failure has discarded every record
            return super().delete_record(key)
        return True

    def run_maintenance(self) -> None:
        with suppress(ServiceError):
            super().run_maintenance()


def _find_record(db: Connection, key: str) -> _Record | None:
    query = "SELECT id, version, stamp, expires_at FROM records WHERE key = ? AND coalesce(expires_at > ?, 1)"
    row = db.execute(query, (key, time.time())).fetchone()
    return _Record(row[0], LogPosition(row[1], row[2]), row[3]) if row else None


def _find_expired_record(db: Connection) -> int | None:
    row = db.execute("SELECT id FROM records WHERE expires_at <= ? LIMIT 1", (time.time(),)).fetchone()
    return row[0] if row else None


def _create_record(db: Connection, key: str) -> _Record:
    _mark_deleted(db, key)  # an expired record may still hold the key
    cursor = db.execute("INSERT INTO records (key, version, stamp) VALUES (?, 0, x'')", (key,))
    return _Record(cursor.lastrowid or 0, LOG_START, None)


def _update_expiry(db: Connection, record: _Record, ttl: float | None) -> None:
    if ttl or record.expires_at:
        expires_at = time.time() + ttl if ttl else None
        db.execute("UPDATE records SET expires_at = ? WHERE id = ?", (expires_at, record.id))


def _mark_deleted(db: Connection, key: str) -> int | None:
    row = db.execute("SELECT id FROM records WHERE key = ?", (key,)).fetchone()
    if row:
        db.execute("UPDATE records SET key = NULL, expires_at = 0 WHERE id = ?", row)
    return row[0] if row else None


def _reclaim_rows(db: Connection, record_id: int) -> bool:
    """Delete about `_DELETION_STEP_BYTES` of an expired record. Return whether it has rows left."""
    release_key = "UPDATE records SET key = NULL, expires_at = 0 WHERE id = ? AND expires_at <= ?"
    if not db.execute(release_key, (record_id, time.time())).rowcount:
        return False
    deleted_bytes = 0
    for table in ("blobs", "log"):
        query = f"SELECT rowid, length(data) FROM {table} WHERE record = ? LIMIT 1"
        while row := db.execute(query, (record_id,)).fetchone():
            if deleted_bytes >= _DELETION_STEP_BYTES:
                return True
            db.execute(f"DELETE FROM {table} WHERE rowid = ?", row[:1])
            deleted_bytes += (row[1] or 0) + PAGE_BYTES
    db.execute("DELETE FROM records WHERE id = ?", (record_id,))
    return False


def _find_blob(db: Connection, record: _Record, name: str) -> int | None:
    row = db.execute("SELECT rowid FROM blobs WHERE record = ? AND name = ?", (record.id, name)).fetchone()
    return row[0] if row else None


def _read_blob(db: Connection, row_id: int, size: int = -1) -> bytes:
    with db.blobopen("blobs", "data", row_id, readonly=True) as blob:
        return blob.read(size)


def _get_member_size(db: Connection, key: str, member: str) -> int | None:
    row = db.execute("SELECT size FROM members WHERE key = ? AND member = ?", (key, member)).fetchone()
    return row[0] if row else None


def _get_total_size(db: Connection, key: str) -> int:
    row = db.execute("SELECT size FROM totals WHERE key = ?", (key,)).fetchone()
    return row[0] if row else 0


def _add_to_total_size(db: Connection, key: str, growth: int) -> None:
    if growth:
        upsert = (
            "INSERT INTO totals VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET size = size + excluded.size"
        )
        db.execute(upsert, (key, growth))
        db.execute("DELETE FROM totals WHERE key = ? AND size = 0", (key,))


def _get_unused_bytes(db: Connection) -> int:
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    return int(db.execute(query).fetchone()[0])


def _select_entries(entries: Mapping[int, bytes], versions: Sequence[int]) -> list[bytes]:
    if not versions or any(version not in entries for version in versions):
        raise ServiceError(
            ErrorReason.DAMAGED_DATA, "the stored log lacks an entry: restore it from a backup"
        )
    return [entries[version] for version in versions]
