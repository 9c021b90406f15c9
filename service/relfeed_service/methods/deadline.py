"""Stops long computations when the caller's deadline passes or the caller cancels."""

import math
import time
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Deadline:
    expires_at: float  # on the clock of `time.monotonic`

    def expire_now(self) -> None:
        """Cancel the call. Any thread may call this."""
        self.expires_at = -math.inf

    def raise_if_expired(self) -> None:
        if time.monotonic() >= self.expires_at:
            raise TimeoutError("the caller's deadline passed, or the call was cancelled")


current_deadline: ContextVar[Deadline | None] = ContextVar("current_deadline", default=None)


def get_remaining_seconds() -> float:
    deadline = current_deadline.get()
    return math.inf if deadline is None else deadline.expires_at - time.monotonic()


def check_deadline() -> None:
    """Raise TimeoutError if the deadline has passed. Call it between steps of a few milliseconds."""
    if deadline := current_deadline.get():
        deadline.raise_if_expired()
