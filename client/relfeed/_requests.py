"""Builds the parts that several requests share from the caller's arguments."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from relfeed._conversion import FLOAT64, Id, SparseMatrix, pack_ids, pack_matrix
from relfeed._interchange import is_sparse, unwrap_scalar
from relfeed._validation import (
    Grades,
    Ids,
    Weight,
    parse_count,
    parse_duration,
    parse_grades,
    parse_id,
    parse_ids,
    parse_metric,
    parse_text,
    parse_weight,
)
from relfeed._vectors import Vectors, parse_vectors
from relfeed.errors import InvalidArgument
from relfeed.types import Method
from relfeed.v1 import relfeed_pb2 as pb

_METRIC_NUMBERS = {"cosine": pb.METRIC_COSINE, "euclidean": pb.METRIC_EUCLIDEAN, "dot": pb.METRIC_DOT}
_MIN_CREATE_REQUEST_ID_LENGTH = 16
_MAX_DENSE_COLUMNS = 8192
_ID_QUERY_HINTS = {
    "query": "To search by items, pass their ids as query_ids",
    "negative_query": "To search away from items, pass feedback={id: 0}; query_ids names positive examples",
}


def resolve_request_id(request_id: str | None) -> str:
    """Return the caller's request id, or a random one, so that a retry is applied once."""
    return (request_id is not None and parse_text(request_id, "request_id")) or os.urandom(16).hex()


def resolve_create_request_id(request_id: str | None) -> str:
    """Return a request id of the length that CreateSession requires: a shorter one is hashed."""
    request_id = resolve_request_id(request_id)
    is_short = len(request_id) < _MIN_CREATE_REQUEST_ID_LENGTH
    return hashlib.sha256(request_id.encode()).hexdigest() if is_short else request_id


def parse_query_id(query: Any) -> Id | None:
    """Return `query` as an id if it is a scalar, and None if it is a container or absent."""
    query = unwrap_scalar(query)
    is_container = isinstance(query, Iterable) or any(
        hasattr(query, name)
        for name in ("__array__", "__dlpack__", "__arrow_c_array__", "__arrow_c_stream__")
    )
    if query is None or is_sparse(query) or (is_container and not isinstance(query, str | bytes)):
        return None
    return parse_id(query, "query")


def pack_settings(
    settings: pb.SessionSettings,
    *,
    query: Any,
    negative_query: Any,
    query_ids: Ids | None,
    metric: str,
    method: str | Method,
    column_count: int | None,
) -> None:
    """Fill `settings`. `column_count` is that of the items, if it is known."""
    id_list = [] if query_ids is None else parse_ids(query_ids, "query_ids")
    if (query_id := parse_query_id(query)) is not None:
        id_list, query = [query_id, *id_list], None
    pack_ids(id_list, settings.query_ids)
    for field, vectors in (("query", query), ("negative_query", negative_query)):
        if vectors is not None:
            _pack_query(settings, field, vectors, column_count)
    settings.metric = _METRIC_NUMBERS[parse_metric(metric)]
    (method if isinstance(method, Method) else Method(method)).fill_message(settings.method)


def _pack_query(settings: pb.SessionSettings, field: str, vectors: Vectors, column_count: int | None) -> None:
    try:
        matrices = parse_vectors(vectors, field, allow_1d=True)
    except InvalidArgument as error:
        if not _may_be_ids(vectors):
            raise
        raise InvalidArgument(f"{error}. {_ID_QUERY_HINTS[field]}", error.reason) from None
    for name, matrix in matrices.items():
        if isinstance(matrix, np.ndarray) and len(matrix):
            is_integer_list = not name and len(matrix) == 1 and matrix.dtype.kind in "iu"
            if is_integer_list and column_count and matrix.size != column_count:
                raise InvalidArgument(
                    f"{field}: {matrix.size} dimensions, but the candidates have {column_count}. "
                    f"{_ID_QUERY_HINTS[field]}",
                    "INVALID_VECTOR",
                )
            if matrix.shape[1] > _MAX_DENSE_COLUMNS:  # only sparse items are this wide
                matrix = SparseMatrix.from_dense(matrix)
        message = getattr(settings, f"named_{field}")[name] if name else getattr(settings, field)
        pack_matrix(matrix, FLOAT64, message)


def _may_be_ids(query: Any) -> bool:
    """Return whether a query that is not a matrix is, or contains, a scalar that can't be a coordinate."""
    if isinstance(query, Mapping):
        return False
    values = map(unwrap_scalar, query) if np.iterable(query) else [query]
    return any(
        isinstance(value, str | bytes) or not (isinstance(value, float | None) or np.iterable(value))
        for value in values
    )


def pack_feedback(
    message: pb.Feedback,
    id_lists: Mapping[str, Any],
    grades: Grades | None,
    grades_field: str,
    weight: Weight | None,
    reviewer: str | None = None,
) -> None:
    """Fill `message`. `id_lists` has the ids for each of its fields, such as `relevant`."""
    parsed_lists = {field: parse_ids(ids, field) for field, ids in id_lists.items() if _is_given(ids)}
    if grades is not None:
        for item_id, grade in parse_grades(grades, grades_field).items():
            parsed_lists.setdefault("skipped" if grade is None else "graded", []).append(item_id)
            if grade is not None:
                message.grades.append(grade)
    for field, ids in parsed_lists.items():
        pack_ids(ids, getattr(message, field))
    if weight is not None:
        if isinstance(parsed_weight := parse_weight(weight), dict):
            pack_ids(list(parsed_weight), message.weighted)
            message.weights.extend(parsed_weight.values())
        else:
            message.weight = parsed_weight
    if reviewer is not None:
        message.reviewer = parse_text(reviewer, "reviewer")


def pack_initial_feedback(
    request: pb.CreateSessionRequest | pb.AddCandidatesRequest, grades: Grades | None, weight: Weight | None
) -> None:
    if grades is not None:
        pack_feedback(request.feedback.add(), {}, grades, "feedback", weight)
    elif weight is not None:
        raise InvalidArgument("weight applies to feedback, which is not given")


def pack_filter(message: pb.Filter, include: Ids | None, exclude: Ids | None) -> None:
    if include is not None:
        pack_ids(parse_ids(include, "include"), message.include)
    if exclude is not None and _is_given(exclude):
        pack_ids(parse_ids(exclude, "exclude"), message.exclude)


def pack_select_options(
    options: pb.SelectOptions, count: int, reviewer: str | None, lease_duration: float | timedelta | None
) -> None:
    options.count = parse_count(count, "count")
    if reviewer is not None:
        options.reviewer = parse_text(reviewer, "reviewer")
    if lease_duration is not None:
        if not reviewer:
            raise InvalidArgument("lease_duration requires a reviewer, to whom the questions are leased")
        options.lease_duration.FromTimedelta(parse_duration(lease_duration, "lease_duration"))


def _is_given(ids: object) -> bool:
    """Return False for None and for the default of an id list, the empty tuple."""
    return ids is not None and (type(ids) is not tuple or bool(ids))
