"""The settings of `relfeed serve`, with their flags and environment variables.

`relfeed --help` imports this module, so it depends only on the standard library.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from relfeed_service.domain.limits import Limits

_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


class StartupError(Exception):
    """The server can't start with its settings. The message names the remedy, and contains no secret."""


def _parse_quantity(text: str, units: Mapping[str, int], expected: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return float(match[1]) * units[match[2]]


def parse_byte_size(text: str) -> int:
    return int(_parse_quantity(text, _BYTES_PER_UNIT, "a size such as 512MiB or 2GiB"))


def parse_duration(text: str) -> float:
    """Return the duration in seconds."""
    return _parse_quantity(text, _SECONDS_PER_UNIT, "a duration such as 30s, 12h or 7d")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError("expected an integer, 1 or more")
    return int(text)


def parse_nonnegative_int(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("expected an integer, 0 or more")
    return int(text)


def parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("expected a port from 0 to 65535")
    return int(text)


def parse_bool(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def parse_log_level(text: str) -> str:
    if text.upper() not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ValueError("expected debug, info, warning or error")
    return text.upper()


def parse_http_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError("expected http://HOST:PORT for plaintext, or https://HOST:PORT for TLS")
    return text


class ValueType(NamedTuple):
    metavar: str | None  # None for a flag that takes no value
    parse: Callable[[str], Any]


_BOOL = ValueType(None, parse_bool)
_TEXT = ValueType("TEXT", str)
_PATH = ValueType("PATH", Path)
_PORT = ValueType("PORT_NUMBER", parse_port)
_COUNT = ValueType("COUNT", parse_positive_int)
_SIZE = ValueType("SIZE", parse_byte_size)
_DURATION = ValueType("SECONDS", parse_duration)
_URL = ValueType("URL", parse_http_url)
_LEVEL = ValueType("LEVEL", parse_log_level)


class Option(NamedTuple):
    flag: str | None  # None for a secret, since every user of the host can read a command line
    variable: str
    value_type: ValueType
    help_text: str


def _define_option(
    flag: str | None, variable: str, value_type: ValueType, help_text: str = "", default: Any = None
) -> Any:
    return field(default=default, metadata={"option": Option(flag, variable, value_type, help_text)})


@dataclass(frozen=True, repr=False)
class ServerSettings:
    host: str = _define_option(
        "--host", "RELFEED_HOST", _TEXT, "the address to listen on (default 127.0.0.1)", "127.0.0.1"
    )
    port: int = _define_option(
        "--port", "RELFEED_PORT", _PORT, "the gRPC port; 0 selects a free one (default 50051)", 50051
    )
    http_port: int | None = _define_option(
        "--http-port", "RELFEED_HTTP_PORT", _PORT, "also serve the API as HTTP/JSON on this port"
    )
    workers: int | None = _define_option(
        "--workers", "RELFEED_WORKERS", _COUNT, "worker processes (default: one for each core, up to 16)"
    )

    data_dir: Path | None = _define_option(
        "--data-dir", "RELFEED_DATA_DIR", _PATH, "the SQLite store (default: in the user's data directory)"
    )
    redis_url: str | None = _define_option(
        "--redis-url",
        "RELFEED_REDIS_URL",
        _TEXT,
        "use Redis: redis://, rediss://, unix://, redis+sentinel://",
    )
    redis_password: str | None = _define_option(None, "RELFEED_REDIS_PASSWORD", _TEXT)
    redis_password_file: Path | None = _define_option(
        "--redis-password-file", "RELFEED_REDIS_PASSWORD_FILE", _PATH, "or set RELFEED_REDIS_PASSWORD"
    )
    disposable_sessions: bool = _define_option(
        "--disposable-sessions", "RELFEED_DISPOSABLE_SESSIONS", _BOOL, "accept a non-durable Redis", False
    )
    redis_assume_durable: bool = _define_option(
        "--redis-assume-durable",
        "RELFEED_REDIS_ASSUME_DURABLE",
        _BOOL,
        "state that a Redis that hides CONFIG keeps every acknowledged write",
        False,
    )
    redis_min_replicas: int | None = _define_option(
        "--redis-min-replicas",
        "RELFEED_REDIS_MIN_REPLICAS",
        ValueType("COUNT", parse_nonnegative_int),
        "replicas that must have each write (default 1 where there is failover); 0 never waits",
    )
    cache_size: int = _define_option(
        "--cache-size", "RELFEED_CACHE_SIZE", _SIZE, "each worker's session cache (default 1GiB)", 1 << 30
    )
    cache_dir: Path | None = _define_option(
        "--cache-dir", "RELFEED_CACHE_DIR", _PATH, "where workers share large matrices"
    )
    cache_dir_size: int = _define_option(
        "--cache-dir-size", "RELFEED_CACHE_DIR_SIZE", _SIZE, "the size of that (default 16GiB)", 16 << 30
    )

    api_keys: str | None = _define_option(None, "RELFEED_API_KEYS", _TEXT)
    api_keys_file: Path | None = _define_option(
        "--api-keys-file", "RELFEED_API_KEYS_FILE", _PATH, "lines of TENANT:KEY; or set RELFEED_API_KEYS"
    )
    allow_anonymous: bool = _define_option(
        "--allow-anonymous", "RELFEED_ALLOW_ANONYMOUS", _BOOL, "allow any --host without API keys", False
    )
    tls_cert: Path | None = _define_option(
        "--tls-cert", "RELFEED_TLS_CERT", _PATH, "the server's certificate chain, in PEM"
    )
    tls_key: Path | None = _define_option("--tls-key", "RELFEED_TLS_KEY", _PATH, "its private key")
    tls_client_ca: Path | None = _define_option(
        "--tls-client-ca", "RELFEED_TLS_CLIENT_CA", _PATH, "require client certificates from this authority"
    )

    tenant_quota: int | None = _define_option(
        "--tenant-quota", "RELFEED_TENANT_QUOTA", _SIZE, "stored bytes of each tenant (default: no limit)"
    )
    idle_timeout: float | None = _define_option(
        "--idle-timeout", "RELFEED_IDLE_TIMEOUT", _DURATION, "delete any session unused for this long"
    )
    max_dimensions: int = _define_option(
        "--max-dimensions",
        "RELFEED_MAX_DIMENSIONS",
        _COUNT,
        "of a dense vector (default 8192)",
        Limits.max_dimensions,
    )
    max_items: int = _define_option(
        "--max-items",
        "RELFEED_MAX_ITEMS",
        _COUNT,
        "in a session or collection (default 1000000)",
        Limits.max_items,
    )
    max_bytes: int = _define_option(
        "--max-bytes",
        "RELFEED_MAX_BYTES",
        _SIZE,
        "of vectors and ids in a session or collection (default 4GiB)",
        Limits.max_bytes,
    )
    max_nonzeros: int = _define_option(
        "--max-nonzeros",
        "RELFEED_MAX_NONZEROS",
        _COUNT,
        "of sparse vectors in a session or collection (default 100000000)",
        Limits.max_nonzeros,
    )
    max_labels: int = _define_option(
        "--max-labels",
        "RELFEED_MAX_LABELS",
        _COUNT,
        "judged or skipped items in a session (default 100000)",
        Limits.max_labels,
    )
    max_questions: int = _define_option(
        "--max-questions", "RELFEED_MAX_QUESTIONS", _COUNT, "in one call (default 1000)", Limits.max_questions
    )
    max_queries: int = _define_option(
        "--max-queries", "RELFEED_MAX_QUERIES", _COUNT, "query vectors (default 256)", Limits.max_queries
    )
    max_id_bytes: int = _define_option(
        "--max-id-bytes", "RELFEED_MAX_ID_BYTES", _COUNT, "of an item id (default 1024)", Limits.max_id_bytes
    )
    max_log_bytes: int = _define_option(
        "--max-log-bytes",
        "RELFEED_MAX_LOG_BYTES",
        _SIZE,
        "of a session's log of writes (default 64MiB)",
        Limits.max_log_bytes,
    )

    admin_port: int | None = _define_option(
        "--admin-port", "RELFEED_ADMIN_PORT", _PORT, "serve /metrics, /livez and /readyz on this port"
    )
    otlp_endpoint: str | None = _define_option(
        "--otlp-endpoint", "RELFEED_OTLP_ENDPOINT", _URL, "send traces to this OTLP/gRPC collector"
    )
    log_level: str = _define_option(
        "--log-level", "RELFEED_LOG_LEVEL", _LEVEL, "debug logs every call (default info)", "INFO"
    )
    stream_timeout: float = _define_option(
        "--stream-timeout",
        "RELFEED_STREAM_TIMEOUT",
        _DURATION,
        "cancel a call whose client neither sends nor receives for this long (default 60s)",
        60.0,
    )
    worker_timeout: float = _define_option(
        "--worker-timeout",
        "RELFEED_WORKER_TIMEOUT",
        _DURATION,
        "replace a worker that is unresponsive for this long (default 30s)",
        30.0,
    )
    drain_delay: float = _define_option(
        "--drain-delay",
        "RELFEED_DRAIN_DELAY",
        _DURATION,
        "after SIGTERM, report not ready but serve for this long (default 0)",
        0.0,
    )
    drain_timeout: float = _define_option(
        "--drain-timeout",
        "RELFEED_DRAIN_TIMEOUT",
        _DURATION,
        "then wait this long for calls in flight (default 20s)",
        20.0,
    )

    @property
    def limits(self) -> Limits:
        return Limits(**{limit.name: getattr(self, limit.name) for limit in fields(Limits)})


OPTIONS: dict[str, Option] = {setting.name: setting.metadata["option"] for setting in fields(ServerSettings)}
"""The option of each field of `ServerSettings`, by field name."""


def read_secret(path: Path, flag: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"{flag}: can't read {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"{flag}: {path} is not UTF-8 text") from None
