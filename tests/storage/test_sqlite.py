"""Erasure, migration, corruption and deleted files in the SQLite store."""

import fcntl
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from relfeed_service.domain.errors import ErrorReason
from relfeed_service.storage import sqlite_schema
from relfeed_service.storage.sqlite import SqliteCacheStore, SqliteStore
from relfeed_service.storage.sqlite_files import WriteLock
from relfeed_service.storage.store import LOG_START
from tests.servers import ROOT, wait_until
from tests.storage.logs import append_entries, expect_error, make_entry

FORMAT_1_PATH = ROOT / "tests/stored/format-1/relfeed.db"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "relfeed.db"


@pytest.fixture
def store(path):
    with closing(SqliteStore(path)) as opened_store:
        yield opened_store


def read_files(directory):
    """Read in another process: closing a database file here would drop SQLite's locks on it."""
    return subprocess.run(["cat", *directory.iterdir()], capture_output=True, check=True).stdout


def query_database(path, query, *parameters):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(query, parameters).fetchall()


def overwrite_file(path, offset):
    script = (
        f"import os; os.pwrite(os.open({str(path)!r}, os.O_WRONLY), b'x' * {path.stat().st_size}, {offset})"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("removal", ["delete_record", "expiry", "delete_blobs", "swap_blobs", "truncate"])
def test_removed_data_is_erased_from_all_files_while_open(store, tmp_path, removal):
    secret = os.urandom(16)
    entry = make_entry(secret if removal in ("delete_record", "expiry", "truncate") else b"")
    store.put_blobs("key", {"blob": b"" if removal == "truncate" else secret * 200_000}, 100)
    store.append_entry("key", LOG_START, entry, None)
    end = LOG_START.advance_past(entry)
    store.run_maintenance()
    assert secret in read_files(tmp_path)
    {
        "delete_record": lambda: store.delete_record("key"),
        "expiry": lambda: store.set_expiry("key", end, 0.01),
        "delete_blobs": lambda: store.delete_blobs("key", ["blob"]),
        "swap_blobs": lambda: store.swap_blobs("key", {"blob": (secret, b"new")}),
        "truncate": lambda: store.append_entry("key", end, make_entry(), None, truncate=True),
    }[removal]()
    wait_until(lambda: store.run_maintenance() or secret not in read_files(tmp_path))


@pytest.fixture(autouse=True)
def shorten_maintenance_intervals(monkeypatch):
    monkeypatch.setattr("relfeed_service.storage.sqlite_database._ERASURE_INTERVAL", 0.1)
    monkeypatch.setattr("relfeed_service.storage.sqlite_database._CHECKPOINT_INTERVAL", 0)


def test_swap_of_equal_size_writes_only_changed_pages(store, path):
    old_blob, wal_path = os.urandom(64 << 10), path.with_name("relfeed.db-wal")
    new_blob = bytes(16) + old_blob[16:30_000] + bytes(1500) + old_blob[31_500:]
    store.put_blobs("key", {"blob": old_blob}, 100)
    previous_size = wal_path.stat().st_size
    assert store.swap_blobs("key", {"blob": (old_blob[:16], new_blob)})
    assert (wal_path.stat().st_size - previous_size) // 4096 <= 3
    assert store.get_blobs("key", ["blob"]) == [new_blob]


def test_long_read_postpones_erasure_but_not_writes(store, path, tmp_path):
    secret = os.urandom(16)
    store.put_blobs("key", {"blob": secret}, 100)
    with closing(sqlite3.connect(path)) as backup:
        backup.executescript("BEGIN; SELECT * FROM blobs;")
        store.delete_record("key")
        store.run_maintenance()
        append_entries(store, "other", 2)
        assert backup.execute("SELECT data FROM blobs").fetchall() == [(secret,)]
    wait_until(lambda: store.run_maintenance() or secret not in read_files(tmp_path))


def test_rebalanced_pages_keep_no_copy_of_deleted_data(path):
    """Without the rows' padding, this leaves data of several deleted records in the file."""
    rng, ends, deleted_keys = random.Random(0), {}, set()
    with closing(SqliteStore(path, durable=False)) as store:
        for step in range(8000):
            choice = rng.random()
            if choice < 0.06 or not ends:
                ends[f"{step:06}"] = LOG_START
            key = rng.choice(list(ends))
            marker = f"<{key}>".encode()
            if choice < 0.6:
                entry = make_entry(marker * rng.randint(5, 40))
                assert store.append_entry(key, ends[key], entry, None)
                ends[key] = ends[key].advance_past(entry)
            elif choice < 0.96:
                store.put_blobs(key, {str(step): marker * rng.choice([3, 20, 100, 300, 900])}, 1000)
            else:
                store.delete_record(key)
                deleted_keys.add(key)
                del ends[key]
    stored_keys = {key.decode() for key in re.findall(rb"<(\d{6})>", path.read_bytes())}
    assert not stored_keys & deleted_keys
    assert min(len(stored_keys), len(deleted_keys)) > 100


def test_long_log_is_read_from_every_position(store):
    rng, entries, positions = random.Random(0), [], [LOG_START]
    for _ in range(120):
        entries.append(make_entry(bytes(rng.choice([0, 200, 200, 1000, 4016, 4017, 9000]))))
        assert store.append_entry("key", positions[-1], entries[-1], None)
        positions.append(positions[-1].advance_past(entries[-1]))
        assert store.read_log_ends("key").entries[-1] == entries[-1]
    for version, known in enumerate(positions):
        assert store.read_log("key", known).entries == entries[version:]


def test_maintenance_after_delete_shrinks_files(store, tmp_path):
    def get_total_bytes():
        return sum(file.stat().st_size for file in tmp_path.glob("*.db*"))

    for index in range(10):
        store.put_blobs("key", {str(index): bytes(4 << 20)}, 100)
    wait_until(lambda: store.run_maintenance() or 40 << 20 < get_total_bytes() < 45 << 20)
    store.delete_record("key")
    wait_until(lambda: store.run_maintenance() or get_total_bytes() < 5 << 20)


def test_checkpoints_during_writes_lose_nothing(path, store):
    def upload_blobs():
        with closing(SqliteStore(path)) as uploader:
            for index in range(20):
                uploader.put_blobs("upload", {str(index): bytes([index]) * (4 << 20)}, 100)

    with ThreadPoolExecutor(2) as executor, closing(SqliteStore(path)) as maintainer:
        upload, log = executor.submit(upload_blobs), executor.submit(append_entries, store, "log", 200)
        wait_until(lambda: maintainer.run_maintenance() or (upload.done() and log.done()))
    upload.result()
    assert store.read_log("log").entries == log.result()[0]
    assert all(store.get_blobs("upload", [str(i)]) == [bytes([i]) * (4 << 20)] for i in range(20))
    assert query_database(path, "PRAGMA integrity_check") == [("ok",)]


def test_write_lock_goes_to_waiter_before_previous_holder(path):
    order = []

    def acquire_lock():
        with waiter.hold_lock():
            order.append("waiter")

    def is_waiter_queued():
        with path.with_suffix(".queue").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True

    with closing(WriteLock(path)) as holder, closing(WriteLock(path)) as waiter:
        thread = threading.Thread(target=acquire_lock)
        with holder.hold_lock():
            thread.start()
            wait_until(is_waiter_queued)
        with holder.hold_lock():
            order.append("holder")
        thread.join()
    assert order == ["waiter", "holder"]


def test_database_file_alone_is_complete_after_maintenance(store, path, tmp_path_factory):
    entries, _ = append_entries(store, "key", 3)
    store.run_maintenance()
    copy_path = tmp_path_factory.mktemp("copy") / "relfeed.db"
    subprocess.run(["cp", path, copy_path], check=True)
    with closing(SqliteStore(copy_path)) as copy:
        assert copy.read_log("key").entries == entries


@pytest.mark.parametrize("name", ["", "relfeed.db", "relfeed.db-wal"])
def test_write_after_file_is_deleted_is_not_acknowledged(store, tmp_path, name):
    _, (_, end) = append_entries(store, "key", 1)
    (tmp_path / name).unlink() if name else shutil.rmtree(tmp_path)
    for call in (
        lambda: store.append_entry("key", end, make_entry(), None),
        lambda: store.confirm_durability("key"),
        store.check_health,
    ):
        with expect_error(ErrorReason.STORE_UNAVAILABLE):
            call()


def test_open_of_vacuumed_copy_restores_wal_mode(store, path, tmp_path):
    append_entries(store, "key", 1)
    query_database(path, "VACUUM INTO ?", str(tmp_path / "copy.db"))
    SqliteStore(tmp_path / "copy.db").close()
    assert query_database(tmp_path / "copy.db", "PRAGMA journal_mode") == [("wal",)]


def test_open_of_newer_format_is_rejected(path):
    query_database(path, "PRAGMA user_version = 3")
    with expect_error(ErrorReason.NEWER_FORMAT):
        SqliteStore(path)


@pytest.mark.parametrize("completed_steps", [None, 0, 3, 9])
def test_format_1_migration_keeps_everything_after_interruption(path, monkeypatch, completed_steps):
    shutil.copy(FORMAT_1_PATH, path)
    deleted_data = b"deleted before the upgrade"
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = FAST")
        db.execute("INSERT INTO blobs VALUES (0, 'deleted', ?)", (deleted_data * 10_000,))
        db.execute("DELETE FROM blobs WHERE record = 0")
    assert deleted_data in path.read_bytes()
    log = query_database(path, "SELECT key, entry FROM records JOIN log ON id = record ORDER BY log.version")
    blobs = query_database(path, "SELECT key, name, data FROM records JOIN blobs ON id = record")

    if completed_steps is not None:
        move_rows, steps = sqlite_schema._move_format_1_rows, list(range(completed_steps))
        with monkeypatch.context() as patch, pytest.raises(IndexError):
            patch.setattr(sqlite_schema, "_MIGRATION_STEP_BYTES", 1)
            patch.setattr(sqlite_schema, "_move_format_1_rows", lambda db: steps.pop() >= 0 and move_rows(db))
            SqliteStore(path)

    with closing(SqliteStore(path)) as store:
        for key in dict(log):
            assert store.read_log(key).entries == [entry for entry_key, entry in log if entry_key == key]
        assert all(store.get_blobs(key, [name]) == [data] for key, name, data in blobs)
    assert query_database(path, "PRAGMA user_version") == [(2,)]
    assert deleted_data not in path.read_bytes()


def test_corrupt_database_is_damaged_data(path):
    with closing(SqliteStore(path)) as store:
        append_entries(store, "key", 1)
    overwrite_file(path, 4096)
    with closing(SqliteStore(path)) as store:
        for call in (lambda: store.read_log("key"), lambda: append_entries(store, "other", 1)):
            with expect_error(ErrorReason.DAMAGED_DATA, "restore it from a backup"):
                call()
    overwrite_file(path, 0)
    with expect_error(ErrorReason.DAMAGED_DATA):
        SqliteStore(path)


def test_truncated_log_row_is_damaged_data(store, path):
    append_entries(store, "key", 3)
    query_database(path, "UPDATE log SET data = substr(data, 1, 13)")
    for read in (store.read_log, store.read_log_ends):
        with expect_error(ErrorReason.DAMAGED_DATA):
            read("key")
    assert store.delete_record("key")


@pytest.mark.parametrize("offset", [0, 4096])
def test_corrupt_cache_is_discarded_at_start(path, offset):
    with closing(SqliteCacheStore(path)) as cache:
        cache.put_blobs("key", {"blob": b"old"}, 100)
    overwrite_file(path, offset)
    with closing(SqliteCacheStore(path)) as cache:
        assert cache.get_blobs("key", ["blob"]) == [None]
        cache.put_blobs("key", {"blob": b"new"}, 100)
        assert cache.get_blobs("key", ["blob"]) == [b"new"]


@pytest.mark.parametrize("damage", ["overwrite", "delete"])
def test_damaged_cache_is_replaced_for_all_workers(path, damage):
    with closing(SqliteCacheStore(path)) as first, closing(SqliteCacheStore(path)) as second:
        first.put_blobs("key", {"blob": b"old"}, 100)
        first.run_maintenance()
        overwrite_file(path, 0) if damage == "overwrite" else path.unlink()
        assert second.delete_record("key")
        second.put_blobs("key", {"blob": b"new"}, 100)
        first.check_health()
        first.run_maintenance()
        assert first.get_blobs("key", ["blob"]) == [b"new"]
