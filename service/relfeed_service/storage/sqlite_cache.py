"""The database of the SQLite cache store."""

import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path

from relfeed_service.domain.errors import ServiceError
from relfeed_service.storage.sqlite_database import Database, Operation, WriteMode
from relfeed_service.storage.sqlite_files import delete_database_files, translate_errors

logger = logging.getLogger(__name__)


class CacheDatabase(Database):
    """A database that replaces its files with empty ones when they are corrupt or cannot be written."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, durable=False)

    def run_read[T](self, operation: Operation[T]) -> T:
        return self._run_with_recovery(lambda: Database.run_read(self, operation))

    def run_write[T](self, operation: Operation[T], mode: WriteMode = WriteMode.SYNCED) -> T:
        return self._run_with_recovery(lambda: Database.run_write(self, operation, mode))

    def run_checkpoint(self) -> None:
        self._run_with_recovery(super().run_checkpoint)

    def check_health(self) -> None:
        """The service works without its cache."""

    def _open_writer(self) -> None:
        """If not even a new file can be opened, as on a full disk, leave that to a later call."""
        for _ in range(2):
            try:
                with translate_errors(self.path):
                    super()._open_writer()
                return
            except ServiceError as error:
                self._delete_files(error)
        self._writer, self._file_ids = sqlite3.connect(":memory:", check_same_thread=False), (0, 0)

    def _run_with_recovery[T](self, attempt: Callable[[], T]) -> T:
        try:
            self._require_same_files()
            return attempt()
        except ServiceError as error:
            with self._lock.hold_lock(), translate_errors(self.path):
                if self._has_same_files():  # otherwise another process has already replaced them
                    self._delete_files(error)
                self._close_connections()
                self._open_writer()
        self._require_same_files()
        return attempt()

    def _delete_files(self, cause: ServiceError) -> None:
        logger.warning("discarding the cache %s: %s", self.path, cause)
        delete_database_files(self.path)
