"""A write is acknowledged only once every replica that could be promoted has it."""

import os
from contextlib import closing

import pytest

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage.redis import open_redis
from relfeed_service.storage.redis_durability import RedisSetupError
from relfeed_service.storage.store import LOG_START
from tests.faults.replication import ReplicatedCluster, SentinelGroup, is_primary
from tests.servers import Redis, wait_until
from tests.storage.logs import append_entries, expect_error, is_healthy, make_entry

PASSWORD, SENTINEL_PASSWORD = "p@ss/w0rd#of-redis", "password-of-sentinel"


@pytest.fixture(scope="module", params=["sentinel", "cluster"])
def group(request, tmp_path_factory):
    """Each primary has one replica."""
    directory = tmp_path_factory.mktemp(request.param)
    is_sentinel = request.param == "sentinel"
    with (
        SentinelGroup(directory, replica_count=1) if is_sentinel else ReplicatedCluster(directory) as running
    ):
        yield running


@pytest.fixture
def store(group):
    group.wait_until_stable()
    with closing(open_redis(group.url)) as opened_store:
        wait_until(lambda: is_healthy(opened_store))
        yield opened_store


def find_primary(group, key):
    (primary,) = [node for node in group.get_primaries() if node.client.keys(f"relfeed:{{{key}}}")]
    return primary


def read_entries(store, key):
    """Return the log's entries, once the store is healthy again."""
    wait_until(lambda: is_healthy(store))
    return store.read_log(key).entries


def test_writes_without_replica_fail_until_it_returns(group, store, key):
    _, (_, end) = append_entries(store, key, 1)
    (replica,) = group.get_replicas(find_primary(group, key))
    replica.kill()
    try:
        entry = make_entry()
        with expect_error(ErrorReason.STORE_UNAVAILABLE, "0 of 1 required Redis replicas"):
            store.append_entry(key, end, entry, None)
        with closing(open_redis(group.url)) as new_store:  # it never saw the replica alive
            tail = new_store.read_log(key, end)
            assert tail.entries == [entry]
            with expect_error(ErrorReason.STORE_UNAVAILABLE, "--redis-min-replicas 0"):
                new_store.confirm_durability(key, tail.end)
            with expect_error(ErrorReason.STORE_UNAVAILABLE):
                new_store.check_health()
        with closing(open_redis(group.url, min_replicas=0)) as available_store:
            assert available_store.append_entry(key, tail.end, make_entry(), None)
    finally:
        replica.start()
    wait_until(lambda: is_healthy(store))
    store.confirm_durability(key, tail.end)


def test_partitioned_primary_acknowledges_no_write_that_failover_loses(group, store, key):
    entries, (_, end) = append_entries(store, key, 1)
    primary = find_primary(group, key)
    (replica,) = group.get_replicas(primary)
    lost_entry = make_entry()
    with group.isolate_nodes(primary):
        with expect_error(ErrorReason.STORE_UNAVAILABLE):
            store.append_entry(key, end, lost_entry, None)
        wait_until(lambda: is_primary(replica))
    group.wait_until_stable()
    assert read_entries(store, key) == entries
    with expect_error(ErrorReason.STORE_UNAVAILABLE, "the log changed"):
        store.confirm_durability(key, end.advance_past(lost_entry))


def test_isolated_primary_does_not_report_record_as_missing(group, store, key):
    """Its successor may have the record."""
    append_entries(store, key, 1)
    primary = find_primary(group, key)
    store.delete_record(key)
    assert store.read_log(key) is None
    with group.isolate_nodes(primary), expect_error(ErrorReason.STORE_UNAVAILABLE):
        store.read_log(key)


def test_replica_on_minority_side_does_not_suffice(tmp_path, key):
    with (
        SentinelGroup(tmp_path, password=PASSWORD, sentinel_password=SENTINEL_PASSWORD) as group,
        closing(open_redis(group.url, PASSWORD)) as store,
    ):
        wait_until(lambda: is_healthy(store))
        entries, (_, end) = append_entries(store, key, 1)
        primary = find_primary(group, key)
        minority_replica, majority_replica = group.get_replicas(primary)
        majority_replica.client.config_set("replica-priority", 0)  # postpones its promotion
        with group.isolate_nodes(primary, minority_replica):
            with expect_error(ErrorReason.STORE_UNAVAILABLE, "1 of 2 required"):
                store.append_entry(key, end, make_entry(), None)
            wait_until(lambda: all(one.count_down_replicas() == 1 for one in group.sentinels))
            store.run_maintenance()
            with expect_error(ErrorReason.STORE_UNAVAILABLE, "1 of 2 required"):
                store.append_entry(key + "other", LOG_START, make_entry(), None)
            majority_replica.client.config_set("replica-priority", 100)
            wait_until(lambda: is_primary(majority_replica))
        group.wait_until_stable()
        assert read_entries(store, key) == entries

        group.get_replicas(find_primary(group, key))[0].pause()
        group.sentinels[0].kill()
        wait_until(lambda: is_healthy(store))  # the remaining replica suffices
        assert store.append_entry(key, end, make_entry(), None)


def test_replica_in_full_synchronization_does_not_block_writes(tmp_path, key):
    with SentinelGroup(tmp_path) as group, closing(open_redis(group.url)) as store:
        wait_until(lambda: is_healthy(store))
        _, (_, end) = append_entries(store, key, 1)
        primary, replica, _ = group.nodes
        primary.client.config_set("repl-diskless-sync-delay", 1000)
        pipeline = replica.client.pipeline()  # a new replication id forces a full synchronization
        pipeline.replicaof("NO", "ONE").replicaof("127.0.0.1", primary.proxy.port).execute()
        wait_until(lambda: "wait_bgsave" in str(primary.client.info("replication")))
        wait_until(lambda: is_healthy(store))
        assert store.append_entry(key, end, make_entry(), None)


def test_write_fails_while_only_replica_has_no_aof(group, store, key):
    _, (_, end) = append_entries(store, key, 1)
    (replica,) = group.get_replicas(find_primary(group, key))
    replica.client.config_set("appendonly", "no")
    try:
        with expect_error(ErrorReason.STORE_UNAVAILABLE, "append-only file"):
            store.append_entry(key, end, make_entry(), None)
    finally:
        replica.client.config_set("appendonly", "yes")


def test_open_with_non_durable_replica_is_rejected(group):
    group.wait_until_stable()
    (replica,) = group.get_replicas(group.get_primaries()[0])
    with closing(open_redis(group.url)) as store:
        wait_until(lambda: is_healthy(store))
    replica.client.config_set("appendfsync", "everysec")
    try:
        with pytest.raises(RedisSetupError, match="appendfsync everysec"):
            open_redis(group.url)
        open_redis(group.url, disposable=True).close()
    finally:
        replica.client.config_set("appendfsync", "always")


def test_standalone_with_min_replicas_waits_for_replica(tmp_path):
    def is_acknowledged():
        try:
            return store.append_entry(os.urandom(8).hex(), LOG_START, make_entry(), None)
        except ServiceError:
            return False

    with (
        Redis(tmp_path / "primary", "--repl-diskless-sync-delay", 0, binary="valkey-server") as primary,
        closing(open_redis(primary.url, min_replicas=1)) as store,
    ):
        assert not is_acknowledged()
        with Redis(tmp_path / "replica", "--replicaof", "127.0.0.1", primary.port, binary="valkey-server"):
            wait_until(is_acknowledged)
