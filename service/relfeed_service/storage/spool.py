"""Holds vectors on this host until they are complete and valid."""

import mmap
from typing import Self

import numpy as np

from relfeed_service.domain.items import SLICE_ROWS
from relfeed_service.domain.vectors import convert_matrix, count_rows, stack_matrices
from relfeed_service.methods.arrays import Matrix, NamedVectors
from relfeed_service.storage.matrix_file_cache import (
    MMAP_THRESHOLD_BYTES,
    MatrixFileCache,
    TemporaryMatrixFile,
)


class MatrixSpool:
    """A matrix that grows by rows. A large dense one moves to a file, unless `files` is None."""

    def __init__(self, files: MatrixFileCache | None, first_rows: Matrix) -> None:
        self._files, self._parts = files, list[Matrix]()
        self._dtype, self._column_count = first_rows.dtype, first_rows.shape[1]
        self._is_sparse, self._row_count = not isinstance(first_rows, np.ndarray), 0
        self.file: TemporaryMatrixFile | None = None
        self.mapping: mmap.mmap | None = None
        self.append_rows(first_rows)

    def append_rows(self, rows: Matrix) -> None:
        if rows.dtype.itemsize > self._dtype.itemsize:
            self.convert_rows(self._is_sparse, rows.dtype)
        rows = convert_matrix(rows, self._is_sparse).astype(self._dtype, copy=False)
        self._parts.append(rows)
        self._row_count, self.mapping = self._row_count + rows.shape[0], None
        dense_bytes = self._row_count * self._column_count * self._dtype.itemsize
        if self._files and not self._is_sparse and dense_bytes > MMAP_THRESHOLD_BYTES:
            self.file = self.file or TemporaryMatrixFile(self._files)
            for part in self._parts:
                self.file.append_rows(np.ascontiguousarray(part))
            self._parts = []

    def convert_rows(self, is_sparse: bool, dtype: np.dtype | None = None) -> None:
        """Make the matrix dense or sparse, and by default keep its dtype."""
        if is_sparse == self._is_sparse and dtype is None:
            return
        matrix = self.get_matrix()
        self.close()
        self._parts, self.file, self._row_count = [], None, 0
        self._is_sparse, self._dtype = is_sparse, dtype or self._dtype
        for start in range(0, matrix.shape[0], SLICE_ROWS):
            self.append_rows(matrix[start : start + SLICE_ROWS])

    def get_matrix(self) -> Matrix:
        if self.file:
            self.mapping = self.mapping or self.file.map_rows()
            return np.frombuffer(self.mapping, self._dtype).reshape(self._row_count, self._column_count)
        self._parts = [stack_matrices(self._parts)]
        return self._parts[0]

    def close(self) -> None:
        if self.file:
            self.file.close()


class VectorSpool:
    """One `MatrixSpool` for each name."""

    def __init__(self, files: MatrixFileCache | None) -> None:
        self._files = files
        self.matrices: dict[str, MatrixSpool] = {}
        self.row_count = 0

    def append_vectors(self, vectors: NamedVectors) -> None:
        self.row_count += count_rows(vectors)
        for name, rows in vectors.items():
            if name in self.matrices:
                self.matrices[name].append_rows(rows)
            else:
                self.matrices[name] = MatrixSpool(self._files, rows)

    def get_vectors(self) -> dict[str, Matrix]:
        return {name: spool.get_matrix() for name, spool in sorted(self.matrices.items())}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for spool in self.matrices.values():
            spool.close()
