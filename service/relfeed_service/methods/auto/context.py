"""Everything that the local model derives from a pool without labels. The pool caches the arrays."""

from functools import cached_property

import numpy as np

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.methods.auto.breadth import Cues, compute_cues, estimate_breadth, estimate_separation
from relfeed_service.methods.auto.coefficients import interpolate_coefficients, interpolate_kernel_weights
from relfeed_service.methods.auto.geometry import Geometry, project_queries
from relfeed_service.methods.auto.kernel import Kernel
from relfeed_service.methods.auto.prior import PriorTerms, QueryPrior
from relfeed_service.methods.graph import compute_squared_distances
from relfeed_service.methods.pool import Pool

DEFAULT_BREADTH = 0.9  # with neither a query nor scores


class QueryContext:
    def __init__(self, pool: Pool, neighbor_count: int) -> None:
        self._pool, self.neighbor_count = pool, neighbor_count
        self._query_rows = pool.item_count + pool.query_grades.nonzero()[0]
        self.has_query = bool(len(self._query_rows))
        self.scores: FloatArray | None = None  # for each point; NaN is no score
        scores = pool.first_stage_scores
        if scores is not None and np.fmin.reduce(scores) < np.fmax.reduce(scores):
            self.scores = np.concatenate([scores, np.full(len(pool.query_grades), np.nan)])
        arrays = pool.get_local("auto_cues", lambda: {"cues": np.array(self._compute_cues())})
        cues = Cues(*arrays["cues"].tolist())
        has_ranking = self.has_query or self.scores is not None
        self.breadth = estimate_breadth(cues) if has_ranking else DEFAULT_BREADTH
        self.separation = estimate_separation(cues, self.scores is not None)
        self.coefficients = interpolate_coefficients(self.breadth)
        self.kernel = pool.get_shared_symmetric("auto", lambda: self._build_kernel().compute_matrix())

    def get_terms(self, relevant_rows: IndexArray) -> PriorTerms:
        """Return the prior of the pool's points. `relevant_rows` apply only without a query and scores."""
        if not self.has_query and self.scores is None:
            return self._build_prior(relevant_rows).terms
        return PriorTerms(
            **self._pool.get_local("auto_prior", lambda: self._build_prior(relevant_rows).terms._asdict())
        )

    def evaluate_points(self, points: FloatArray, relevant_rows: IndexArray) -> tuple[FloatArray, PriorTerms]:
        """Return the kernel between the pool's points (rows) and new `points` (columns), and their prior."""
        kernel, similarities = self._build_kernel().compute_rows(points).T, None
        if self.has_query:
            queries = self._pool.points[self._query_rows]
            is_euclidean = self._pool.metric == "euclidean"
            similarities = (
                -compute_squared_distances(queries, points) if is_euclidean else queries @ points.T
            ).max(axis=0)
        return kernel, self._build_prior(relevant_rows).evaluate_points(kernel, similarities)

    @cached_property
    def _query_similarities(self) -> FloatArray:
        return self._pool.query_similarities

    def _build_prior(self, relevant_rows: IndexArray) -> QueryPrior:
        pool, similarities = self._pool, None
        if self.has_query:
            similarities, relevant_rows = (
                self._query_similarities[pool.query_grades > 0].max(axis=0),
                self._query_rows,
            )
        return QueryPrior(
            self.coefficients, self.kernel, pool.item_count, similarities, self.scores, relevant_rows
        )

    def _build_kernel(self) -> Kernel:
        pool = self._pool
        points = project_queries(pool.points, self._query_similarities[:, : pool.item_count])
        weights = interpolate_kernel_weights(self.breadth)
        return Kernel(Geometry(points, pool.item_count), weights, self.neighbor_count)

    def _compute_cues(self) -> Cues:
        """Among several query vectors, the one with the most similar item supplies them."""
        pool, size = self._pool, self._pool.item_count
        if not self.has_query:
            scores = np.zeros(size) if self.scores is None else np.nan_to_num(self.scores[:size], nan=-np.inf)
            return compute_cues(pool.points[:size], scores, None)
        similarities = self._query_similarities[pool.query_grades > 0, :size]
        index = similarities.max(axis=1).round(4).argmax()  # copies of items tie
        return compute_cues(pool.points[:size], similarities[index], pool.points[self._query_rows[index]])
