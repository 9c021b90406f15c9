"""The thread pool of the storage layer's background work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class BackgroundExecutor(ThreadPoolExecutor):
    """Python shuts down every executor when the main thread ends, but other threads may still use an
    in-process client. A task then runs in the thread that submits it.
    """

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future = Future[T]()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
