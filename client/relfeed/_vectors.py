"""Parses the vectors and scores that callers pass, or raises InvalidArgument that names the cause."""

import numbers
import statistics
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relfeed._conversion import FloatArray, Id, SparseMatrix
from relfeed._interchange import (
    get_table_columns,
    import_foreign_array,
    import_sparse_matrix,
    is_sparse,
    unwrap_scalar,
)
from relfeed._validation import (
    MAX_COUNT,
    is_id_column_name,
    is_keyed_by_ids,
    parse_id_mapping,
    parse_number,
    parse_text,
)
from relfeed.errors import InvalidArgument

type Vectors = Any
"""One row for each item, in any dense or sparse container, or a mapping from names to such containers."""
type Matrix = NDArray[Any] | SparseMatrix
type NamedMatrices = dict[str, Matrix]
"""Unnamed vectors have the name ""."""

_REAL_KINDS = "fiub"


def parse_vectors(vectors: Vectors, field: str, allow_1d: bool = False) -> NamedMatrices:
    """Return the matrix of each name. With `allow_1d`, one vector counts as a matrix of one row."""
    if not _is_named(vectors):
        return {"": parse_matrix(vectors, field, allow_1d)}
    return {
        parse_text(name, f"{field}: a mapping gives named vectors, and a name"): parse_matrix(
            matrix, f"{field}[{name!r}]", allow_1d
        )
        for name, matrix in vectors.items()
    }


def get_row_count(matrices: NamedMatrices, field: str) -> int:
    row_counts = {name: matrix.shape[0] for name, matrix in matrices.items()}
    if len(set(row_counts.values())) != 1:
        raise InvalidArgument(f"{field} needs one or more names with equal row counts, not {row_counts}")
    return int(max(row_counts.values()))


def parse_matrix(value: Any, field: str, allow_1d: bool = False) -> Matrix:
    """Return a 2-D matrix of real numbers. An array is not copied."""
    value = _import_container(value, field)
    if is_sparse(value):
        _require_matrix_shape(value.shape, field, allow_1d)
        return _validate_sparse_matrix(import_sparse_matrix(value), field)
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    if is_sequence and len(value) and all(map(is_sparse, value)):
        return _stack_sparse_rows(
            [_validate_sparse_matrix(import_sparse_matrix(row), field) for row in value], field
        )
    columns = get_table_columns(value)
    array = _parse_real_array(value, field) if columns is None else _parse_table(columns, field)
    if array.shape == (0,):
        return array.reshape(0, 0)
    _require_matrix_shape(array.shape, field, allow_1d)
    return np.atleast_2d(array)


def parse_dense_matrix(value: Any, field: str, allow_1d: bool = False) -> NDArray[Any]:
    matrix = parse_matrix(value, field, allow_1d)
    return matrix.to_dense() if isinstance(matrix, SparseMatrix) else matrix


def find_non_finite_row(matrix: Matrix) -> int | None:
    """Return the first row that has a NaN or an infinity, without a temporary array of the matrix's size."""
    values = matrix.values[:, None] if isinstance(matrix, SparseMatrix) else matrix
    if not values.size or (np.isfinite(values.min()) and np.isfinite(values.max())):
        return None
    index = int(np.argmin(np.isfinite(values.min(axis=1)) & np.isfinite(values.max(axis=1))))
    return (
        int(matrix.row_offsets.searchsorted(index, "right")) - 1
        if isinstance(matrix, SparseMatrix)
        else index
    )


def parse_scores(scores: Any, ids: Sequence[Id]) -> FloatArray:
    """Return one score for each of `ids`, from a sequence in their order or from a mapping."""
    if is_keyed_by_ids(scores, ids):
        scores_by_id = parse_id_mapping(scores, "scores", "score")
        if missing_ids := [item_id for item_id in ids if item_id not in scores_by_id]:
            raise InvalidArgument(f"scores has no score for the id {missing_ids[0]!r}")
        return np.array([parse_number(scores_by_id[item_id], f"scores[{item_id!r}]") for item_id in ids])
    array = parse_score_array(scores)
    if len(array) != len(ids):
        detail = f": the item {ids[len(array)]!r} has none" if len(array) < len(ids) else ""
        raise InvalidArgument(f"scores: there are {len(array)} scores for {len(ids)} items{detail}")
    return array


def parse_score_array(scores: Any) -> FloatArray:
    array = np.atleast_1d(_parse_real_array(scores, "scores").squeeze())
    if array.ndim != 1:
        raise InvalidArgument(f"scores must have one number for each item, but its shape is {array.shape}")
    return array.astype(float)


def reject_metadata_columns(vectors: Vectors, ids: Sequence[Id] | None, scores: FloatArray | None) -> None:
    """Raise InvalidArgument if a table in `vectors` still has the column of the ids or of the scores."""
    for table in vectors.values() if _is_named(vectors) else [vectors]:
        for name, column in get_table_columns(table) or ():
            values = np.asarray(column)
            is_id_column = _is_same_column(name, values, ids) or (
                is_id_column_name(name)
                and values.dtype.kind in "iu"
                and len(np.unique(values)) == len(values)
            )
            if is_id_column or _is_same_column(name, values, scores):
                argument = "ids" if is_id_column else "scores"
                raise InvalidArgument(
                    f"vectors still has the column {name!r}, which holds the {argument} and would become "
                    "a feature: drop it. If it is a feature, pass an array in place of the table"
                )


def _is_same_column(name: object, values: NDArray[Any], metadata: Any) -> bool:
    if metadata is None or values.ndim != 1 or values.dtype == object or not len(values):
        return False
    if len(values) <= 2 and not is_id_column_name(name):  # so few values may be equal by chance
        return False
    try:
        return float(metadata[0]) == values[0] and np.array_equal(np.array(metadata, float), values)
    except ValueError, OverflowError:  # the ids are not numbers
        return False


def _import_container(value: Any, field: str) -> Any:
    value = import_foreign_array(value, field)
    return list(value) if isinstance(value, Iterator | ValuesView) else value


def _is_named(vectors: Vectors) -> bool:
    return isinstance(vectors, Mapping) and not is_sparse(vectors)  # SciPy's DOK format is a dict


def _require_matrix_shape(shape: tuple[int, ...], field: str, allow_1d: bool) -> None:
    if len(shape) != 2 and not (allow_1d and len(shape) == 1):
        hint = ". A mapping gives named vectors: pass ids in `ids`" if field.endswith("]") else ""
        raise InvalidArgument(f"{field} must have one row for each vector, but its shape is {shape}{hint}")


def _parse_table(columns: list[tuple[Any, Any]], field: str) -> NDArray[Any]:
    """Return the numeric columns side by side, or the only column if that holds vectors."""
    arrays = [_parse_real_array(column, f"{field}, column {name!r}") for name, column in columns]
    if len(arrays) == 1 and arrays[0].ndim > 1:
        return arrays[0]
    for (name, _), array in zip(columns, arrays, strict=True):
        if array.ndim > 1:
            other_names = [other_name for other_name, _ in columns if other_name != name]
            raise InvalidArgument(
                f"{field} has vectors in the column {name!r}, beside the columns {other_names}: "
                "pass that column alone, or named vectors as {name: column}"
            )
    return np.array(arrays).T if arrays else np.zeros((0, 0))


def _parse_real_array(value: Any, field: str) -> NDArray[Any]:
    """Return an array of any shape. Containers that NumPy can't convert at once are read row by row."""
    value = _import_container(value, field)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = value.tolist()  # a masked value becomes None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if not isinstance(value, Sequence):
            raise InvalidArgument(f"{field}: can't read this {type(value).__name__}: {error}") from None
        return _parse_rows(value, field)
    if array.dtype.kind in _REAL_KINDS:
        return array
    if array.dtype != object and np.can_cast(array.dtype, np.float32):  # an extension type, such as bfloat16
        return array.astype(np.float32)
    if array.ndim and array.dtype.kind in "OUST":
        return _parse_rows(value if isinstance(value, list | tuple) else array, field)
    description = type(value).__name__ if array.dtype == object else array.dtype
    raise InvalidArgument(f"{field} must hold real numbers, not {description}")


def _parse_rows(rows: Any, field: str) -> NDArray[Any]:
    position_name = "column" if ", row " in field else "row"
    arrays = [_parse_row(row, f"{field}, {position_name} {index}") for index, row in enumerate(rows)]
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) > 1:
        modal_shape = statistics.mode(shapes)
        index = next(index for index, shape in enumerate(shapes) if shape != modal_shape)
        raise InvalidArgument(
            f"{field}: {position_name} {index} has {_describe_shape(shapes[index])}, but {position_name} "
            f"{shapes.index(modal_shape)} has {_describe_shape(modal_shape)}: they must be all of one length"
        )
    return np.array(arrays)


def _parse_row(row: Any, field: str) -> NDArray[Any]:
    row = unwrap_scalar(row)
    if row is None or type(row).__name__ == "NAType" or (isinstance(row, float) and np.isnan(row)):
        raise InvalidArgument(f"{field}: the value is missing ({row!r})", "INVALID_VECTOR")
    if isinstance(row, str | bytes):
        raise InvalidArgument(f"{field} must hold real numbers, not {type(row).__name__} {row!r:.80}")
    if isinstance(row, numbers.Real | Decimal):
        return np.array(parse_number(row, field))
    return _parse_real_array(row, field)


def _describe_shape(shape: tuple[int, ...]) -> str:
    return f"{' x '.join(map(str, shape))} values" if shape else "a single number"


def _validate_sparse_matrix(matrix: SparseMatrix, field: str) -> SparseMatrix:
    _parse_real_array(matrix.values, field)
    (row_count, column_count), offsets, indices = matrix.shape, matrix.row_offsets, matrix.indices
    if column_count > MAX_COUNT:
        raise InvalidArgument(f"{field}: {column_count} columns exceed the maximum", "LIMIT_EXCEEDED")
    if offsets.shape != (row_count + 1,) or offsets[0] or (offsets[1:] < offsets[:-1]).any():
        raise InvalidArgument(f"{field}: row_offsets must be {row_count + 1} ascending integers from 0")
    if not matrix.values.shape == indices.shape == (offsets[-1],):
        raise InvalidArgument(f"{field}: values and indices must each have {offsets[-1]} elements")
    if len(indices) and (
        indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= column_count
    ):
        raise InvalidArgument(f"{field}: indices must be integers from 0 to {column_count - 1}")
    return matrix


def _stack_sparse_rows(matrices: list[SparseMatrix], field: str) -> SparseMatrix:
    column_count = matrices[0].shape[1]
    for index, matrix in enumerate(matrices):
        if matrix.shape[1] != column_count:
            raise InvalidArgument(f"{field}: row {index} has {matrix.shape[1]} columns, not {column_count}")
    row_lengths = np.concatenate([np.diff(matrix.row_offsets) for matrix in matrices])
    return SparseMatrix(
        np.concatenate([matrix.values for matrix in matrices]),
        np.concatenate([matrix.indices for matrix in matrices]),
        np.cumulative_sum(row_lengths, include_initial=True),
        (len(row_lengths), column_count),
    )
