"""Large records, resharding, health and changing addresses on a Cluster."""

import os
from contextlib import ExitStack, closing

import pytest
from redis.crc import key_slot

from relfeed_service.domain.errors import ErrorReason
from relfeed_service.storage.redis import open_redis
from relfeed_service.storage.redis_scripts import BUCKET_BYTES
from relfeed_service.storage.store import LOG_START
from tests.faults.proxy import Proxy
from tests.servers import RedisCluster, wait_until
from tests.storage.logs import append_entries, expect_error, is_healthy, make_entry

BLOBS = {f"segment/{index}": os.urandom(2 << 20) for index in range(20)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def store(cluster):
    with closing(open_redis(cluster.url)) as opened_store:
        yield opened_store


def put_large_record(store, key, ttl=None):
    for name, data in BLOBS.items():
        store.put_blobs(key, {name: data}, 100)
    return append_entries(store, key, 1, ttl)[1][-1]


def find_keys(cluster, key):
    """Return the node that has the record, and the record's Redis keys."""
    (result,) = [(node, keys) for node in cluster.nodes if (keys := node.client.keys(f"relfeed:{{{key}}}*"))]
    return result


def get_max_key_bytes(node, keys):
    return max(sum(node.client.hstrlen(key, field) for field in node.client.hkeys(key)) for key in keys)


def run_cluster_command(node, *words):
    return node.client.execute_command("CLUSTER", *words)


def test_large_record_has_bounded_keys_with_one_expiry(cluster, store, key):
    end = put_large_record(store, key, ttl=1000)
    node, keys = find_keys(cluster, key)
    assert len(keys) == 3
    assert get_max_key_bytes(node, keys) <= BUCKET_BYTES
    store.put_blobs(key, {"late": bytes(BUCKET_BYTES - 100)}, 100)
    _, keys = find_keys(cluster, key)
    assert [900 < node.client.ttl(one) <= 1000 for one in keys] == [True] * 4
    store.set_expiry(key, end, None)
    assert {node.client.ttl(one) for one in keys} == {-1}
    store.set_expiry(key, end, 0.05)
    wait_until(lambda: not node.client.exists(*keys))


def test_delete_record_removes_every_key(cluster, store, key):
    put_large_record(store, key)
    node, keys = find_keys(cluster, key)
    store.delete_record(key)
    assert not node.client.exists(*keys)


def test_maintenance_splits_large_format_1_record(cluster, store, key):
    entry = make_entry()
    store.append_entry(key, LOG_START, entry, 1000)
    node, (record_key,) = find_keys(cluster, key)
    node.client.hset(record_key, mapping={f"blob:{name}": data for name, data in BLOBS.items()})
    assert store.get_blobs(key, list(BLOBS)) == list(BLOBS.values())
    store.run_maintenance()
    _, keys = find_keys(cluster, key)
    assert get_max_key_bytes(node, keys) <= BUCKET_BYTES
    assert all(node.client.ttl(one) > 900 for one in keys)
    assert store.get_blobs(key, list(BLOBS)) == list(BLOBS.values())
    assert store.read_log(key).entries == [entry]


@pytest.mark.parametrize("is_record_first", [True, False])
def test_partly_migrated_record_is_unavailable_and_then_complete(cluster, store, key, is_record_first):
    end = put_large_record(store, key, ttl=1000)
    source, keys = find_keys(cluster, key)
    target, slot = next(node for node in cluster.nodes if node is not source), key_slot(keys[0])
    source_id, target_id = run_cluster_command(source, "MYID"), run_cluster_command(target, "MYID")
    run_cluster_command(target, "SETSLOT", slot, "IMPORTING", source_id)
    run_cluster_command(source, "SETSLOT", slot, "MIGRATING", target_id)
    first_key, *other_keys = sorted(keys, reverse=not is_record_first)

    source.client.migrate("127.0.0.1", target.port, [first_key], 0, 30_000)
    for call in (
        lambda: store.get_blobs(key, list(BLOBS)),
        lambda: store.append_entry(key, end, make_entry(), None),
        lambda: store.delete_record(key),
    ):
        with expect_error(ErrorReason.STORE_UNAVAILABLE):
            call()

    source.client.migrate("127.0.0.1", target.port, other_keys, 0, 30_000)
    assert store.append_entry(key, end, make_entry(), None)  # follows ASK
    for node in (target, source):
        run_cluster_command(node, "SETSLOT", slot, "NODE", target_id)
    assert store.get_blobs(key, list(BLOBS)) == list(BLOBS.values())  # follows MOVED
    assert {target.client.ttl(one) for one in keys} == {-1}


@pytest.mark.parametrize("index", range(3))
def test_health_check_covers_every_shard(cluster, store, index):
    client = cluster.nodes[index].client
    client.config_set("maxmemory", 1)
    try:
        with expect_error(ErrorReason.STORE_FULL):
            store.check_health()
    finally:
        client.config_set("maxmemory", 0)
    store.check_health()


def test_store_recovers_after_all_nodes_change_address(tmp_path):
    """The URL's address stays valid, as a DNS name does."""

    def announce_new_ports(stack):
        ports = [stack.enter_context(Proxy(node.port)).port for node in cluster.nodes]
        for node, port in zip(cluster.nodes, ports, strict=True):
            node.client.config_set("cluster-announce-port", port)
        wait_until(lambda: all(b":%d@" % p in run_cluster_command(cluster.nodes[0], "NODES") for p in ports))

    with RedisCluster(tmp_path) as cluster, ExitStack() as stack, ExitStack() as old_proxies:
        announce_new_ports(old_proxies)
        store = stack.enter_context(closing(open_redis(cluster.url)))
        logs = {str(index): append_entries(store, str(index), 1)[0] for index in range(10)}
        announce_new_ports(stack)
        old_proxies.close()
        wait_until(lambda: is_healthy(store))
        assert {key: store.read_log(key).entries for key in logs} == logs
