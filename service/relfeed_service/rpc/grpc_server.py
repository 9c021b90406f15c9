"""The gRPC transport: the feedback service, health checks and reflection.

Every handler declares a request stream, which has the same wire format as a single request. So the handler
runs before gRPC reads anything: it can reject a call unread, and time out a client that never sends.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from relfeed.errors import REASON_KEY, RETRY_KEY
from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.rpc.dispatch import (
    MAX_REQUEST_BYTES,
    MAX_THREADS,
    RPCS,
    SERVICE,
    AdmittedCall,
    Dispatcher,
)
from relfeed_service.rpc.error_mapping import CallError

_RPCS_BY_PATH = {f"/{SERVICE.full_name}/{name}": rpc for name, rpc in RPCS.items()}
_OPTIONS = [
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    # Above these, gRPC itself drops calls, without a retry hint.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.max_connection_age_ms", 600_000),  # so that clients discover new workers and replicas
]
_MAX_HEALTH_CHECKS = 64
_MAX_HEALTH_WATCHES = 512
_MAX_REFLECTION_STREAMS = 32
_FINAL_STATUS_SECONDS = 0.1  # for NOT_SERVING to reach the health watchers before they are cancelled

type _Context = grpc.ServicerContext


class _StreamIdleMonitor:
    """Cancels streams that have waited too long for the client, since each holds a thread."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._wait_start_times: dict[_Context, float] = {}

    def monitor_reads(self, messages: Iterator[bytes], context: _Context) -> Iterator[bytes]:
        while True:
            self._wait_start_times[context] = time.monotonic()
            try:
                message = next(messages, None)
            except grpc.RpcError:
                raise TimeoutError("the call was cancelled") from None
            finally:
                del self._wait_start_times[context]
            if message is None:
                return
            yield message

    def monitor_writes(self, messages: Iterable[Message], context: _Context) -> Iterator[bytes]:
        for message in messages:
            self._wait_start_times[context] = time.monotonic()
            try:
                yield message.SerializeToString()
            finally:
                del self._wait_start_times[context]

    def cancel_idle_streams(self) -> None:
        for context, start_time in self._wait_start_times.copy().items():
            if time.monotonic() - start_time > self._timeout:
                context.cancel()


class _InlineExecutor(ThreadPoolExecutor):
    """Runs a function in the thread that submits it."""

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        (future := Future[T]()).set_result(function(*args, **kwargs))
        return future


_INLINE_EXECUTOR = _InlineExecutor()


class GrpcServer(grpc.GenericRpcHandler):
    def __init__(
        self,
        dispatcher: Dispatcher,
        address: str,
        credentials: grpc.ServerCredentials | None,
        stream_timeout: float,
    ) -> None:
        self._dispatcher, self.idle_monitor = dispatcher, _StreamIdleMonitor(stream_timeout)
        self._health = health.HealthServicer(experimental_non_blocking=False)
        self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        self.set_ready(False)
        self._public_contexts: set[_Context] = set()
        self._public_handlers = self._create_public_handlers()
        self._server = grpc.server(ThreadPoolExecutor(MAX_THREADS), [self], options=_OPTIONS)
        if credentials:
            self._server.add_secure_port(address, credentials)
        else:
            self._server.add_insecure_port(address)

    def start_serving(self) -> None:
        self._server.start()

    def stop_serving(self, timeout: float) -> None:
        """Stop accepting calls, and wait up to `timeout` seconds for the feedback service's calls."""
        stopped = self._server.stop(timeout)
        while not stopped.wait(_FINAL_STATUS_SECONDS):
            for context in self._public_contexts.copy():
                context.cancel()

    def set_ready(self, is_ready: bool) -> None:
        response_type = health_pb2.HealthCheckResponse
        for name in ("", SERVICE.full_name):
            self._health.set(name, response_type.SERVING if is_ready else response_type.NOT_SERVING)

    def service(self, handler_call_details: Any) -> Any:
        """Return the handler of a new call. gRPC calls this in its one accepting thread."""
        if not (rpc := _RPCS_BY_PATH.get(handler_call_details.method)):
            return self._public_handlers.get(handler_call_details.method)
        try:
            call = self._dispatcher.admit_call("grpc", rpc, dict(handler_call_details.invocation_metadata))
        except CallError as error:
            return _create_rejection_handler(error)
        if rpc.is_download:
            return grpc.stream_stream_rpc_method_handler(partial(self._stream_responses, call))
        return grpc.stream_unary_rpc_method_handler(partial(self._get_response, call))

    def _get_response(self, call: AdmittedCall, messages: Iterator[bytes], context: _Context) -> bytes:
        try:
            with call:
                response: Message = call.servicer_method(self._receive_request(call, messages, context))
                return response.SerializeToString()
        except CallError as error:
            _set_error_status(context, error)
            context.abort(error.status.grpc_code, str(error))

    def _stream_responses(
        self, call: AdmittedCall, messages: Iterator[bytes], context: _Context
    ) -> Iterator[bytes]:
        try:
            with call:
                responses = call.servicer_method(self._receive_request(call, messages, context))
                yield from self.idle_monitor.monitor_writes(responses, context)
        except CallError as error:
            _set_error_status(context, error)

    def _receive_request(self, call: AdmittedCall, messages: Iterator[bytes], context: _Context) -> Any:
        """Return the request, or an iterator for an upload, once the call has a slot."""
        call.deadline.expires_at = time.monotonic() + context.time_remaining()
        if not context.add_callback(call.cancel_work):
            call.cancel_work()
        messages = self.idle_monitor.monitor_reads(messages, context)
        if (data := next(messages, None)) is None:
            raise ServiceError(ErrorReason.INVALID_FIELD, "the stream ended before its first message")
        call.reserve_bytes(len(data))
        request = call.rpc.request_type.FromString(data)
        call.acquire_slot(getattr(request, "session_id", "") or getattr(request, "name", ""))
        if call.rpc.is_upload:
            return itertools.chain([request], map(call.rpc.request_type.FromString, messages))
        return request

    def _create_public_handlers(self) -> dict[str, Any]:
        """Return the handlers that need no API key, by path."""

        def check_health(requests: Iterator[Any], context: _Context) -> Iterator[Message]:
            return (self._health.Check(request, context) for request in itertools.islice(requests, 1))

        def watch_health(requests: Iterator[Any], context: _Context) -> Iterator[Message]:
            for request in itertools.islice(requests, 1):
                yield from self._health.Watch(request, context)

        reflect = reflection.ReflectionServicer(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )
        return {
            f"/{health.SERVICE_NAME}/Check": self._limit_handler(
                check_health, health_pb2.HealthCheckRequest, _MAX_HEALTH_CHECKS
            ),
            f"/{health.SERVICE_NAME}/Watch": self._limit_handler(
                watch_health, health_pb2.HealthCheckRequest, _MAX_HEALTH_WATCHES
            ),
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": self._limit_handler(
                reflect.ServerReflectionInfo, reflection_pb2.ServerReflectionRequest, _MAX_REFLECTION_STREAMS
            ),
        }

    def _limit_handler(
        self,
        method: Callable[[Iterator[Any], _Context], Iterable[Message]],
        request_type: type[Message],
        max_stream_count: int,
    ) -> Any:
        """Return a handler for `method` with a concurrency limit and the idle timeout."""
        slots = threading.Semaphore(max_stream_count)

        def stream_responses(messages: Iterator[bytes], context: _Context) -> Iterator[bytes]:
            if not slots.acquire(blocking=False):
                message = f"this method is limited to {max_stream_count} concurrent calls"
                _set_error_status(context, CallError(ErrorReason.OVERLOADED, message))
                return
            self._public_contexts.add(context)
            try:
                requests = map(request_type.FromString, self.idle_monitor.monitor_reads(messages, context))
                yield from self.idle_monitor.monitor_writes(method(requests, context), context)
            except TimeoutError:
                pass  # cancelled
            except DecodeError as error:
                _set_error_status(context, CallError(ErrorReason.INVALID_FIELD, str(error)))
            finally:
                self._public_contexts.remove(context)
                slots.release()

        return grpc.stream_stream_rpc_method_handler(stream_responses)


def _create_rejection_handler(error: CallError) -> Any:
    """Return the cheapest handler: it runs in the accepting thread, and reads and sends no message."""

    def reject_call(_: Iterator[bytes], context: _Context) -> Iterator[bytes]:
        _set_error_status(context, error)
        return iter(())

    vars(reject_call)["experimental_thread_pool"] = _INLINE_EXECUTOR
    return grpc.stream_stream_rpc_method_handler(reject_call)


def _set_error_status(context: _Context, error: CallError) -> None:
    trailers = [(REASON_KEY, error.status.reason)]
    if error.status.retry_after is not None:
        trailers.append((RETRY_KEY, str(round(1000 * error.status.retry_after))))
    context.set_trailing_metadata(tuple(trailers))
    context.set_code(error.status.grpc_code)
    context.set_details(str(error))
