import pytest

from relfeed_service.storage.redis_topology import Address, ConnectedReplica, Shard, select_required_replicas

CONFIRMING, SILENT, SYNCHRONIZING = (True, 0), (True, 30), (False, 0)


def make_addresses(hosts):
    return frozenset(Address(host, 6379) for host in hosts)


@pytest.mark.parametrize(
    ("live", "down", "connected", "expected"),
    [
        pytest.param("ab", "", {"a": CONFIRMING, "b": CONFIRMING}, "ab", id="healthy"),
        pytest.param("ab", "", {"a": CONFIRMING}, "ab", id="live-but-disconnected"),
        pytest.param("ab", "", {"a": CONFIRMING, "b": SYNCHRONIZING}, "a", id="synchronizing"),
        pytest.param("a", "b", {"a": CONFIRMING, "b": SILENT}, "a", id="paused"),
        pytest.param("a", "b", {"b": CONFIRMING}, "ab", id="partitioned-with-primary"),
        pytest.param("ab", "", {"a": SILENT, "c": CONFIRMING}, "abc", id="undiscovered"),
        pytest.param("ab", "", {"x": CONFIRMING, "y": CONFIRMING}, "ab", id="translated-addresses"),
        pytest.param("a", "b", {"x": CONFIRMING, "y": CONFIRMING}, "xy", id="translated-and-down"),
    ],
)
def test_required_replicas_cover_every_promotable_one(live, down, connected, expected):
    shard = Shard(Address("primary", 6379), make_addresses(live), make_addresses(down))
    replicas = [ConnectedReplica(Address(host, 6379), *state) for host, state in connected.items()]
    assert select_required_replicas(shard, replicas) == make_addresses(expected)
