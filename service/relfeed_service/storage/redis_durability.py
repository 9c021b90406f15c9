"""Checks that a Redis node is configured to keep every write that it acknowledges."""

from collections.abc import Mapping

import redis
from redis._parsers.helpers import parse_info
from redis.connection import AbstractConnection

_DURABLE_SETTINGS = {
    "maxmemory-policy": "noeviction",
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
}


class RedisSetupError(Exception):
    """Redis or its URL is misconfigured. The message names the remedy, and holds no password."""


class DurabilityChecker:
    """With `assume_durable`, the operator vouches for the persistence of a node that hides CONFIG."""

    def __init__(self, assume_durable: bool) -> None:
        self._assume_durable = assume_durable
        self._has_seen_aof = False
        self.can_wait_for_fsync = False
        """Whether the last node checked has WAITAOF, and syncs often enough to wait for it."""

    def check_connection(self, connection: AbstractConnection) -> None:
        """Raise `RedisSetupError` if the node at the other end of `connection` can lose a write."""
        connection.send_command("INFO")
        info = parse_info(connection.read_response())
        settings = {"maxmemory-policy": info["maxmemory_policy"]} if "maxmemory_policy" in info else {}
        config = _read_config(connection)
        if info.get("role") != "slave":  # a replica turns its AOF off during a full synchronization
            self._has_seen_aof |= bool(info.get("aof_enabled"))
            if self._has_seen_aof or not self._assume_durable:
                settings["appendonly"] = "yes" if info.get("aof_enabled") else "no"
        _require_durable_settings(settings | config, is_config_hidden="appendfsync" not in config)
        if "appendfsync" not in config and not self._assume_durable:
            raise RedisSetupError(
                "this Redis hides CONFIG, so relfeed cannot verify that it has appendfsync always. Pass "
                "--redis-assume-durable if it keeps every acknowledged write, or --disposable-sessions to "
                "use it as a cache"
            )
        version = tuple(int(part) for part in str(info.get("redis_version", 0)).split(".")[:2])
        self.can_wait_for_fsync = "appendfsync" in config and version >= (7, 2)


def _read_config(connection: AbstractConnection) -> dict[str, str]:
    """Return those of `_DURABLE_SETTINGS` that CONFIG GET shows."""
    config: dict[str, str] = {}
    for pattern in ("*append*", "maxmemory-policy"):
        connection.send_command("CONFIG", "GET", pattern)
        try:
            words = [word.decode() for word in connection.read_response()]
        except redis.ResponseError:
            break
        config |= dict(zip(words[::2], words[1::2], strict=True))
    return {name: value for name, value in config.items() if name in _DURABLE_SETTINGS}


def _require_durable_settings(settings: Mapping[str, str], is_config_hidden: bool) -> None:
    names = [name for name, expected in _DURABLE_SETTINGS.items() if settings.get(name, expected) != expected]
    if not names:
        return
    actual = ", ".join(f"{name} {settings[name]}" for name in names)
    options = " ".join(f"--{name} {_DURABLE_SETTINGS[name]}" for name in names)
    message = (
        f"this Redis can lose acknowledged feedback: it has {actual}. "
        f"Start it with `redis-server {options}`, or pass --disposable-sessions to use it as a cache"
    )
    if is_config_hidden:
        message += ". A managed Redis that hides CONFIG needs noeviction and --redis-assume-durable"
    raise RedisSetupError(message)
