"""Segments at rest: chunks of ids and vectors, as blobs of the record that owns them.

For a segment named S, the blobs are `S/ids/CHUNK`, `S/vectors/FIELD/CHUNK` and `S/erased`, which lists the
rows that are erased. Each chunk is a stored value with its own checksum, so erasing a row rewrites one
small chunk for each field.
"""

import itertools
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

import numpy as np

from relfeed_service.domain.errors import ServiceError, make_corruption_error
from relfeed_service.domain.ids import Id, IdIndex
from relfeed_service.domain.items import NO_ROWS, Segment, SegmentMetadata
from relfeed_service.domain.vectors import (
    count_matrix_bytes,
    count_nonzeros,
    describe_vectors,
    stack_matrices,
)
from relfeed_service.methods.arrays import FloatArray, IndexArray, Matrix
from relfeed_service.methods.corpus import Block
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.storage import format1
from relfeed_service.storage.executor import BackgroundExecutor
from relfeed_service.storage.matrix_file_cache import (
    MMAP_THRESHOLD_BYTES,
    MatrixFileCache,
    MatrixFileHeader,
    release_pages,
)
from relfeed_service.storage.serialization import decode_value, encode_value, join_matrix, split_matrix
from relfeed_service.storage.spool import VectorSpool
from relfeed_service.storage.store import Store

STAGED_TTL = 600.0
"""Seconds for which the blobs of an upload outlive a server that died while it stored them."""
ID_CHUNK_ROWS = 1024
BATCH_BLOB_COUNT = 64
_CHUNK_BYTES = 64 << 10
_CHUNK_OVERHEAD_BYTES = 128
_HEAP_BYTES_PER_ID = 120  # in a Python list and dict


class MissingBlobError(ServiceError):
    def __init__(self) -> None:
        error = make_corruption_error("stored vectors or ids are missing")
        super().__init__(error.reason, str(error))


def get_erased_blob_name(segment_name: str) -> str:
    return f"{segment_name}/erased"


def get_chunk_prefix(segment_name: str, field_index: int | None) -> str:
    """Return the prefix of the names of a field's chunks, or with None, of the chunks of ids."""
    return f"{segment_name}/ids/" if field_index is None else f"{segment_name}/vectors/{field_index}/"


def encode_erased_rows(rows: IndexArray) -> bytes:
    return encode_value({}, {"rows": rows})


def build_segment(name: str, id_index: IdIndex, serials: IndexArray, spool: VectorSpool) -> Segment:
    """Return a segment in memory, with the spooled vectors."""
    vectors = spool.get_vectors()
    metadata = SegmentMetadata(name, len(serials), describe_vectors(vectors), 0, count_nonzeros(vectors))
    heap_bytes = sum(
        count_matrix_bytes(vectors[n]) for n, matrix in spool.matrices.items() if not matrix.file
    )
    return Segment(metadata, id_index, serials, Block(vectors) if vectors else None, heap_bytes)


class StagedSegment:
    """A segment on its way into the store. It becomes part of its record with the log entry that names it."""

    def __init__(self, segment: Segment, spool: VectorSpool) -> None:
        self.segment, self.name, self._spool = segment, segment.metadata.name, spool
        self._vectors, row_count = list(spool.get_vectors().values()), segment.metadata.row_count
        self._id_chunks = [self._encode_ids(start) for start in range(0, row_count, ID_CHUNK_ROWS)]
        id_bytes, matrix_sizes = sum(map(len, self._id_chunks)), [*map(count_matrix_bytes, self._vectors)]
        chunk_row_counts = tuple(max(_CHUNK_BYTES * row_count // size, 1) for size in matrix_sizes)
        overhead_bytes = _CHUNK_OVERHEAD_BYTES * sum(-(-row_count // count) for count in chunk_row_counts)
        stored_bytes = id_bytes + sum(matrix_sizes) + overhead_bytes
        segment.metadata = replace(
            segment.metadata, stored_bytes=stored_bytes, chunk_row_counts=chunk_row_counts
        )
        segment.heap_bytes += _estimate_id_heap_bytes(segment.get_id_index().ids, id_bytes)
        self.is_written = False

    @property
    def first_blob_name(self) -> str:
        """Blobs expire together, and a clean-up deletes this one first. So while it exists, all do."""
        return get_erased_blob_name(self.name)

    def write_first_blob(self, store: Store, key: str) -> None:
        store.put_blobs(key, {self.first_blob_name: encode_erased_rows(NO_ROWS)}, STAGED_TTL)

    def write_items(self, store: Store, key: str) -> None:
        for blobs in itertools.batched(self._encode_blobs(), BATCH_BLOB_COUNT, strict=False):
            check_deadline()
            store.put_blobs(key, dict(blobs), STAGED_TTL)
        for index, (_, spool) in enumerate(sorted(self._spool.matrices.items())):
            if spool.file and spool.mapping:
                row_bytes = len(spool.mapping) // self.segment.metadata.row_count
                header = MatrixFileHeader(key, self.name, row_bytes, 0)
                spool.file.link_into_cache(f"{self.name}-{index}", header)
                release_pages(spool.mapping)
        self.is_written = True

    def _encode_ids(self, start: int) -> bytes:
        rows = slice(start, start + ID_CHUNK_ROWS)
        ids, serials = self.segment.get_id_index().ids[rows], np.asarray(self.segment.serials)[rows]
        fields = {"numbers": [ids.start, ids.stop]} if isinstance(ids, range) else {"ids": ids}
        return encode_value(fields, {"serials": serials})

    def _encode_blobs(self) -> Iterator[tuple[str, bytes]]:
        for index, chunk in enumerate(self._id_chunks):
            yield f"{get_chunk_prefix(self.name, None)}{index}", chunk
        for field_index, matrix in enumerate(self._vectors):
            prefix = get_chunk_prefix(self.name, field_index)
            step = self.segment.metadata.chunk_row_counts[field_index]
            for index, start in enumerate(range(0, matrix.shape[0], step)):
                yield f"{prefix}{index}", encode_value({}, split_matrix(matrix[start : start + step]))


class SegmentLoader:
    """Loads ids and vectors. A worker holds each segment once, however many states refer to it."""

    def __init__(self, store: Store, files: MatrixFileCache) -> None:
        self._store, self._files = store, files
        self._segments = weakref.WeakValueDictionary[str, Segment]()
        self._loads: dict[Segment, Future[None]] = {}
        self._executor, self._lock = BackgroundExecutor(2, "segment-loader"), threading.RLock()

    def get_segment(self, metadata: SegmentMetadata) -> Segment:
        return self.register_segment(Segment(metadata))

    def register_segment(self, segment: Segment) -> Segment:
        with self._lock:
            return self._segments.setdefault(segment.metadata.name, segment)

    def load_ids(self, key: str, segments: Iterable[Segment]) -> None:
        for segment in segments:
            if segment.id_index is None:
                ids, segment.serials, id_bytes = self._read_ids(key, segment.metadata)
                segment.id_index = IdIndex(ids)
                segment.heap_bytes += _estimate_id_heap_bytes(ids, id_bytes)

    def load_vectors(self, key: str, segments: Iterable[Segment]) -> None:
        """Load the vectors. If the caller's deadline passes, a large segment still loads, for the retry."""
        for segment in segments:
            if segment.block is not None:
                continue
            if segment.metadata.stored_bytes <= MMAP_THRESHOLD_BYTES:
                self._read_vectors(key, segment)
                continue
            with self._lock:
                if (load := self._loads.get(segment)) is None:
                    load = self._loads[segment] = self._executor.submit(self._read_vectors, key, segment)
                    load.add_done_callback(lambda _, loaded=segment: self._loads.pop(loaded))  # type: ignore[misc]
            while not wait([load], timeout=0.02).done:
                check_deadline()
            load.result()

    def read_erased_rows(self, key: str, segment_name: str) -> IndexArray | None:
        """Return the rows of a segment that are erased in the store, or None if the segment is deleted."""
        if blob := self._store.get_blobs(key, [get_erased_blob_name(segment_name)])[0]:
            return decode_value(blob).arrays["rows"]
        has_format1_layout = self._store.get_blobs(key, [get_chunk_prefix(segment_name, None) + "0"])[0]
        return NO_ROWS if has_format1_layout else None

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _read_ids(self, key: str, metadata: SegmentMetadata) -> tuple[Sequence[Id], IndexArray, int]:
        if metadata.format1_checksum is None:
            blobs = list(self._read_chunks(key, metadata, None))
            chunks = list(map(decode_value, blobs))
            serials = np.concatenate([chunk.arrays["serials"] for chunk in chunks])
        else:
            blobs = [b"".join(self._read_blobs(key, format1.list_blob_names(metadata, "ids"), 1))]
            chunks = list(map(decode_value, blobs))
            serials = metadata.format1_first_serial + np.arange(metadata.row_count)
        if "numbers" in chunks[0].fields:
            return range(chunks[0].fields["numbers"][0], chunks[-1].fields["numbers"][1]), serials, 0
        return [item_id for chunk in chunks for item_id in chunk.fields["ids"]], serials, sum(map(len, blobs))

    def _read_vectors(self, key: str, segment: Segment) -> None:
        metadata, vectors, heap_bytes = segment.metadata, dict[str, Matrix](), 0
        for index, field in enumerate(metadata.fields):
            chunks = self._read_matrix_chunks(key, metadata, index)
            row_bytes = field.column_count * np.dtype(field.dtype).itemsize
            if field.is_sparse or metadata.row_count * row_bytes <= MMAP_THRESHOLD_BYTES:
                matrix = stack_matrices(list(chunks))
                heap_bytes += count_matrix_bytes(matrix)
            else:
                erased_rows = self.read_erased_rows(key, metadata.name)
                erased_count = 0 if erased_rows is None else len(erased_rows)
                header = MatrixFileHeader(key, metadata.name, row_bytes, 0, erased_count)
                mapping = self._files.open_matrix(f"{metadata.name}-{index}", header, map(np.asarray, chunks))
                matrix = np.frombuffer(mapping, field.dtype)
            vectors[field.name] = matrix.reshape((metadata.row_count, field.column_count))
        if segment.block is None:
            segment.block, segment.heap_bytes = Block(vectors), segment.heap_bytes + heap_bytes

    def _read_matrix_chunks(self, key: str, metadata: SegmentMetadata, field_index: int) -> Iterator[Matrix]:
        field = metadata.fields[field_index]
        if metadata.format1_checksum is not None:
            yield from self._read_format1_values(key, metadata)
            return
        for blob in self._read_chunks(key, metadata, field_index):
            yield join_matrix(decode_value(blob).arrays, field.column_count)

    def _read_format1_values(self, key: str, metadata: SegmentMetadata) -> Iterator[FloatArray]:
        checksum = 0
        for blob in self._read_blobs(key, format1.list_blob_names(metadata, "vectors"), 2):
            checksum = zlib.crc32(blob, checksum)
            yield np.frombuffer(blob, metadata.fields[0].dtype)
        if checksum != metadata.format1_checksum:
            raise make_corruption_error("stored vectors fail their checksum")

    def _read_chunks(self, key: str, metadata: SegmentMetadata, field_index: int | None) -> Iterator[bytes]:
        step = ID_CHUNK_ROWS if field_index is None else metadata.chunk_row_counts[field_index]
        prefix = get_chunk_prefix(metadata.name, field_index)
        names = [f"{prefix}{index}" for index in range(-(-metadata.row_count // step))]
        return self._read_blobs(key, names, BATCH_BLOB_COUNT)

    def _read_blobs(self, key: str, names: list[str], batch_size: int) -> Iterator[bytes]:
        for batch in itertools.batched(names, batch_size, strict=False):
            for blob in self._store.get_blobs(key, batch):
                if blob is None:
                    raise MissingBlobError
                yield blob


def _estimate_id_heap_bytes(ids: Sequence[Id], stored_bytes: int) -> int:
    """Include the serial numbers, and the row statistics that methods cache."""
    return 32 * len(ids) + (0 if isinstance(ids, range) else stored_bytes + _HEAP_BYTES_PER_ID * len(ids))
