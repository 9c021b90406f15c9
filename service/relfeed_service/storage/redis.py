"""The shared store: Redis or Valkey, standalone, behind Sentinel or as a Cluster."""

import math
from collections.abc import Buffer, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, chain, islice
from typing import Any

import redis
from redis.commands.core import Script

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage import redis_scripts as scripts
from relfeed_service.storage.redis_durability import DurabilityChecker, RedisSetupError
from relfeed_service.storage.redis_router import RedisRouter, ScriptCall
from relfeed_service.storage.redis_topology import URL_FORMS, parse_redis_url
from relfeed_service.storage.store import LOG_START, LogPosition, LogTail

_MAX_MEMORY_FRACTION = 0.8  # uploads may not use the rest, which is reserved for feedback
_DELETION_BATCH_SIZE = 1000
_MIGRATION_STEPS_PER_CALL = 200
_MIGRATION_MARKER_KEY = "relfeed:buckets-migrated"


def open_redis(
    url: str,
    password: str | None = None,
    disposable: bool = False,
    assume_durable: bool = False,
    min_replicas: int | None = None,
) -> RedisStore:
    """Connect, and raise `RedisSetupError` if Redis is unreachable or, unless `disposable`, not durable."""
    parsed_url = parse_redis_url(url, password)
    if disposable:
        router = RedisRouter(parsed_url, None, min_replicas or 0)
    else:
        router = RedisRouter(parsed_url, DurabilityChecker(assume_durable), min_replicas)
    try:
        _check_nodes(router)
    except (redis.RedisError, RedisSetupError, TypeError) as error:
        router.close()
        if isinstance(error, TypeError):  # from an unknown query parameter
            raise RedisSetupError(f"--redis-url must be {URL_FORMS}, with redis-py's parameters") from None
        if isinstance(error, redis.RedisError):
            addresses = ",".join(map(str, parsed_url.seeds))
            raise RedisSetupError(f"can't use Redis at {addresses}: {error}") from None
        raise
    return RedisStore(router, disposable)


def _check_nodes(router: RedisRouter) -> None:
    """Check every node that answers. A worker may start while some are down, but not all primaries."""
    errors = []
    for shard in router.shards:
        for replica in shard.replicas:
            with suppress(redis.RedisError):
                router.check_durability(replica)
        try:
            router.get_client(shard.primary).ping()
        except redis.RedisError as error:
            errors.append(error)
    if len(errors) == len(router.shards):
        raise errors[0] if errors else redis.ConnectionError("the Cluster has no slots assigned")


class RedisStore:
    """Implements `Store`. With `is_cache`, Redis may evict any record, which is then missing as a whole."""

    def __init__(self, router: RedisRouter, is_cache: bool) -> None:
        self._router, self._is_cache = router, is_cache
        self._scripts: dict[str, Script] = {}
        self._migration: Iterator[None] | None = None

    def read_log(self, key: str, known: LogPosition = LOG_START) -> LogTail | None:
        record_key = _get_record_key(key)
        reply = self._run_read(scripts.READ_LOG, record_key, *known)
        if reply is None and self._router.waits_for_replicas:
            # A primary that a failover has replaced lacks the newest records, but no replica follows it.
            reply = self._run_write(scripts.CONFIRM_AND_READ_LOG, [record_key], *known)
        return _parse_log_tail(reply)

    def read_log_ends(self, key: str) -> LogTail | None:
        return _parse_log_tail(self._run_read(scripts.READ_LOG_ENDS, _get_record_key(key)))

    def has_record(self, key: str) -> bool:
        return bool(self._run_read(scripts.HAS_RECORD, _get_record_key(key)))

    def append_entry(
        self,
        key: str,
        end: LogPosition,
        entry: bytes,
        ttl: float | None,
        required_blob: str = "",
        truncate: bool = False,
    ) -> bool:
        arguments = (*end, entry, _to_milliseconds(ttl), required_blob, int(truncate))
        return bool(self._run_write(scripts.APPEND_ENTRY, [_get_record_key(key)], *arguments))

    def confirm_durability(self, key: str, end: LogPosition = LOG_START) -> None:
        if not self._run_write(scripts.CONFIRM_DURABILITY, [_get_record_key(key)], *end):
            raise ServiceError(
                ErrorReason.STORE_UNAVAILABLE, "the log changed before the write was confirmed: retry"
            )

    def set_expiry(self, key: str, end: LogPosition, ttl: float | None) -> None:
        self._run_write(scripts.SET_EXPIRY, [_get_record_key(key)], *end, _to_milliseconds(ttl))

    def delete_record(self, key: str) -> bool:
        return bool(self._run_write(scripts.DELETE_RECORD, [_get_record_key(key), _get_members_key(key)]))

    def put_blobs(self, key: str, blobs: Mapping[str, Buffer], staged_ttl: float) -> None:
        if blobs:
            pairs = chain.from_iterable((name, _to_byte_view(data)) for name, data in blobs.items())
            self._run_write(scripts.PUT_BLOBS, [_get_record_key(key)], _to_milliseconds(staged_ttl), *pairs)

    def get_blobs(self, key: str, names: Sequence[str]) -> list[bytes | None]:
        return list(self._run_read(scripts.GET_BLOBS, _get_record_key(key), *names))

    def swap_blobs(self, key: str, swaps: Mapping[str, tuple[bytes, bytes]]) -> bool:
        triples = chain.from_iterable((name, *swap) for name, swap in swaps.items())
        return bool(self._run_write(scripts.SWAP_BLOBS, [_get_record_key(key)], *triples))

    def list_blob_names(self, key: str) -> list[str]:
        return [name.decode() for name in self._run_read(scripts.LIST_BLOB_NAMES, _get_record_key(key))]

    def delete_blobs(self, key: str, names: Sequence[str], end: LogPosition | None = None) -> bool:
        if end is not None:
            return bool(self._run_write(scripts.DELETE_BLOBS, [_get_record_key(key)], *end, *names))
        for batch in batched(names, _DELETION_BATCH_SIZE, strict=False):
            self._run_write(scripts.DELETE_BLOBS, [_get_record_key(key)], "", "", *batch)
        return True

    def add_member(self, key: str, member: str, size: int, limit: int | None = None) -> bool:
        keys = [_get_sizes_key(key), _get_members_key(key)]
        return bool(self._run_write(scripts.ADD_MEMBER, keys, member, size, "" if limit is None else limit))

    def remove_member(self, key: str, member: str) -> int | None:
        size = self._run_write(scripts.REMOVE_MEMBER, [_get_sizes_key(key), _get_members_key(key)], member)
        return None if size is None else int(size)

    def list_members(self, key: str, after: str, count: int) -> list[str]:
        members = self._run_read(scripts.LIST_MEMBERS, _get_members_key(key), after, count)
        return [member.decode() for member in members]

    def get_total_size(self, key: str) -> int:
        return int(self._run_read(scripts.GET_TOTAL_SIZE, _get_sizes_key(key)))

    def get_available_bytes(self, key: str) -> int:
        with self._router.translate_errors():
            primary = self._router.find_shard(_get_record_key(key)).primary
            info: Any = self._router.get_client(primary).info("memory")
        capacity = info.get("maxmemory") or info.get("total_system_memory") or 1 << 62
        if self._is_cache and info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
            return int(_MAX_MEMORY_FRACTION * capacity)
        used_bytes = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
        return int(_MAX_MEMORY_FRACTION * capacity - used_bytes)

    def check_health(self) -> None:
        with self._router.translate_errors():
            self._router.refresh_topology()
            for shard in self._router.shards:
                self._router.check_durability(shard.primary)
                self._run_write(scripts.PROBE_WRITE, [self._router.find_shard_key(shard, "relfeed:probe:")])

    def run_maintenance(self) -> None:
        """Redis expires keys itself. This follows the topology, and splits the large keys of format 1."""
        with self._router.translate_errors():
            self._router.refresh_topology()
            if self._router.is_cluster:
                migration, self._migration = self._migration or self._split_large_records(), None
                for _ in islice(migration, _MIGRATION_STEPS_PER_CALL):
                    pass
                self._migration = migration  # after an error, it starts again

    def close(self) -> None:
        self._router.close()

    def _split_large_records(self) -> Iterator[None]:
        """Scan each shard once in its lifetime, yielding after each atomic step."""
        for shard in self._router.shards:
            client = self._router.get_client(shard.primary)
            marker_key = self._router.find_shard_key(shard, f"{_MIGRATION_MARKER_KEY}:")
            if client.exists(marker_key):
                continue
            for key in client.scan_iter("relfeed:{*}", count=1000):
                while self._run_write(scripts.SPLIT_RECORD, [key.decode()]):
                    yield
                yield
            client.set(marker_key, "")

    def _run_read(self, source: str, key: str, *arguments: Any) -> Any:
        with self._router.translate_errors():
            return self._router.run_script(ScriptCall(self._get_script(source), [key], arguments, False))

    def _run_write(self, source: str, keys: Sequence[str], *arguments: Any) -> Any:
        with self._router.translate_errors():
            return self._router.run_script(ScriptCall(self._get_script(source), keys, arguments, True))

    def _get_script(self, source: str) -> Script:
        if source not in self._scripts:
            client = self._router.get_client(self._router.find_shard("").primary)
            header = f"local IS_CACHE = {str(self._is_cache).lower()}"
            self._scripts[source] = client.register_script(header + scripts.PRELUDE + source)
        return self._scripts[source]


def _parse_log_tail(reply: list[Any] | None) -> LogTail | None:
    if reply is None:
        return None
    ttl_ms, version, entry_id, is_from_start, *entries = reply
    if None in entries:
        raise ServiceError(
            ErrorReason.DAMAGED_DATA, "the stored log lacks an entry: restore it from a backup"
        )
    end = LogPosition(int(version), entry_id)
    return LogTail(entries, end, bool(is_from_start), None if ttl_ms < 0 else ttl_ms / 1000)


def _get_record_key(key: str) -> str:
    return f"relfeed:{{{key}}}"


def _get_members_key(key: str) -> str:
    return f"{_get_record_key(key)}:members"


def _get_sizes_key(key: str) -> str:
    return f"{_get_record_key(key)}:sizes"


def _to_milliseconds(ttl: float | None) -> int:
    return math.ceil(1000 * ttl) if ttl else 0


def _to_byte_view(data: Buffer) -> memoryview | bytes:
    view = memoryview(data)
    return view.cast("B") if view.nbytes else b""
