"""What any release stored opens without loss, and its writes are recognized when retried."""

import base64
import json
import shutil
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

import relfeed
from relfeed_service.storage.serialization import FORMAT_VERSION, decode_value
from relfeed_service.storage.store import ENTRY_ID_BYTES
from tests.servers import Redis, Server, wait_until
from tests.session_helpers import get_session_snapshot
from tests.stored import sample

FORMAT_VERSIONS = range(1, FORMAT_VERSION + 1)


def get_fixture_path(format_version, name):
    return Path(__file__).with_name(f"format-{format_version}") / name


def assert_equal_sessions(session, expected_session):
    assert session.feedback() == expected_session.feedback()
    assert session.info().method == expected_session.info().method
    assert get_session_snapshot(session) == get_session_snapshot(expected_session)
    histories = [
        [(e.id, e.grade, e.weight, e.reviewer) for e in s.list_feedback_events()]
        for s in (session, expected_session)
    ]
    assert histories[0] == histories[1]
    np.testing.assert_equal(session.refined_query(), expected_session.refined_query())


@pytest.fixture(scope="module")
def new_sessions(server):
    """The same content, written by this version."""
    with relfeed.Client(server.address) as client:
        yield sample.write_format1_content(client), sample.write_format2_content(client)


@pytest.fixture
def open_fixture(tmp_path):
    def start_server(format_version, store):
        if store == "redis":
            redis = stack.enter_context(Redis(tmp_path / "redis"))
            for line in get_fixture_path(format_version, "redis.jsonl").read_text().splitlines():
                redis.client.execute_command(*map(base64.b64decode, json.loads(line)))
            flags = ["--redis-url", redis.url]
        else:
            flags = [
                "--data-dir",
                Path(shutil.copy(get_fixture_path(format_version, "relfeed.db"), tmp_path)).parent,
            ]
        server = stack.enter_context(Server(tmp_path, *flags, env=sample.ENVIRONMENT))
        client = stack.enter_context(relfeed.Client(server.address, api_key=sample.API_KEY))
        return server, client, {info.collection: client.session(info.id) for info in client.list_sessions()}

    with ExitStack() as stack:
        yield start_server


@pytest.mark.parametrize("format_version", FORMAT_VERSIONS)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_store_opens_and_accepts_writes(open_fixture, format_version, store, new_sessions):
    server, client, sessions = open_fixture(format_version, store)
    own_session, shared_session = sessions[None], sessions["shelf"]
    if format_version >= 2:
        assert_equal_sessions(sessions["catalog"], new_sessions[1])
        assert (
            sessions["catalog"].check_recall().sample_size == new_sessions[1].check_recall().sample_size == 2
        )
    assert own_session.feedback() == sample.OWN_FEEDBACK
    for _ in range(2):  # the second time, after a write in today's format and a restart
        own_session.submit_feedback(**sample.FIRST_ANSWERS)
        with pytest.raises(relfeed.AlreadyExists):
            own_session.submit_feedback(sample.IDS[9], request_id="first")
        assert_equal_sessions(own_session, new_sessions[0])
        own_session.submit_feedback(relevant=sample.IDS[35])
        server.stop()
        server.start()

    assert shared_session.feedback() == sample.SHARED_FEEDBACK
    assert set(shared_session.step(relevant=[11]).ranking.ids) == set(range(10, 30)) - {11, 12, 25}
    assert shared_session.add_candidates(sample.VECTORS, range(40)) == 19  # and no vector differs
    with pytest.raises(relfeed.FailedPrecondition):
        client.collection("shelf").delete()


@pytest.mark.parametrize("format_version", FORMAT_VERSIONS)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_stored_collection_can_be_changed(open_fixture, format_version, store):
    server, client, sessions = open_fixture(format_version, store)
    assert client.collection("shelf").remove_items([12, 0]) == 2
    assert client.collection("shelf").upsert_items(sample.VECTORS[:2], ids=[12, 25]) == 1
    server.stop()
    server.start()
    assert sessions["shelf"].feedback() == {25: 0}
    assert set(sessions["shelf"].rank(None).ids) == set(range(10, 30)) - {12, 25}
    assert client.collection("shelf").item_count == 39


def test_candidate_removed_from_format1_session_is_erased(open_fixture, tmp_path):
    def is_stored():
        return any(sample.IDS[35].encode() in path.read_bytes() for path in tmp_path.glob("relfeed.db*"))

    _, _, sessions = open_fixture(1, "sqlite")
    assert is_stored()
    sessions[None].remove_candidates(sample.IDS[35])
    wait_until(lambda: not is_stored())
    assert sessions[None].rank(None, include_labeled=True).total == 39


def test_retry_of_format1_upload_is_recognized(open_fixture):
    """The SDK generated these request ids, so they are read from the fixture."""
    path = get_fixture_path(1, "relfeed.db")
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
        entries = database.execute("SELECT entry FROM log ORDER BY record, version").fetchall()
    request_ids = [decode_value(entry[ENTRY_ID_BYTES:]).fields["request"][0] for (entry,) in entries]
    _, client, sessions = open_fixture(1, "sqlite")
    assert sample.create_own_session(client, request_ids[0]).id == sessions[None].id
    options = {"feedback": {sample.IDS[35]: 1}, "request_id": request_ids[3]}
    assert sessions[None].add_candidates(sample.VECTORS[30:], sample.IDS[30:], **options) == 10
    assert client.create_collection("shelf", sample.VECTORS, request_id=request_ids[5]).item_count == 40
    assert (
        client.create_session("shelf", range(10, 20), query=0, request_id=request_ids[6]).id
        == sessions["shelf"].id
    )
    options = {"feedback": sample.SHARED_FEEDBACK, "request_id": request_ids[7]}
    assert sessions["shelf"].add_candidates(ids=range(20, 30), **options) == 10
    with pytest.raises(relfeed.AlreadyExists):
        client.create_collection("shelf", sample.VECTORS + 1, request_id=request_ids[5])


@pytest.mark.parametrize("format_version", FORMAT_VERSIONS)
def test_export_imports(format_version, client, new_sessions):
    session = client.import_session(get_fixture_path(format_version, "exported"))
    assert session.feedback() == sample.OWN_FEEDBACK
    assert get_session_snapshot(session) == get_session_snapshot(new_sessions[0])
