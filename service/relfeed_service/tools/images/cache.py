"""A SQLite cache of each image's vector, so that only new and modified files are decoded again."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.descriptors import FloatArray

_CACHE_VERSION = 1  # increment when decoding or a descriptor changes
_CACHE_SUBDIRECTORY = "pictures"
_SCHEMA = "CREATE TABLE IF NOT EXISTS vectors (name BLOB PRIMARY KEY, stamp, vector)"


class VectorCache:
    """`vectors` maps a file name to its vector. Entries that don't match `signatures` are deleted."""

    def __init__(self, database: sqlite3.Connection, signatures: dict[str, str]) -> None:
        self._database, self._signatures = database, signatures
        self.vectors: dict[str, FloatArray] = {}
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(_SCHEMA)
        stale_keys = []
        for name, signature, vector in database.execute("SELECT name, stamp, vector FROM vectors"):
            if signatures.get(os.fsdecode(name)) == signature:
                self.vectors[os.fsdecode(name)] = np.frombuffer(vector, np.float32)
            else:
                stale_keys.append([name])
        with database:
            database.executemany("DELETE FROM vectors WHERE name = ?", stale_keys)

    def add_vectors(self, vectors: dict[str, FloatArray]) -> None:
        self.vectors |= vectors
        rows = [(os.fsencode(name), self._signatures[name], row.tobytes()) for name, row in vectors.items()]
        with self._database:
            self._database.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)


@contextmanager
def open_cache(image_directory: Path, cache_key: str, signatures: dict[str, str]) -> Iterator[VectorCache]:
    """Open the cache of `image_directory` for the extractor that `cache_key` identifies."""
    cache_directory = user_cache_path("relfeed") / _CACHE_SUBDIRECTORY
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    identity = ascii((_CACHE_VERSION, str(image_directory.resolve()), cache_key))
    path = cache_directory / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            yield VectorCache(database, signatures)
    except sqlite3.Error as error:
        raise ImageError(f"cannot use the cache {path}: {error}. It is safe to delete") from None
