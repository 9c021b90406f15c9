"""A corrupt record affects only itself, and a corrupt cache costs only time."""

import struct

import pytest

import relfeed
from tests.servers import Redis, Server
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors()


@pytest.mark.parametrize("reason", ["DAMAGED_DATA", "NEWER_FORMAT"])
def test_listing_reports_unreadable_records_beside_readable_ones(tmp_path, reason):
    with (
        Redis(tmp_path / "redis") as redis,
        Server(tmp_path, "--redis-url", redis.url) as server,
        relfeed.Client(server.address) as client,
    ):
        readable, unreadable = client.create_session(VECTORS), client.create_session(VECTORS)
        client.create_collection("readable", VECTORS)
        collection = client.create_collection("unreadable", VECTORS)
        for key in (
            *redis.client.keys(f"*{unreadable.id}}}"),
            *redis.client.keys(f"*{b'unreadable'.hex()}}}"),
        ):
            entry = redis.client.hget(key, "1")
            newer_entry = entry[:12] + struct.pack("<I", 99) + entry[16:]
            redis.client.hset(key, "1", newer_entry if reason == "NEWER_FORMAT" else entry[:-1] + b"?")
        server.stop()
        server.start()

        assert {i.id: i.error_reason for i in client.list_sessions()} == {
            readable.id: None,
            unreadable.id: reason,
        }
        assert [listed.error_reason for listed in client.list_collections()] == [None, reason]
        if reason == "DAMAGED_DATA":
            unreadable.delete()
            collection.delete()
            assert len(client.list_sessions()) == len(client.list_collections()) == 1


@pytest.mark.parametrize("corruption", ["zeroed", "truncated", "empty"])
def test_corrupt_matrix_file_is_fetched_again(tmp_path, corruption):
    with relfeed.Client(data_directory=tmp_path) as client:
        session = client.create_session(make_clustered_vectors(5000, 1024), query=0, method="rocchio")
        ranking = session.rank(None)
    (path,) = tmp_path.rglob("*.matrix")
    content = path.read_bytes()
    path.write_bytes(
        {"zeroed": content[:-4096] + bytes(4096), "truncated": content[:-4096], "empty": b""}[corruption]
    )
    with relfeed.Client(data_directory=tmp_path) as client:
        assert client.session(session.id).rank(None) == ranking
