"""Redis's settings are checked at start, on every connection and in the health check."""

import os
from contextlib import closing

import pytest

from relfeed_service.domain.errors import ErrorReason
from relfeed_service.storage.redis import open_redis
from relfeed_service.storage.redis_durability import RedisSetupError
from relfeed_service.storage.redis_scripts import BUCKET_BYTES
from relfeed_service.storage.store import LOG_START
from tests.faults.deployment import create_certificates
from tests.faults.proxy import Proxy
from tests.servers import Redis, find_free_port
from tests.storage.logs import append_entries, expect_error, is_healthy, make_entry

HIDE_CONFIG = ("--rename-command", "CONFIG", "")
DENY_WAIT = ("--user", "default", "on", "nopass", "~*", "+@all", "-wait")
PASSWORD = "p@ss/w0rd#of-redis"
UNSAFE_SETTINGS = [
    ("appendonly", "no", "yes"),
    ("appendfsync", "everysec", "always"),
    ("no-appendfsync-on-rewrite", "yes", "no"),
    ("maxmemory-policy", "volatile-lru", "noeviction"),
]


@pytest.fixture
def server(tmp_path):
    with Redis(tmp_path) as running:
        yield running


@pytest.fixture
def store(server):
    with closing(open_redis(server.url)) as opened_store:
        yield opened_store


@pytest.mark.parametrize(("name", "unsafe_value", "safe_value"), UNSAFE_SETTINGS)
def test_unsafe_setting_stops_writes_until_it_is_reverted(server, store, name, unsafe_value, safe_value):
    _, (_, end) = append_entries(store, "key", 1)
    server.client.config_set(name, unsafe_value)
    for call in (store.check_health, lambda: store.append_entry("key", end, make_entry(), None)):
        with expect_error(ErrorReason.STORE_UNAVAILABLE, f"{name} {unsafe_value}"):
            call()
    with pytest.raises(RedisSetupError, match=f"--{name} {safe_value}"):
        open_redis(server.url, assume_durable=True)
    server.client.config_set(name, safe_value)
    assert store.append_entry("key", end, make_entry(), None)
    store.check_health()


@pytest.mark.parametrize("options", [(), HIDE_CONFIG])
def test_restart_without_aof_rejects_first_write(tmp_path, options):
    with Redis(tmp_path, *options) as server, closing(open_redis(server.url, assume_durable=True)) as store:
        append_entries(store, "key", 1)
        server.kill()
        server.command += ["--appendonly", "no"]
        server.start()
        with expect_error(ErrorReason.STORE_UNAVAILABLE, "appendonly no"):
            store.append_entry("other", LOG_START, make_entry(), None)
        assert server.client.keys() == []


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_hidden_config_requires_assume_durable(tmp_path, appendonly):
    with Redis(tmp_path, *HIDE_CONFIG, "--appendonly", appendonly, durable=False) as server:
        with pytest.raises(RedisSetupError, match="--redis-assume-durable"):
            open_redis(server.url)
        with closing(open_redis(server.url, assume_durable=True)) as store:
            append_entries(store, "key", 1)
            store.check_health()


@pytest.mark.parametrize("options", [("--rename-command", "WAIT", ""), DENY_WAIT])
def test_forbidden_wait_command_is_named(tmp_path, options):
    with (
        Redis(tmp_path, *options) as server,
        closing(open_redis(server.url, min_replicas=1)) as store,
        expect_error(ErrorReason.STORE_UNAVAILABLE, "does not allow WAIT"),
    ):
        store.check_health()


def test_assume_durable_with_eviction_is_rejected(tmp_path):
    with (
        Redis(tmp_path, *HIDE_CONFIG, "--maxmemory-policy", "volatile-lru") as server,
        pytest.raises(RedisSetupError, match="maxmemory-policy volatile-lru"),
    ):
        open_redis(server.url, assume_durable=True)


def test_info_without_memory_fields_is_accepted(server):
    with Proxy(server.port) as proxy:
        proxy.rewrite_reply = lambda data: data.replace(b"maxmemory_policy:", b"unrelated_fields:")
        with closing(open_redis(f"redis://{proxy.address}")) as store:
            store.check_health()
            assert store.get_available_bytes("key") > 0


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru"])
def test_disposable_store_evicts_records_without_ttl(tmp_path, policy):
    options = (*HIDE_CONFIG, "--maxmemory", "8mb", "--maxmemory-policy", policy)
    with (
        Redis(tmp_path, *options, durable=False) as server,
        closing(open_redis(server.url, disposable=True)) as store,
    ):
        for index in range(200):
            assert store.get_available_bytes(str(index)) > 1 << 20
            assert store.append_entry(str(index), LOG_START, make_entry(bytes(100_000)), None)
        tails = [store.read_log(str(index)) for index in range(200)]
    assert None in tails
    assert {tail.ttl for tail in tails if tail} == {None}


def test_disposable_record_with_evicted_bucket_is_missing(server):
    with closing(open_redis(server.url, disposable=True)) as store:
        store.put_blobs("key", dict.fromkeys("abc", bytes(BUCKET_BYTES // 2)), 100)
        append_entries(store, "key", 1)
        assert server.client.delete("relfeed:{key}:blobs:2")
        assert store.read_log("key") is None
        assert server.client.keys() == []


def test_demoted_primary_is_unhealthy(server, store):
    server.client.replicaof("127.0.0.1", find_free_port())
    with expect_error(ErrorReason.STORE_UNAVAILABLE, "ReadOnlyError"):
        store.check_health()
    server.client.replicaof("NO", "ONE")
    store.check_health()


def test_full_redis_is_unhealthy_and_accepts_deletions(server, store):
    store.put_blobs("key", {name: os.urandom(2 << 20) for name in "abc"}, 100)
    _, (_, end) = append_entries(store, "key", 1)
    store.add_member("index", "key", 100)
    server.client.config_set("maxmemory", 1)
    assert store.get_available_bytes("key") < 0
    for call in (
        store.check_health,
        lambda: store.append_entry("key", end, make_entry(), None),
        lambda: store.put_blobs("key", {"d": b"data"}, 100),
        lambda: store.add_member("index", "other", 1),
    ):
        with expect_error(ErrorReason.STORE_FULL):
            call()
    assert store.read_log("key").end == end
    assert sorted(store.list_blob_names("key")) == ["a", "b", "c"]

    store.confirm_durability("key", end)
    assert store.add_member("pending", "key", 0)
    assert store.swap_blobs("key", {"a": (b"", b"erased")})
    assert store.delete_blobs("key", ["b"], end)
    assert store.delete_record("key")
    assert (store.remove_member("index", "key"), store.remove_member("pending", "key")) == (100, 0)
    assert server.client.keys() == []


def test_missing_entry_or_wrong_key_type_is_damaged_data(server, store):
    append_entries(store, "key", 3)
    server.client.hdel("relfeed:{key}", "2")
    server.client.set("relfeed:{other}", "text")
    for key in ("key", "other"):
        with expect_error(ErrorReason.DAMAGED_DATA):
            store.read_log(key)
    assert store.delete_record("key")


def test_store_recovers_after_restart(server, store):
    entries, _ = append_entries(store, "key", 2)
    server.kill()
    assert not is_healthy(store)
    server.start()
    assert store.read_log("key").entries == entries


def test_open_over_tls_verifies_certificate_and_password(tmp_path):
    (authority, certificate, key), port = create_certificates(tmp_path / "trusted"), find_free_port()
    other_authority, *_ = create_certificates(tmp_path / "other")
    options = ("--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key)
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs="
    with Redis(tmp_path / "redis", *options, "--tls-auth-clients", "no", "--requirepass", PASSWORD):
        with closing(open_redis(f"{url}{authority}", PASSWORD)) as store:
            append_entries(store, "key", 1)
        with pytest.raises(RedisSetupError, match="certificate verify failed"):
            open_redis(f"{url}{other_authority}", PASSWORD)
        with pytest.raises(RedisSetupError, match="invalid username-password") as caught:
            open_redis(f"{url}{authority}", "not-the-password")
        assert "not-the-password" not in str(caught.value)


def test_open_over_unix_socket_uses_database_and_password_of_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unix")
    with Redis(directory, "--unixsocket", directory / "socket", "--requirepass", "p@ss") as server:
        with closing(open_redis(f"unix://:p%40ss@{directory}/socket?db=3")) as store:
            entries, _ = append_entries(store, "key", 1)
        with closing(open_redis(f"redis://:p%40ss@127.0.0.1:{server.port}/3")) as store:
            assert store.read_log("key").entries == entries


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("http://:secret@{address}", "--redis-url must be"),
        ("redis://:secret@127.0.0.1:port", "--redis-url must be"),
        ("redis://{address}?unknown=secret", "--redis-url must be"),
        ("redis://{address},{address}", "not a Cluster"),
        ("redis+sentinel://{address}/main", "can't use Redis at 127.0.0.1"),
    ],
)
def test_open_with_invalid_url_names_cause_without_secret(redis_server, template, message):
    with pytest.raises(RedisSetupError, match=message) as caught:
        open_redis(template.format(address=f"127.0.0.1:{redis_server.port}"))
    assert "secret" not in str(caught.value)
