import resource

import pytest

import relfeed
from tests.faults.deployment import list_worker_processes
from tests.servers import Server
from tests.session_helpers import make_clustered_vectors

SPARE_BYTES = 384 << 20


@pytest.fixture(scope="session")
def http_server(tmp_path_factory):
    """A shared server with gRPC, HTTP and metrics, and no API keys."""
    with Server(tmp_path_factory.mktemp("http"), "--http-port", 0, "--admin-port", 0) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def memory_limited_server(tmp_path_factory):
    """Default limits, and a worker that can allocate only `SPARE_BYTES` more than after its first calls."""
    with Server(tmp_path_factory.mktemp("memory-limited"), "--http-port", 0) as server:
        with relfeed.Client(server.address) as client:
            client.create_session(make_clustered_vectors()).step()
        (worker,) = list_worker_processes(server)
        worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + SPARE_BYTES,) * 2)
        yield server
        assert worker.is_running()
