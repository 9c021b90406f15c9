"""Converts the results of the services to response messages, which are filled in place."""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import asdict

import numpy as np
from google.protobuf.internal.containers import MessageMap
from google.protobuf.timestamp_pb2 import Timestamp

from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.domain.collection import Collection
from relfeed_service.domain.ids import Id
from relfeed_service.domain.recall import RecallResult
from relfeed_service.domain.session import SessionStatus, SessionSummary
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import Matrix, NamedVectors
from relfeed_service.rpc.requests import METRICS
from relfeed_service.services.listing import UnreadableRecord
from relfeed_service.services.queries import Questions, Ranking
from relfeed_service.services.rounds import RoundResult

PAGE_BYTES = 5 << 19
"""With 1,000 questions and a refined query, a page is still under 4 MiB."""
ITEM_OVERHEAD_BYTES = 32
"""At most, for an item's numbers and framing."""
METRIC_NUMBERS = {name: pb.Metric.ValueType(number) for number, name in METRICS.items()}


def count_id_bytes(item_id: Id) -> int:
    """Return an upper bound on the bytes of an item in a response."""
    return ITEM_OVERHEAD_BYTES + (
        len(item_id.encode()) if isinstance(item_id, str) else item_id.bit_length() // 3
    )


def count_ids_within_page(ids: Sequence[Id]) -> int:
    available_bytes = PAGE_BYTES
    for count, item_id in enumerate(ids):
        if (available_bytes := available_bytes - count_id_bytes(item_id)) < 0:
            return max(count, 1)
    return len(ids)


def fill_state(status: SessionStatus, message: pb.SessionState) -> None:
    message.version = status.version
    message.item_count = status.item_count
    message.label_count = status.label_count
    if status.expires_at:
        fill_time(status.expires_at, message.expire_time)


def fill_round[M: (pb.SelectInformativeResponse, pb.SubmitFeedbackResponse, pb.RankResponse)](
    result: RoundResult, response: M
) -> M:
    fill_state(result.status, response.state)
    if result.questions and not isinstance(response, pb.RankResponse):
        fill_questions(result.questions, response.questions)
    if result.ranking and not isinstance(response, pb.SelectInformativeResponse):
        fill_ranking(result.ranking, response.ranking)
    return response


def fill_session(summary: SessionSummary | UnreadableRecord, message: pb.Session) -> None:
    if isinstance(summary, UnreadableRecord):
        message.id, message.error_reason = summary
        return
    settings = summary.opening.settings
    message.id, message.collection = summary.id, settings.collection_name
    message.metric = METRIC_NUMBERS[settings.metric]
    message.dimensions = _fill_dimensions(summary.fields, message.named_dimensions)
    fill_state(summary.status, message.state)
    fill_method(settings, message.method)
    fill_time(summary.opening.created_at, message.create_time)


def fill_method(settings: SessionSettings, message: pb.Method) -> None:
    method = settings.method
    message.preset, message.selector, message.ranker = settings.preset, method.selector, method.ranker
    message.parameters.CopyFrom(pb.Parameters(**asdict(method.parameters)))


def fill_collection(collection: Collection | UnreadableRecord, message: pb.Collection) -> None:
    if isinstance(collection, UnreadableRecord):
        message.name, message.error_reason = collection
        return
    message.name, message.version = collection.name, collection.version
    message.item_count = collection.table.item_count
    message.dimensions = _fill_dimensions(collection.table.fields, message.named_dimensions)
    fill_time(collection.identity.created_at, message.create_time)


def fill_questions(questions: Questions, message: pb.Questions) -> None:
    _conversion.pack_ids(questions.ids, message.ids)
    message.exhausted, message.stand_in = questions.is_exhausted, questions.fallback_reason
    _fill_parameters(questions.parameters, message.parameters)
    if design := questions.design:
        message.design.weights.extend(design.weights.tolist())
        message.design.gap, message.design.support = design.gap, design.support


def fill_ranking(ranking: Ranking, message: pb.Ranking, is_paged: bool = True) -> None:
    page, count = ranking.page, count_ids_within_page(ranking.ids) if is_paged else len(ranking.ids)
    _conversion.pack_ids(ranking.ids[:count], message.ids)
    message.scores.extend(page.scores[:count].tolist())
    message.total = page.total_count
    if page.probabilities is not None:
        message.probabilities.extend(page.probabilities[:count].tolist())
    if ranking.relevant_left is not None:
        message.relevant_left = ranking.relevant_left
    for name, matrix in (ranking.refined_query or {}).items():
        if isinstance(matrix, np.ndarray) and not name:
            message.refined_query.extend(matrix[0].tolist())
        else:
            fill_matrix(matrix, message.named_refined_query[name])
    if result := ranking.result:
        message.stand_in = result.fallback_reason
        _fill_parameters(result.parameters, message.parameters)
        if worst_case := result.worst_case:
            message.worst_case.relevant = worst_case.relevant
            message.worst_case.irrelevant = worst_case.irrelevant


def fill_recall(result: RecallResult, message: pb.CheckRecallResponse) -> None:
    message.reached, message.p_value, message.note = result.is_reached, result.p_value, result.note
    message.recall_lower_bound, message.relevant_count = result.recall_lower_bound, result.relevant_count
    message.sample_size, message.unresolved_count = result.sample_size, result.unresolved_count


def fill_vectors(vectors: NamedVectors, unnamed: pb.Matrix, named: MessageMap[str, pb.Matrix]) -> None:
    for name, matrix in vectors.items():
        fill_matrix(matrix, named[name] if name else unnamed)


def fill_matrix(matrix: Matrix, message: pb.Matrix) -> None:
    if isinstance(matrix, np.ndarray):
        _conversion.pack_matrix(matrix, matrix.dtype, message)
    else:
        sparse_matrix = _conversion.SparseMatrix(matrix.data, matrix.indices, matrix.indptr, matrix.shape)
        _conversion.pack_matrix(sparse_matrix, matrix.dtype, message)


def fill_id(item_id: Id, message: pb.Id) -> None:
    if isinstance(item_id, str):
        message.text = item_id
    else:
        message.integer = str(item_id)


def fill_time(seconds: float, message: Timestamp) -> None:
    """Leave the message absent for NaN."""
    if not math.isnan(seconds):
        message.FromMicroseconds(round(seconds * 1e6))


def _fill_dimensions(fields: Sequence[VectorField], named_dimensions: MutableMapping[str, int]) -> int:
    """Add the named fields to `named_dimensions`, and return the sum over all fields."""
    named_dimensions.update({field.name: field.column_count for field in fields if field.name})
    return sum(field.column_count for field in fields)


def _fill_parameters(parameters: Mapping[str, float], message: pb.Parameters) -> None:
    for name, value in parameters.items():
        setattr(message, name, value)
