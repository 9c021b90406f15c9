"""The tables of the SQLite store, the encoding of their rows, and the migration from format 1.

`secure_delete` zeroes freed cells and pages, but not the stale copies that rebalancing leaves in a B-tree
page. Overflow pages are never rebalanced. So each row of `log` and `blobs` has a `padding` column that fills
the part kept in the B-tree page, and the users' data is only ever in overflow pages. A row of `log` holds
consecutive entries, so that each does not occupy a page.
"""

import struct
from collections.abc import Buffer
from pathlib import Path
from sqlite3 import Connection

from relfeed_service.domain.errors import ErrorReason, ServiceError

FORMAT_VERSION = 2
PAGE_BYTES = 4096
_OVERFLOW_BYTES = PAGE_BYTES - 4  # the payload of an overflow page
_MIN_LOCAL_BYTES = 489  # the payload that stays in a B-tree page, by section 1.6 of SQLite's file format
_MAX_ROW_HEADER_BYTES = 64  # including the integer columns
_MIGRATION_STEP_BYTES = 4 << 20
_ENTRY_SIZE = struct.Struct("<I")

_RECORD_AND_INDEX_TABLES = """
    -- A deleted record loses its key at once, and its rows in later transactions.
    CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, version INTEGER, stamp BLOB, expires_at REAL
    );
    CREATE INDEX expiries ON records (expires_at) WHERE expires_at IS NOT NULL;
    CREATE TABLE members (key TEXT, member TEXT, size INTEGER, PRIMARY KEY (key, member)) WITHOUT ROWID;
    CREATE TABLE totals (key TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID;
"""
_DATA_TABLES = """
    -- `version` is that of the row's first entry. In `data`, each entry follows its size.
    CREATE TABLE log (record INTEGER, version INTEGER, padding BLOB, data BLOB, UNIQUE (record, version));
    CREATE TABLE blobs (record INTEGER, name TEXT, padding BLOB, data BLOB, UNIQUE (record, name));
"""
_RENAME_FORMAT_1_TABLES = (
    "ALTER TABLE log RENAME TO format_1_log; ALTER TABLE blobs RENAME TO format_1_blobs;"
)


def write_blob(db: Connection, record_id: int, name: str, data: Buffer) -> None:
    """SQLite updates a row of unchanged size in place, and writes only the pages that differ."""
    padding_size = _compute_padding_size(memoryview(data).nbytes + len(name.encode()))
    query = """INSERT INTO blobs VALUES (?, ?, zeroblob(?), ?)
        ON CONFLICT (record, name) DO UPDATE SET padding = excluded.padding, data = excluded.data"""
    db.execute(query, (record_id, name, padding_size, data))


def write_entry(db: Connection, record_id: int, version: int, entry: bytes) -> None:
    """Add the entry to the log's last row if that stays within one page, or else to a new row."""
    data = _ENTRY_SIZE.pack(len(entry)) + entry
    query = """SELECT rowid, CASE WHEN length(data) <= ? THEN data END FROM log
        WHERE record = ? ORDER BY version DESC LIMIT 1"""
    max_size = _OVERFLOW_BYTES - _MAX_ROW_HEADER_BYTES - len(data)
    row_id, previous_data = db.execute(query, (max_size, record_id)).fetchone() or (None, None)
    if isinstance(previous_data, bytes):
        data = previous_data + data
        query = "UPDATE log SET padding = zeroblob(?), data = ? WHERE rowid = ?"
        db.execute(query, (_compute_padding_size(len(data)), data, row_id))
    else:
        query = "INSERT INTO log VALUES (?, ?, zeroblob(?), ?)"
        db.execute(query, (record_id, version, _compute_padding_size(len(data)), data))


def read_entries(db: Connection, record_id: int, first_version: int, last_version: int) -> dict[int, bytes]:
    """Return the entries by version, of the rows that hold `first_version` to `last_version`."""
    query = """SELECT version, data FROM log WHERE record = :id AND version <= :last AND version >= coalesce(
        (SELECT max(version) FROM log WHERE record = :id AND version <= :first), 0) ORDER BY version"""
    entries = {}
    for version, data in db.execute(query, {"id": record_id, "first": first_version, "last": last_version}):
        offset = 0
        while isinstance(data, bytes) and offset + _ENTRY_SIZE.size <= len(data):
            start = offset + _ENTRY_SIZE.size
            offset = start + _ENTRY_SIZE.unpack_from(data, offset)[0]
            entries[version] = data[start:offset]
            version += 1
    return entries


def read_format_version(db: Connection, path: Path) -> int:
    """Return the file's format version, 0 for a new file. Raise NEWER_FORMAT for an unsupported one."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise ServiceError(
            ErrorReason.NEWER_FORMAT, f"a later relfeed wrote {path} (format {version}): upgrade"
        )
    return version


def migrate_schema(db: Connection, path: Path) -> None:
    """Create the tables, or convert those of format 1. After a crash, the next call resumes."""
    version = read_format_version(db, path)
    if not version:
        db.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;")
    db.executescript("PRAGMA journal_mode = WAL")  # a copy made by VACUUM INTO has lost the mode
    if version < FORMAT_VERSION:
        preparation = _RENAME_FORMAT_1_TABLES if version else _RECORD_AND_INDEX_TABLES
        db.executescript(
            f"BEGIN; {preparation} {_DATA_TABLES} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
        )
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'format_1_log'").fetchone():
        while _move_format_1_rows(db):
            pass
        # The vacuum removes the free pages, which format 1 did not zero.
        db.executescript(
            "BEGIN; DROP TABLE format_1_log; DROP TABLE format_1_blobs; PRAGMA incremental_vacuum; COMMIT;"
        )


def _move_format_1_rows(db: Connection) -> bool:
    """Move about `_MIGRATION_STEP_BYTES` in one transaction. Return whether rows may remain."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        moved_bytes = 0
        while moved_bytes < _MIGRATION_STEP_BYTES:
            if row := db.execute("SELECT * FROM format_1_log ORDER BY record, version LIMIT 1").fetchone():
                write_entry(db, *row)
                db.execute("DELETE FROM format_1_log WHERE record = ? AND version = ?", row[:2])
            elif row := db.execute("SELECT * FROM format_1_blobs LIMIT 1").fetchone():
                write_blob(db, *row)
                db.execute("DELETE FROM format_1_blobs WHERE record = ? AND name = ?", row[:2])
            else:
                return False
            moved_bytes += len(row[2])
    return True


def _compute_padding_size(data_size: int) -> int:
    """Return the padding with which the data just fails to fill its last overflow page.

    SQLite then keeps the minimum of the row in the B-tree page.
    """
    return _MIN_LOCAL_BYTES + -(data_size + _MAX_ROW_HEADER_BYTES) % _OVERFLOW_BYTES
