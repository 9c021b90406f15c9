"""Transactions and checkpoints on one SQLite file that several processes share."""

import os
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from enum import Flag, auto
from functools import partial
from pathlib import Path

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage.executor import BackgroundExecutor
from relfeed_service.storage.sqlite_files import (
    ReserveFile,
    WriteLock,
    make_disk_full_error,
    may_be_out_of_space,
    sync_path,
    translate_errors,
)
from relfeed_service.storage.sqlite_schema import FORMAT_VERSION, migrate_schema

DATABASE_FILE_NAME = "relfeed.db"
CACHE_FILE_NAME = "cache.db"
_DELETION_RESERVE_BYTES = 8 << 20  # several times the WAL frames of one deletion step
_RESERVE_STEP_BYTES = 2 << 20
_ERASURE_INTERVAL = 5.0  # seconds between WAL truncations: commits are slower while the WAL grows
_CHECKPOINT_INTERVAL = 0.9
_MAX_CHECKPOINT_DELAY = 15.0  # seconds for which other processes postpone a checkpoint
_MAX_CHECKPOINT_PASSES = 10
_MIN_CHECKPOINT_BYTES = 2 << 20
_RETAINED_WAL_BYTES = 16 << 20  # a larger WAL is truncated, and a smaller one reused
_MAX_WAL_BYTES = 2 << 30
_MAX_UNSYNCED_BYTES = 16 << 20
_BUSY_TIMEOUT_MS = 5000
_CHECKPOINT_TIMEOUT_MS = 100

type Operation[T] = Callable[[sqlite3.Connection], T]


class WriteMode(Flag):
    UNSYNCED = 0  # durable with the next synced commit or checkpoint
    SYNCED = auto()
    ERASING = auto()  # possible on a full disk, and followed by a truncation of the WAL
    DELETION = SYNCED | ERASING


class Database:
    """Runs transactions, and raises `ServiceError` for SQLite's errors.

    Commits never checkpoint: `run_checkpoint` copies the WAL in the background, without blocking writers.
    """

    def __init__(self, path: Path, durable: bool) -> None:
        self.path, self._durable = path.absolute(), durable
        self._wal_path = Path(f"{self.path}-wal")
        self._reserve, self._reserve_bytes = ReserveFile(self.path.with_suffix(".reserve")), 0
        self._readers: list[sqlite3.Connection] = []
        self._has_failed_write = False
        self._has_unerased_data = True  # a process may have died between a deletion and its erasure
        self._next_erasure_time, self._checkpoint_time = 0.0, time.monotonic()
        self._synced_wal_bytes = 0
        self._sync_executor, self._pending_syncs = BackgroundExecutor(1, "wal-sync"), list[Future[None]]()
        self._lock = WriteLock(self.path)
        try:
            with self._lock.hold_lock(), translate_errors(self.path):
                try:
                    self._open_writer()
                except sqlite3.OperationalError as error:
                    if not may_be_out_of_space(error):
                        raise
                    self._reserve.release_space()
                    self._open_writer()
                self._resize_reserve()
        except BaseException:
            self._lock.close()
            raise

    def run_read[T](self, operation: Operation[T]) -> T:
        with translate_errors(self.path):
            readers = self._readers
            try:
                connection = readers.pop()
            except IndexError:
                connection = self._open_connection()
            try:
                with connection:
                    connection.execute("BEGIN")
                    return operation(connection)
            finally:
                self._release_reader(connection, readers)

    def run_write[T](self, operation: Operation[T], mode: WriteMode = WriteMode.SYNCED) -> T:
        commit = partial(self._commit_transaction, operation, mode)
        with self._lock.hold_lock(), translate_errors(self.path):
            try:
                result = self._run_with_reserve(commit) if WriteMode.ERASING in mode else commit()
            except sqlite3.OperationalError:
                self._has_failed_write = True
                raise
            self._require_same_files()
            self._has_failed_write = False
            self._has_unerased_data |= WriteMode.ERASING in mode
            if self._durable and self._compute_reserve_bytes() != self._reserve_bytes:
                self._resize_reserve()
        with suppress(sqlite3.OperationalError, OSError):  # the transaction is committed in any case
            self._limit_wal()
        return result

    def schedule_erasure(self) -> None:
        """Have `run_checkpoint` truncate the WAL, which holds earlier versions of overwritten pages."""
        self._has_unerased_data = True

    def sync_wal(self) -> None:
        with translate_errors(self.path):
            if self._durable:
                sync_path(self._wal_path)
            self._require_same_files()

    def release_free_pages(self, page_count: int) -> None:
        """Shrink the file by up to `page_count` unused pages."""
        self.run_write(lambda connection: _vacuum_pages(connection, page_count), WriteMode.ERASING)

    def run_checkpoint(self) -> None:
        """Copy the WAL into the database file, and truncate it if it holds deleted data."""
        with translate_errors(self.path):
            self._require_same_files()
            is_overdue = time.monotonic() > self._checkpoint_time + _MAX_CHECKPOINT_DELAY
            is_recent = abs(time.time() - self.path.stat().st_mtime) < _CHECKPOINT_INTERVAL  # by any process
            if is_overdue or not is_recent:
                self._checkpoint_wal()

    def get_free_bytes(self) -> int:
        status = os.statvfs(self.path.parent)
        return status.f_bavail * status.f_frsize

    def check_health(self) -> None:
        with translate_errors(self.path):
            self._require_same_files()
            if self.get_free_bytes() < 1 << 20:
                raise make_disk_full_error()
        if self._has_failed_write:  # otherwise an idle store would write to its disk at every check
            self.run_write(lambda connection: connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}"))

    def close(self) -> None:
        self._sync_executor.shutdown()
        with self._lock.hold_lock():
            with suppress(sqlite3.DatabaseError, OSError):
                self._run_with_reserve(self._truncate_wal)
                self._resize_reserve()
            self._close_connections()
        self._lock.close()

    def _open_writer(self) -> None:
        with suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)
        writer = self._open_connection()
        try:
            migrate_schema(writer, self.path)
            writer.execute("PRAGMA wal_autocheckpoint = 0")
            self._file_ids = self._get_file_ids()
        except BaseException:
            writer.close()
            raise
        self._writer, self._is_synchronous = writer, True

    def _open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            timeout=_BUSY_TIMEOUT_MS / 1000,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                "PRAGMA cell_size_check = ON;"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _release_reader(self, connection: sqlite3.Connection, readers: list[sqlite3.Connection]) -> None:
        if readers is self._readers:
            readers.append(connection)
        else:  # the pool was closed during the read
            connection.close()

    def _close_connections(self) -> None:
        readers, self._readers = self._readers, []
        with suppress(IndexError):
            while True:
                readers.pop().close()
        self._writer.close()

    def _commit_transaction[T](self, operation: Operation[T], mode: WriteMode) -> T:
        is_synchronous = self._durable and WriteMode.SYNCED in mode
        if is_synchronous != self._is_synchronous:
            self._writer.execute(f"PRAGMA synchronous = {'FULL' if is_synchronous else 'NORMAL'}")
            self._is_synchronous = is_synchronous
        with self._writer as connection:
            connection.execute("BEGIN IMMEDIATE")
            return operation(connection)

    def _limit_wal(self) -> None:
        """Bound the WAL's size, and the unsynced bytes that another writer's commit would wait for."""
        wal_bytes = self._get_wal_bytes()
        if wal_bytes > _MIN_CHECKPOINT_BYTES and wal_bytes > min(_MAX_WAL_BYTES, self.get_free_bytes() // 4):
            self._checkpoint_wal()
        elif self._durable and abs(wal_bytes - self._synced_wal_bytes) > _MAX_UNSYNCED_BYTES:
            self._synced_wal_bytes = wal_bytes
            wait(self._pending_syncs)  # one at a time, so that an upload writes while the disk syncs
            self._pending_syncs = [self._sync_executor.submit(sync_path, self._wal_path)]

    def _checkpoint_wal(self) -> None:
        if self._get_wal_bytes() > _RETAINED_WAL_BYTES:
            with suppress(sqlite3.OperationalError):  # on a full disk, the step below releases the reserve
                self._copy_wal_concurrently()
        with self._lock.hold_lock():
            self._checkpoint_time = time.monotonic()
            is_erasure_due = self._has_unerased_data and time.monotonic() >= self._next_erasure_time
            wal_bytes = self._get_wal_bytes()
            should_truncate = is_erasure_due or wal_bytes > min(
                _RETAINED_WAL_BYTES, self.get_free_bytes() // 4
            )
            self._run_with_reserve(self._truncate_wal if should_truncate else self._copy_wal)
            self._resize_reserve()

    def _copy_wal(self) -> bool:
        """Return whether every frame is copied, which an open read transaction can prevent."""
        ((_, frame_count, copied_count),) = self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return bool(copied_count == frame_count)

    def _copy_wal_concurrently(self) -> None:
        """Checkpoint without the write lock, until one pass has seen no commit and so has synced the file.

        The open read transaction keeps writers from resetting the WAL during a pass, which SQLite before
        3.51.3 mishandles.
        """
        with closing(self._open_connection()) as reader, closing(self._open_connection()) as checkpointer:
            previous_count = None
            for _ in range(_MAX_CHECKPOINT_PASSES):
                reader.executescript("BEGIN; PRAGMA user_version;")
                ((_, frame_count, _),) = checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                reader.rollback()
                if frame_count < 0:  # another process is checkpointing
                    time.sleep(_CHECKPOINT_TIMEOUT_MS / 1000)
                elif frame_count == previous_count:
                    return
                previous_count = frame_count

    def _get_wal_bytes(self) -> int:
        return self._wal_path.stat().st_size

    def _truncate_wal(self) -> None:
        """Give up quickly if a reader, such as a backup, still uses the WAL: writers are waiting."""
        if not self._copy_wal():
            return
        self._writer.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
        try:
            ((is_busy, _, _),) = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        if not is_busy:
            self._has_unerased_data = False
            self._next_erasure_time = time.monotonic() + _ERASURE_INTERVAL

    def _run_with_reserve[T](self, action: Callable[[], T]) -> T:
        """If the disk is full, repeat `action` in the reserve's space. The caller holds the write lock."""
        try:
            return action()
        except sqlite3.OperationalError as error:
            if not may_be_out_of_space(error):
                raise
        self._reserve.release_space()
        try:
            with suppress(sqlite3.OperationalError):
                self._truncate_wal()
            return action()
        finally:
            with suppress(sqlite3.OperationalError):
                self._truncate_wal()
            self._resize_reserve()

    def _compute_reserve_bytes(self) -> int:
        """Cover a deletion and the checkpoint before it, which may grow the file by the WAL's size."""
        return _DELETION_RESERVE_BYTES + self._get_wal_bytes() // _RESERVE_STEP_BYTES * _RESERVE_STEP_BYTES

    def _resize_reserve(self) -> None:
        if self._durable:
            self._reserve_bytes = self._compute_reserve_bytes()
            self._reserve.resize_file(self._reserve_bytes)

    def _get_file_ids(self) -> tuple[int, int]:
        return self.path.stat().st_ino, self._wal_path.stat().st_ino

    def _has_same_files(self) -> bool:
        try:
            return self._get_file_ids() == self._file_ids
        except FileNotFoundError:
            return False

    def _require_same_files(self) -> None:
        """SQLite keeps committing to files that were unlinked, and those commits vanish at exit."""
        if not self._has_same_files():
            raise ServiceError(
                ErrorReason.STORE_UNAVAILABLE,
                f"{self.path.name} or its WAL was deleted or replaced while in use: restart the server",
            )


def _vacuum_pages(connection: sqlite3.Connection, page_count: int) -> None:
    for _ in range(page_count):  # sqlite3 steps a statement without result columns only once
        connection.execute("PRAGMA incremental_vacuum(1)").fetchall()
