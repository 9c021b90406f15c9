"""Named vectors, dense or sparse: their shapes, validation and checksums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from zlib_ng import zlib_ng

from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.domain.ids import ChecksumArray, Id
from relfeed_service.domain.limits import Limits, check_limit
from relfeed_service.methods.arrays import BoolArray, Matrix, NamedVectors

MAX_NAME_COUNT = 16
MAX_NAME_BYTES = 256
MAX_SPARSE_COLUMNS = 1 << 24
_FLOAT32_TOLERANCE = 2.0**-23


@dataclass(frozen=True)
class VectorField:
    """One of the vectors that each item has. Unnamed vectors have the name ""."""

    name: str
    column_count: int
    is_sparse: bool
    dtype: str


def describe_vectors(vectors: NamedVectors) -> tuple[VectorField, ...]:
    return tuple(
        VectorField(name, matrix.shape[1], sparse.issparse(matrix), matrix.dtype.str)
        for name, matrix in sorted(vectors.items())
    )


def count_rows(vectors: NamedVectors) -> int:
    return max((matrix.shape[0] for matrix in vectors.values()), default=0)


def count_nonzeros(vectors: NamedVectors) -> int:
    """Count the non-zeros of the sparse matrices only."""
    return sum(matrix.size for matrix in vectors.values() if sparse.issparse(matrix))


def count_matrix_bytes(matrix: Matrix) -> int:
    if isinstance(matrix, np.ndarray):
        return matrix.nbytes
    return int(matrix.data.nbytes + 4 * (matrix.size + matrix.shape[0]))


def format_argument(argument: str, name: str) -> str:
    return f"{argument}[{format_ids([name])}]" if name else argument


def check_vector_limits(vectors: NamedVectors, argument: str, limits: Limits) -> None:
    check_limit(len(vectors), f"names in {argument}", MAX_NAME_COUNT)
    for name, matrix in vectors.items():
        check_limit(len(name.encode()), f"bytes in a name of {argument}", MAX_NAME_BYTES)
        if sparse.issparse(matrix):
            check_limit(matrix.shape[1], f"columns in {format_argument(argument, name)}", MAX_SPARSE_COLUMNS)
        else:
            limits.check_dimensions(matrix.shape[1], format_argument(argument, name))


def require_equal_row_counts(vectors: NamedVectors, argument: str) -> None:
    row_counts = {name: matrix.shape[0] for name, matrix in vectors.items()}
    if len(set(row_counts.values())) > 1:
        counts = ", ".join(f"{format_ids([name])} has {count}" for name, count in row_counts.items())
        raise ServiceError(ErrorReason.INVALID_VECTOR, f"{argument}: the row counts differ: {counts}")


def require_finite(vectors: NamedVectors, argument: str, row_names: Sequence[Id], row_noun: str) -> None:
    for name, matrix in vectors.items():
        is_finite = np.isfinite(matrix if isinstance(matrix, np.ndarray) else matrix.data)
        if is_finite.all():
            continue
        rows = np.nonzero(~is_finite)[0] if isinstance(matrix, np.ndarray) else matrix.tocoo().row[~is_finite]
        listed_rows = format_ids([row_names[row] for row in np.unique(rows).tolist()])
        raise ServiceError(
            ErrorReason.INVALID_VECTOR,
            f"{format_argument(argument, name)}: NaN or infinity in the {row_noun} {listed_rows}",
        )


def require_matching_fields(
    fields: Sequence[VectorField], expected_fields: Sequence[VectorField], argument: str, allow_subset: bool
) -> None:
    """Compare names and dimensions. Dense and sparse forms of one vector are interchangeable."""
    expected_counts = {field.name: field.column_count for field in expected_fields}
    names = {field.name for field in fields}
    if not (names <= expected_counts.keys() if allow_subset else names == expected_counts.keys()):
        raise ServiceError(
            ErrorReason.INVALID_VECTOR,
            f"{argument}: got {_format_names(fields)}, but the items have {_format_names(expected_fields)}",
        )
    for field in fields:
        if field.column_count != expected_counts[field.name]:
            raise ServiceError(
                ErrorReason.INVALID_VECTOR,
                f"{format_argument(argument, field.name)}: {field.column_count} dimensions, "
                f"but the candidates have {expected_counts[field.name]}",
            )


def convert_vectors(vectors: NamedVectors, fields: Sequence[VectorField]) -> dict[str, Matrix]:
    """Make each matrix dense or sparse, as its field is."""
    return {f.name: convert_matrix(vectors[f.name], f.is_sparse) for f in fields if f.name in vectors}


def convert_matrix(matrix: Matrix, is_sparse: bool) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return sparse.csr_array(matrix) if is_sparse else matrix
    return matrix if is_sparse else matrix.toarray()


def stack_matrices(matrices: Sequence[Matrix]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]
    return sparse.vstack(matrices, "csr") if sparse.issparse(matrices[0]) else np.concatenate(matrices)


def find_zero_rows(matrix: Matrix) -> BoolArray:
    return np.asarray((matrix != 0).sum(axis=1) == 0)


def find_changed_rows(new_vectors: NamedVectors, stored_vectors: NamedVectors) -> BoolArray:
    """Return which rows differ. Between float32 and float64, the rounding is no difference."""
    is_changed = np.zeros(count_rows(new_vectors), bool)
    for name, new in new_vectors.items():
        stored = stored_vectors[name]
        tolerance = 0.0 if new.dtype == stored.dtype else _FLOAT32_TOLERANCE
        with np.errstate(over="ignore"):
            is_changed |= ~find_zero_rows(abs(new - stored) > tolerance * abs(stored))
    return is_changed


def compute_row_checksums(vectors: NamedVectors, seeds: ChecksumArray) -> ChecksumArray:
    """Continue the CRC-32 of each row, from `seeds`, over its vectors in the order of their names."""
    checksums = seeds.tolist()
    for _, matrix in sorted(vectors.items()):
        if isinstance(matrix, np.ndarray):
            row_lists: list[Any] = [np.ascontiguousarray(matrix)]
        else:
            row_lists = [
                np.split(a, matrix.indptr[1:-1]) for a in (matrix.indices.astype("<u4"), matrix.data)
            ]
        for rows in row_lists:
            checksums = list(map(zlib_ng.crc32, rows, checksums, strict=True))
    return np.array(checksums, np.uint32)


def _format_names(fields: Sequence[VectorField]) -> str:
    names = [field.name for field in fields]
    return "unnamed vectors" if names == [""] else f"vectors named {format_ids(names)}"
