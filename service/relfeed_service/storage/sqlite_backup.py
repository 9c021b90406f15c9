"""Backup and restore of a data directory.

A backup is a SQLite database, followed by its SHA-256 digest. SQLite ignores the digest, and since a database
is a whole number of pages, the file's size shows whether it has one.
"""

import fcntl
import hashlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from relfeed_service.storage.sqlite_database import CACHE_FILE_NAME, DATABASE_FILE_NAME
from relfeed_service.storage.sqlite_files import delete_database_files, lock_directory, sync_path
from relfeed_service.storage.sqlite_schema import PAGE_BYTES, read_format_version

_DIGEST_BYTES = hashlib.sha256().digest_size


class BackupError(Exception):
    """Nothing was changed. The message names the cause."""


def create_backup(data_directory: Path, backup_path: Path) -> None:
    """Write a snapshot with every write acknowledged before the call. Servers may be running."""
    database_path = data_directory / DATABASE_FILE_NAME
    if not database_path.is_file():
        raise BackupError(f"{data_directory} has no {DATABASE_FILE_NAME}: pass the server's --data-dir")
    if backup_path.exists():
        raise BackupError(f"{backup_path} already exists: choose a new file name")
    if not backup_path.parent.is_dir():
        raise BackupError(f"the directory {backup_path.parent} does not exist")
    with _create_temporary_file(backup_path.parent) as copy_path:
        with _open_database(database_path, database_path) as db:
            db.execute("VACUUM INTO ?", (str(copy_path.absolute()),))
        _verify_database(copy_path, database_path)
        digest = _compute_digest(copy_path)
        with copy_path.open("ab") as file:
            file.write(digest)
        _publish_file(copy_path, backup_path)


def restore_backup(backup_path: Path, data_directory: Path, replace: bool = False) -> None:
    """Make the backup the store of `data_directory`, which no server may be using."""
    database_path = data_directory / DATABASE_FILE_NAME
    if not backup_path.is_file():
        raise BackupError(f"{backup_path} is not a file")
    wal_path = Path(f"{backup_path}-wal")
    if wal_path.exists() and wal_path.stat().st_size:
        raise BackupError(f"{backup_path} lacks the writes in {wal_path.name}: run `relfeed backup` on it")
    data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(data_directory, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise BackupError(f"{data_directory} is in use: stop the server, or choose another") from None
        if database_path.exists() and not replace:
            raise BackupError(f"{data_directory} already has a store: pass --replace to discard it")
        copy_path = stack.enter_context(_create_temporary_file(data_directory))
        shutil.copyfile(backup_path, copy_path)
        _strip_digest(copy_path, backup_path)
        _verify_database(copy_path, backup_path)
        sync_path(copy_path)
        delete_database_files(data_directory / CACHE_FILE_NAME)
        delete_database_files(database_path)  # SQLite would apply a leftover WAL to the restored file
        _publish_file(copy_path, database_path)


def _strip_digest(path: Path, source_path: Path) -> None:
    database_bytes, trailer_bytes = divmod(path.stat().st_size, PAGE_BYTES)
    database_bytes *= PAGE_BYTES
    if not trailer_bytes:  # a plain SQLite copy
        return
    with path.open("r+b") as file:
        file.seek(database_bytes)
        expected = file.read()
        file.truncate(database_bytes)
    if trailer_bytes != _DIGEST_BYTES or _compute_digest(path) != expected:
        raise BackupError(f"{source_path} is corrupt or is not a relfeed backup: its checksum does not match")


def _verify_database(path: Path, source_path: Path) -> None:
    with _open_database(path, source_path) as db:
        has_records = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'records'").fetchone()
        if not has_records or not read_format_version(db, source_path):
            raise BackupError(f"{source_path} is not a relfeed store")
        (result,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if result != "ok":
        raise BackupError(f"{source_path} is corrupt: {result}")


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _open_database(path: Path, source_path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True)) as db:
            yield db
    except sqlite3.DatabaseError as error:
        raise BackupError(f"cannot copy {source_path}: {error}") from error


@contextmanager
def _create_temporary_file(directory: Path) -> Iterator[Path]:
    """Yield the path of an empty file with mode 0600."""
    descriptor, name = tempfile.mkstemp(".partial", ".relfeed-", directory)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        delete_database_files(Path(name))


def _publish_file(path: Path, target_path: Path) -> None:
    sync_path(path)
    path.replace(target_path)
    sync_path(target_path.parent)
