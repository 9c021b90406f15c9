"""Starts the workers, replaces those that exit or hang, and stops them. `worker.py` has the protocol."""

import logging
import math
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from relfeed_service.server.config import ServerSettings, StartupError
from relfeed_service.server.credentials import Credentials, load_api_keys, load_tls_identity
from relfeed_service.server.ports import ListenAddress, reserve_port
from relfeed_service.server.storage import open_stores

if TYPE_CHECKING:
    from relfeed_service.server.admin import AdminServer

READY, NOT_READY = b"+", b"-"
HEARTBEAT_SECONDS = 1.0
_MAX_MISSED_HEARTBEATS_WHILE_READY = 10
_MIN_STARTUP_TIMEOUT = 300.0
_RESTART_DELAY_SECONDS = 1.0  # after a worker failed to start
_EXIT_SECONDS = 3.0  # for a drained worker to close its store
_MAX_DEFAULT_WORKERS = 16
_HTTP_PACKAGES = ("aiohttp", "msgspec")
_WORKER_ENVIRONMENT = {
    # Each worker has one core, so more BLAS threads would only add contention.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # so that every thread can reuse the memory that another frees
    # Reuse freed matrices, since new pages from the kernel cost more than the arithmetic on them.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}

type _Process = subprocess.Popen[bytes]

logger = logging.getLogger(__name__)


class Supervisor:
    """A server that runs for the duration of a `with` block."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._environment = os.environ | _WORKER_ENVIRONMENT
        self._stopping = threading.Event()
        self._workers_changed = threading.Condition()
        self._statuses: dict[_Process, bytes | None] = {}  # the last heartbeat; None while a worker starts
        self._has_start_failure = False
        self._admin: AdminServer | None = None

    def __enter__(self) -> Self:
        settings = self._settings
        with ExitStack() as stack:

            def reserve_optional_port(port: int | None, flag: str) -> ListenAddress | None:
                return None if port is None else stack.enter_context(reserve_port(settings.host, port, flag))

            self._grpc_address = stack.enter_context(reserve_port(settings.host, settings.port, "--port"))
            self._http_address = reserve_optional_port(settings.http_port, "--http-port")
            admin_address = reserve_optional_port(settings.admin_port, "--admin-port")
            self.address = str(self._grpc_address)
            self._credentials = Credentials(load_api_keys(settings), load_tls_identity(settings))
            self._check_settings()
            storage = open_stores(settings)
            for store in {storage.store, storage.cache_store}:
                store.close()
            if admin_address:
                self._start_admin_server(stack, admin_address)
            worker_count = settings.workers or _count_cores()
            self._start_workers(stack, worker_count)
            logger.info(
                "listening on %s with %d worker(s); store: %s",
                f"{self.address} (gRPC) and {self._http_address} (HTTP)"
                if self._http_address
                else self.address,
                worker_count,
                storage.description,
                extra={
                    "address": self.address,
                    "http_address": self._http_address and str(self._http_address),
                    "admin_address": admin_address and str(admin_address),
                },
            )
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        logger.info("stopping")
        self._exit_stack.close()

    def count_ready_workers(self) -> int:
        return 0 if self._stopping.is_set() else list(self._statuses.copy().values()).count(READY)

    def reload_credentials(self) -> None:
        """Read the API keys and the certificates again. If either is invalid, its previous value stays."""

        def reload_or_keep[T](name: str, load: Callable[[ServerSettings], T], previous: T) -> T:
            try:
                value = load(self._settings)
            except (StartupError, OSError) as error:
                logger.error("keeping the previous %s: %s", name, error)
                return previous
            logger.info("reloaded the %s" if value else "there are no %s to reload", name)
            return value

        credentials = Credentials(
            reload_or_keep("API keys", load_api_keys, self._credentials.api_keys),
            reload_or_keep("TLS certificates", load_tls_identity, self._credentials.tls),
        )
        with self._workers_changed:
            self._credentials, workers = credentials, list(self._statuses)
        for worker in workers:
            _send_message(worker, credentials)

    def _check_settings(self) -> None:
        settings = self._settings
        is_authenticated = self._credentials.api_keys or settings.tls_client_ca
        if not (self._grpc_address.is_loopback or is_authenticated or settings.allow_anonymous):
            raise StartupError(
                f"refusing to listen on {settings.host}, where anyone could read and delete sessions. "
                "Set API keys (--api-keys-file or RELFEED_API_KEYS) or --tls-client-ca, "
                "or pass --allow-anonymous"
            )
        # Fail here, with the name of the extra to install, and not in each worker.
        if settings.http_port is not None and (
            missing := [name for name in _HTTP_PACKAGES if not find_spec(name)]
        ):
            raise ModuleNotFoundError(name=missing[0])
        if settings.otlp_endpoint:
            import_module("opentelemetry.exporter.otlp.proto.grpc")

    def _start_admin_server(self, stack: ExitStack, address: ListenAddress) -> None:
        from relfeed_service.server.admin import AdminServer  # slow to import

        metrics_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="relfeed-metrics-"))
        self._environment["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        self._admin = AdminServer(address, metrics_directory, self.count_ready_workers)
        stack.callback(self._admin.close)

    def _start_workers(self, stack: ExitStack, worker_count: int) -> None:
        def count_started_workers() -> int:
            return sum(status is not None for status in self._statuses.values())

        threads = [
            threading.Thread(target=self._keep_worker_running, daemon=True) for _ in range(worker_count)
        ]
        for thread in threads:
            thread.start()
        stack.callback(self._stop_workers, threads)
        with self._workers_changed:
            self._workers_changed.wait_for(
                lambda: self._has_start_failure or count_started_workers() == worker_count
            )
        if self._has_start_failure:
            raise StartupError("a worker failed to start; the log above has the cause")

    def _keep_worker_running(self) -> None:
        while not self._stopping.is_set():
            try:
                has_started = self._run_worker()
            except OSError as error:  # the memory shortage that killed a worker may also fail the fork
                logger.error("can't start a worker: %s", error)
                has_started = False
            with self._workers_changed:
                self._has_start_failure |= not has_started
                self._workers_changed.notify_all()
            self._stopping.wait(0 if has_started else _RESTART_DELAY_SECONDS)

    def _run_worker(self) -> bool:
        """Run one worker process until it exits. Return whether it started serving."""
        with self._workers_changed:
            if self._stopping.is_set():
                return False
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "relfeed_service.server.worker"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
            )
            self._statuses[worker] = None
            _send_message(worker, (self._settings, self._grpc_address, self._http_address, self._credentials))
        with worker:
            self._monitor_heartbeats(worker)
        with self._workers_changed:
            has_started = self._statuses.pop(worker) is not None
        if not self._stopping.is_set():
            logger.warning("worker %d exited with status %d; starting another", worker.pid, worker.returncode)
            if self._admin:
                self._admin.record_worker_exit(worker.pid)
        return has_started

    def _monitor_heartbeats(self, worker: _Process) -> None:
        """Return when the worker has exited, or has been killed for missing its heartbeats.

        This counts intervals instead of reading a clock, so resuming a suspended server kills nothing.
        """
        assert worker.stdout
        timeout, missed_count = max(self._settings.worker_timeout, _MIN_STARTUP_TIMEOUT), 0
        with selectors.DefaultSelector() as selector:
            selector.register(worker.stdout, selectors.EVENT_READ)
            while missed_count <= math.ceil(timeout / HEARTBEAT_SECONDS):
                if not selector.select(HEARTBEAT_SECONDS):
                    missed_count += 1
                    if missed_count > _MAX_MISSED_HEARTBEATS_WHILE_READY and self._statuses[worker]:
                        self._set_status(worker, NOT_READY)
                elif status := worker.stdout.read(1):
                    timeout, missed_count = self._settings.worker_timeout, 0
                    self._set_status(worker, status)
                else:
                    return
        logger.error("worker %d is unresponsive for %g s (--worker-timeout); killing it", worker.pid, timeout)
        worker.kill()

    def _set_status(self, worker: _Process, status: bytes) -> None:
        with self._workers_changed:
            self._statuses[worker] = status
            self._workers_changed.notify_all()

    def _stop_workers(self, monitor_threads: list[threading.Thread]) -> None:
        with self._workers_changed:
            self._stopping.set()
            for worker in self._statuses:
                assert worker.stdin
                worker.stdin.close()
            timeout = self._settings.drain_delay + self._settings.drain_timeout + _EXIT_SECONDS
            self._workers_changed.wait_for(lambda: not self._statuses, timeout)
            for worker in self._statuses:
                worker.kill()
        for thread in monitor_threads:
            thread.join()


def _send_message(worker: _Process, message: object) -> None:
    assert worker.stdin
    with suppress(BrokenPipeError, ValueError):  # the worker has exited, or its pipe is closed
        worker.stdin.write(pickle.dumps(message))


def _count_cores() -> int:
    from joblib import cpu_count  # it respects a container's CPU quota

    return min(int(cpu_count()), _MAX_DEFAULT_WORKERS)
