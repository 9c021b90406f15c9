"""Admission control: bounded queues, so that excess calls are rejected at once and at low cost.

A call takes a `Ticket` before its request is read. It then waits twice: for the earlier calls on the same
resource (a session or a collection), and for a slot. So one resource occupies at most one slot of a limiter.
"""

import threading
from collections import deque
from collections.abc import Hashable

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.methods.deadline import check_deadline, get_remaining_seconds

SLOT_COUNT = 4
_OVERLOADED_QUEUE_LENGTH = 16
_MAX_SLOT_WAIT_SECONDS = 5.0
_MAX_REQUEST_BYTES = 256 << 20  # of all calls that hold a ticket


def make_overloaded_error(
    message: str = "the server is overloaded: retry shortly, or add workers or replicas",
) -> ServiceError:
    return ServiceError(ErrorReason.OVERLOADED, message)


class Ticket:
    """One call's state in a `ConcurrencyLimiter`, which alone changes it."""

    def __init__(self) -> None:
        self.request_bytes = 0
        self.resource: Hashable | None = None  # set while no other call on this resource may take a slot
        self.queue: deque[Ticket] | None = None  # set while the call waits
        self.has_slot = False
        self.wakeup = threading.Event()


class ConcurrencyLimiter:
    """Runs `SLOT_COUNT` calls at a time, in order of arrival.

    Up to `max_queue_length` calls wait for a slot. That absorbs a burst, but under sustained overload it only
    adds latency, so after an overflow the queue stays short until a slot is idle again. As many calls may
    wait for each resource, and twice as many for all resources together.
    """

    def __init__(self, max_queue_length: int) -> None:
        self._max_queue_length = max_queue_length
        self._lock = threading.Lock()
        self._free_slot_count = SLOT_COUNT
        self._slot_queue: deque[Ticket] = deque()
        self._resource_queues: dict[Hashable, deque[Ticket]] = {}  # has an entry for each resource in use
        self._ticket_count = self._resource_waiter_count = self._request_bytes = 0
        self._is_overloaded = False

    def issue_ticket(self, may_queue: bool) -> Ticket:
        """Return a ticket or raise OVERLOADED, without blocking. Pass the ticket to `release_ticket`."""
        with self._lock:
            queue_length = self._ticket_count - self._resource_waiter_count - SLOT_COUNT
            self._is_overloaded |= queue_length >= self._max_queue_length
            max_length = _OVERLOADED_QUEUE_LENGTH if self._is_overloaded else self._max_queue_length
            if queue_length >= (max_length if may_queue else 0):
                raise make_overloaded_error()
            self._ticket_count += 1
        return Ticket()

    def reserve_bytes(self, ticket: Ticket, byte_count: int) -> None:
        """Count request data that the call holds in memory, or raise OVERLOADED."""
        with self._lock:
            if self._request_bytes + byte_count > _MAX_REQUEST_BYTES:
                raise make_overloaded_error()
            self._request_bytes += byte_count
            ticket.request_bytes += byte_count

    def acquire_slot(self, ticket: Ticket, resource: Hashable | None) -> None:
        """Block until the call may run, its deadline passes, or `ticket.wakeup` is set."""
        with self._lock:
            if (queue := self._resource_queues.get(resource)) is None:
                timeout = _MAX_SLOT_WAIT_SECONDS
                if resource is not None:
                    self._resource_queues[resource] = deque()
                self._request_slot(ticket, resource)
            elif len(queue) < self._max_queue_length > self._resource_waiter_count // 2:
                timeout = threading.TIMEOUT_MAX
                self._resource_waiter_count += 1
                queue.append(ticket)
                ticket.queue = queue
            else:
                raise make_overloaded_error(
                    "too many calls are waiting for the same session or collection: retry shortly"
                )
        if not ticket.has_slot:
            ticket.wakeup.wait(min(max(get_remaining_seconds(), 0), timeout))
        check_deadline()
        if not ticket.has_slot:
            raise make_overloaded_error()

    def release_ticket(self, ticket: Ticket) -> None:
        """Give up the ticket's slot or queue position, and wake the calls that waited for it."""
        with self._lock:
            self._ticket_count -= 1
            self._request_bytes -= ticket.request_bytes
            if ticket.queue is not None:
                ticket.queue.remove(ticket)
                self._resource_waiter_count -= ticket.queue is not self._slot_queue
            if ticket.has_slot and self._slot_queue:
                self._grant_slot(self._slot_queue.popleft())
            elif ticket.has_slot:
                self._free_slot_count += 1
                self._is_overloaded = False
            if ticket.resource is None:
                return
            if queue := self._resource_queues[ticket.resource]:
                self._resource_waiter_count -= 1
                self._request_slot(queue.popleft(), ticket.resource)
            else:
                del self._resource_queues[ticket.resource]

    def _request_slot(self, ticket: Ticket, resource: Hashable | None) -> None:
        ticket.resource = resource
        if self._free_slot_count:
            self._free_slot_count -= 1
            self._grant_slot(ticket)
        else:
            self._slot_queue.append(ticket)
            ticket.queue = self._slot_queue

    def _grant_slot(self, ticket: Ticket) -> None:
        ticket.has_slot, ticket.queue = True, None
        ticket.wakeup.set()
