"""The store, the cache directory and memory stay within their bounds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import relfeed
from tests.servers import Redis, Server, wait_until
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors(1000, 16)
MIB = 1 << 20


def count_stored_bytes(redis, pattern="*"):
    keys = redis.client.scan_iter(pattern, _type="hash")
    return sum(len(value) for key in keys for value in redis.client.hvals(key))


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path / "redis", durable=False) as server:
        yield server


@pytest.fixture
def quota_client(tmp_path, redis):
    flags = ["--redis-url", redis.url, "--disposable-sessions", "--tenant-quota", "200KB"]
    with Server(tmp_path, *flags) as server, relfeed.Client(server.address) as client:
        yield client


def fill_quota(client):
    with pytest.raises(relfeed.ResourceExhausted, match="quota"):
        for _ in range(100):
            client.create_session(VECTORS[:10])


def test_repeated_labels_take_bounded_space(quota_client, redis):
    session = quota_client.create_session(VECTORS, method="rocchio")
    fill_quota(quota_client)
    for _ in range(1000):
        session.submit_feedback(relevant=range(200))
    assert count_stored_bytes(redis, f"*{session.id}*") < VECTORS.nbytes + (64 << 10)


def test_quota_accepts_ordinary_feedback_and_rejects_endless_corrections(quota_client):
    session = quota_client.create_session(VECTORS, method="rocchio")
    fill_quota(quota_client)
    for row in range(300):
        session.submit_feedback(relevant=[row])
        session.submit_feedback(irrelevant=[row])
    with pytest.raises(relfeed.ResourceExhausted, match="quota"):
        for round_index in range(100):
            session.submit_feedback(graded=dict.fromkeys(range(300), round_index % 2))
    assert session.remove_candidates(range(500)) == 500


def test_model_cache_stays_within_quota_and_yields_to_uploads(quota_client, redis):
    quota_client.create_session(VECTORS[:300], query=0, method="claprid").step()
    quota_client.create_session(VECTORS[:100], query=0, method="claprid").step()
    wait_until(lambda: count_stored_bytes(redis, "*:cache*"))
    assert count_stored_bytes(redis) < 200_000
    fill_quota(quota_client)
    assert not count_stored_bytes(redis, "*:cache*")


def test_rejected_add_leaves_no_blobs_and_no_charge(quota_client, redis):
    session = quota_client.create_session(VECTORS[:10])
    stored_bytes = count_stored_bytes(redis, f"*{session.id}*")
    with pytest.raises(relfeed.ResourceExhausted, match="quota"):
        session.add_candidates(make_clustered_vectors(4000, 16))
    assert count_stored_bytes(redis, f"*{session.id}*") == stored_bytes
    assert session.add_candidates(make_clustered_vectors(2000, 16)) == 2000


def test_many_changes_keep_storage_near_that_of_fresh_collection(tmp_path, redis):
    rng = np.random.default_rng(0)
    with (
        Server(tmp_path, "--redis-url", redis.url, "--disposable-sessions") as server,
        relfeed.Client(server.address) as client,
    ):
        collection = client.create_collection("catalog", make_clustered_vectors(2000, 128))
        fresh_bytes = count_stored_bytes(redis)
        for _ in range(150):
            collection.upsert_items(rng.normal(size=(40, 128)), ids=rng.choice(2000, 40, replace=False))
        wait_until(lambda: count_stored_bytes(redis) < 1.5 * fresh_bytes)


def test_batched_uploads_stay_within_cache_size(tmp_path):
    batch = make_clustered_vectors(3900, 1024)  # just under the size at which one upload becomes a file
    with Server(tmp_path, "--cache-size", "64MiB") as server, relfeed.Client(server.address) as client:
        session = client.create_session(batch)
        (worker,) = psutil.Process(server.process.pid).children()
        initial_bytes = worker.memory_info().rss
        for _ in range(24):
            session.add_candidates(batch)
        assert worker.memory_info().rss - initial_bytes < 200 * MIB < 24 * batch.nbytes


def test_cache_directory_stays_within_its_limit(tmp_path):
    vectors = make_clustered_vectors(5000, 1024)
    with Server(tmp_path, "--cache-dir-size", "70MiB") as server, relfeed.Client(server.address) as client:
        sessions = [client.create_session(vectors + offset, query=0, method="rocchio") for offset in range(5)]
        assert all(session.rank(5).total == 4999 for session in sessions)
        assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*.matrix")) <= 70 * MIB
        with pytest.raises(relfeed.ResourceExhausted, match="--cache-dir-size"):
            client.create_session(np.tile(vectors, (4, 1)))


@pytest.mark.parametrize(("old_flags", "new_flags"), [(["60s"], ["10h"]), (["60s"], []), ([], ["10h"])])
def test_changed_idle_timeout_reaches_idle_sessions(tmp_path, old_flags, new_flags):
    def start_server(timeouts):
        return Server(tmp_path, *(f"--idle-timeout={timeout}" for timeout in timeouts))

    def get_lifetime_hours():
        (info,) = client.list_sessions()
        return info.state.expire_time and round(
            (info.state.expire_time - info.create_time).total_seconds() / 3600
        )

    with start_server(old_flags) as server, relfeed.Client(server.address) as client:
        client.create_session(VECTORS, feedback={0: 1})
    with start_server(new_flags) as server, relfeed.Client(server.address) as client:
        wait_until(lambda: get_lifetime_hours() == (10 if new_flags else None), 30)


def test_eviction_during_concurrent_writes_loses_nothing(tmp_path):
    with Server(tmp_path, "--cache-size", "1") as server, relfeed.Client(server.address) as client:
        sessions = [client.create_session(VECTORS[:100], method="rocchio") for _ in range(2)]
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(lambda row: sessions[row % 2].step(relevant=[row // 2]), range(200)))
        assert all(session.feedback() == dict.fromkeys(range(100), 1) for session in sessions)
