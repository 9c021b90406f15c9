"""Stored values: a header with the format version and a checksum, then JSON fields, then raw arrays."""

import json
import math
import operator
import struct
from collections.abc import Buffer
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from zlib_ng import zlib_ng

from relfeed_service.domain.errors import ErrorReason, ServiceError, make_corruption_error
from relfeed_service.methods.arrays import Matrix, NamedArrays

FORMAT_VERSION = 2
_HEADER = struct.Struct("<4sIII")  # magic number, format version, CRC-32 of the rest, length of the JSON
HEADER_BYTES = _HEADER.size
_MAGIC = b"relf"
_ALIGNMENT = 16
_encode_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode

type Fields = dict[str, Any]


class StoredValue(NamedTuple):
    fields: Fields
    arrays: NamedArrays
    format_version: int = FORMAT_VERSION


def encode_value(fields: Fields, arrays: NamedArrays, format_version: int = FORMAT_VERSION) -> bytes:
    layout, buffers = {}, list[Any]()
    for name, array in arrays.items():
        order = "F" if array.flags.fnc else "C"  # kept, since it decides how matrix products round
        layout[name] = [array.dtype.str, array.shape, order]
        buffers += [
            np.ascontiguousarray(array.T if order == "F" else array),
            bytes(-array.nbytes % _ALIGNMENT),
        ]
    text = _encode_json([fields, layout]).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    checksum = zlib_ng.crc32(text)
    for buffer in buffers:
        checksum = zlib_ng.crc32(buffer, checksum)
    return b"".join([_HEADER.pack(_MAGIC, format_version, checksum, len(text)), text, *buffers])


def decode_value(value: Buffer) -> StoredValue:
    """Return the fields, and arrays that are read-only views of `value`."""
    data = memoryview(value)
    if len(data) < HEADER_BYTES or data[: len(_MAGIC)] != _MAGIC:
        raise make_corruption_error("a stored value has no header")
    _, format_version, checksum, text_length = _HEADER.unpack_from(data)
    if format_version > FORMAT_VERSION:
        raise ServiceError(
            ErrorReason.NEWER_FORMAT,
            f"a later relfeed stored this (format {format_version}): upgrade the server",
        )
    if not format_version or zlib_ng.crc32(data[HEADER_BYTES:]) != checksum:
        raise make_corruption_error("a stored value fails its checksum")
    offset, arrays = HEADER_BYTES + text_length, {}
    try:
        fields, layout = json.loads(str(data[HEADER_BYTES:offset], "utf-8"))
        for name, (dtype, shape, order) in layout.items():
            values = np.frombuffer(data, dtype, math.prod(map(operator.index, shape)), offset)
            arrays[name] = values.reshape(shape, order=order)
            offset += values.nbytes + -values.nbytes % _ALIGNMENT
        return StoredValue({**fields}, arrays, format_version)
    except (ValueError, TypeError, AttributeError, OverflowError, SyntaxError) as error:
        raise make_corruption_error("a stored value doesn't match its layout") from error


def split_matrix(matrix: Matrix, prefix: str = "") -> NamedArrays:
    """Return the arrays that store a dense or sparse matrix."""
    if isinstance(matrix, np.ndarray):
        return {f"{prefix}values": matrix}
    return {
        f"{prefix}values": matrix.data,
        f"{prefix}indices": matrix.indices.astype("<i4", copy=False),
        f"{prefix}row_offsets": matrix.indptr.astype("<i4", copy=False),
    }


def join_matrix(arrays: NamedArrays, column_count: int, prefix: str = "") -> Matrix:
    """Return the matrix that `split_matrix` stored."""
    if f"{prefix}indices" not in arrays:
        return arrays[f"{prefix}values"]
    values, indices, row_offsets = (arrays[prefix + name] for name in ("values", "indices", "row_offsets"))
    return sparse.csr_array((values, indices, row_offsets), (len(row_offsets) - 1, column_count), copy=True)
