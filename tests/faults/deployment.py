"""Helpers that start and inspect servers."""

import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.servers import Redis, Server


def list_worker_processes(server):
    return psutil.Process(server.process.pid).children()


def get_worker_rss_mib(server):
    """Return the total resident memory of the server's workers."""
    return sum(worker.memory_info().rss for worker in list_worker_processes(server)) / 2**20


@contextmanager
def start_temporary_server(store, *flags):
    """Yield a server in a temporary directory, on SQLite or on a private, durable Redis."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        if store == "redis":
            flags += ("--redis-url", stack.enter_context(Redis(Path(directory, "redis"))).url)
        yield stack.enter_context(Server(directory, *flags))


def create_certificates(directory):
    """Return the paths of a new authority's certificate, and of a certificate and key for 127.0.0.1."""
    authority, paths = trustme.CA(), [directory / name for name in ("ca.pem", "cert.pem", "key.pem")]
    certificate = authority.issue_cert("127.0.0.1")
    directory.mkdir(exist_ok=True)
    for pem, path in zip(
        [authority.cert_pem, *certificate.cert_chain_pems, certificate.private_key_pem], paths, strict=True
    ):
        pem.write_to_path(path)
    return paths


def is_listening(worker):
    with suppress(psutil.Error):
        return any(connection.status == psutil.CONN_LISTEN for connection in worker.net_connections())


def is_serving(server, service=""):
    with grpc.insecure_channel(server.address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    return response.status == response.SERVING
