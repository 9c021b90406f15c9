"""The operator's HTTP port: probes, and the metrics of all workers."""

import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import prometheus_client as prometheus
from prometheus_client import multiprocess

from relfeed_service.server.ports import ListenAddress

_untyped_multiprocess: Any = multiprocess
_SHUTDOWN_POLL_SECONDS = 0.1


class AdminServer:
    def __init__(
        self, address: ListenAddress, metrics_directory: str, count_ready_workers: Callable[[], int]
    ) -> None:
        self._metrics_directory, registry = metrics_directory, prometheus.CollectorRegistry()
        _untyped_multiprocess.MultiProcessCollector(registry, metrics_directory)
        ready_workers = prometheus.Gauge("relfeed_ready_workers", "Ready workers", registry=registry)
        ready_workers.set_function(count_ready_workers)
        self._restarts = prometheus.Counter("relfeed_worker_restarts", "Replaced workers", registry=registry)
        routes: dict[str, Callable[[], tuple[int, bytes]]] = {
            "/livez": lambda: (200, b"alive\n"),
            "/readyz": lambda: (200, b"ready\n") if count_ready_workers() else (503, b"not ready\n"),
            "/metrics": lambda: (200, prometheus.generate_latest(registry)),
        }

        class RequestHandler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, body = routes.get(self.path.partition("?")[0], lambda: (404, b"not found\n"))()
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer(address, RequestHandler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket = address.create_listener(reuse_port=True)
        threading.Thread(
            target=self._server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True
        ).start()

    def record_worker_exit(self, pid: int) -> None:
        self._restarts.inc()
        _untyped_multiprocess.mark_process_dead(pid, self._metrics_directory)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
