"""A server whose Redis is down, misconfigured, full of evictable data, or replaced by a replica."""

import numpy as np
import pytest

import relfeed
from tests.faults.deployment import is_serving
from tests.faults.replication import SentinelGroup, is_primary
from tests.servers import Redis, RedisCluster, Server, wait_until

PASSWORD, SENTINEL_PASSWORD = "p@ss/w0rd#of-redis", "password-of-sentinel"
HIDE_CONFIG = ("--rename-command", "CONFIG", "")


@pytest.mark.parametrize("store_type", [Redis, RedisCluster])
def test_unreachable_redis_gives_retryable_error_until_it_returns(tmp_path, vectors, store_type):
    with (
        store_type(tmp_path / "redis") as store,
        Server(tmp_path, "--redis-url", store.url) as server,
        relfeed.Client(server.address, patience=0) as client,
        relfeed.Client(server.address, patience=60) as retrying_client,
    ):
        session, nodes = client.create_session(vectors, feedback={0: 1.0}), getattr(store, "nodes", [store])
        for node in nodes:
            node.kill()
        for call in (
            lambda: session.submit_feedback([1]),
            session.rank,
            lambda: client.create_session(vectors),
        ):
            with pytest.raises(relfeed.Unavailable, match="Redis is unavailable") as caught:
                call()
            assert caught.value.reason == "STORE_UNAVAILABLE" and caught.value.retry_after > 0
        wait_until(lambda: not is_serving(server))
        assert is_serving(server, "liveness")

        for node in nodes:
            node.start()
        session = retrying_client.session(session.id)
        session.submit_feedback([2])
        assert session.feedback() == {0: 1.0, 2: 1.0}
        assert [info.id for info in retrying_client.list_sessions()] == [session.id]
        wait_until(lambda: is_serving(server))


def test_redis_restarted_without_aof_fails_writes_and_readiness(tmp_path, vectors):
    with (
        Redis(tmp_path / "redis", *HIDE_CONFIG) as store,
        Server(tmp_path, "--redis-url", store.url, "--redis-assume-durable") as server,
        relfeed.Client(server.address, patience=0) as client,
    ):
        client.create_session(vectors)
        store.kill()
        store.command += ["--appendonly", "no"]
        store.start()
        with pytest.raises(relfeed.Unavailable, match="appendonly no"):
            client.create_session(vectors)
        wait_until(lambda: not is_serving(server))


def test_disposable_sessions_under_volatile_lru_evict_labeled_sessions(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((100, 1000), np.float32)
    options = (*HIDE_CONFIG, "--maxmemory", "12mb", "--maxmemory-policy", "volatile-lru")
    with (
        Redis(tmp_path / "redis", *options, durable=False) as store,
        Server(tmp_path, "--redis-url", store.url, "--disposable-sessions") as server,
        relfeed.Client(server.address) as client,
    ):
        # Redis's LRU clock counts seconds, so it can evict an upload in progress, which the SDK then repeats.
        sessions = [client.create_session(vectors, feedback={0: 1.0}) for _ in range(60)]
        remaining_ids = {info.id for info in client.list_sessions()}
        assert 0 < len(remaining_ids) < 30
        with pytest.raises(relfeed.NotFound):
            next(session for session in sessions if session.id not in remaining_ids).rank()


def test_retry_waits_for_replica_and_survives_failover(tmp_path, vectors):
    with (
        SentinelGroup(tmp_path / "redis", 1, PASSWORD, SENTINEL_PASSWORD) as group,
        Server(tmp_path, "--redis-url", group.url, env={"RELFEED_REDIS_PASSWORD": PASSWORD}) as server,
        relfeed.Client(server.address, patience=0) as client,
        relfeed.Client(server.address, patience=60) as retrying_client,
    ):
        primary, replica = group.nodes
        session = client.session(retrying_client.create_session(vectors).id)
        deleted_session = client.session(retrying_client.create_session(vectors).id)
        collection = client.collection(retrying_client.create_collection("items", vectors).name)
        writes = [
            lambda: session.submit_feedback([1], request_id="feedback"),
            lambda: collection.remove_items([1], request_id="removal"),
            deleted_session.delete,
        ]
        replica.pause()
        for write in writes * 2:  # the second attempt finds the first one's effect on the primary
            with pytest.raises(relfeed.Unavailable, match="replicas confirmed") as caught:
                write()
            assert caught.value.retry_after > 0
        replica.resume()

        session = retrying_client.session(session.id)
        assert session.submit_feedback([1], request_id="feedback").version == 2
        group.wait_until_stable()
        primary.kill()
        wait_until(lambda: is_primary(replica))
        assert session.feedback() == {1: 1.0}
        primary.start()
        assert session.step([2]).state.version == 3
        assert PASSWORD not in server.log and SENTINEL_PASSWORD not in server.log


def test_worker_discards_cached_entries_that_failover_lost(tmp_path, vectors):
    """A lagging replica has a shorter log, and then a different one of the same length."""
    with (
        Redis(tmp_path / "redis") as store,
        Server(tmp_path / "a", "--redis-url", store.url) as first_server,
        Server(tmp_path / "b", "--redis-url", store.url) as second_server,
        relfeed.Client(first_server.address) as first_client,
        relfeed.Client(second_server.address) as second_client,
    ):
        session = first_client.create_session(vectors, feedback={0: 1.0})
        (key,) = store.client.keys(f"*{session.id}}}")
        replicated_value = store.client.dump(key)
        session.step([1])
        store.client.restore(key, 0, replicated_value, replace=True)
        second_client.session(session.id).step([2])
        assert session.step([3]).ranking.ids == second_client.session(session.id).rank().ids
        assert session.feedback() == {0: 1.0, 2: 1.0, 3: 1.0}
