"""Large dense matrices as memory-mapped files, so that all workers of a host share one copy.

This is a cache: a file that is missing or corrupt is fetched again. A file is a header page, then raw rows.
A mapping holds a shared lock on its file, which marks the file as in use.
"""

import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.storage.serialization import decode_value, encode_value

MMAP_THRESHOLD_BYTES = 16 << 20
"""Smaller matrices stay on the worker's heap."""
_HEADER_BYTES = mmap.ALLOCATIONGRANULARITY
_SPACE_TIMEOUT = 5.0
_NEW_FILE_SECONDS = 5.0


class MatrixFileHeader(NamedTuple):
    record_key: str
    segment_name: str
    row_bytes: int
    checksum: int  # the sum of the 32-bit words, which erasing a row can update without reading the others
    erased_count: int = 0  # how many of the segment's erased rows are zeros here


class TemporaryMatrixFile:
    """A file that grows by rows, and is deleted when it is closed, unless it was published."""

    def __init__(self, cache: MatrixFileCache) -> None:
        cache.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._cache, self._reserved_bytes, self._checksum = cache, 0, 0
        self._file = tempfile.NamedTemporaryFile(dir=cache.directory, suffix=".matrix")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_SH)
        self._file.seek(_HEADER_BYTES)

    def append_rows(self, rows: FloatArray) -> None:
        if (file_bytes := self._file.tell()) + rows.nbytes > self._reserved_bytes:
            self._reserved_bytes = file_bytes + max(rows.nbytes, MMAP_THRESHOLD_BYTES)
            self._cache.reserve_space(self._reserved_bytes - file_bytes, file_bytes)
        self._file.write(rows.data)
        self._checksum += _sum_words(rows)

    def map_rows(self) -> mmap.mmap:
        self._file.flush()
        return _map_rows(self._file)

    def link_into_cache(self, name: str, header: MatrixFileHeader) -> None:
        _write_header(self._file, header._replace(checksum=self._checksum % 2**32))
        with suppress(FileExistsError, FileNotFoundError):
            os.link(self._file.name, self._cache.get_path(name))

    def close(self) -> None:
        with suppress(FileNotFoundError):
            self._file.close()


class MatrixFileCache:
    def __init__(self, directory: Path, max_bytes: int | None) -> None:
        self.directory, self._max_bytes = directory, max_bytes
        self._space_request = directory / "space-request"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}.matrix"

    def open_matrix(self, name: str, header: MatrixFileHeader, chunks: Iterable[FloatArray]) -> mmap.mmap:
        """Map the rows of a file. If it is unusable, one worker writes it from `chunks` while others wait."""
        path = self.get_path(name)
        with self._lock_file(path):
            with suppress(FileNotFoundError, ServiceError, ValueError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                stored_header, mapping = _read_header(file), _map_rows(file)
                # A store that was restored from a backup may hold rows that are erased here.
                is_usable = stored_header.erased_count <= header.erased_count
                if is_usable and _sum_words(np.frombuffer(mapping, np.uint8)) == stored_header.checksum:
                    release_pages(mapping)
                    return mapping
            path.unlink(missing_ok=True)
            temporary_file = TemporaryMatrixFile(self)
            try:
                for chunk in chunks:
                    temporary_file.append_rows(chunk)
                temporary_file.link_into_cache(name, header)
                return temporary_file.map_rows()
            finally:
                temporary_file.close()

    def list_files(self) -> Iterator[tuple[Path, MatrixFileHeader]]:
        for path in self.directory.glob("*.matrix"):
            with suppress(FileNotFoundError, ServiceError):
                with path.open("rb") as file:
                    header = _read_header(file)
                yield path, header

    def erase_rows(self, path: Path, erased_rows: IndexArray) -> None:
        """Overwrite rows with zeros. `erased_rows` lists all of the segment's, in the order of erasure."""
        with self._lock_file(path), suppress(FileNotFoundError, ServiceError), path.open("r+b") as file:
            header = _read_header(file)
            checksum, row_bytes = header.checksum, header.row_bytes
            for row in erased_rows[header.erased_count :].tolist():
                offset = _HEADER_BYTES + row * row_bytes
                checksum -= _sum_words(np.frombuffer(os.pread(file.fileno(), row_bytes, offset), np.uint8))
                os.pwrite(file.fileno(), bytes(row_bytes), offset)
            erased_count = max(len(erased_rows), header.erased_count)
            _write_header(file, header._replace(checksum=checksum % 2**32, erased_count=erased_count))

    def remove_segment_files(self, segment_name: str) -> None:
        for path in self.directory.glob(f"{segment_name}*.matrix"):
            path.unlink(missing_ok=True)

    def remove_idle_files(self, idle_seconds: float) -> None:
        """Remove the files that were unused for `idle_seconds`, and those left by a crash."""
        published_paths = {path for path, _ in self.list_files()}
        for path in [*self.directory.glob("*.matrix"), *self.directory.glob("*.lock")]:
            _remove_if_idle(path, idle_seconds if path in published_paths else _NEW_FILE_SECONDS)

    def reserve_space(self, byte_count: int, own_bytes: int) -> None:
        """Free the space for `byte_count` more bytes in a file that has `own_bytes`.

        Remove unused files, oldest first. If that is not enough, ask the workers to release theirs.
        """
        if self._max_bytes is None:
            return
        timeout_at = time.monotonic() + _SPACE_TIMEOUT
        while own_bytes + byte_count <= self._max_bytes and time.monotonic() < timeout_at:
            files = sorted(self._list_file_sizes())
            excess_bytes = sum(size for _, size, _ in files) + byte_count - self._max_bytes
            for _, size, path in files:
                if excess_bytes > 0 and _remove_if_idle(path, 0):
                    excess_bytes -= size
            if excess_bytes <= 0:
                return
            self._space_request.touch()
            check_deadline()
            time.sleep(0.1)
        raise ServiceError(
            ErrorReason.STORE_FULL,
            f"the vectors in use exceed the cache directory's {self._max_bytes:,} bytes: "
            "raise --cache-dir-size",
        )

    def is_space_requested(self) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - self._space_request.stat().st_mtime < 1
        return False

    def _list_file_sizes(self) -> Iterator[tuple[float, int, Path]]:
        for path in self.directory.glob("*.matrix"):
            with suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime, status.st_size, path

    @contextmanager
    def _lock_file(self, path: Path) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield


def release_pages(mapping: mmap.mmap) -> None:
    """Drop a mapping's pages from this process's resident set. They stay in the page cache."""
    mapping.madvise(mmap.MADV_DONTNEED)


def _map_rows(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, offset=_HEADER_BYTES)


def _sum_words(array: np.ndarray) -> int:
    return int(array.reshape(-1).view(np.uint32).sum(dtype=np.uint32))


def _write_header(file: IO[bytes], header: MatrixFileHeader) -> None:
    fields = {
        "record": header.record_key,
        "segment": header.segment_name,
        "row_bytes": header.row_bytes,
        "checksum": header.checksum,
        "erased_count": header.erased_count,
    }
    value = encode_value(fields, {})
    file.flush()
    os.pwrite(file.fileno(), len(value).to_bytes(4) + value, 0)


def _read_header(file: IO[bytes]) -> MatrixFileHeader:
    page = os.pread(file.fileno(), _HEADER_BYTES, 0)
    fields = decode_value(page[4 : 4 + int.from_bytes(page[:4])]).fields
    return MatrixFileHeader(
        fields["record"], fields["segment"], fields["row_bytes"], fields["checksum"], fields["erased_count"]
    )


def _remove_if_idle(path: Path, idle_seconds: float) -> bool:
    """Remove a file that is unlocked and older than `idle_seconds`. Renew the age of a locked one."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.utime(path)
            return False
        if time.time() - path.stat().st_mtime < idle_seconds:
            return False
        path.unlink()
    return True
