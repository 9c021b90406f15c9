"""A session's vectors as they are stored, often in shared memory maps, and exact scans over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    Matrix,
    NamedVectors,
    compute_row_lengths,
    count_values_per_row,
    iterate_slices,
    sample_evenly,
    stack_rows,
)
from relfeed_service.methods.points import LinearFunction, Points
from relfeed_service.methods.space import Space

PROJECTION_COUNT = 4
_MIN_SCANNED_FRACTION = 1 / 8  # a part with fewer of its block's rows copies them instead of scanning it


class StoredMatrix:
    """The vectors of one name in a block, with per-row statistics that are computed on first use."""

    def __init__(self, vectors: Matrix) -> None:
        self.vectors = vectors

    @cached_property
    def lengths(self) -> FloatArray:
        return self._map_slices(compute_row_lengths)

    @cached_property
    def projections(self) -> FloatArray:
        """Inner products with fixed random directions, of shape (rows, PROJECTION_COUNT).

        They identify a vector by its content, whatever its row index, and are equal for a sparse matrix and
        its dense form.
        """
        directions = np.random.default_rng(0).standard_normal((self.vectors.shape[1], PROJECTION_COUNT))
        return np.asfortranarray(self._map_slices(lambda vectors: vectors @ directions))

    @cached_property
    def _center_and_radii(self) -> tuple[FloatArray, FloatArray]:
        """A point near the rows, and their distances from it, so that a distant origin costs no precision."""
        if not isinstance(self.vectors, np.ndarray):
            return np.zeros(self.vectors.shape[1], self.vectors.dtype), self.lengths
        sample = self.vectors[sample_evenly(np.arange(len(self.vectors)), 256)]
        center = np.median(sample, axis=0)
        return center, self._map_slices(lambda vectors: compute_row_lengths(vectors - center))

    def evaluate_function(self, space: Space, direction: FloatArray, curvature: float) -> FloatArray:
        """Return direction . x + curvature |x|^2 for each row's point x in `space`, without projecting it.

        `space.feature_scales` must be None, and `curvature` 0 unless the metric is euclidean.
        """
        if space.metric != "euclidean":
            values = self._multiply_vector(direction / (space.unit if space.metric == "cosine" else 1.0))
            if space.metric == "dot":
                return values / space.unit
            return np.divide(values, self.lengths, out=values, where=self.lengths > 0, casting="same_kind")
        center, radii = self._center_and_radii
        shift = (center if space.origin is None else center - space.origin) / space.unit
        gradient = (direction + 2 * curvature * shift).astype(self.vectors.dtype)
        values = (self._multiply_vector(gradient) - float(gradient @ center)) / space.unit
        values += curvature * np.square(radii / space.unit)
        return values + float(direction @ shift + curvature * (shift @ shift))

    def _multiply_vector(self, vector: FloatArray) -> FloatArray:
        vector = vector.astype(self.vectors.dtype)
        if isinstance(self.vectors, np.ndarray):
            return self._map_slices(lambda vectors: vectors @ vector)
        return np.asarray(self.vectors @ vector)  # a slice of a sparse matrix would be a copy

    def _map_slices(self, function: Callable[[Matrix], FloatArray]) -> FloatArray:
        slices = iterate_slices(self.vectors.shape[0], count_values_per_row(self.vectors))
        return np.concatenate([function(self.vectors[rows]) for rows in slices])


class Block:
    """One stored segment. Sessions share it, and with it the per-row statistics.

    Rows that no `Part` includes may be overwritten with zeros at any time.
    """

    def __init__(self, vectors: NamedVectors) -> None:
        self.vectors = vectors
        self.matrices = {name: StoredMatrix(matrix) for name, matrix in vectors.items()}
        self.row_count: int = next(iter(vectors.values())).shape[0]


@dataclass(frozen=True, eq=False)
class Part:
    block: Block
    rows: IndexArray | None = None  # ascending rows of the block; None is all of them

    def __len__(self) -> int:
        return self.block.row_count if self.rows is None else len(self.rows)

    def select_rows(self, values: Matrix, indices: IndexArray | slice) -> Matrix:
        """Index `values`, which has one entry for each row of the block, by rows of this part."""
        return values[indices if self.rows is None else self.rows[indices]]

    def evaluate_function(
        self, name: str, space: Space, direction: FloatArray, curvature: float
    ) -> FloatArray:
        stored = self.block.matrices[name]
        if space.feature_scales is None and len(self) >= _MIN_SCANNED_FRACTION * self.block.row_count:
            return self.select_rows(stored.evaluate_function(space, direction, curvature), slice(None))
        function = LinearFunction((direction,), (curvature,))
        values_per_row = count_values_per_row(stored.vectors) if space.is_sparse else len(direction)
        slices = (
            self.select_rows(stored.vectors, rows) for rows in iterate_slices(len(self), values_per_row)
        )
        return np.concatenate(
            [function.compute_values(Points((space.project_vectors(rows),))) for rows in slices]
        )


class Corpus:
    """The concatenation of parts. A row is an index into it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = [part for part in parts if len(part)] or list(parts[:1])
        self._offsets = np.cumsum([0, *map(len, self._parts)])
        self.item_count = int(self._offsets[-1])
        vectors = self._parts[0].block.vectors if parts else {}
        self.names = sorted(vectors)
        self.column_counts: dict[str, int] = {name: vectors[name].shape[1] for name in self.names}

    def take_rows(self, rows: IndexArray) -> dict[str, Matrix]:
        """Return the caller's vectors for `rows`, in that order."""
        return {name: self.gather_values(name, lambda stored: stored.vectors, rows) for name in self.names}

    def gather_values(
        self, name: str, get_values: Callable[[StoredMatrix], Matrix], rows: IndexArray | None = None
    ) -> Matrix:
        """Return the entries of a per-row array for `rows`, or for all rows. The result may be a view."""

        def take_part_rows(part: Part, indices: IndexArray | slice) -> Matrix:
            return part.select_rows(get_values(part.block.matrices[name]), indices)

        if rows is None:
            return stack_rows([take_part_rows(part, slice(None)) for part in self._parts])
        if len(self._parts) == 1 or not len(rows):
            return take_part_rows(self._parts[0], rows)
        order = np.argsort(rows)
        groups = np.split(rows[order], rows[order].searchsorted(self._offsets[1:-1]))
        triples = zip(self._parts, groups, self._offsets, strict=False)
        stacked = stack_rows(
            [take_part_rows(part, group - offset) for part, group, offset in triples if len(group)]
        )
        return stacked[np.argsort(order)]

    def evaluate_function(
        self, name: str, space: Space, direction: FloatArray, curvature: float
    ) -> FloatArray:
        """Return direction . x + curvature |x|^2 for every row's point x in `space`, by one exact scan."""
        return stack_rows([part.evaluate_function(name, space, direction, curvature) for part in self._parts])
