"""What is deleted, removed or expired leaves the files, and a failed write leaves nothing."""

import os

import numpy as np
import pytest
from scipy import sparse

import relfeed
from relfeed_service.server.config import ServerSettings
from relfeed_service.server.runtime import open_runtime
from relfeed_service.storage import cleanup
from tests.servers import Redis, Server, wait_until
from tests.stored_files import read_stored_files


def make_items(row_count, dimensions):
    vectors = np.random.default_rng(0).normal(size=(row_count, dimensions)).astype(np.float32)
    return vectors, [os.urandom(12).hex() for _ in range(row_count)]


def count_traces(directory, vectors, ids):
    """Count the ids, and the first 16 bytes of vectors, that some file under `directory` holds."""
    contents = read_stored_files(directory).values()
    patterns = [*(item_id.encode() for item_id in ids), *(vector[:4].tobytes() for vector in vectors)]
    return sum(any(pattern in content for content in contents) for pattern in patterns)


@pytest.fixture(scope="module")
def private_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("erasure")) as server:
        yield server


@pytest.mark.parametrize(
    ("shape", "method"), [((300, 16), "auto"), ((5000, 1024), "claprid")], ids=["heap", "matrix file"]
)
@pytest.mark.parametrize(
    "operation", ["delete", "expire", "remove_candidates", "remove_items", "upsert_items"]
)
def test_erased_items_leave_all_files(private_server, shape, method, operation):
    vectors, ids = make_items(*shape)
    vectors += np.float32(len(operation) + len(ids))
    with relfeed.Client(private_server.address) as client:
        collection = (
            client.create_collection("catalog", vectors, ids) if operation.endswith("items") else None
        )
        source = {"vectors": collection} if collection else {"vectors": vectors, "ids": ids}
        options = {"method": method, "idle_timeout": 10 if operation == "expire" else None}
        session = client.create_session(**source, query=ids[0], feedback={ids[1]: 1, ids[9]: 0}, **options)
        session.step(relevant=ids[2], reviewer="reviewer-1")
        erased = vectors[:3], [] if operation == "upsert_items" else ids[:3]
        assert count_traces(private_server.directory, *erased) == 3 + len(erased[1])

        if operation == "upsert_items":
            collection.upsert_items(-vectors[:3], ids=ids[:3])
        elif operation.startswith("remove"):
            getattr(collection or session, operation)(ids[:3])
        elif operation == "delete":
            session.delete()
        wait_until(lambda: not count_traces(private_server.directory, *erased))

        if operation not in ("delete", "expire"):
            ranking = session.rank(None)
            private_server.stop()
            private_server.start()
            assert session.rank(None) == ranking
            session.delete()
        if collection:
            collection.delete()


def test_removed_sparse_item_leaves_redis(tmp_path):
    vectors, ids = make_items(300, 16)
    with (
        Redis(tmp_path / "redis") as redis,
        Server(tmp_path, "--redis-url", redis.url) as server,
        relfeed.Client(server.address) as client,
    ):

        def has_trace():
            values = [v for key in redis.client.scan_iter(_type="hash") for v in redis.client.hvals(key)]
            return any(ids[5].encode() in value or vectors[5].tobytes() in value for value in values)

        session = client.create_session(sparse.csr_array(vectors), ids, feedback={ids[5]: 1, ids[6]: 1})
        assert has_trace()
        session.remove_candidates(ids[5])
        wait_until(lambda: not has_trace())
        ranking = session.rank(None)
        server.stop()
        server.start()
        assert session.rank(None) == ranking


def test_removal_by_killed_server_is_erased_by_next_one(tmp_path, monkeypatch):
    vectors, ids = make_items(300, 16)
    with Server(tmp_path) as server, relfeed.Client(server.address) as client:
        client.create_collection("catalog", vectors, ids).remove_items(ids[:3])
    monkeypatch.setattr(cleanup, "_TAKEOVER_SECONDS", -1)
    open_runtime(ServerSettings(data_dir=tmp_path / "data")).close()
    assert not count_traces(tmp_path, vectors[:3], ids[:3])
    assert count_traces(tmp_path, vectors[3:4], ids[3:4]) == 2
