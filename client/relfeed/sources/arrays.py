"""Exact search over an array in this process."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relfeed._conversion import FloatArray, Id
from relfeed._interchange import import_foreign_array
from relfeed._validation import Ids, parse_ids, parse_metric, parse_row_ids
from relfeed._vectors import find_non_finite_row, parse_dense_matrix, reject_metadata_columns
from relfeed.errors import InvalidArgument
from relfeed.sources.protocol import Hits, require_dimensions

_BLOCK_VALUES = 1 << 18  # converted at a time, so that a memory-mapped array is never copied entirely
_ZERO_VECTOR_COSINE = -2.0  # below every real cosine


class NumpySource:
    """A filter is a boolean mask over the rows, or the ids to keep."""

    def __init__(self, vectors: ArrayLike, ids: Ids | None = None, *, metric: str = "cosine") -> None:
        self._vectors, self._metric = parse_dense_matrix(vectors, "vectors"), parse_metric(metric)
        row_count = len(self._vectors)
        self._ids = parse_row_ids(range(row_count) if ids is None else ids, row_count)
        reject_metadata_columns(vectors, None if ids is None else self._ids, None)
        self._rows_by_id = {item_id: row for row, item_id in enumerate(self._ids)}
        if len(self._rows_by_id) < row_count:
            [(repeated_id, _)] = Counter(self._ids).most_common(1)
            raise InvalidArgument(f"the id {repeated_id!r} is repeated", "REPEATED_ID")
        if (row := find_non_finite_row(self._vectors)) is not None:
            raise InvalidArgument(f"the vector of {self._ids[row]!r} is not finite", "INVALID_VECTOR")

    def metric(self) -> str:
        return self._metric

    def nearest(self, queries: FloatArray, count: int, filter: Any = None) -> list[Hits]:
        require_dimensions(queries, self._vectors.shape[1])
        rows, queries = self._filter_rows(filter), queries.astype(float)
        hit_lists = []
        for scores in np.hstack([self._score_rows(queries, block) for block in self._split_rows(rows)]):
            top = _select_top_k(scores, count)
            hit_lists.append(Hits([self._ids[row] for row in rows[top].tolist()], scores[top].tolist()))
        return hit_lists

    def fetch(self, ids: list[Id]) -> dict[Id, NDArray[Any]]:
        rows_by_id = self._rows_by_id
        return {item_id: self._vectors[rows_by_id[item_id]] for item_id in ids if item_id in rows_by_id}

    def _filter_rows(self, filter: Any) -> NDArray[np.intp]:
        if filter is None:
            return np.arange(len(self._ids))
        if (mask := np.asarray(import_foreign_array(filter, "filter"))).dtype != bool:
            ids = self._rows_by_id.keys() & parse_ids(filter, "filter")
            return np.array(sorted(self._rows_by_id[item_id] for item_id in ids), np.intp)
        if mask.shape != (len(self._ids),):
            raise InvalidArgument(f"filter: a mask needs {len(self._ids)} values, not the shape {mask.shape}")
        return np.flatnonzero(mask)

    def _split_rows(self, rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        return np.array_split(rows, len(rows) * self._vectors.shape[1] // _BLOCK_VALUES + 1)

    def _score_rows(self, queries: FloatArray, rows: NDArray[np.intp]) -> FloatArray:
        """Return the cosine, the inner product or the negated distance, with shape (queries, rows)."""
        block = self._vectors[rows].astype(float, copy=False)
        if self._metric == "euclidean":  # centered on a query, since a distant origin would cost precision
            block -= queries[0]
            queries = queries - queries[0]
        products: FloatArray = queries @ block.T
        if self._metric == "dot":
            return products
        row_squares, query_squares = np.vecdot(block, block), np.vecdot(queries, queries)[:, None]
        scores: FloatArray
        if self._metric == "euclidean":
            scores = -np.sqrt(np.maximum(row_squares - 2 * products + query_squares, 0))
        else:
            norms = np.sqrt(row_squares) * np.sqrt(query_squares)
            scores = np.divide(products, norms, np.full_like(products, _ZERO_VECTOR_COSINE), where=norms > 0)
        return scores


def _select_top_k(scores: FloatArray, count: int) -> NDArray[np.intp]:
    indices = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    return indices[np.lexsort((indices, -scores[indices]))]
