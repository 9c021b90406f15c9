"""Makes gRPC usable in a forked child.

gRPC repairs its global state after a fork only if no thread was in a call. Otherwise the child can hang or
crash. So a fork waits for the SDK's calls to finish, and new calls wait for the fork. An open
grpc.aio channel keeps a thread in a call permanently, so the child can then make no async calls.
"""

import os
import threading
import weakref

from relfeed.errors import FailedPrecondition

_DRAIN_TIMEOUT_SECONDS = 5.0


class ForkGuard:
    """A context manager around each blocking gRPC call."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._active_call_count = self._pending_fork_count = 0
        self._is_grpc_unusable = self._is_aio_unusable = False
        self.aio_channels: weakref.WeakSet[object] = weakref.WeakSet()

    def __enter__(self) -> None:
        if self._is_grpc_unusable:
            raise _make_fork_error("during a call")
        with self._condition:
            while self._pending_fork_count:
                self._condition.wait()
            self._active_call_count += 1

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._active_call_count -= 1
            if self._pending_fork_count:
                self._condition.notify_all()

    def require_usable_aio(self) -> None:
        if self._is_grpc_unusable or self._is_aio_unusable:
            raise _make_fork_error("during a call, or while an AsyncClient was connected")

    def prepare_fork(self) -> None:
        with self._condition:
            self._pending_fork_count += 1
            self._condition.wait_for(lambda: not self._active_call_count, _DRAIN_TIMEOUT_SECONDS)

    def resume_parent(self) -> None:
        with self._condition:
            self._pending_fork_count -= 1
            self._condition.notify_all()

    def reset_child(self) -> None:
        self._is_grpc_unusable |= self._active_call_count > 0
        self._is_aio_unusable |= bool(self.aio_channels)
        self._condition = threading.Condition(threading.Lock())
        self._active_call_count = self._pending_fork_count = 0


def _make_fork_error(circumstance: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"this process was forked {circumstance}, which leaves gRPC unusable in it: fork before the first "
        'call, or use the multiprocessing start method "forkserver" or "spawn"',
        "FORKED",
    )


fork_guard = ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_guard.prepare_fork,
        after_in_parent=fork_guard.resume_parent,
        after_in_child=fork_guard.reset_child,
    )
