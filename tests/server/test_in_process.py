"""What is specific to the in-process client. test_transports.py covers its results."""

import asyncio
import math
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.methods.deadline import current_deadline
from relfeed_service.server.in_process import Deadline, InProcessServer
from tests.servers import Server, wait_until
from tests.session_helpers import make_clustered_vectors, run_rounds
from tests.stored_files import read_stored_files

VECTORS = make_clustered_vectors()
HOST_SCRIPT = """
import gc, logging, os, signal, sys, warnings
import numpy, psutil, relfeed, scipy.linalg, threadpoolctl

def get_host_state():
    return (
        logging.root.handlers[:], logging.root.level, logging.getLogger("relfeed_service").level,
        [signal.getsignal(number) for number in signal.valid_signals()],
        {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"},
        dict(os.environ), sys.getswitchinterval(), gc.get_freeze_count(), numpy.geterr(), os.umask(0o022),
    )

os.umask(0o022)
threadpoolctl.threadpool_limits(2)
before = get_host_state()
client = relfeed.Client(":memory:")
client.create_session(numpy.eye(30), query=0).step(relevant=[1], irrelevant=[2])
assert get_host_state() == before
assert not psutil.Process().children() and not psutil.Process().net_connections()
assert not {"grpc._server", "grpc_health.v1", "aiohttp", "redis", "prometheus_client"} & set(sys.modules)
"""


def test_client_leaves_host_process_unchanged_and_cleans_up_at_exit(tmp_path):
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", HOST_SCRIPT],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_client_in_a_thread_works_after_the_main_thread_ends(tmp_path):
    script = """
import sys, threading
import numpy as np
import relfeed

def run_search():
    threading.main_thread().join()
    vectors = np.random.default_rng(0).standard_normal((5000, 1000), np.float32)
    with client:
        print(client.create_session(vectors, query=vectors[7]).rank(1).ids)

client = relfeed.Client(data_directory=sys.argv[1])
threading.Thread(target=run_search).start()
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (result.stdout, result.stderr) == ("[7]\n", "")


def test_close_deletes_memory_store_and_ends_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    earlier_threads = set(threading.enumerate())
    with relfeed.Client(":memory:") as client, relfeed.Client(":memory:") as other_client:
        run_rounds(client.create_session(VECTORS))
        assert other_client.list_sessions() == []
    assert not list(tmp_path.iterdir())
    assert set(threading.enumerate()) <= earlier_threads


def test_data_directory_is_shared_with_a_server(tmp_path):
    with relfeed.Client(data_directory=tmp_path / "data") as client:
        session_id = client.create_session(VECTORS, feedback={4: 1}).id
    with (
        Server(tmp_path) as server,
        relfeed.Client(server.address) as remote_client,
        relfeed.Client(data_directory=tmp_path / "data") as client,
    ):
        remote_client.session(session_id).submit_feedback(irrelevant=[5])
        assert client.session(session_id).feedback() == {4: 1, 5: 0}


def test_unusable_data_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(relfeed.FailedPrecondition, match=r"file/data.*data_directory"):
        relfeed.Client(data_directory=tmp_path / "file/data")


def test_concurrent_writes_to_one_session_are_all_applied():
    with relfeed.Client(":memory:") as client, ThreadPoolExecutor(16) as executor:
        session = client.create_session(VECTORS)
        versions = executor.map(lambda row: session.step([row]).state.version, range(64))
        assert sorted(versions) == list(range(2, 66))
        assert session.feedback() == dict.fromkeys(range(64), 1)


def test_async_client_ranks_as_the_sync_client():
    async def rerank_items():
        async with relfeed.AsyncClient(":memory:") as client:
            return await client.rerank(VECTORS, feedback={0: 1, 1: 0})

    with relfeed.Client(":memory:") as client:
        assert asyncio.run(rerank_items()).ids == client.rerank(VECTORS, feedback={0: 1, 1: 0}).ids


def test_call_is_isolated_from_the_callers_context():
    with relfeed.Client(":memory:") as client, np.errstate(all="raise"):
        run_rounds(client.create_session(100 * VECTORS, metric="euclidean", method="claprid"))
    assert current_deadline.get() is None


def test_maintenance_removes_expired_session_from_disk(tmp_path):
    def is_stored():
        return any(b"expiring-id" in content for content in read_stored_files(tmp_path).values())

    # Closing a file releases the process's SQLite locks on it, so another process runs the client.
    script = """
import sys, relfeed
client = relfeed.Client(data_directory=sys.argv[1])
client.create_session([[1, 0]], ["expiring-id"], idle_timeout=3)
print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert is_stored()
        wait_until(lambda: not is_stored())


def test_error_in_progress_callback_reaches_the_caller_and_stores_nothing():
    def fail_upload(*_):
        raise ZeroDivisionError

    with relfeed.Client(":memory:") as client:
        with pytest.raises(ZeroDivisionError):
            client.create_collection("items", VECTORS, progress=fail_upload)
        assert client.list_collections() == []


def test_cancelled_upload_stops_reading_and_stores_nothing():
    server, deadline, sent_counts = InProcessServer(None), Deadline(math.inf), []

    def generate_requests():
        items = pb.Items(vectors=pb.Matrix(rows=1, columns=2, values=[1, 2]))
        for count in range(1, 100):
            sent_counts.append(count)
            yield pb.CreateSessionRequest(candidates=items, more=count < 99)
            deadline.expire_now()

    with pytest.raises(relfeed.DeadlineExceeded):
        server.call_rpc("CreateSession", generate_requests(), deadline)
    assert sent_counts == [1, 2]
    assert not server.call_rpc("ListSessions", pb.ListSessionsRequest(), Deadline(math.inf)).sessions
    server.close()
    with pytest.raises(relfeed.InvalidArgument, match="closed"):
        server.call_rpc("ListSessions", pb.ListSessionsRequest(), Deadline(math.inf))
