"""Starting and stopping `relfeed serve`."""

import json
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import relfeed
from tests.faults.deployment import list_worker_processes
from tests.server.helpers import get_startup_error
from tests.server.http_client import send_request
from tests.servers import Redis, Server, wait_until
from tests.session_helpers import get_session_snapshot, make_clustered_vectors


def test_server_by_default_listens_on_loopback_without_http(server):
    record = json.loads(server.log.splitlines()[0])
    assert record["address"].startswith("127.0.0.1:")
    assert record["http_address"] is None


@pytest.mark.parametrize("flag", ["--port", "--http-port", "--admin-port"])
def test_port_in_use_is_named(http_server, tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for port in (http_server.port, http_server.http_address.split(":")[1], listener.getsockname()[1]):
            line = get_startup_error(tmp_path, flag, port)
            assert f"port {port} is already in use" in line and line.endswith(flag)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_wildcard_host_serves_every_port_on_every_ip_version(tmp_path, host):
    key, loopback_hosts = "k" * 16, ["127.0.0.1", *["[::1]"] * socket.has_dualstack_ipv6()]
    flags = ["--host", host, "--http-port", 0, "--admin-port", 0]
    with Server(tmp_path, *flags, env={"RELFEED_API_KEYS": key}) as server:
        for loopback in loopback_hosts:
            with relfeed.Client(f"{loopback}:{server.port}", api_key=key) as client:
                assert client.list_sessions() == []
            for address, path in ((server.admin_address, "/readyz"), (server.http_address, "/openapi.json")):
                assert send_request(f"{loopback}:{address.rpartition(':')[2]}", "GET", path).status == 200


def test_unreachable_redis_is_named_without_its_password(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        line = get_startup_error(tmp_path, "--redis-url", f"redis://:hunter2@{address}")
    assert f"can't use Redis at {address}" in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--appendonly", "no"], "--appendonly yes"),
        (["--appendfsync", "everysec"], "--appendfsync always"),
        (["--maxmemory-policy", "volatile-lru"], "--maxmemory-policy noeviction"),
        (["--appendonly", "no", "--rename-command", "CONFIG", ""], "--appendonly yes"),
    ],
)
def test_non_durable_redis_is_rejected(tmp_path, options, remedy):
    with Redis(tmp_path, *options) as redis:
        line = get_startup_error(tmp_path, "--redis-url", redis.url)
    assert remedy in line
    assert "--disposable-sessions" in line


def test_default_redis_serves_disposable_sessions(tmp_path):
    with (
        Redis(tmp_path / "redis", durable=False) as redis,
        Server(tmp_path, "--redis-url", redis.url, "--disposable-sessions") as server,
        relfeed.Client(server.address) as client,
    ):
        session = client.create_session(make_clustered_vectors(), feedback={1: 1})
        assert session.rank(None).total == 119
        redis.client.flushall()
        with pytest.raises(relfeed.NotFound):
            session.submit_feedback(relevant=[2])


def test_store_of_newer_release_is_unchanged(tmp_path):
    sqlite3.connect(tmp_path / "relfeed.db").execute("PRAGMA user_version = 99").connection.close()
    content = (tmp_path / "relfeed.db").read_bytes()
    assert "upgrade" in get_startup_error(tmp_path, "--data-dir", tmp_path)
    assert (tmp_path / "relfeed.db").read_bytes() == content


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopped_server_keeps_sessions_and_leaves_no_worker(tmp_path, signal_number):
    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1
        except psutil.NoSuchProcess:
            return True

    with (
        Server(tmp_path, "--workers", 2, "--http-port", 0) as server,
        relfeed.Client(server.address) as client,
    ):
        session = client.create_session(make_clustered_vectors(), query=0, feedback={4: 1, 1: 0})
        snapshot, workers = get_session_snapshot(session), list_worker_processes(server)
        assert len(workers) == 2
        server.process.send_signal(signal_number)
        assert server.process.wait(60) == (-signal_number if signal_number == signal.SIGKILL else 0)
        wait_until(lambda: all(map(has_exited, workers)))
        assert "Traceback" not in server.log
        server.start()
        assert get_session_snapshot(session) == snapshot


def test_sdk_waits_for_a_starting_server(tmp_path):
    server = Server(tmp_path)
    with relfeed.Client(f"127.0.0.1:{server.port}", patience=60) as client, ThreadPoolExecutor(1) as executor:
        listing = executor.submit(client.list_sessions)
        with server:
            assert listing.result() == []
