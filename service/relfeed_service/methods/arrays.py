"""Array types and the elementary operations on them that the methods share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from relfeed_service.methods.deadline import check_deadline

type FloatArray = NDArray[np.floating[Any]]
type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type NamedArrays = dict[str, NDArray[Any]]
type Matrix = FloatArray | sparse.csr_array
"""One vector in each row. A sparse matrix is in canonical format."""
type NamedVectors = Mapping[str, Matrix]
"""Matrices with equal row counts. Unnamed vectors have the name ""."""

_SLICE_VALUE_COUNT = 1 << 20


def select_top_k(scores: FloatArray, count: int) -> IndexArray:
    """Return the indices of the `count` highest scores in descending order. Ties go to the lower index."""
    if 0 < count < len(scores) // 4:
        candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return candidates[_sort_descending(scores[candidates])[:count]]
    return _sort_descending(scores)[:count]


def _sort_descending(scores: FloatArray) -> IndexArray:
    """Without ties, the unstable sort gives the stable one's result, several times faster."""
    keys = -scores
    ordered = keys[order := keys.argsort()]
    return order if (ordered[1:] > ordered[:-1]).all() else keys.argsort(kind="stable")


def sort_indices(keys: FloatArray) -> IndexArray:
    """Return the indices that sort float64 `keys`, which are overwritten.

    Each index replaces the lowest bits of its key, since sorting values is much faster than np.argsort.
    """
    bits, mask = keys.view(np.int64), (1 << len(keys).bit_length()) - 1
    bits &= ~mask
    bits |= np.arange(len(keys))
    keys.sort()
    bits &= mask
    return bits


def sample_evenly(rows: IndexArray, count: int) -> IndexArray:
    """Return at most `count` of `rows`, at equal intervals."""
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def locate_rows(ascending: IndexArray, rows: IndexArray) -> tuple[IndexArray, BoolArray]:
    """Return the index of each of `rows` in the non-empty `ascending`, and whether it is present."""
    indices = np.minimum(ascending.searchsorted(rows), len(ascending) - 1)
    return indices, ascending[indices] == rows


def iterate_slices(row_count: int, values_per_row: int) -> Iterator[slice]:
    """Yield consecutive row slices of bounded size, and check the deadline before each."""
    step = max(_SLICE_VALUE_COUNT // max(values_per_row, 1), 1)
    for start in range(0, row_count, step):
        check_deadline()
        yield slice(start, start + step)


def to_dense(matrix: Matrix) -> FloatArray:
    dense: FloatArray = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    return dense


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate the rows of `matrices`. The result is sparse if any of them is."""
    if len(matrices) == 1:
        return matrices[0]
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    return sparse.vstack([sparse.csr_array(matrix) for matrix in matrices], format="csr")


def compute_gram(matrix: Matrix) -> FloatArray:
    """Return the dense inner products of all pairs of rows."""
    if not isinstance(matrix, np.ndarray):  # the cost of a sparse product grows with the empty columns too
        renumbered = np.empty(matrix.shape[1], matrix.indices.dtype)
        renumbered[matrix.indices] = np.arange(matrix.nnz)  # a column takes the number of one of its entries
        shape = matrix.shape[0], max(matrix.nnz, 1)
        matrix = sparse.csr_array((matrix.data, renumbered[matrix.indices], matrix.indptr), shape)
    return to_dense(matrix @ matrix.T)


def count_values_per_row(matrix: Matrix) -> int:
    """Return the mean number of stored values in a row."""
    return int(matrix.size // max(matrix.shape[0], 1))


def compute_row_lengths(matrix: Matrix) -> FloatArray:
    """Return the Euclidean norm of each row, without overflow or underflow."""
    if not isinstance(matrix, np.ndarray):
        peak = float(np.abs(matrix.data).max(initial=0)) or 1.0
        squares = np.square(np.divide(matrix.data, peak, dtype=np.float64))
        sums = sparse.csr_array((squares, matrix.indices, matrix.indptr), matrix.shape).sum(axis=1)
        return np.asarray(peak * np.sqrt(sums))
    with np.errstate(over="ignore", under="ignore"):
        lengths: FloatArray = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    extreme = np.flatnonzero((lengths < 1e-15) | (lengths > 1e15))
    if len(extreme) and matrix[extreme].any():
        lengths = lengths.astype(np.float64)
        lengths[extreme] = np.hypot.reduce(matrix[extreme].astype(np.float64), axis=1, initial=0.0)
    return lengths


def divide_rows(matrix: Matrix, divisors: FloatArray) -> Matrix:
    """Return a float32 copy of `matrix` with each row divided by its divisor. A divisor of 0 counts as 1."""
    divisors = np.where(divisors == 0, 1, divisors)
    if matrix.dtype == np.float32 and ((divisors > 1e-30) & (divisors < 1e30)).all():
        divisors = divisors.astype(np.float32)  # avoids float64 arithmetic
    if isinstance(matrix, np.ndarray):
        return np.divide(
            matrix, divisors[:, None], out=np.empty(matrix.shape, np.float32), casting="same_kind"
        )
    values = matrix.data / np.repeat(divisors, np.diff(matrix.indptr))
    return sparse.csr_array(
        (values.astype(np.float32, copy=False), matrix.indices, matrix.indptr), matrix.shape
    )


def compute_probabilities(log_odds: FloatArray) -> FloatArray:
    """Return the logistic function of `log_odds`. It is several times faster than scipy.special.expit."""
    return np.asarray(1 / (1 + np.exp(np.minimum(-log_odds, 60))))
