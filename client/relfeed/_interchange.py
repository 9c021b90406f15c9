"""Reads other libraries' containers through their protocols, so that the SDK depends on none of them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from relfeed._conversion import SparseMatrix
from relfeed.errors import InvalidArgument


def unwrap_scalar(value: Any) -> Any:
    """Return a NumPy, Arrow or tensor scalar as a Python object, and anything else unchanged."""
    if hasattr(value, "as_py"):
        return value.as_py()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def get_table_columns(table: Any) -> list[tuple[Any, Any]] | None:
    """Return the (name, column) pairs of a data frame, Arrow table or record array; otherwise None."""
    if isinstance(table, np.ndarray):
        names = table.dtype.names
    elif isinstance(table, list | Mapping):
        names = None
    elif hasattr(table, "iloc"):  # pandas: attributes may be index labels, and column names may repeat
        return list(table.items()) if table.ndim == 2 else None
    else:
        names = table.column_names if hasattr(table, "column_names") else getattr(table, "columns", None)
    return None if names is None else [(name, table[name]) for name in names]


def import_foreign_array(value: Any, field: str) -> Any:
    """Return a tensor, or an object with only the DLPack or Arrow protocol, in a form that NumPy reads.

    Anything else is returned unchanged.
    """
    value_type = type(value)
    if hasattr(value_type, "collect") and not hasattr(value_type, "__array__"):
        raise InvalidArgument(f"{field}: a {value_type.__name__} has no values yet: call its collect method")
    try:
        if hasattr(value_type, "detach"):  # PyTorch exports no tensor that has gradients or is on a GPU
            tensor = value.detach().cpu()
            # NumPy lacks bfloat16 and the 8-bit floats.
            return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
        if hasattr(value_type, "__array__"):
            return value
        if hasattr(value_type, "__dlpack__"):
            return np.from_dlpack(value)
        if hasattr(value_type, "__arrow_c_stream__") or hasattr(value_type, "__arrow_c_array__"):
            pyarrow = import_module("pyarrow")
            column = pyarrow.chunked_array(value)
            return pyarrow.Table.from_struct_array(column) if pyarrow.types.is_struct(column.type) else column
    except (BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{field}: can't read this {value_type.__name__} ({error}): convert it to a NumPy array"
        ) from None
    return value


def is_sparse(value: Any) -> bool:
    """Return whether `value` is a SparseMatrix, a SciPy sparse array or a sparse PyTorch tensor."""
    if hasattr(type(value), "layout"):
        return "sparse" in str(value.layout)
    return isinstance(value, SparseMatrix) or hasattr(type(value), "tocsr")


def import_sparse_matrix(value: Any) -> SparseMatrix:
    """Convert a 1-D or 2-D array for which `is_sparse` is true. A 1-D array becomes one row."""
    if isinstance(value, SparseMatrix):
        return value
    shape = (value.shape[0] if value.ndim == 2 else 1, value.shape[-1])
    if hasattr(value, "tocsr"):
        csr = value.reshape(shape).tocsr()
        return SparseMatrix(csr.data[: csr.indptr[-1]], csr.indices[: csr.indptr[-1]], csr.indptr, shape)
    coo = value.to_sparse_coo().coalesce()
    coordinates = np.asarray(coo.indices())
    rows = coordinates[0] if len(coordinates) == 2 else np.zeros_like(coordinates[0])
    row_offsets = np.searchsorted(rows, np.arange(shape[0] + 1))
    return SparseMatrix(np.asarray(coo.values()), coordinates[-1], row_offsets, shape)
