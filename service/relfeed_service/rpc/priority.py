"""Gives short calls priority over long computations in the same worker.

A LAPACK routine may hold the GIL for many milliseconds, and a short call that runs beside it would wait that
long each time it acquires the GIL. So a long computation pauses at its deadline checks while short calls run.
"""

import math
import time

from relfeed_service.methods.deadline import Deadline

_SHORT_CALL_SECONDS = 0.1
_PAUSE_RATIO = 3  # a long call pauses for at most this multiple of its CPU time, so it always progresses
_MAX_PAUSE_SECONDS = 0.25
_LINGER_SECONDS = 0.005  # for a finished call's response to be sent, and the next request to arrive
_POLL_SECONDS = 0.002


class CallTracker:
    """The calls in flight in one worker. Thread-safe."""

    def __init__(self) -> None:
        self._start_times: dict[object, float] = {}
        self._last_finish_time = -math.inf

    def __len__(self) -> int:
        return len(self._start_times)

    def add_call(self) -> object:
        """Return the id to pass to `remove_call`."""
        self._start_times[call_id := object()] = time.monotonic()
        return call_id

    def remove_call(self, call_id: object) -> float:
        """Return the call's duration in seconds."""
        self._last_finish_time = now = time.monotonic()
        return now - self._start_times.pop(call_id)

    def has_short_calls(self) -> bool:
        now, last_start_time = time.monotonic(), max(self._start_times.copy().values(), default=-math.inf)
        return now - last_start_time < _SHORT_CALL_SECONDS or now - self._last_finish_time < _LINGER_SECONDS


class YieldingDeadline(Deadline):
    """Pauses its call at a deadline check, once the call has used `_SHORT_CALL_SECONDS` of CPU time."""

    def __init__(self, tracker: CallTracker) -> None:
        super().__init__(math.inf)
        self._tracker, self._last_cpu_time = tracker, math.inf
        self._pause_budget = -_PAUSE_RATIO * _SHORT_CALL_SECONDS

    def raise_if_expired(self) -> None:
        cpu_seconds = max(time.thread_time() - self._last_cpu_time, 0)  # since the previous check, if any
        self._pause_budget = min(self._pause_budget + _PAUSE_RATIO * cpu_seconds, _MAX_PAUSE_SECONDS)
        while self._pause_budget > 0 and self._tracker.has_short_calls():
            super().raise_if_expired()
            time.sleep(_POLL_SECONDS)
            self._pause_budget -= _POLL_SECONDS
        self._last_cpu_time = time.thread_time()
        super().raise_if_expired()
