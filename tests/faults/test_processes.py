"""Workers and replicas that exit, hang, restart or drain."""

import asyncio
import errno
import http.client
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import relfeed
from relfeed_service.tools.target import start_private_server
from tests.faults.deployment import list_worker_processes
from tests.server.helpers import get_metrics, get_probe_status
from tests.server.http_client import HttpClient
from tests.servers import Server, wait_until


@pytest.fixture(scope="module")
def two_worker_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("two-workers"), "--workers", 2, "--admin-port", 0) as server:
        yield server


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_one_client_reaches_every_worker(two_worker_server, vectors):
    def reaches_all_workers():
        with relfeed.Client(two_worker_server.address) as client:
            for _ in range(8):
                client.create_session(vectors)
            client_ports = {connection.laddr.port for connection in psutil.Process().net_connections()}
            return all(
                any(connection.raddr and connection.raddr.port in client_ports for connection in connections)
                for connections in map(psutil.Process.net_connections, workers)
            )

    workers = list_worker_processes(two_worker_server)
    assert len(workers) == 2
    # The kernel assigns all eight connections to one worker with probability 1/128.
    assert any(reaches_all_workers() for _ in range(4))


def test_killed_workers_are_replaced_while_the_sdk_retries(two_worker_server, vectors):
    with relfeed.Client(two_worker_server.address, patience=60) as client:
        session = client.create_session(vectors, feedback={0: 1.0})
        killed_workers = list_worker_processes(two_worker_server)
        for worker in killed_workers:
            worker.kill()
        session.submit_feedback(irrelevant=[1])
        assert session.feedback() == {0: 1.0, 1: 0.0}
    wait_until(lambda: get_metrics(two_worker_server)[("relfeed_ready_workers",)] == 2)
    assert get_metrics(two_worker_server)[("relfeed_worker_restarts_total",)] == 2
    assert not set(killed_workers) & set(list_worker_processes(two_worker_server))


def test_hung_worker_is_replaced(tmp_path, vectors):
    with (
        Server(tmp_path, "--admin-port", 0, "--worker-timeout", 3) as server,
        relfeed.Client(server.address, patience=60) as client,
    ):
        session = client.create_session(vectors, feedback={0: 1.0})
        (worker,) = list_worker_processes(server)
        worker.suspend()
        wait_until(lambda: get_probe_status(server, "/readyz") == 503)
        assert session.feedback() == {0: 1.0}
        assert not worker.is_running()
        assert f"worker {worker.pid} is unresponsive" in server.log


def test_readiness_follows_the_store_while_maintenance_is_blocked(tmp_path, private_redis, redis_proxy):
    keys = {"RELFEED_API_KEYS": f"blocked-tenant:{'k' * 16}"}
    with (
        redis_proxy.hold_requests(b"blocked-tenant".hex().encode()) as held_requests,
        Server(tmp_path, "--redis-url", redis_proxy.url, "--admin-port", 0, env=keys) as server,
    ):
        wait_until(lambda: len(held_requests) >= 2)  # maintenance, and the gauge of stored bytes
        for policy, status in (("allkeys-lru", 503), ("noeviction", 200)):
            private_redis.client.config_set("maxmemory-policy", policy)
            wait_until(lambda status=status: get_probe_status(server, "/readyz") == status)


def test_standard_output_of_a_library_does_not_affect_readiness(two_worker_server):
    for worker in list_worker_processes(two_worker_server):
        with Path(f"/proc/{worker.pid}/fd/1").open("a") as output:
            output.write("a solver's warning\n")
    assert get_metrics(two_worker_server)[("relfeed_ready_workers",)] == 2
    assert "a solver's warning" in two_worker_server.log


def test_worker_is_replaced_after_a_failed_fork(monkeypatch):
    def fail_once(*_, **__):
        monkeypatch.undo()
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    earlier_children = set(psutil.Process().children())
    with start_private_server() as target, target.create_client(patience=60) as client:
        (worker,) = set(psutil.Process().children()) - earlier_children
        monkeypatch.setattr(subprocess, "Popen", fail_once)
        worker.kill()
        assert client.list_sessions() == []
        assert subprocess.Popen is not fail_once


def test_sync_and_async_calls_succeed_across_a_restart(tmp_path, vectors):
    async def submit_async(session_id):
        async with relfeed.AsyncClient(server.address, patience=60) as client:
            await client.session(session_id).submit_feedback([2])

    with Server(tmp_path) as server, relfeed.Client(server.address, patience=60) as client:
        session = client.create_session(vectors, feedback={0: 1.0})
        server.kill()
        with ThreadPoolExecutor() as executor:
            calls = [
                executor.submit(session.submit_feedback, [1]),
                executor.submit(asyncio.run, submit_async(session.id)),
            ]
            server.start()
        assert [call.exception() for call in calls] == [None, None]
        assert session.feedback() == {0: 1.0, 1: 1.0, 2: 1.0}


def test_sessions_spread_over_replicas_and_move_when_one_is_killed(tmp_path, vectors, redis_proxy):
    flags = ["--redis-url", redis_proxy.url, "--admin-port", 0]
    with (
        Server(tmp_path / "first", *flags) as first,
        Server(tmp_path / "second", *flags) as second,
        relfeed.Client([first.address, second.address]) as client,
    ):
        sessions = [client.create_session(vectors, feedback={0: 1.0}) for _ in range(8)]
        for replica in (first, second):
            assert get_metrics(replica)["relfeed_calls_total", "CreateSession", "OK"] == 4
        rankings = [session.rank().ids for session in sessions]
        first.kill()
        assert [session.rank().ids for session in sessions] == rankings


def test_sdk_leaves_an_unresponsive_replica(tmp_path, server):
    with (
        Server(tmp_path, "--worker-timeout", "1h") as paused_server,
        relfeed.Client([paused_server.address, server.address], timeout=50) as client,
    ):
        client._channel.channel_index = 0
        assert client.list_collections() == []
        (worker,) = list_worker_processes(paused_server)
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        client.list_collections()
        assert client._channel.channel_index == 1


def test_sdk_on_a_closed_port_raises_a_retryable_error_with_the_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with relfeed.Client(address, patience=0.2) as client, pytest.raises(relfeed.Unavailable) as caught:
            client.create_session([[1, 0]])
    assert address in str(caught.value)
    assert caught.value.retry_after is not None


def test_sigterm_finishes_grpc_and_http_calls_in_flight(tmp_path, vectors, redis_proxy):
    with (
        Server(tmp_path, "--redis-url", redis_proxy.url, "--drain-timeout", 100, "--http-port", 0) as server,
        relfeed.Client(server.address, patience=0) as client,
        closing(http.client.HTTPConnection(server.http_address, timeout=60)) as slow_connection,
        ThreadPoolExecutor(4) as executor,
    ):
        body = b'{"vectors": [[1, 0]]}'
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        slow_connection.request("POST", "/v1/rerank", body[:5], headers)
        clients = [client, HttpClient(server.http_address)] * 2
        sessions = [any_client.create_session(vectors) for any_client in clients]
        with redis_proxy.hold_requests(b"held-request") as held_requests:
            calls = [
                executor.submit(session.submit_feedback, relevant=[1], request_id="held-request")
                for session in sessions
            ]
            wait_until(lambda: len(held_requests) == 4)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(server.address) and not is_listening(server.http_address))
            assert not any(call.done() for call in calls)
        assert [call.result().version for call in calls] == [2] * 4
        slow_connection.send(body[5:])
        with slow_connection.getresponse() as response:
            assert response.status == 200
        assert server.process.wait(60) == 0


def test_rolling_restart_under_load_fails_no_call(tmp_path, vectors, redis_proxy):
    def write_until_stopped(session):
        write_count = 0
        while not stopping.is_set():
            write_count += 1
            assert session.submit_feedback(graded={0: 1 / write_count}).version == 1 + write_count
        return write_count

    stopping = threading.Event()
    with (
        Server(tmp_path / "first", "--redis-url", redis_proxy.url) as first,
        Server(tmp_path / "second", "--redis-url", redis_proxy.url) as second,
        relfeed.Client([first.address, second.address]) as client,
        ThreadPoolExecutor() as executor,
    ):
        writers = [executor.submit(write_until_stopped, client.create_session(vectors)) for _ in range(2)]
        try:
            assert first.stop() == 0
            first.start()
            assert second.stop() == 0
        finally:
            stopping.set()
        assert all(writer.result() for writer in writers)
