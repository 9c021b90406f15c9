"""RPCs and their retries, over any transport."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from relfeed.errors import NotFound, RelfeedError

_UNKNOWN_OUTCOME_REASONS = ("UNREACHABLE", "STORE_UNAVAILABLE", "DEADLINE_EXCEEDED")
# Another worker must load the session first, so a brief overload is cheaper to wait for than to avoid.
_FAILURES_BEFORE_LEAVING_OVERLOAD = 3
_INITIAL_BACKOFF_SECONDS = 0.005
_MAX_BACKOFF_EXPONENT = 6

_channel_indices = itertools.count(os.getpid())


class Transport(Protocol):
    """Makes one attempt at an RPC, and raises RelfeedError if it fails."""

    @property
    def replica_count(self) -> int: ...
    def send_request(self, call: RpcCall, channel_index: int, timeout: float) -> Any: ...
    async def send_request_async(self, call: RpcCall, channel_index: int, timeout: float) -> Any: ...
    def close(self) -> None: ...
    async def close_async(self) -> None: ...


@dataclass
class RetryingChannel:
    """A handle's route to the server. It keeps to one worker, whose caches are warm, until that fails."""

    transport: Transport
    timeout: float
    retry_timeout: float
    channel_index: int

    def create_sibling(self, channel_index: int | None = None) -> RetryingChannel:
        """Return an independent route over the same transport, by default to the next worker."""
        channel_index = allocate_channel_index() if channel_index is None else channel_index
        return RetryingChannel(self.transport, self.timeout, self.retry_timeout, channel_index)


def allocate_channel_index() -> int:
    return next(_channel_indices)


@dataclass
class RpcCall:
    channel: RetryingChannel
    name: str
    request: Any = None
    stream_requests: Callable[[], Iterator[Any]] | None = None  # in place of `request`, for each attempt
    handle_response: Callable[[int, Any], None] | None = None  # takes a streamed response and its index
    extra_timeout: float = 0.0  # seconds added to the channel's timeout

    def get_payload(self) -> Any:
        """Return the request, or a new iterator over the requests."""
        return self.stream_requests() if self.stream_requests else self.request

    def consume_result(self, result: Any) -> Any:
        """Return a unary response, or pass a stream of responses to `handle_response`."""
        if self.handle_response is None:
            return result
        for index, response in enumerate(result):
            self.handle_response(index, response)
        return None

    def run_sync(self) -> Any:
        retries = _RetryState(self)
        while True:
            try:
                return self.channel.transport.send_request(self, *retries.start_attempt())
            except RelfeedError as error:
                if (delay := retries.get_retry_delay(error)) is None:
                    return None
            time.sleep(delay)

    async def run_async(self) -> Any:
        retries = _RetryState(self)
        while True:
            try:
                return await self.channel.transport.send_request_async(self, *retries.start_attempt())
            except RelfeedError as error:
                if (delay := retries.get_retry_delay(error)) is None:
                    return None
            await asyncio.sleep(delay)


class _RetryState:
    def __init__(self, call: RpcCall) -> None:
        self._channel, self._rpc_name = call.channel, call.name
        self._deadline = self._retry_deadline = time.monotonic() + call.channel.timeout + call.extra_timeout
        self._failure_count = 0
        self._may_have_committed = False

    def start_attempt(self) -> tuple[int, float]:
        """Return the attempt's channel index and timeout."""
        self._channel_index = self._channel.channel_index
        return self._channel_index, self._deadline - time.monotonic()

    def get_retry_delay(self, error: RelfeedError) -> float | None:
        """Return the seconds until the next attempt, None if an earlier one succeeded, or raise `error`."""
        if self._may_have_committed and isinstance(error, NotFound) and self._rpc_name.startswith("Delete"):
            return None
        self._failure_count += 1
        is_outcome_unknown = error.reason in _UNKNOWN_OUTCOME_REASONS
        self._may_have_committed |= is_outcome_unknown
        if is_outcome_unknown or (
            error.reason == "OVERLOADED" and self._failure_count >= _FAILURES_BEFORE_LEAVING_OVERLOAD
        ):
            self._channel.channel_index = self._channel_index + 1  # concurrent failures advance it once
        if error.retry_after is None:
            raise error
        now = time.monotonic()
        self._retry_deadline = min(self._retry_deadline, now + self._channel.retry_timeout)
        # Backoff starts once every replica has failed.
        exponent = min(self._failure_count // self._channel.transport.replica_count, _MAX_BACKOFF_EXPONENT)
        backoff = _INITIAL_BACKOFF_SECONDS * 2**exponent if exponent else 0
        delay = max(error.retry_after, backoff) * random.uniform(1, 1.5)
        if now + delay >= self._retry_deadline:
            raise error
        return delay
