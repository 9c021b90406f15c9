"""Splits items into messages of about 1 MiB, which are built one at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from relfeed._conversion import Id, SparseMatrix, choose_dtype, pack_ids, pack_matrix
from relfeed._transport import RetryingChannel, RpcCall
from relfeed._validation import Ids, parse_ids, parse_row_ids
from relfeed._vectors import (
    Vectors,
    get_row_count,
    parse_score_array,
    parse_scores,
    parse_vectors,
    reject_metadata_columns,
)
from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb

type ProgressCallback = Callable[[int, int], None]
"""Called with the number of items sent so far, and their total."""

MIN_UPLOAD_BYTES_PER_SECOND = 1 << 20  # the timeout of an upload grows at this rate

_MESSAGE_BYTES = 1 << 20
_MAX_MESSAGE_ITEMS = 8192
_ID_BYTES = 16  # an estimate
_SPARSE_INDEX_BYTES = 4
_PROGRESS_BAR_WIDTH = 30


class Items:
    """Vectors, ids or both. They are validated at once, since gRPC hides an error raised while it streams."""

    def __init__(
        self,
        vectors: Vectors | None,
        ids: Ids | None = None,
        scores: Any = None,
        *,
        examples_only: bool = False,
    ) -> None:
        self._ids: list[Id] | None = None
        if vectors is None:
            if scores is not None and isinstance(ids, set | frozenset) and not isinstance(scores, Mapping):
                raise InvalidArgument("ids must be in the order of the scores, and a set has no order")
            if ids is None and isinstance(scores, Mapping):
                raise InvalidArgument("scores as {id: score} on a collection require ids")
            self.matrices = {}
            self._ids = None if ids is None else parse_ids(ids, "ids")
            self.count = len(self._ids or ())
        else:
            self.matrices = parse_vectors(vectors, "vectors")
            self.count = get_row_count(self.matrices, "vectors")
            self._ids = None if ids is None else parse_row_ids(ids, self.count)
        self._scores = None
        if scores is not None and vectors is None and ids is None:  # one for each item of the collection
            self._scores = parse_score_array(scores)
            self.count = len(self._scores)
        elif scores is not None:
            self._scores = parse_scores(scores, self._ids or range(self.count))
        reject_metadata_columns(vectors, self._ids, self._scores)
        self._examples_only = examples_only
        self._dtypes = {name: choose_dtype(matrix) for name, matrix in self.matrices.items()}

    def pack_vectors(self, rows: slice, message: pb.Items | pb.ScoreVectorsRequest) -> None:
        for name, matrix in self.matrices.items():
            field = message.named_vectors[name] if name else message.vectors
            pack_matrix(matrix[rows], self._dtypes[name], field)

    def pack_items(self, rows: slice, message: pb.Items) -> None:
        if self._examples_only:
            message.examples_only = True
        if self._ids is not None:
            pack_ids(self._ids[rows], message.ids)
        if self._scores is not None:
            message.scores.extend(self._scores[rows].tolist())
        self.pack_vectors(rows, message)

    def split_rows(self) -> list[slice]:
        """Return the rows of each message. There is always at least one message."""
        byte_offsets = self._estimate_byte_offsets()
        slices: list[slice] = []
        start = 0
        while start < self.count or not slices:
            stop = int(byte_offsets.searchsorted(byte_offsets[start] + _MESSAGE_BYTES, "right")) - 1
            stop = min(max(stop, start + 1), start + _MAX_MESSAGE_ITEMS, self.count)
            slices.append(slice(start, stop))
            start = stop
        return slices

    def create_upload(
        self,
        channel: RetryingChannel,
        rpc_name: str,
        first_request: Any,
        report_progress: ProgressCallback | None = None,
    ) -> RpcCall:
        """Return the call that streams the items. `first_request` has the fields that are sent only once."""
        request_type = type(first_request)
        items_field = "items" if hasattr(first_request, "items") else "candidates"

        def stream_requests() -> Iterator[Any]:
            for rows in self.split_rows():
                request = request_type(more=rows.stop < self.count)
                if not rows.start:
                    request.MergeFrom(first_request)
                    request.item_count = self.count
                self.pack_items(rows, getattr(request, items_field))
                yield request
                if report_progress:
                    report_progress(rows.stop, self.count)

        extra_timeout = int(self._estimate_byte_offsets()[-1]) / MIN_UPLOAD_BYTES_PER_SECOND
        return RpcCall(channel, rpc_name, stream_requests=stream_requests, extra_timeout=extra_timeout)

    def _estimate_byte_offsets(self) -> np.typing.NDArray[np.int64]:
        """Return the number of bytes before each row, followed by the total."""
        row_numbers = np.arange(self.count + 1, dtype=np.int64)
        byte_offsets = _ID_BYTES * row_numbers
        for name, matrix in self.matrices.items():
            value_bytes = self._dtypes[name].itemsize
            if isinstance(matrix, SparseMatrix):
                byte_offsets += (value_bytes + _SPARSE_INDEX_BYTES) * matrix.row_offsets.astype(np.int64)
            else:
                byte_offsets += value_bytes * matrix.shape[1] * row_numbers
        return byte_offsets


def resolve_progress_callback(progress: ProgressCallback | bool | None) -> ProgressCallback | None:
    """Return the callback for a `progress` argument. By default, a terminal shows a progress bar."""
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    return _print_progress_bar if progress is True else progress or None


def _print_progress_bar(sent_count: int, total_count: int) -> None:
    bar = "#" * (_PROGRESS_BAR_WIDTH * sent_count // max(total_count, 1))
    line = f"\rUploading [{bar:{_PROGRESS_BAR_WIDTH}}] {sent_count:,}/{total_count:,}"
    print(line, end="\n" if sent_count == total_count else "", file=sys.stderr, flush=True)
