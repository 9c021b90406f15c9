"""Runs scripts on the primary that owns their keys, and waits until its replicas have each write.

redis-py's Cluster client cannot send WAIT on the connection that made the write, so this follows redirections
itself.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import redis
from redis.commands.core import Script
from redis.connection import AbstractConnection
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, NoScriptError, OutOfMemoryError, TryAgainError

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage import redis_topology
from relfeed_service.storage.redis_durability import DurabilityChecker, RedisSetupError
from relfeed_service.storage.redis_topology import Address, RedisUrl, Shard, Topology

_REPLICA_TIMEOUT_MS = 2000
_DOWN_REPLICA_TIMEOUT_MS = 200  # when the topology has too few replicas
_DISCOVERY_TIMEOUT = 2.0
_MAX_ATTEMPTS = 8
_MIGRATION_DELAY = 0.05


class ScriptCall(NamedTuple):
    script: Script
    keys: Sequence[str]
    arguments: Sequence[Any]
    is_write: bool


class RedisRouter:
    """`checker` is None for a cache. `min_replicas` defaults to 1 where there is failover, else 0."""

    def __init__(self, url: RedisUrl, checker: DurabilityChecker | None, min_replicas: int | None) -> None:
        self._url, self._checker, self._min_replicas = url, checker, min_replicas
        self._clients: dict[Address, redis.Redis] = {}
        self._discovery_clients: dict[Address, redis.Redis] = {}
        self._discovery_order = list(url.seeds)
        self._discovery_lock = threading.Lock()
        self._topology = Topology([], has_failover=False)
        self._is_stale = True
        self.is_cluster = False

    @property
    def shards(self) -> list[Shard]:
        if self._is_stale:
            self.refresh_topology()
        return self._topology.shards

    @property
    def waits_for_replicas(self) -> bool:
        return any(self._count_required_replicas(shard) for shard in self._topology.shards)

    def find_shard(self, key: str) -> Shard:
        slot = key_slot(key.encode())
        for shard in self.shards:
            if any(slot in slots for slots in shard.slots):
                return shard
        self._is_stale = True
        raise redis.ConnectionError(f"no node serves slot {slot}")

    def find_shard_key(self, shard: Shard, prefix: str) -> str:
        """Return a key that starts with `prefix` and belongs to `shard`."""
        keys = (f"{prefix}{number}" for number in count())
        return next(key for key in keys if any(key_slot(key.encode()) in slots for slots in shard.slots))

    def get_client(self, address: Address) -> redis.Redis:
        if address not in self._clients:
            options = self._url.options | {"redis_connect_func": self._initialize_connection}
            self._clients.setdefault(address, _create_client(address, options))
        return self._clients[address]

    def run_script(self, call: ScriptCall) -> Any:
        """Repeat only attempts that Redis rejected without running them."""
        shard, is_redirected = self.find_shard(call.keys[0]), False
        attempts = count(1)
        while True:
            try:
                return self._send_script(shard, call, is_redirected)
            except (AskError, TryAgainError, NoScriptError) as error:
                if next(attempts) == _MAX_ATTEMPTS:
                    raise
                if isinstance(error, NoScriptError):
                    self.get_client(shard.primary).script_load(call.script.script)
                elif isinstance(error, TryAgainError):
                    time.sleep(_MIGRATION_DELAY)
                    shard, is_redirected = self.find_shard(call.keys[0]), False
                else:
                    target = Address(error.host or shard.primary.host, error.port)
                    is_redirected = not isinstance(error, MovedError)
                    shard = self._follow_redirection(target, is_redirected)
            except redis.ConnectionError, redis.TimeoutError:
                self._demote_discovery_node(shard.primary)
                raise

    def refresh_topology(self) -> None:
        """Ask the known nodes in turn, until one that has a quorum answers."""
        previous = self._topology
        with self._discovery_lock:
            if self._topology is not previous and not self._is_stale:
                return  # another thread has just refreshed it
            topology = self._discover_topology()
            shards = [self._resolve_required_replicas(shard) for shard in topology.shards]
            self._topology = Topology(shards, topology.has_failover or previous.has_failover)
            self._is_stale = False
            if self.is_cluster:
                nodes = [node for shard in topology.shards for node in (shard.primary, *shard.replicas)]
                addresses = dict.fromkeys([*self._url.seeds, *nodes])
                retained = [address for address in self._discovery_order if address in addresses]
                self._discovery_order = list(dict.fromkeys([*retained, *addresses]))

    def check_durability(self, address: Address) -> None:
        """Check the node's settings again. If they are wrong, drop its connections so that writes fail."""
        if not self._checker:
            return
        pool = self.get_client(address).connection_pool
        connection = pool.get_connection()
        try:
            self._checker.check_connection(connection)
        except RedisSetupError:
            self._clients.pop(address, None)
            connection.disconnect()
            pool.disconnect(inuse_connections=False)
            raise
        finally:
            pool.release(connection)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError as error:
            raise ServiceError(
                ErrorReason.STORE_FULL, "Redis is full: delete sessions or raise its maxmemory, and retry"
            ) from error
        except (redis.RedisError, RedisSetupError) as error:
            self._is_stale = True
            if str(error).startswith("WRONGTYPE"):
                raise ServiceError(ErrorReason.DAMAGED_DATA, "a Redis key has the wrong type") from error
            cause = error if isinstance(error, RedisSetupError) else type(error).__name__
            raise ServiceError(
                ErrorReason.STORE_UNAVAILABLE, f"Redis is unavailable ({cause}): retry"
            ) from error

    def close(self) -> None:
        for client in [*self._clients.values(), *self._discovery_clients.values()]:
            client.close()

    def _initialize_connection(self, connection: AbstractConnection) -> None:
        connection.on_connect()
        if self._checker:
            try:
                self._checker.check_connection(connection)
            except RedisSetupError:
                connection.disconnect()
                raise

    def _count_required_replicas(self, shard: Shard) -> int:
        """A failover may promote any live replica, so each of them must have the write."""
        if self._min_replicas == 0:
            return 0
        return max(self._min_replicas or int(self._topology.has_failover), len(shard.replicas))

    def _send_script(self, shard: Shard, call: ScriptCall, is_redirected: bool) -> Any:
        client = self.get_client(shard.primary)
        replica_count = self._count_required_replicas(shard) if call.is_write else 0
        if not replica_count and not is_redirected:
            return call.script(call.keys, call.arguments, client)
        pipeline = client.pipeline(transaction=False)
        if is_redirected:
            pipeline.execute_command("ASKING")
        pipeline.evalsha(call.script.sha, len(call.keys), *call.keys, *call.arguments)
        timeout = _REPLICA_TIMEOUT_MS if len(shard.replicas) >= replica_count else _DOWN_REPLICA_TIMEOUT_MS
        if replica_count:
            pipeline.wait(replica_count, timeout)
        if replica_count and self._checker and self._checker.can_wait_for_fsync:
            # Without the WAIT before it, this takes until the replica's next periodic report, up to a second.
            pipeline.waitaof(0, 1, timeout)
        replies = pipeline.execute(raise_on_error=False)  # its own exceptions would quote the arguments
        for reply in replies:
            if isinstance(reply, Exception):
                if "'wait" in str(reply).lower():  # an unknown or forbidden command
                    raise RedisSetupError("it does not allow WAIT, so set --redis-min-replicas 0")
                raise reply
        result, *confirmations = replies[is_redirected:]
        match confirmations:
            case [confirmed_count, *_] if confirmed_count < replica_count:
                cause = f"{confirmed_count} of {replica_count} required Redis replicas confirmed the write"
            case [_, [_, 0]]:
                cause = "no Redis replica has synced the write to its append-only file"
            case _:
                return result
        self._demote_discovery_node(shard.primary)
        raise ServiceError(
            ErrorReason.STORE_UNAVAILABLE,
            f"{cause}: retry. To accept writes that a failover can lose, set --redis-min-replicas 0",
        )

    def _follow_redirection(self, target: Address, is_temporary: bool) -> Shard:
        if not is_temporary or all(shard.primary != target for shard in self.shards):
            self._discovery_order = list(dict.fromkeys([target, *self._discovery_order]))
            self.refresh_topology()
        return next((shard for shard in self.shards if shard.primary == target), Shard(target, frozenset()))

    def _demote_discovery_node(self, address: Address) -> None:
        self._is_stale = True
        self._discovery_order = sorted(self._discovery_order, key=lambda other: other == address)

    def _discover_topology(self) -> Topology:
        fallback, errors = None, []
        for address in self._discovery_order:
            try:
                topology = self._query_topology(address)
            except redis.RedisError as error:
                errors.append(error)
            else:
                if topology.has_quorum:
                    return topology
                fallback = fallback or topology
            self._demote_discovery_node(address)
        if fallback:
            return fallback
        raise errors[0]

    def _resolve_required_replicas(self, shard: Shard) -> Shard:
        known_replicas = shard.replicas | shard.down_replicas
        if len(known_replicas) < 2:
            return shard
        try:
            connected = redis_topology.list_connected_replicas(self._get_discovery_client(shard.primary))
        except redis.RedisError:
            return shard._replace(replicas=known_replicas)
        return shard._replace(replicas=redis_topology.select_required_replicas(shard, connected))

    def _get_discovery_client(self, address: Address) -> redis.Redis:
        if address not in self._discovery_clients:
            is_sentinel = self._url.sentinel_name is not None and address in self._url.seeds
            options = self._url.sentinel_options if is_sentinel else self._url.options
            options = options | {"socket_timeout": _DISCOVERY_TIMEOUT}
            self._discovery_clients[address] = _create_client(address, options)
        return self._discovery_clients[address]

    def _query_topology(self, address: Address) -> Topology:
        client, name = self._get_discovery_client(address), self._url.sentinel_name
        if name is not None:
            return redis_topology.discover_sentinel(client, name)
        if not self._topology.shards:
            with suppress(redis.ResponseError):
                info: Any = client.info("cluster")
                self.is_cluster = bool(info.get("cluster_enabled"))
        if self.is_cluster:
            return redis_topology.discover_cluster(client, address)
        if len(self._url.seeds) > 1:
            raise RedisSetupError("--redis-url names several hosts, but they are not a Cluster: name one")
        return redis_topology.discover_standalone(client, address)


def _create_client(address: Address, options: dict[str, Any]) -> redis.Redis:
    if address.port is None:
        return redis.Redis.from_pool(redis.ConnectionPool(**options, path=address.host))
    if options.get("connection_class") is redis.UnixDomainSocketConnection:
        options = options | {"connection_class": redis.Connection}
    return redis.Redis.from_pool(redis.ConnectionPool(**options, host=address.host, port=address.port))
