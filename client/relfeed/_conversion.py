"""Ids and matrices to and from their messages. The server uses this codec too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb

Id = str | int
FloatArray = NDArray[np.floating[Any]]

FLOAT32: np.dtype[Any] = np.dtype("<f4")
FLOAT64: np.dtype[Any] = np.dtype("<f8")
_DTYPES = {pb.DTYPE_UNSPECIFIED: FLOAT32, pb.DTYPE_FLOAT32: FLOAT32, pb.DTYPE_FLOAT64: FLOAT64}
_INTEGER = re.compile(r"-?[0-9]{1,4000}")
_INDEX_DTYPE: np.dtype[Any] = np.dtype("<u4")


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Compressed sparse rows, so that the SDK needs no SciPy."""

    values: NDArray[Any]
    indices: NDArray[Any]  # the column of each value
    row_offsets: NDArray[Any]  # row i has values[row_offsets[i] : row_offsets[i + 1]]
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        for name in ("values", "indices", "row_offsets"):
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    @classmethod
    def from_dense(cls, matrix: NDArray[Any]) -> SparseMatrix:
        rows, columns = matrix.nonzero()
        row_offsets = rows.searchsorted(np.arange(len(matrix) + 1))
        return cls(matrix[rows, columns], columns, row_offsets, (len(matrix), matrix.shape[1]))

    def to_dense(self) -> FloatArray:
        matrix = np.zeros(self.shape)
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.row_offsets))
        np.add.at(matrix, (rows, self.indices), self.values)
        return matrix

    def __getitem__(self, rows: slice) -> SparseMatrix:
        """Return a view of a contiguous range of rows."""
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise IndexError("a SparseMatrix supports only slices with step 1")
        offsets = self.row_offsets[start : max(start, stop) + 1]
        entries, shape = slice(offsets[0], offsets[-1]), (len(offsets) - 1, self.shape[1])
        return SparseMatrix(self.values[entries], self.indices[entries], offsets - offsets[0], shape)


def pack_ids(ids: Sequence[Any], message: pb.Ids) -> None:
    """Fill `message`, which counts as present even if there are no ids."""
    id_types = set(map(type, ids))
    message.SetInParent()
    if int not in id_types:
        message.strings.extend(ids)
    elif len(id_types) == 1 and min(ids) >= -(2**63) and max(ids) < 2**63:
        message.integers.extend(ids)
    else:
        message.mixed.extend(pb.Id(text=i) if isinstance(i, str) else pb.Id(integer=str(i)) for i in ids)


def unpack_ids(message: pb.Ids, field: str = "ids") -> list[Id]:
    id_lists = [values for _, values in message.ListFields()]
    if len(id_lists) > 1:
        raise InvalidArgument(f"{field}: fill only one of strings, integers and mixed")
    if message.mixed:
        return [unpack_id(id_message, field) for id_message in message.mixed]
    return id_lists[0][:] if id_lists else []


def unpack_id(message: pb.Id, field: str = "id") -> Id:
    if message.HasField("text"):
        return message.text
    if not _INTEGER.fullmatch(message.integer):
        raise InvalidArgument(f"{field}: {message.integer[:80]!r} is not an integer in decimal digits")
    return int(message.integer)


def unpack_parameters(message: pb.Parameters) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def choose_dtype(matrix: NDArray[Any] | SparseMatrix) -> np.dtype[Any]:
    """Return float32, unless that would lose the values' range or the differences between rows."""
    if isinstance(matrix, SparseMatrix):
        matrix = matrix.values[:, None]
    if np.can_cast(matrix.dtype, FLOAT32) or not matrix.size:
        return FLOAT32
    with np.errstate(all="ignore"):
        high, low = matrix.max(axis=0).astype(float), matrix.min(axis=0).astype(float)
        peaks, ranges = np.maximum(high, -low), high - low
        varying = ranges > 0
        if 1e-30 < peaks.max() < 1e30 and varying.any() and (peaks < 1e3 * ranges)[varying].all():
            return FLOAT32
        parts = np.array_split(matrix, matrix.size // 2**20 + 1)
        return FLOAT32 if all((part.astype(FLOAT32) == part).all() for part in parts) else FLOAT64


def pack_matrix(matrix: NDArray[Any] | SparseMatrix, dtype: np.dtype[Any], message: pb.Matrix) -> None:
    message.rows, message.columns = matrix.shape
    message.dtype = pb.DTYPE_FLOAT32 if dtype == FLOAT32 else pb.DTYPE_FLOAT64
    if isinstance(matrix, SparseMatrix):
        message.sparse.row_lengths.extend(np.diff(matrix.row_offsets).tolist())
        message.sparse.index_data = matrix.indices.astype(_INDEX_DTYPE, copy=False).tobytes()
        matrix = matrix.values
    message.data = matrix.astype(dtype, copy=False).tobytes()


def unpack_matrix(message: pb.Matrix, field: str) -> FloatArray | SparseMatrix:
    """Return the matrix, or raise InvalidArgument that names `field`. An empty dense one has shape (0, 0)."""
    row_count, column_count = message.rows, message.columns
    description = f"{field}: {row_count} rows of {column_count} columns"
    if row_count and not column_count:
        raise InvalidArgument(f"{description}: a vector needs at least one dimension")
    if not message.HasField("sparse"):
        values = _unpack_values(message, row_count * column_count, field, description)
        return values.reshape((row_count, column_count) if len(values) else (0, 0))
    layout, index_data = message.sparse, message.sparse.index_data
    if len(layout.row_lengths) != row_count:
        raise InvalidArgument(f"{description} need {row_count} row_lengths, not {len(layout.row_lengths)}")
    if (layout.indices and index_data) or len(index_data) % _INDEX_DTYPE.itemsize:
        raise InvalidArgument(f"{field}: give either indices, or index_data of 4 bytes for each non-zero")
    row_offsets = np.cumsum([0, *layout.row_lengths])
    indices = (
        np.frombuffer(index_data, _INDEX_DTYPE) if index_data else np.array(layout.indices, _INDEX_DTYPE)
    )
    if len(indices) != row_offsets[-1]:
        raise InvalidArgument(
            f"{field}: row_lengths sum to {row_offsets[-1]}, but there are {len(indices)} indices"
        )
    if len(indices) and indices.max() >= column_count:
        raise InvalidArgument(f"{description} can't have the column index {indices.max()}")
    values = _unpack_values(message, len(indices), field, f"{field}: {len(indices)} non-zeros")
    return SparseMatrix(values, indices, row_offsets, (row_count, column_count))


def _unpack_values(message: pb.Matrix, value_count: int, field: str, description: str) -> FloatArray:
    data = message.data
    if message.values and data:
        raise InvalidArgument(f"{field}: give either values or data, not both")
    if not data:
        if len(message.values) != value_count:
            raise InvalidArgument(f"{description} need {value_count} values, not {len(message.values)}")
        return np.array(message.values, FLOAT64)
    if message.dtype not in _DTYPES:
        raise InvalidArgument(f"{field}: unknown dtype {message.dtype}")
    dtype = _DTYPES[message.dtype]
    if len(data) != (byte_count := value_count * dtype.itemsize):
        raise InvalidArgument(f"{description} need {byte_count} bytes of {dtype.name}, not {len(data)}")
    return np.frombuffer(data, dtype)
