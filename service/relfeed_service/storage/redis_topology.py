"""Parses a Redis URL, and discovers the primaries and replicas of a standalone, Sentinel or Cluster setup."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS
from redis.retry import Retry

from relfeed_service.storage.redis_durability import RedisSetupError

URL_FORMS = "redis://HOST:PORT, rediss://HOST:PORT, unix://PATH or redis+sentinel://HOST:PORT,HOST:PORT/NAME"
_MAX_LAG_SECONDS = 3  # a working replica confirms every second
_ALL_SLOTS = (range(REDIS_CLUSTER_HASH_SLOTS),)


class Address(NamedTuple):
    host: str  # or the path of a Unix socket
    port: int | None

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


class RedisUrl(NamedTuple):
    seeds: list[Address]
    options: dict[str, Any]  # the arguments of a ConnectionPool, without the address
    sentinel_name: str | None
    sentinel_options: dict[str, Any]


class Shard(NamedTuple):
    primary: Address
    replicas: frozenset[Address]  # those that must confirm a write
    down_replicas: frozenset[Address] = frozenset()  # unreachable for a quorum, so it won't promote them
    slots: tuple[range, ...] = _ALL_SLOTS


class ConnectedReplica(NamedTuple):
    """A replica as its primary sees it."""

    address: Address
    is_online: bool  # whether it has received its initial copy
    lag: int  # seconds since its last confirmation


class Topology(NamedTuple):
    shards: list[Shard]
    has_failover: bool  # whether replicas are part of the setup, even if all are down
    has_quorum: bool = True  # whether the node that reported this reaches a majority of its peers


def parse_redis_url(url: str, password: str | None) -> RedisUrl:
    try:
        parts = urlsplit(url)
        scheme = parts.scheme.removesuffix("+sentinel")
        login, separator, hosts = parts.netloc.rpartition("@")
        path, sentinel_name, default_port = parts.path, None, 6379
        if scheme != parts.scheme:
            name, _, database = path.strip("/").partition("/")
            path, sentinel_name, default_port = f"/{database}", unquote(name), 26379
        url_options = parse_url(f"{scheme}://{login}{separator}{path}?{parts.query}")
        if scheme == "unix":
            seeds = [Address(url_options.pop("path"), None)]
        else:
            locations = [urlsplit(f"//{host}") for host in hosts.split(",")]
            seeds = [Address(one.hostname or "localhost", one.port or default_port) for one in locations]
    except ValueError, KeyError:
        raise RedisSetupError(
            f"--redis-url must be {URL_FORMS}, with special characters percent-encoded"
        ) from None
    options: dict[str, Any] = {
        "socket_timeout": 5,
        "socket_connect_timeout": 2,
        "max_connections": 512,
        "password": password or None,
        **url_options,
        # Only the caller knows whether a write whose reply was lost may be repeated.
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    sentinel_password = options.pop("sentinel_password", None)
    sentinel_options = options | {"username": None, "password": sentinel_password, "db": 0}
    return RedisUrl(seeds, options, sentinel_name, sentinel_options)


def list_connected_replicas(primary: redis.Redis) -> list[ConnectedReplica]:
    info: Any = primary.info("replication")
    states = [info.get(f"slave{index}") for index in range(info.get("connected_slaves", 0))]
    return [
        ConnectedReplica(Address(state["ip"], state["port"]), state["state"] == "online", state.get("lag", 0))
        for state in filter(None, states)
    ]


def select_required_replicas(shard: Shard, connected: list[ConnectedReplica]) -> frozenset[Address]:
    """Return the replicas that WAIT must count for every promotable one to have a write.

    WAIT doesn't say which replicas confirmed. One that is down for the quorum but still follows the primary
    could stand in for a live one, so it counts too. One that is still receiving its initial copy confirms
    nothing, and a failover prefers the others.
    """
    confirming = frozenset(one.address for one in connected if one.is_online and one.lag <= _MAX_LAG_SECONDS)
    if (shard.replicas | shard.down_replicas).isdisjoint(one.address for one in connected):
        return max(shard.replicas, confirming, key=len)  # the primary knows them by other addresses
    return confirming | shard.replicas.difference(one.address for one in connected if not one.is_online)


def discover_standalone(client: redis.Redis, address: Address) -> Topology:
    replicas = frozenset(one.address for one in list_connected_replicas(client) if one.is_online)
    return Topology([Shard(address, replicas)], has_failover=False)


def discover_sentinel(client: redis.Redis, name: str) -> Topology:
    pipeline = client.pipeline(transaction=False)
    for subcommand in ("GET-MASTER-ADDR-BY-NAME", "REPLICAS", "CKQUORUM", "GET-MASTER-ADDR-BY-NAME"):
        pipeline.execute_command("SENTINEL", subcommand, name)
    primary, replica_states, quorum, primary_after = pipeline.execute(raise_on_error=False)
    for reply in (primary, replica_states):
        if isinstance(reply, Exception):
            raise reply
    if primary != primary_after:
        raise redis.ConnectionError("a failover is in progress")
    has_quorum = not isinstance(quorum, Exception)
    states = [dict(zip(words[::2], words[1::2], strict=True)) for words in replica_states]
    flags = {Address(state[b"ip"].decode(), int(state[b"port"])): state[b"flags"] for state in states}
    # The majority may promote a replica that is down only for a minority.
    down_replicas = frozenset(address for address in flags if has_quorum and b"s_down" in flags[address])
    shard = Shard(
        Address(primary[0].decode(), int(primary[1])), frozenset(flags) - down_replicas, down_replicas
    )
    return Topology([shard], True, has_quorum)


def discover_cluster(client: redis.Redis, address: Address) -> Topology:
    pipeline = client.pipeline(transaction=False)
    for subcommand in ("SLOTS", "NODES", "INFO"):
        pipeline.execute_command("CLUSTER", subcommand)
    slot_ranges, node_lines, info = pipeline.execute()
    nodes = [line.split() for line in node_lines.decode().splitlines()]
    shards: dict[Address, Shard] = {}
    for first_slot, last_slot, *live_nodes in slot_ranges:
        primary, *replicas = (
            Address((host or b"").decode() or address.host, port) for host, port, *_ in live_nodes
        )
        if primary not in shards:
            down_replicas = _find_down_replicas(nodes, primary_id=live_nodes[0][2].decode())
            shards[primary] = Shard(primary, frozenset(replicas), down_replicas, ())
        slots = (*shards[primary].slots, range(first_slot, last_slot + 1))
        shards[primary] = shards[primary]._replace(slots=slots)
    return Topology(list(shards.values()), any(map(_is_replica, nodes)), b"cluster_state:ok" in info)


def _find_down_replicas(nodes: list[list[str]], primary_id: str) -> frozenset[Address]:
    """`nodes` are the lines of CLUSTER NODES: id, ip:port@bus, flags, primary's id, ..., slots."""
    endpoints = [
        endpoint.partition("@")[0].rpartition(":")
        for _, endpoint, flags, node_primary_id, *_ in nodes
        if node_primary_id == primary_id and "fail" in flags.split(",")
    ]
    return frozenset(Address(host, int(port)) for host, _, port in endpoints)


def _is_replica(node: list[str]) -> bool:
    """A failed primary whose slots were taken over becomes a replica when it returns."""
    flags, slots = node[2].split(","), node[8:]
    return "slave" in flags or ("fail" in flags and not slots)
