"""Converts request messages to the types of the domain and the services."""

from collections.abc import Iterator, Mapping
from typing import Literal, Protocol, get_args, get_type_hints

import numpy as np
from google.protobuf.duration_pb2 import Duration
from scipy import sparse

from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.domain.candidates import NO_SCORES
from relfeed_service.domain.errors import format_ids, make_field_error
from relfeed_service.domain.feedback import (
    SKIPPED,
    UNKNOWN_TIME,
    WITHDRAWN,
    FeedbackRound,
    check_reviewer,
    collect_answers,
)
from relfeed_service.domain.ids import Id
from relfeed_service.domain.limits import check_limit
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.domain.vectors import MAX_SPARSE_COLUMNS, format_argument
from relfeed_service.methods.arrays import Matrix
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.registry import Method
from relfeed_service.methods.space import Metric
from relfeed_service.services.ingestion import ItemMessage
from relfeed_service.services.opening import OpeningRequest
from relfeed_service.services.queries import DEFAULT_LEASE_SECONDS, IdFilter, RankOptions, SelectOptions

METRICS: dict[int, Metric] = {
    pb.METRIC_UNSPECIFIED: "cosine",
    pb.METRIC_COSINE: "cosine",
    pb.METRIC_EUCLIDEAN: "euclidean",
    pb.METRIC_DOT: "dot",
}
GRADES_BY_FIELD = {"relevant": 1.0, "irrelevant": 0.0, "skipped": SKIPPED, "withdrawn": WITHDRAWN}
_PARAMETER_CHOICES = {
    name: get_args(hint)
    for name, hint in get_type_hints(Parameters).items()
    if getattr(hint, "__origin__", None) is Literal
}
_NO_FILTER = IdFilter()


class _StreamMessage(Protocol):
    more: bool


def require_complete_stream[M: _StreamMessage](messages: Iterator[M]) -> Iterator[M]:
    """gRPC may end a cancelled stream as if it were complete, so only `more` shows a truncation."""
    has_more = True
    for message in messages:
        if not has_more:
            raise make_field_error("more: set it on every message of the stream but the last")
        has_more = message.more
        yield message
    if has_more:
        raise make_field_error("the stream ended before a message without `more`")


def parse_vectors(
    unnamed: pb.Matrix, named: Mapping[str, pb.Matrix], field: str, is_query: bool = False
) -> dict[str, Matrix]:
    """Return the matrices by name. Those of a query keep their precision, and are left out if empty."""
    if named and (unnamed.rows or "" in named):
        raise make_field_error(f"{field}: give either one unnamed matrix, or matrices with non-empty names")
    vectors = {
        name: _parse_matrix(message, format_argument(field, name), is_query)
        for name, message in (named or {"": unnamed}).items()
    }
    return {name: matrix for name, matrix in vectors.items() if matrix.shape[0] or not is_query}


def parse_items(message: pb.Items) -> ItemMessage:
    has_vectors = message.HasField("vectors") or message.named_vectors
    return ItemMessage(
        _conversion.unpack_ids(message.ids) if message.HasField("ids") else None,
        parse_vectors(message.vectors, message.named_vectors, "vectors") if has_vectors else None,
        np.array(message.scores) if message.scores else NO_SCORES,
        message.examples_only,
    )


def parse_feedback(message: pb.Feedback, is_import: bool = False) -> FeedbackRound | None:
    """Return the answers, or None if there are none."""
    grades: list[tuple[Id, float]] = []
    for descriptor, ids in message.ListFields():
        if (grade := GRADES_BY_FIELD.get(descriptor.name)) is not None:
            grades += [(item_id, grade) for item_id in _conversion.unpack_ids(ids, descriptor.name)]
    if message.grades or message.HasField("graded"):
        graded = _pair_ids(message.graded, list(message.grades), "graded", "grades")
        if invalid_ids := [item_id for item_id, grade in graded if not 0 <= grade <= 1]:
            raise make_field_error(f"a grade must be from 0 to 1, unlike those of {format_ids(invalid_ids)}")
        grades += graded
    weights = {}
    if message.weights or message.HasField("weighted"):
        weights = dict(_pair_ids(message.weighted, list(message.weights), "weighted", "weights"))
    answers = collect_answers(grades, weights, message.weight if message.HasField("weight") else 1.0)
    check_reviewer(message.reviewer)
    if not answers:
        return None
    if not is_import:
        return FeedbackRound(answers, message.reviewer)
    time = message.time.ToNanoseconds() / 1e9 if message.HasField("time") else UNKNOWN_TIME
    return FeedbackRound(
        answers, message.reviewer, time, _conversion.unpack_ids(message.questions, "questions")
    )


def parse_opening(message: pb.SessionSettings) -> OpeningRequest:
    if message.metric not in METRICS:
        raise make_field_error(f"unknown metric {message.metric}")
    method, parameters = message.method, _conversion.unpack_parameters(message.method.parameters)
    for name, choices in _PARAMETER_CHOICES.items():
        if parameters.get(name, choices[0]) not in choices:
            raise make_field_error(
                f"parameters.{name} must be {' or '.join(choices)}, not {format_ids([parameters[name]])}"
            )
    settings = SessionSettings(
        parse_vectors(message.query, message.named_query, "query", is_query=True),
        parse_vectors(message.negative_query, message.named_negative_query, "negative_query", is_query=True),
        METRICS[message.metric],
        method.preset or "auto",
        Method.from_names(method.preset, method.selector, method.ranker, Parameters(**parameters)),
        message.collection,
        _parse_duration(message.idle_timeout) if message.HasField("idle_timeout") else None,
    )
    query_ids = _conversion.unpack_ids(message.query_ids, "query_ids")
    return OpeningRequest(settings, query_ids, message.collection_fingerprint, message.follows_collection)


def parse_select_options(message: pb.SelectOptions) -> SelectOptions:
    return SelectOptions(
        message.count,
        _parse_filter(message.filter),
        _conversion.unpack_ids(message.test_ids, "test_ids") if message.HasField("test_ids") else [],
        message.reviewer,
        _parse_duration(message.lease_duration)
        if message.HasField("lease_duration")
        else DEFAULT_LEASE_SECONDS,
    )


def parse_rank_options(message: pb.RankOptions, max_limit: int) -> RankOptions:
    return RankOptions(
        min(message.limit, max_limit),
        message.offset,
        message.include_labeled,
        _parse_filter(message.filter),
        message.min_probability if message.HasField("min_probability") else None,
        message.include_refined_query,
    )


def _parse_matrix(message: pb.Matrix, field: str, keep_dtype: bool) -> Matrix:
    matrix = _conversion.unpack_matrix(message, field)
    dtype = _conversion.choose_dtype(matrix) if message.values and not keep_dtype else None
    if isinstance(matrix, np.ndarray):
        return matrix if dtype is None else matrix.astype(dtype)
    check_limit(matrix.shape[1], f"columns in {field}", MAX_SPARSE_COLUMNS)
    arrays = (
        np.array(matrix.values, dtype),
        matrix.indices.astype(np.int32),
        matrix.row_offsets.astype(np.int32),
    )
    result = sparse.csr_array(arrays, matrix.shape)
    result.sum_duplicates()
    result.eliminate_zeros()
    return result


def _pair_ids(
    message: pb.Ids, values: list[float], id_field: str, value_field: str
) -> list[tuple[Id, float]]:
    ids = _conversion.unpack_ids(message, id_field)
    if len(ids) != len(values):
        raise make_field_error(f"there are {len(values)} {value_field} for {len(ids)} ids")
    return list(zip(ids, values, strict=True))


def _parse_duration(message: Duration) -> float:
    return message.seconds + message.nanos / 1e9


def _parse_filter(message: pb.Filter) -> IdFilter:
    if not message.ByteSize():
        return _NO_FILTER
    include = _conversion.unpack_ids(message.include, "include") if message.HasField("include") else None
    return IdFilter(include, _conversion.unpack_ids(message.exclude, "exclude"))
