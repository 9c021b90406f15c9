"""Background tasks of a worker or an in-process server."""

import logging
import threading
from collections.abc import Callable

from relfeed_service.domain.errors import ServiceError

logger = logging.getLogger(__name__)


class PeriodicTask:
    """Calls `function` in a daemon thread, `interval` seconds after the previous call ended.

    A failure doesn't end the task. Consecutive failures with the same message are logged once.
    """

    def __init__(self, function: Callable[[], None], interval: float = 1.0) -> None:
        self._function, self._interval, self._stopping = function, interval, threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="relfeed-periodic-task", daemon=True)
        self._thread.start()

    def stop_and_join(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():  # a finalizer may run in any thread
            self._thread.join()

    def _run_loop(self) -> None:
        last_message = None
        while not self._stopping.wait(self._interval):
            try:
                self._function()
            except Exception as error:
                if str(error) != last_message:
                    is_expected = isinstance(error, ServiceError | OSError)
                    logger.warning("a background task failed: %s", error, exc_info=not is_expected)
                last_message = str(error)
            else:
                last_message = None
