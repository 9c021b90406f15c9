"""Normalized vectors of one or more names, dense or sparse, and linear functions of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    Matrix,
    compute_row_lengths,
    count_values_per_row,
    stack_rows,
    to_dense,
)
from relfeed_service.methods.graph import convert_to_squared_distances

type FloatType = type[np.floating[Any]]


@dataclass(frozen=True, eq=False)
class Points:
    """One float32 matrix for each name. A point is the concatenation of its rows in all of them."""

    matrices: tuple[Matrix, ...]

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if len(part)] or parts[:1]
        return cls(tuple(map(stack_rows, zip(*(part.matrices for part in parts), strict=True))))

    def __len__(self) -> int:
        return int(self.matrices[0].shape[0])

    def __getitem__(self, rows: IndexArray | slice) -> Self:
        return type(self)(tuple(matrix[rows] for matrix in self.matrices))

    @property
    def nbytes(self) -> int:
        return sum(matrix.size * (4 if isinstance(matrix, np.ndarray) else 8) for matrix in self.matrices)

    @property
    def column_count(self) -> int:
        return sum(matrix.shape[1] for matrix in self.matrices)

    @property
    def values_per_row(self) -> int:
        return sum(map(count_values_per_row, self.matrices))

    @cached_property
    def squared_lengths(self) -> FloatArray:
        return np.asarray(sum(map(_compute_squared_lengths, self.matrices)))

    def select_names(self, name_indices: list[int]) -> Self:
        """Return the points with only these names, rescaled to the same mean squared length."""
        scale = np.float32((len(self.matrices) / len(name_indices)) ** 0.5)
        return type(self)(tuple(self.matrices[index] * scale for index in name_indices))

    def compute_products(self, other: Self, dtype: FloatType = np.float32) -> FloatArray:
        """Return the dense matrix of inner products, of shape (len(self), len(other))."""
        products: list[FloatArray] = []
        for left, right in zip(self.matrices, other.matrices, strict=True):
            converted = left.astype(dtype, copy=False)
            # NumPy halves the work if both operands are the same array.
            products.append(
                to_dense(converted @ (converted if right is left else right.astype(dtype, copy=False)).T)
            )
        return sum(products[1:], products[0])

    def compute_squared_distances(self, other: Self, dtype: FloatType = np.float32) -> FloatArray:
        products = self.compute_products(other, dtype)
        return convert_to_squared_distances(products, self.squared_lengths, other.squared_lengths)

    def sum_rows(self, weights: FloatArray) -> tuple[FloatArray, ...]:
        """Return the weighted sum of the points, as one dense vector for each name."""
        weights = weights.astype(np.float32)
        return tuple(weights @ matrix for matrix in self.matrices)


def _compute_squared_lengths(matrix: Matrix) -> FloatArray:
    if isinstance(matrix, np.ndarray):
        return np.asarray(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))
    return np.square(compute_row_lengths(matrix))


@dataclass(frozen=True, eq=False)
class LinearFunction:
    """f(x) = offset + the sum over the names k of  directions[k] . x_k + curvatures[k] |x_k|^2.

    It is linear in (x, |x|^2), so it can express the similarity to a point under every metric, and one scan
    evaluates it on a whole corpus.
    """

    directions: tuple[FloatArray, ...]
    curvatures: tuple[float, ...]
    offset: float = 0.0

    def compute_values(self, points: Points) -> FloatArray:
        values = np.full(len(points), self.offset, np.float32)
        for matrix, direction, curvature in zip(
            points.matrices, self.directions, self.curvatures, strict=True
        ):
            values += matrix @ direction
            if curvature:
                values += curvature * _compute_squared_lengths(matrix)
        return values
