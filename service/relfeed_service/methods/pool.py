"""The working set: the bounded subset of the items on which dense matrices are built."""

import copy
import hashlib
from collections.abc import Callable
from typing import Self

import numpy as np
from scipy import sparse

from relfeed_service.methods.arrays import (
    FloatArray,
    IndexArray,
    Matrix,
    NamedArrays,
    locate_rows,
    sample_evenly,
    select_top_k,
    to_dense,
)
from relfeed_service.methods.dataset import Dataset
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.linalg import pack_symmetric, unpack_symmetric
from relfeed_service.methods.points import Points
from relfeed_service.methods.space import MAX_DENSE_COLUMN_COUNT

type ModelCache = Callable[[str, str, Callable[[], NamedArrays]], NamedArrays]
"""(name, fingerprint, build): return the arrays stored with that name and fingerprint, or build them."""

MAX_FULL_POOL_SIZE = 2000  # a corpus up to this size is its own working set
WORKING_SET_SIZE = 1000
_FIRST_STAGE_FRACTION = 0.8  # of the working set, if there is also a query
_HASHED_COLUMN_COUNT = 1024


def select_working_set(dataset: Dataset, anchor_row: int | None) -> IndexArray:
    """Return the top items by first-stage score and by similarity to the query, or to the item `anchor_row`.

    With none of these, return a sample.
    """
    if dataset.item_count <= MAX_FULL_POOL_SIZE:
        return np.arange(dataset.item_count)
    if anchor_row is not None:
        anchor = dataset.take_points(np.array([anchor_row]))
        return select_top_k(
            dataset.evaluate_function(dataset.make_similarity_function(anchor)), WORKING_SET_SIZE
        )
    has_query, rows = dataset.query_grades.any(), np.zeros(0, np.intp)
    if (scores := dataset.first_stage_scores) is not None:
        scored = np.flatnonzero(~np.isnan(scores))
        count = round(WORKING_SET_SIZE * (_FIRST_STAGE_FRACTION if has_query else 1))
        rows = scored[select_top_k(scores[scored], count)]
    if has_query:
        others = select_top_k(dataset.query_similarities, WORKING_SET_SIZE)
    else:
        others = sample_evenly(dataset.sample_rows, WORKING_SET_SIZE)
    return np.concatenate([rows, others[~np.isin(others, rows)]])[:WORKING_SET_SIZE]


class Pool:
    """The items of a working set in content order, then the query vectors, and what is derived from them.

    One thread uses a pool at a time, with one set of parameters.
    """

    def __init__(self, dataset: Dataset, rows: IndexArray, cache: ModelCache | None) -> None:
        self.rows = rows[np.argsort(dataset.compute_content_keys(rows), kind="stable")]
        self.item_count, self.corpus_size = len(rows), dataset.item_count
        self.metric, self.query_grades = dataset.metric, dataset.query_grades
        scores = dataset.first_stage_scores
        self.first_stage_scores = None if scores is None else scores[self.rows]
        self.vectors = Points.from_parts([dataset.take_points(self.rows), dataset.queries])
        all_rows = np.concatenate([self.rows, dataset.item_count + np.arange(len(dataset.queries))])
        self._order = np.argsort(all_rows)
        self._ascending_rows = all_rows[self._order]
        self._cache = cache
        self._derived: dict[str, NamedArrays] = {}
        self._name_indices = list(range(len(dataset.spaces)))
        self._subset: Self | None = None

    @property
    def nbytes(self) -> int:
        derived = sum(array.nbytes for arrays in self._derived.values() for array in arrays.values())
        return self.vectors.nbytes + derived + (self._subset.nbytes if self._subset else 0)

    @property
    def is_complete(self) -> bool:
        """Whether the pool holds every item of the corpus."""
        return self.item_count == self.corpus_size

    @property
    def points(self) -> FloatArray:
        """`vectors` as one dense float32 matrix."""
        first, *others = self.vectors.matrices
        if isinstance(first, np.ndarray) and not others:
            return first
        return self.get_local("points", lambda: {"points": _concatenate_names(self.vectors)})["points"]

    @property
    def query_similarities(self) -> FloatArray:
        """The similarity of each query vector to each point under the metric: (queries, points)."""
        queries = self.vectors[self.item_count :]
        if self.metric == "euclidean":
            return -queries.compute_squared_distances(self.vectors)
        similarities = queries.compute_products(self.vectors)
        if self.metric == "cosine":
            similarities[:, self.vectors.squared_lengths == 0] = -1
        return np.asarray(similarities)

    def convert_to_dense(self, points: Points) -> FloatArray:
        """Return points of the dataset in the form of `self.points`."""
        return _concatenate_names(points.select_names(self._name_indices))

    def select_names(self, name_indices: list[int]) -> Self:
        """Return a pool of the same items with only these names. The latest one is retained."""
        if name_indices == self._name_indices:
            return self
        if self._subset is None or self._subset._name_indices != name_indices:
            subset = copy.copy(self)
            subset.vectors, subset._name_indices = self.vectors.select_names(name_indices), name_indices
            subset._derived, subset._subset = {}, None
            self._subset = subset
        return self._subset

    def find_indices(self, rows: IndexArray) -> IndexArray:
        """Return the index in `vectors` of each row of the dataset, or -1."""
        indices, is_present = locate_rows(self._ascending_rows, rows)
        return np.asarray(np.where(is_present, self._order[indices], -1))

    def get_local(self, name: str, build: Callable[[], NamedArrays]) -> NamedArrays:
        """Build once for each worker, for arrays that are cheaper to compute than to fetch."""
        if name not in self._derived:
            self._derived[name] = build()
        return self._derived[name]

    def get_shared(self, name: str, build: Callable[[], NamedArrays]) -> NamedArrays:
        """Build once for all replicas. The arrays may be read-only."""
        return self.get_local(name, lambda: self._fetch_or_build(name, build))

    def get_shared_symmetric(self, name: str, build: Callable[[], FloatArray]) -> FloatArray:
        """As `get_shared`, for an exactly symmetric matrix over `vectors`. Only a triangle is stored."""
        built: NamedArrays = {}

        def build_packed() -> NamedArrays:
            built["matrix"] = build()
            return {"packed": pack_symmetric(built["matrix"])}

        def load_matrix() -> NamedArrays:
            if self._cache is None:
                return {"matrix": build()}
            packed = self._fetch_or_build(name, build_packed)["packed"]
            return built or {"matrix": unpack_symmetric(packed, len(self.vectors))}

        return self.get_local(name, load_matrix)["matrix"]

    def _fetch_or_build(self, name: str, build: Callable[[], NamedArrays]) -> NamedArrays:
        return build() if self._cache is None else self._cache(name, self._compute_fingerprint(), build)

    def _compute_fingerprint(self) -> str:
        digest = hashlib.sha256(self.rows.tobytes())
        for matrix in self.vectors.matrices:
            digest.update((matrix @ np.linspace(1, 2, matrix.shape[1], dtype=np.float32)).tobytes())
        if self.first_stage_scores is not None:
            digest.update(self.first_stage_scores.tobytes())
        return digest.hexdigest()[:32]


def _concatenate_names(points: Points) -> FloatArray:
    return np.hstack([to_dense(_hash_wide_columns(matrix)) for matrix in points.matrices])


def _hash_wide_columns(matrix: Matrix) -> Matrix:
    """Add each column, with a pseudo-random sign, to one of a few columns: inner products stay unbiased."""
    if isinstance(matrix, np.ndarray) or matrix.shape[1] <= MAX_DENSE_COLUMN_COUNT:
        return matrix
    hashes = (matrix.indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    hashes = ((hashes ^ (hashes >> 32)) * np.uint64(0xBF58476D1CE4E5B9) >> 40).astype(np.int64)
    values = np.where(hashes & 1, matrix.data, -matrix.data)
    columns = (hashes >> 1) % _HASHED_COLUMN_COUNT
    return sparse.csr_array((values, columns, matrix.indptr), (matrix.shape[0], _HASHED_COLUMN_COUNT))


class PoolProvider:
    """Selects a dataset's working set for a set of labels, and retains the latest one.

    A query or first-stage scores fix the working set. Otherwise it surrounds the relevant item with the
    lowest content hash, which changes only about ln n times while n relevant items are found.
    """

    def __init__(self, dataset: Dataset, cache: ModelCache | None) -> None:
        self._dataset, self._cache = dataset, cache
        has_prior = dataset.query_grades.any() or dataset.first_stage_scores is not None
        self._is_fixed = has_prior or dataset.item_count <= MAX_FULL_POOL_SIZE
        self._anchor_row: int | None = None
        self._pool: Pool | None = None

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes if self._pool else 0

    def get_pool(self, labels: Labels) -> Pool:
        anchor_row = None
        if not self._is_fixed and len(rows := labels.rows[labels.is_relevant]):
            anchor_row = int(rows[np.argmin(self._dataset.compute_content_keys(rows) * 100 % 1)])
        if self._pool is None or anchor_row != self._anchor_row:
            self._pool = Pool(self._dataset, select_working_set(self._dataset, anchor_row), self._cache)
            self._anchor_row = anchor_row
        return self._pool
