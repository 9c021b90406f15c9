"""What surrounds a call on every transport: tenant, admission, deadline, error mapping and telemetry.

A network transport serves a request like this, in a `contextvars.Context` of the call's own:

    call = dispatcher.admit_call(transport, rpc, headers)  # never blocks
    with call:
        call.reserve_bytes(len(data))
        call.acquire_slot(resource_id)
        response = call.servicer_method(request)

Both steps raise only `CallError`. The in-process transport enters a plain `Call`, without admission.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.methods.deadline import Deadline, check_deadline, current_deadline
from relfeed_service.rpc.admission import ConcurrencyLimiter
from relfeed_service.rpc.api_keys import ApiKeyRegistry
from relfeed_service.rpc.error_mapping import CallError, map_error
from relfeed_service.rpc.priority import CallTracker, YieldingDeadline
from relfeed_service.rpc.servicer import FeedbackServicer

SERVICE = pb.DESCRIPTOR.services_by_name["FeedbackService"]
MAX_REQUEST_BYTES = 64 << 20
MAX_THREADS = 2048  # of one transport; each admitted call has a thread, and most of them only wait
_MAX_QUEUEING_CALLS = 768  # with more calls in a worker, it admits only those that can run at once
_MAX_QUEUED_UNARY_CALLS = 100
_MAX_QUEUED_STREAMS = 28


class Rpc(NamedTuple):
    name: str
    request_type: type[Message]
    is_upload: bool
    is_download: bool

    @property
    def is_stream(self) -> bool:
        return self.is_upload or self.is_download


RPCS = {
    method.name: Rpc(
        method.name, getattr(pb, method.input_type.name), method.client_streaming, method.server_streaming
    )
    for method in SERVICE.methods
}


class CallRecord(NamedTuple):
    transport: str
    rpc_name: str
    outcome: str  # "OK", or the error reason
    seconds: float
    headers: Mapping[str, Any]


type CallObserver = Callable[[CallRecord], None]


class Call:
    """Within the `with` block, `deadline` is the current one, and every exception becomes a `CallError`."""

    def __init__(self, rpc: Rpc, servicer: FeedbackServicer, deadline: Deadline) -> None:
        self.rpc, self.deadline = rpc, deadline
        self.servicer_method: Callable[[Any], Any] = getattr(servicer, rpc.name)

    def __enter__(self) -> None:
        current_deadline.set(self.deadline)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._finish_call("OK")
        elif isinstance(error, Exception):
            raise _finish_failed_call(error, self.rpc, self._finish_call) from error
        else:
            _finish_failed_call(error, self.rpc, self._finish_call)

    def _finish_call(self, outcome: str) -> None:
        pass


class AdmittedCall(Call):
    """A call that holds a ticket of `limiter` until its `with` block ends."""

    def __init__(
        self,
        rpc: Rpc,
        servicer: FeedbackServicer,
        limiter: ConcurrencyLimiter,
        tracker: CallTracker,
        on_finish: Callable[[str], None],
    ) -> None:
        self._ticket = limiter.issue_ticket(may_queue=len(tracker) < _MAX_QUEUEING_CALLS)
        self._limiter, self._on_finish = limiter, on_finish
        super().__init__(rpc, servicer, Deadline(math.inf) if rpc.is_stream else YieldingDeadline(tracker))

    def reserve_bytes(self, byte_count: int) -> None:
        """Count request data that the call holds in memory, or raise OVERLOADED."""
        self._limiter.reserve_bytes(self._ticket, byte_count)

    def acquire_slot(self, resource_id: str) -> None:
        """Block until the call may run. `resource_id` is a session id, a collection name, or ""."""
        check_deadline()
        # A download holds no lock while it streams, so uploads need not wait for it.
        self._limiter.acquire_slot(self._ticket, (resource_id, self.rpc.is_download) if resource_id else None)

    def cancel_work(self) -> None:
        """Stop the call's wait or computation. Any thread may call this, also after the call has ended."""
        self.deadline.expire_now()
        self._ticket.wakeup.set()

    def _finish_call(self, outcome: str) -> None:
        self._limiter.release_ticket(self._ticket)
        self._on_finish(outcome)


class _Tenant(NamedTuple):
    servicer: FeedbackServicer
    unary_limiter: ConcurrencyLimiter
    stream_limiter: ConcurrencyLimiter  # separate, since a slow client holds a slot for a long time


class Dispatcher:
    """Admits the calls of one worker. Assign to `api_keys` to replace the keys."""

    def __init__(
        self,
        api_keys: ApiKeyRegistry,
        create_servicer: Callable[[str], FeedbackServicer],
        observers: Sequence[CallObserver],
    ) -> None:
        self.api_keys, self._create_servicer, self._observers = api_keys, create_servicer, observers
        self._tenants: dict[str, _Tenant] = {}
        self._tracker = CallTracker()

    def admit_call(self, transport: str, rpc: Rpc, headers: Mapping[str, Any]) -> AdmittedCall:
        """Return a call that the caller must enter, or raise `CallError`: UNAUTHENTICATED or OVERLOADED."""
        call_id = self._tracker.add_call()

        def finish_call(outcome: str) -> None:
            seconds = self._tracker.remove_call(call_id)
            for observer in self._observers:
                observer(CallRecord(transport, rpc.name, outcome, seconds, headers))

        try:
            tenant = self._get_tenant(self.api_keys.authenticate_tenant(headers.get("authorization", "")))
            limiter = tenant.stream_limiter if rpc.is_stream else tenant.unary_limiter
            return AdmittedCall(rpc, tenant.servicer, limiter, self._tracker, finish_call)
        except Exception as error:
            raise _finish_failed_call(error, rpc, finish_call) from None

    def _get_tenant(self, name: str) -> _Tenant:
        return self._tenants.get(name) or self._tenants.setdefault(
            name,
            _Tenant(
                self._create_servicer(name),
                ConcurrencyLimiter(_MAX_QUEUED_UNARY_CALLS),
                ConcurrencyLimiter(_MAX_QUEUED_STREAMS),
            ),
        )


def _finish_failed_call(error: BaseException, rpc: Rpc, finish_call: Callable[[str], None]) -> CallError:
    """Return the error to raise.

    The raising frame must not keep it in a variable: that reference cycle would retain the request's memory.
    """
    mapped = map_error(error, rpc.name)
    finish_call(mapped.status.reason)
    return mapped
