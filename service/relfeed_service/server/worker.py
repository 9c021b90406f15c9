"""One worker process: the gRPC and HTTP servers over one `ServiceRuntime`.

The supervisor writes pickles to standard input: first the settings, addresses and credentials, and then new
credentials after each reload. It closes standard input to stop the worker, so a worker never outlives it.
The worker writes a heartbeat to standard output every second, which says whether it is ready.
"""

import ctypes
import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from relfeed_service.domain.errors import ServiceError
from relfeed_service.rpc.dispatch import CallObserver, Dispatcher
from relfeed_service.rpc.grpc_server import GrpcServer
from relfeed_service.server import telemetry
from relfeed_service.server.config import ServerSettings, StartupError
from relfeed_service.server.credentials import Credentials, create_grpc_credentials
from relfeed_service.server.periodic import PeriodicTask
from relfeed_service.server.ports import ListenAddress
from relfeed_service.server.runtime import create_servicer, open_runtime
from relfeed_service.server.supervisor import HEARTBEAT_SECONDS, NOT_READY, READY

if TYPE_CHECKING:
    from relfeed_service.rpc.http.server import HttpServer

_HEALTH_CHECK_TIMEOUT = 5.0
_GAUGE_READS_PER_SECOND = 50  # each tenant's gauge costs a read from the store
_TRIM_THRESHOLD_FRACTION = 0.8  # of --cache-size
_GIL_SWITCH_SECONDS = 0.001  # the default of 5 ms would delay a short call at each of its GIL acquisitions
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

logger = logging.getLogger("relfeed_service.server.worker")


class Worker:
    def __init__(
        self,
        settings: ServerSettings,
        grpc_address: ListenAddress,
        http_address: ListenAddress | None,
        credentials: Credentials,
    ) -> None:
        self._heartbeat_fd = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a solver's output is no heartbeat
        self._settings, self._credentials, self._runtime = settings, credentials, open_runtime(settings)
        self._tenants = credentials.api_keys.tenants
        self._metrics = None if settings.admin_port is None else telemetry.WorkerMetrics()
        self._dispatcher = Dispatcher(
            credentials.api_keys,
            lambda tenant: create_servicer(self._runtime, tenant),
            self._create_observers(),
        )
        self._grpc_server = GrpcServer(
            self._dispatcher,
            str(grpc_address),
            create_grpc_credentials(tls, lambda: self._credentials.tls) if (tls := credentials.tls) else None,
            settings.stream_timeout,
        )
        self._http_server = None if http_address is None else self._create_http_server(http_address)
        self._servers = [server for server in (self._grpc_server, self._http_server) if server]
        self._status_lock = threading.Lock()
        self._is_ready: bool | None = None
        self._is_draining = False
        self._store_error: str | None = None
        self._last_check_time = time.monotonic()

    def serve_until(self, stopping: threading.Event) -> None:
        gc.freeze()  # so that garbage collections skip the imported modules
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        for server in self._servers:
            server.start_serving()
        self._check_store()
        # Each task has a thread, so that a slow one delays no other.
        PeriodicTask(self._report_status, HEARTBEAT_SECONDS)
        PeriodicTask(self._grpc_server.idle_monitor.cancel_idle_streams)
        store_tasks = [PeriodicTask(self._check_store), PeriodicTask(self._run_maintenance)]
        if self._metrics:
            store_tasks.append(
                PeriodicTask(self._update_gauges, max(len(self._tenants) / _GAUGE_READS_PER_SECOND, 1))
            )
        stopping.wait()

        self._is_draining = True
        self._report_status()
        time.sleep(self._settings.drain_delay)
        with ThreadPoolExecutor() as executor:
            list(
                executor.map(lambda server: server.stop_serving(self._settings.drain_timeout), self._servers)
            )
        for task in store_tasks:
            task.stop_and_join()
        self._runtime.close()

    def set_credentials(self, credentials: Credentials) -> None:
        self._credentials, self._dispatcher.api_keys = credentials, credentials.api_keys
        self._tenants = self._tenants | credentials.api_keys.tenants  # a revoked tenant's data still expires
        if self._http_server and credentials.tls:
            self._http_server.ssl_context = credentials.tls.create_ssl_context()

    def _create_http_server(self, address: ListenAddress) -> HttpServer:
        from relfeed_service.rpc.http.server import HttpServer  # slow to import

        tls = self._credentials.tls
        return HttpServer(
            self._dispatcher,
            address.create_listener(reuse_port=True),
            tls.create_ssl_context() if tls else None,
            self._settings.stream_timeout,
        )

    def _create_observers(self) -> list[CallObserver]:
        observers: list[CallObserver] = [telemetry.log_call] if self._settings.log_level == "DEBUG" else []
        if self._metrics:
            observers.append(self._metrics.record_call)
        if self._settings.otlp_endpoint:
            observers.append(telemetry.create_trace_observer(self._settings.otlp_endpoint))
        return observers

    def _check_store(self) -> None:
        try:
            self._runtime.check_health()
        except (ServiceError, OSError) as error:
            self._store_error = str(error)
        else:
            self._store_error = None
        self._last_check_time = time.monotonic()
        self._report_status()

    def _report_status(self) -> None:
        """Publish readiness to the health service, and to the supervisor as a heartbeat."""
        with self._status_lock:
            is_check_overdue = time.monotonic() - self._last_check_time > _HEALTH_CHECK_TIMEOUT
            error = "the store's health check is overdue" if is_check_overdue else self._store_error
            is_ready = not (error or self._is_draining)
            if is_ready != self._is_ready:
                if error:
                    logger.warning("not ready: %s", error)
                elif is_ready and self._is_ready is not None:
                    logger.info("ready again")
                self._is_ready = is_ready
                self._grpc_server.set_ready(is_ready)
            with suppress(BrokenPipeError):
                os.write(self._heartbeat_fd, READY if is_ready else NOT_READY)

    def _run_maintenance(self) -> None:
        if _malloc_trim and self._runtime.cached_bytes > _TRIM_THRESHOLD_FRACTION * self._settings.cache_size:
            _malloc_trim(0)  # evictions fragment the heap, and glibc would keep the free pages
        self._runtime.run_maintenance(sorted(self._tenants))

    def _update_gauges(self) -> None:
        assert self._metrics
        self._metrics.cached_bytes.set(self._runtime.cached_bytes)
        for tenant in self._tenants:
            self._metrics.stored_bytes.labels(tenant).set(self._runtime.get_stored_bytes(tenant))


def _exit_after_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Exit, so that the supervisor replaces a worker that would otherwise hang without its thread."""
    logger.critical("a thread failed; the worker exits", exc_info=failure.exc_value)
    os._exit(1)


def main() -> None:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    for signal_number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to the supervisor too
        signal.signal(signal_number, signal.SIG_IGN)
    # Not `sys.stdin`: the interpreter can't exit while a daemon thread holds that object's lock.
    messages = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    settings, *worker_arguments = pickle.load(messages)
    telemetry.configure_logging(settings.log_level)
    threading.excepthook = _exit_after_thread_failure
    try:
        worker = Worker(settings, *worker_arguments)
    except StartupError as error:
        logger.error("a worker can't start: %s", error)
        sys.exit(1)

    def receive_credentials() -> None:
        with suppress(EOFError):
            while True:
                worker.set_credentials(pickle.load(messages))
        stopping.set()

    threading.Thread(target=receive_credentials, daemon=True).start()
    worker.serve_until(stopping)


if __name__ == "__main__":
    main()
