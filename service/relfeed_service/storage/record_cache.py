"""What a worker keeps in memory: the most recently used records, within a byte budget."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from cachetools import TTLCache

from relfeed_service.methods.deadline import check_deadline

HEAP_BYTES_PER_REQUEST = 250  # of a request id that a record keeps
IDLE_SECONDS = 900.0
"""How long an unused copy, cached model or matrix file is kept."""
_DEADLINE_POLL_SECONDS = 0.02


class RecordCache:
    """Safe to share between threads. An entry larger than the budget stays until the next one is put."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = max(budget_bytes, 1)
        self._entries = TTLCache[str, tuple[Any, int]](
            self._budget_bytes, IDLE_SECONDS, getsizeof=lambda e: e[1]
        )
        self._lock = threading.Lock()
        # A record's lock is separate from its entry, so that an eviction can't admit a second holder.
        self._record_locks = WeakValueDictionary[str, threading.Lock]()

    @property
    def byte_count(self) -> int:
        with self._lock:
            return int(self._entries.currsize)

    def get_entry(self, key: str) -> Any:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put_entry(self, key: str, value: Any, byte_count: int) -> None:
        with self._lock:
            self._entries[key] = value, min(byte_count, self._budget_bytes)

    def remove_entry(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def evict_entries(self, idle_only: bool) -> None:
        with self._lock:
            self._entries.expire() if idle_only else self._entries.clear()

    @contextmanager
    def lock_record(self, key: str) -> Iterator[None]:
        """Exclude this worker's other calls on the record. The wait ends with the caller's deadline."""
        with self._lock:
            lock = self._record_locks.setdefault(key, threading.Lock())
        while not lock.acquire(timeout=_DEADLINE_POLL_SECONDS):
            check_deadline()
        try:
            yield
        finally:
            lock.release()
