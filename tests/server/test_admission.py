"""The queues of `ConcurrencyLimiter`."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from relfeed_service.domain.errors import ServiceError
from relfeed_service.methods.deadline import Deadline, current_deadline
from relfeed_service.rpc.admission import SLOT_COUNT, ConcurrencyLimiter


def take_all_tickets(limiter, may_queue=True):
    tickets = []
    with pytest.raises(ServiceError, match="overloaded"):
        while len(tickets) < 1000:
            tickets.append(limiter.issue_ticket(may_queue))
    return tickets


def test_queue_after_overflow_stays_short_until_a_slot_is_idle():
    limiter = ConcurrencyLimiter(100)
    tickets = take_all_tickets(limiter)
    assert len(tickets) == SLOT_COUNT + 100
    for ticket in tickets:
        limiter.release_ticket(ticket)
    tickets = take_all_tickets(limiter)
    assert SLOT_COUNT < len(tickets) < 50
    limiter.acquire_slot(tickets[0], None)
    for ticket in tickets:
        limiter.release_ticket(ticket)
    assert len(take_all_tickets(limiter)) == SLOT_COUNT + 100


def test_limiter_without_queueing_admits_one_call_for_each_slot():
    assert len(take_all_tickets(ConcurrencyLimiter(100), may_queue=False)) == SLOT_COUNT


def test_request_bytes_are_limited_until_released():
    limiter = ConcurrencyLimiter(100)
    first, second = limiter.issue_ticket(True), limiter.issue_ticket(True)
    limiter.reserve_bytes(first, 200 << 20)
    with pytest.raises(ServiceError, match="overloaded"):
        limiter.reserve_bytes(second, 64 << 20)
    limiter.release_ticket(first)
    limiter.reserve_bytes(second, 64 << 20)


def test_random_calls_with_timeouts_never_share_a_resource_or_leak_a_slot():
    limiter, running, lock = ConcurrencyLimiter(100), Counter(), threading.Lock()

    def run_call(seed):
        rng, ticket = random.Random(seed), limiter.issue_ticket(True)
        resource = rng.choice([None, *"aaabcdefg"])
        current_deadline.set(Deadline(time.monotonic() + rng.choice([0.001, 0.005, 60])))
        try:
            limiter.acquire_slot(ticket, resource)
            with lock:
                running[resource] += 1
                assert running.total() <= SLOT_COUNT and (resource is None or running[resource] == 1)
            time.sleep(0.001)
            with lock:
                running[resource] -= 1
        except TimeoutError:
            return "timed out"
        finally:
            limiter.release_ticket(ticket)
        return "ran"

    with ThreadPoolExecutor(32) as executor:
        assert set(executor.map(run_call, range(1000))) == {"ran", "timed out"}
    tickets = take_all_tickets(limiter)
    assert len(tickets) == SLOT_COUNT + 100
    for ticket, resource in zip(tickets, "abcd", strict=False):
        limiter.acquire_slot(ticket, resource)
