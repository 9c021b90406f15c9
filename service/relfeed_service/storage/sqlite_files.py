"""File locks, syncing and error translation for the SQLite store."""

import fcntl
import os
import shutil
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from relfeed_service.domain.errors import ErrorReason, ServiceError


class WriteLock:
    """A lock between threads and processes that a writer of many transactions cannot monopolize.

    SQLite's own busy handler polls. Here a waiter holds the queue file, so the current holder cannot
    reacquire the lock before it.
    """

    def __init__(self, database_path: Path) -> None:
        self._thread_lock = threading.Lock()
        with ExitStack() as files:
            self._queue_file = files.enter_context(database_path.with_suffix(".queue").open("w"))
            self._lock_file = files.enter_context(database_path.with_suffix(".lock").open("w"))
            files.enter_context(lock_directory(database_path.parent, fcntl.LOCK_SH))
            self.close = files.pop_all().close

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        with self._thread_lock:
            try:
                fcntl.flock(self._queue_file, fcntl.LOCK_EX)
                try:
                    fcntl.flock(self._lock_file, fcntl.LOCK_EX)
                finally:
                    fcntl.flock(self._queue_file, fcntl.LOCK_UN)
                yield
            finally:
                fcntl.flock(self._lock_file, fcntl.LOCK_UN)


class ReserveFile:
    """Disk space that is set aside, to be released when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def resize_file(self, size: int) -> None:
        """Grow only as far as the disk allows."""
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            growth = min(size - file.tell(), shutil.disk_usage(self._path.parent).free)
            if growth < 0:
                file.truncate(size)
            elif growth and sys.platform == "linux":
                os.posix_fallocate(file.fileno(), file.tell(), growth)
            elif growth:
                file.write(bytes(growth))

    def release_space(self) -> None:
        self._path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, operation: int) -> Iterator[None]:
    """Each open store holds a shared lock on its directory, and a restore holds an exclusive one."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, OSError) as error:
        code = _get_primary_code(error)
        if code == sqlite3.SQLITE_FULL or getattr(error, "sqlite_errorname", "") == "SQLITE_IOERR_SHMSIZE":
            raise make_disk_full_error() from error
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT):
            raise ServiceError(
                ErrorReason.DAMAGED_DATA, f"{path.name} is corrupt ({error}): restore it from a backup"
            ) from error
        raise ServiceError(ErrorReason.STORE_UNAVAILABLE, f"cannot use {path.name}: {error}") from error


def delete_database_files(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Never call this on an open database file: closing a descriptor drops the process's POSIX locks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _get_primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def may_be_out_of_space(error: sqlite3.OperationalError) -> bool:
    """An exceeded disk quota or file size limit is reported as an I/O error."""
    return _get_primary_code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def make_disk_full_error() -> ServiceError:
    return ServiceError(
        ErrorReason.STORE_FULL,
        "the disk of the data directory is full: delete sessions or collections, or free space, and retry",
    )
