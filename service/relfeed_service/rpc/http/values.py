"""The JSON forms of ids and vectors, which requests and responses share."""

import itertools
import struct
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from relfeed._conversion import Id, SparseMatrix, unpack_ids, unpack_matrix
from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb

_MAX_SAFE_INTEGER = 2**53 - 1  # of JavaScript

type Uint32 = Annotated[int, Meta(ge=0, lt=2**32)]


class JsonObject(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, gc=False):
    pass


class LargeInteger(JsonObject):
    """An integer id in decimal digits. Responses use it beyond 2^53 - 1, where JavaScript loses digits."""

    integer: Annotated[str, Meta(pattern=r"^-?[0-9]+$", max_length=4000)]


class SparseVector(JsonObject):
    """The non-zeros of a vector. At least one vector of an array must give `dimensions`."""

    indices: list[Uint32]
    values: list[float]
    dimensions: Uint32 | None = None


type JsonId = str | int | LargeInteger
type JsonMatrix = list[list[float] | SparseVector]
type JsonVectors = JsonMatrix | dict[str, JsonMatrix]
type _QueryMatrix = list[float | list[float] | SparseVector]  # also one dense vector
type JsonQuery = _QueryMatrix | dict[str, _QueryMatrix]


def decode_id(item_id: JsonId) -> Id:
    return int(item_id.integer) if isinstance(item_id, LargeInteger) else item_id


def decode_ids(ids: Iterable[JsonId] | None) -> Any:
    """Return a list of ids, or None for None."""
    return None if ids is None else list(map(decode_id, ids))


def encode_id(item_id: Id) -> JsonId:
    is_large = isinstance(item_id, int) and abs(item_id) > _MAX_SAFE_INTEGER
    return LargeInteger(integer=str(item_id)) if is_large else item_id


def encode_ids(message: pb.Ids) -> list[JsonId]:
    return list(map(encode_id, unpack_ids(message)))


def decode_vectors(vectors: JsonVectors | JsonQuery | None, field: str) -> Any:
    """Return a matrix, a matrix for each name, or None for None. Empties the arrays, to free their memory."""
    if isinstance(vectors, dict):
        return {name: decode_vectors(rows, f"{field}.{name[:80]}") for name, rows in vectors.items()}
    if vectors is None:
        return None
    matrix = _decode_matrix(vectors, field)
    vectors.clear()
    return matrix


def encode_query(message: pb.Matrix) -> _QueryMatrix:
    """Return a matrix of one row in the form that a request takes as a query."""
    row = unpack_matrix(message, "query")
    if isinstance(row, SparseMatrix):
        indices, values = row.indices.tolist(), row.values.tolist()
        return [SparseVector(indices=indices, values=values, dimensions=row.shape[1])]
    return list(row[0].tolist())


def _decode_matrix(rows: list[Any], field: str) -> np.typing.NDArray[np.float64] | SparseMatrix:
    row_types = set(map(type, rows))
    if row_types == {list}:
        return _decode_dense_rows(rows, field)
    if row_types == {SparseVector}:
        return _decode_sparse_rows(rows, field)
    if len(row_types) > 1:
        index = next(index for index, row in enumerate(rows) if type(row) is not type(rows[0]))
        raise InvalidArgument(f"{field}[{index}] must have the same JSON type as {field}[0]")
    return np.array(rows, np.float64)


def _decode_dense_rows(rows: list[list[float]], field: str) -> np.typing.NDArray[np.float64]:
    column_count = len(rows[0])
    row_format, data = struct.Struct(f"{column_count}d"), bytearray()  # three times as fast as np.array
    for index, row in enumerate(rows):
        if len(row) != column_count:
            raise InvalidArgument(
                f"{field}[{index}] has {len(row)} values, but {field}[0] has {column_count}"
            )
        data += row_format.pack(*row)
    return np.frombuffer(data, np.float64).reshape(len(rows), column_count)


def _decode_sparse_rows(rows: list[SparseVector], field: str) -> SparseMatrix:
    dimensions = {row.dimensions for row in rows if row.dimensions is not None}
    if len(dimensions) != 1:
        raise InvalidArgument(
            f"{field}: sparse vectors need one value of `dimensions`, not {sorted(dimensions)[:8] or 'none'}"
        )
    for index, row in enumerate(rows):
        if len(row.indices) != len(row.values):
            raise InvalidArgument(
                f"{field}[{index}] has {len(row.indices)} indices for {len(row.values)} values"
            )
    return SparseMatrix(
        np.fromiter(itertools.chain.from_iterable(row.values for row in rows), np.float64),
        np.fromiter(itertools.chain.from_iterable(row.indices for row in rows), np.int64),
        np.cumulative_sum([len(row.indices) for row in rows], include_initial=True),
        (len(rows), dimensions.pop()),
    )
