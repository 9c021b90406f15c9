"""`relfeed backup` and `relfeed restore`."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import relfeed
from relfeed_service.cli import main
from relfeed_service.storage.sqlite import SqliteStore
from tests.servers import ROOT, Server, wait_until
from tests.storage.logs import append_entries


@pytest.fixture
def run_cli(capsys):
    def run_command(command, file, data_directory, *flags):
        """Return the error message, which is empty on success."""
        exit_code = main([command, str(file), "--data-dir", str(data_directory), *flags])
        message = capsys.readouterr().err
        assert exit_code == bool(message)
        return message

    return run_command


@pytest.fixture
def backup_path(tmp_path, run_cli):
    (tmp_path / "source").mkdir()
    with closing(SqliteStore(tmp_path / "source/relfeed.db")) as store:
        append_entries(store, "key", 2)
        assert not run_cli("backup", tmp_path / "backup", tmp_path / "source")
    return tmp_path / "backup"


def test_backup_while_serving_has_every_acknowledged_label(tmp_path, run_cli):
    vectors, labeled_ids, stop_event = np.random.default_rng(0).normal(size=(5000, 8)), [], threading.Event()

    def submit_labels():
        while not stop_event.is_set() and len(labeled_ids) < len(vectors):
            session.submit_feedback([len(labeled_ids)])
            labeled_ids.append(len(labeled_ids))

    with (
        Server(tmp_path / "source") as server,
        relfeed.Client(server.address) as client,
        ThreadPoolExecutor(1) as executor,
    ):
        session = client.create_session(client.create_collection("items", vectors))
        writer = executor.submit(submit_labels)
        try:
            wait_until(lambda: len(labeled_ids) > 20 or writer.done())
            acknowledged_ids = set(labeled_ids)
            assert not run_cli("backup", tmp_path / "backup", server.directory / "data")
        finally:
            stop_event.set()
        writer.result()
        assert "in use" in run_cli("restore", tmp_path / "backup", server.directory / "data", "--replace")
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600

    assert not run_cli("restore", tmp_path / "backup", tmp_path / "restored/data")
    with Server(tmp_path / "restored") as server, relfeed.Client(server.address) as client:
        session = client.session(session.id)
        assert acknowledged_ids <= session.feedback().keys() <= set(labeled_ids)
        assert session.step(irrelevant=[4999]).ranking.ids
        assert not run_cli("backup", tmp_path / "second", server.directory / "data")


def test_restore_with_replace_discards_store_and_its_wal(tmp_path, backup_path, run_cli):
    (tmp_path / "live").mkdir()
    with closing(SqliteStore(tmp_path / "live/relfeed.db")) as store:
        append_entries(store, "other", 1)
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    assert "lacks the writes" in run_cli("restore", tmp_path / "crashed/relfeed.db", tmp_path / "new")
    assert "--replace" in run_cli("restore", backup_path, tmp_path / "crashed")
    assert not run_cli("restore", backup_path, tmp_path / "crashed", "--replace")
    with closing(SqliteStore(tmp_path / "crashed/relfeed.db")) as store:
        assert (store.has_record("key"), store.has_record("other")) == (True, False)


def test_restore_of_corrupt_backup_changes_nothing(tmp_path, backup_path, run_cli):
    content, rng = backup_path.read_bytes(), random.Random(0)
    variants = [b"", b"text", content[:-1], content[:-4128], content[:4096]]
    for bit in [*rng.sample(range(8 * len(content)), 40), 8 * len(content) - 1]:
        variants.append(flipped := bytearray(content))
        flipped[bit // 8] ^= 1 << bit % 8
    files = {path: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    for variant in variants:
        backup_path.write_bytes(variant)
        assert str(backup_path) in run_cli("restore", backup_path, tmp_path / "source", "--replace")
    assert {path: path.read_bytes() for path in (tmp_path / "source").iterdir()} == files


def test_restore_accepts_plain_format_1_database(tmp_path, run_cli):
    assert not run_cli("restore", ROOT / "tests/stored/format-1/relfeed.db", tmp_path / "data")
    with closing(SqliteStore(tmp_path / "data/relfeed.db")) as store:
        assert len(store.list_members(b"shop".hex() + ":all", "", 10)) == 3


def test_backup_with_wrong_path_names_cause(tmp_path, backup_path, run_cli):
    assert "already exists" in run_cli("backup", backup_path, tmp_path / "source")
    assert "has no relfeed.db" in run_cli("backup", tmp_path / "new", tmp_path / "missing")
    assert "does not exist" in run_cli("backup", tmp_path / "missing/new", tmp_path / "source")
    assert "is not a file" in run_cli("restore", tmp_path / "new", tmp_path / "missing")
    assert not (tmp_path / "missing").exists()
