"""The schemas of JSON responses. Each attribute is a public JSON key, and relfeed.proto explains it."""

from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from relfeed._conversion import Id, unpack_id, unpack_ids, unpack_parameters
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.rpc.http.requests import Label, Method
from relfeed_service.rpc.http.values import JsonId, JsonQuery, encode_id, encode_ids, encode_query

_METRIC_NAMES = {pb.METRIC_COSINE: "cosine", pb.METRIC_EUCLIDEAN: "euclidean", pb.METRIC_DOT: "dot"}

type Parameters = dict[str, str | float | bool]


class Response(msgspec.Struct, gc=False):
    @classmethod
    def from_message(cls, message: Any) -> Self:
        return cls()


class Error(msgspec.Struct):
    """`reason` is a stable code. `retry_after` is in seconds, or null if a retry can't help."""

    reason: str
    message: str
    retry_after: float | None


class SessionState(Response):
    version: int
    item_count: int
    label_count: int
    expire_time: datetime | None

    @classmethod
    def from_message(cls, message: pb.SessionState) -> Self:
        return cls(
            message.version, message.item_count, message.label_count, _get_time(message, "expire_time")
        )


class Session(Response):
    id: str
    state: SessionState
    metric: str | None
    method: Method
    dimensions: int
    named_dimensions: dict[str, int]
    collection: str | None
    create_time: datetime | None
    error_reason: str | None

    @classmethod
    def from_message(cls, message: pb.Session) -> Self:
        method = message.method
        return cls(
            message.id,
            SessionState.from_message(message.state),
            _METRIC_NAMES.get(message.metric),
            Method(
                **unpack_parameters(method.parameters)
                | {"preset": method.preset, "selector": method.selector, "ranker": method.ranker}
            ),
            message.dimensions,
            dict(message.named_dimensions),
            message.collection or None,
            _get_time(message, "create_time"),
            message.error_reason or None,
        )


class SessionList(Response):
    sessions: list[Session]
    next_page_token: str | None

    @classmethod
    def from_message(cls, message: pb.ListSessionsResponse) -> Self:
        return cls(list(map(Session.from_message, message.sessions)), message.next_page_token or None)


class Design(msgspec.Struct):
    weights: list[float]
    gap: float
    support: int


class Questions(Response):
    ids: list[JsonId]
    exhausted: bool
    design: Design | None
    stand_in: str | None
    parameters: Parameters

    @classmethod
    def from_message(cls, message: pb.Questions) -> Self:
        design = message.design
        return cls(
            encode_ids(message.ids),
            message.exhausted,
            Design(design.weights[:], design.gap, design.support) if message.HasField("design") else None,
            message.stand_in or None,
            unpack_parameters(message.parameters),
        )


class WorstCase(msgspec.Struct):
    relevant: float
    irrelevant: float


class Ranking(Response):
    ids: list[JsonId]
    scores: list[float]
    probabilities: list[float] | None
    total: int
    relevant_left: float | None
    refined_query: JsonQuery | None
    worst_case: WorstCase | None
    stand_in: str | None
    parameters: Parameters

    @classmethod
    def from_message(cls, message: pb.Ranking) -> Self:
        named_query = {name: encode_query(row) for name, row in sorted(message.named_refined_query.items())}
        worst_case = message.worst_case
        return cls(
            encode_ids(message.ids),
            message.scores[:],
            message.probabilities[:] or None,
            message.total,
            message.relevant_left if message.HasField("relevant_left") else None,
            named_query.get("", named_query) or list(message.refined_query) or None,
            WorstCase(worst_case.relevant, worst_case.irrelevant) if message.HasField("worst_case") else None,
            message.stand_in or None,
            unpack_parameters(message.parameters),
        )


class SelectInformativeResponse(Questions):
    state: SessionState | None = None

    @classmethod
    def from_message(cls, message: Any) -> Self:
        response = super().from_message(message.questions)
        response.state = SessionState.from_message(message.state)
        return response


class RankResponse(Ranking):
    state: SessionState | None = None

    @classmethod
    def from_message(cls, message: Any) -> Self:
        response = super().from_message(message.ranking)
        response.state = SessionState.from_message(message.state)
        return response


class RerankResponse(Ranking):
    questions: Questions | None = None

    @classmethod
    def from_message(cls, message: Any) -> Self:
        response = super().from_message(message.ranking)
        response.questions = _convert_optional(Questions, message, "questions")
        return response


class SubmitFeedbackResponse(Response):
    state: SessionState
    questions: Questions | None
    ranking: Ranking | None

    @classmethod
    def from_message(cls, message: pb.SubmitFeedbackResponse) -> Self:
        return cls(
            SessionState.from_message(message.state),
            _convert_optional(Questions, message, "questions"),
            _convert_optional(Ranking, message, "ranking"),
        )


class LabelList(Response):
    state: SessionState
    feedback: list[Label]
    next_page_token: str | None

    @classmethod
    def from_message(cls, message: pb.ListFeedbackResponse) -> Self:
        labels = [label for feedback in message.feedback for label in _list_labels(feedback)]
        return cls(SessionState.from_message(message.state), labels, message.next_page_token or None)


class FeedbackEvent(Response):
    id: JsonId
    grade: float | None
    weight: float
    reviewer: str | None
    time: datetime | None
    withdrawn: bool

    @classmethod
    def from_message(cls, message: pb.FeedbackEvent) -> Self:
        return cls(
            encode_id(unpack_id(message.id)),
            message.grade if message.HasField("grade") else None,
            message.weight,
            message.reviewer or None,
            _get_time(message, "time"),
            message.withdrawn,
        )


class FeedbackEventList(Response):
    state: SessionState
    events: list[FeedbackEvent]
    next_page_token: str | None

    @classmethod
    def from_message(cls, message: pb.ListFeedbackEventsResponse) -> Self:
        events = list(map(FeedbackEvent.from_message, message.events))
        return cls(SessionState.from_message(message.state), events, message.next_page_token or None)


class AddCandidatesResponse(Response):
    state: SessionState
    added: int
    first_generated_id: JsonId | None

    @classmethod
    def from_message(cls, message: pb.AddCandidatesResponse) -> Self:
        has_generated_ids = message.HasField("first_generated_id")
        first_id = encode_id(unpack_id(message.first_generated_id)) if has_generated_ids else None
        return cls(SessionState.from_message(message.state), message.added, first_id)


class RemoveCandidatesResponse(Response):
    state: SessionState
    removed_count: int

    @classmethod
    def from_message(cls, message: pb.RemoveCandidatesResponse) -> Self:
        return cls(SessionState.from_message(message.state), message.removed_count)


class LookUpCandidatesResponse(Response):
    state: SessionState
    new_ids: list[JsonId]
    relevant_count: int
    relevant_ids: list[JsonId]

    @classmethod
    def from_message(cls, message: pb.LookUpCandidatesResponse) -> Self:
        state, new_ids = SessionState.from_message(message.state), encode_ids(message.new_ids)
        return cls(state, new_ids, message.relevant_count, encode_ids(message.relevant_ids))


class RecallCheck(Response):
    state: SessionState
    reached: bool
    p_value: float
    recall_lower_bound: float
    relevant_count: int
    sample_size: int
    unresolved_count: int
    note: str | None

    @classmethod
    def from_message(cls, message: pb.CheckRecallResponse) -> Self:
        return cls(
            SessionState.from_message(message.state),
            message.reached,
            message.p_value,
            message.recall_lower_bound,
            message.relevant_count,
            message.sample_size,
            message.unresolved_count,
            message.note or None,
        )


class VectorScores(Response):
    state: SessionState
    scores: list[float]
    probabilities: list[float] | None

    @classmethod
    def from_message(cls, message: pb.ScoreVectorsResponse) -> Self:
        return cls(
            SessionState.from_message(message.state), message.scores[:], message.probabilities[:] or None
        )


class Collection(Response):
    name: str
    item_count: int
    dimensions: int
    named_dimensions: dict[str, int]
    version: int
    create_time: datetime | None
    error_reason: str | None

    @classmethod
    def from_message(cls, message: pb.Collection) -> Self:
        return cls(
            message.name,
            message.item_count,
            message.dimensions,
            dict(message.named_dimensions),
            message.version,
            _get_time(message, "create_time"),
            message.error_reason or None,
        )


class CollectionList(Response):
    collections: list[Collection]
    next_page_token: str | None

    @classmethod
    def from_message(cls, message: pb.ListCollectionsResponse) -> Self:
        return cls(list(map(Collection.from_message, message.collections)), message.next_page_token or None)


class UpsertItemsResponse(Response):
    collection: Collection
    added_count: int

    @classmethod
    def from_message(cls, message: pb.UpsertItemsResponse) -> Self:
        return cls(Collection.from_message(message.collection), message.added_count)


class RemoveItemsResponse(Response):
    collection: Collection
    removed_count: int

    @classmethod
    def from_message(cls, message: pb.RemoveItemsResponse) -> Self:
        return cls(Collection.from_message(message.collection), message.removed_count)


def _get_time(message: Any, field: str) -> datetime | None:
    return getattr(message, field).ToDatetime(UTC) if message.HasField(field) else None


def _convert_optional[R: Response](response_type: type[R], message: Any, field: str) -> R | None:
    return response_type.from_message(getattr(message, field)) if message.HasField(field) else None


def _list_labels(feedback: pb.Feedback) -> list[Label]:
    grades: dict[Id, float | None] = dict.fromkeys(unpack_ids(feedback.relevant), 1.0)
    grades |= dict.fromkeys(unpack_ids(feedback.irrelevant), 0.0)
    grades |= zip(unpack_ids(feedback.graded), feedback.grades, strict=True)
    weights = dict.fromkeys(grades, feedback.weight if feedback.HasField("weight") else 1.0)
    weights |= zip(unpack_ids(feedback.weighted), feedback.weights, strict=True)
    grades |= dict.fromkeys(unpack_ids(feedback.skipped))
    return [Label(id=encode_id(key), grade=grade, weight=weights.get(key)) for key, grade in grades.items()]
