"""The in-process transport: the servicer, called directly in the caller's thread.

It changes no process-wide state, such as logging, signal handlers or BLAS threads. It has no admission
control, since the caller's own threads are the only load.
"""

import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from pathlib import Path
from typing import Any

from relfeed.errors import ERROR_TYPES, FailedPrecondition, InvalidArgument, RelfeedError
from relfeed_service.methods.deadline import Deadline, check_deadline, get_remaining_seconds
from relfeed_service.rpc.api_keys import DEFAULT_TENANT
from relfeed_service.rpc.dispatch import RPCS, Call
from relfeed_service.rpc.error_mapping import CallError
from relfeed_service.server.config import ServerSettings, StartupError
from relfeed_service.server.periodic import PeriodicTask
from relfeed_service.server.runtime import create_servicer, open_runtime

__all__ = ["Deadline", "InProcessServer"]

_CLOSE_TIMEOUT = 20.0  # for cancelled calls to end


class _RequestIteratorError(BaseException):
    """Carries an exception of the caller's own request iterator past the error mapping."""


class InProcessServer:
    """Serves the default tenant with the default settings. Thread-safe."""

    def __init__(self, data_directory: Path | None) -> None:
        """Open the store in `data_directory`, or with None a temporary one that `close` deletes."""
        is_durable = data_directory is not None
        with ExitStack() as stack:
            if data_directory is None:
                # Not `TemporaryDirectory`, which a forked child would delete when it exits.
                data_directory = Path(tempfile.mkdtemp(prefix="relfeed-"))
                stack.callback(shutil.rmtree, data_directory, ignore_errors=True)
            try:
                runtime = open_runtime(ServerSettings(data_dir=data_directory), is_durable)
            except StartupError as error:
                message = str(error).replace("--data-dir or --cache-dir", "data_directory")
                raise FailedPrecondition(message, "STORE_UNAVAILABLE") from None
            stack.callback(runtime.close)
            stack.callback(PeriodicTask(lambda: runtime.run_maintenance([DEFAULT_TENANT])).stop_and_join)
            self._servicer = create_servicer(runtime, DEFAULT_TENANT)
            self._exit_stack = stack.pop_all()
        self._calls_changed = threading.Condition()
        self._active_calls: set[Call] = set()
        self._is_closed = False

    def call_rpc(self, name: str, request: Any, deadline: Deadline) -> Any:
        """Return the response, or an iterator for a download. `request` is an iterator for an upload.

        Raise `RelfeedError` as a remote call would. The call runs in a context of its own, so that neither
        its deadline nor the caller's NumPy error state affects the other side.
        """
        call, context = Call(RPCS[name], self._servicer, deadline), Context()
        if call.rpc.is_download:
            responses = self._stream_responses(call, request)
            return iter(lambda: context.run(next, responses, None), None)
        return context.run(
            self._get_response, call, _read_requests(request) if call.rpc.is_upload else request
        )

    def close(self) -> None:
        """Cancel the calls in flight, wait until they end, and close the store."""
        with self._calls_changed:
            self._is_closed = True
            for call in self._active_calls:
                call.deadline.expire_now()
            self._calls_changed.wait_for(lambda: not self._active_calls, _CLOSE_TIMEOUT)
            self._exit_stack.close()

    def _get_response(self, call: Call, request: Any) -> Any:
        with self._enter_call(call):
            return call.servicer_method(request)

    def _stream_responses(self, call: Call, request: Any) -> Iterator[Any]:
        with self._enter_call(call):
            for response in call.servicer_method(request):
                yield response
                check_deadline()

    @contextmanager
    def _enter_call(self, call: Call) -> Iterator[None]:
        with self._calls_changed:
            if self._is_closed:
                raise InvalidArgument("the client is closed")
            self._active_calls.add(call)
        try:
            with call:
                check_deadline()
                yield
        except CallError as error:
            status = error.status
            raise ERROR_TYPES.get(status.grpc_code, RelfeedError)(
                str(error), status.reason, status.retry_after
            ) from (error.__cause__ if status.reason == "INTERNAL" else None)
        except _RequestIteratorError as carrier:
            raise carrier.args[0] from None
        finally:
            with self._calls_changed:
                self._active_calls.remove(call)
                self._calls_changed.notify_all()


def _read_requests(requests: Iterator[Any]) -> Iterator[Any]:
    """Yield the caller's requests until the deadline passes."""
    try:
        for request in requests:
            if get_remaining_seconds() <= 0:
                break
            yield request
    except Exception as error:
        raise _RequestIteratorError(error) from None
    check_deadline()
