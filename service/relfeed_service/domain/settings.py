"""What is fixed when a session opens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relfeed_service.domain.errors import ErrorReason, ServiceError, make_field_error
from relfeed_service.domain.limits import Limits
from relfeed_service.domain.vectors import (
    VectorField,
    check_vector_limits,
    convert_vectors,
    count_matrix_bytes,
    count_nonzeros,
    count_rows,
    describe_vectors,
    find_zero_rows,
    require_finite,
    require_matching_fields,
    stack_matrices,
)
from relfeed_service.methods.arrays import Matrix, NamedVectors
from relfeed_service.methods.registry import Method
from relfeed_service.methods.runner import Query
from relfeed_service.methods.space import Metric

_MAX_IDLE_TIMEOUT = 1e10


@dataclass(frozen=True, eq=False)
class SessionSettings:
    query: NamedVectors  # any subset of the items' names
    negative_query: NamedVectors
    metric: Metric
    preset: str
    method: Method
    collection_name: str = ""
    idle_timeout: float | None = None

    @property
    def queries(self) -> dict[str, NamedVectors]:
        return {"query": self.query, "negative_query": self.negative_query}

    @property
    def query_bytes(self) -> int:
        return sum(map(count_matrix_bytes, [*self.query.values(), *self.negative_query.values()]))

    @property
    def asks_top_items(self) -> bool:
        """Whether each question is at least as likely to be relevant as the items that are not asked."""
        return self.method.parameters.goal == "find" and self.method.selector in ("auto", "top", "random")

    def check_limits(self, query_id_count: int, limits: Limits) -> None:
        """Check what needs no candidates."""
        limits.check_query_count(count_rows(self.query) + count_rows(self.negative_query) + query_id_count)
        for argument, vectors in self.queries.items():
            check_vector_limits(vectors, argument, limits)
            limits.check_nonzero_count(count_nonzeros(vectors))
            require_finite(vectors, argument, range(count_rows(vectors)), "rows")
            self._require_directions(argument, vectors)
        if self.idle_timeout is not None and not 0 < self.idle_timeout < _MAX_IDLE_TIMEOUT:
            raise make_field_error("idle_timeout must be positive, and under 300 years")

    def check_queries(self, fields: Sequence[VectorField], item_vectors: NamedVectors) -> None:
        """Check the queries against the items' `fields`. `item_vectors` are those of `query_ids`."""
        for argument, vectors in self.queries.items():
            require_matching_fields(describe_vectors(vectors), fields, argument, allow_subset=True)
        self._require_directions("query_ids", item_vectors)

    def build_query(self, fields: Sequence[VectorField], item_vectors: NamedVectors) -> Query:
        return Query(
            self._join_vectors([self.query, item_vectors], fields),
            self._join_vectors([self.negative_query], fields),
            self.metric,
        )

    def _join_vectors(self, groups: list[NamedVectors], fields: Sequence[VectorField]) -> dict[str, Matrix]:
        """Stack the groups by name. Under cosine, drop all-zero rows, which have no direction."""
        joined, converted_groups = {}, [convert_vectors(group, fields) for group in groups]
        for field in fields:
            if matrices := [group[field.name] for group in converted_groups if field.name in group]:
                matrix = stack_matrices(matrices)
                if self.metric == "cosine":
                    matrix = matrix[~find_zero_rows(matrix)]
                if matrix.shape[0]:
                    joined[field.name] = _round_to_dtype(matrix, field.dtype)
        return joined

    def _require_directions(self, argument: str, vectors: NamedVectors) -> None:
        """Reject a query that is zero under every name. One may be zero, as TF-IDF of unseen words is."""
        if self.metric != "cosine" or not count_rows(vectors):
            return
        zero_rows = [set(np.flatnonzero(find_zero_rows(matrix)).tolist()) for matrix in vectors.values()]
        if set.intersection(*zero_rows):
            raise ServiceError(
                ErrorReason.INVALID_VECTOR,
                f"{argument}: an all-zero vector has no direction under the cosine metric; leave it out",
            )


def _round_to_dtype(matrix: Matrix, dtype: str) -> Matrix:
    """Return float64 values that fit `dtype`, so that a query gives the same result as its float32 copy."""
    peaks = abs(matrix).max(axis=1)
    peaks = peaks if isinstance(peaks, np.ndarray) else peaks.toarray()
    is_in_range = ((peaks == 0) | ((peaks > 1e-30) & (peaks < 1e30))).all()
    return (matrix.astype(dtype) if is_in_range else matrix).astype(np.float64)
