"""The schemas of JSON requests. Each attribute is a public JSON key.

They fill their messages through the SDK's builders, so every transport sends the same messages.
"""

import re
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

import msgspec

import relfeed
from relfeed._conversion import Id, pack_ids
from relfeed._requests import (
    pack_feedback,
    pack_filter,
    pack_select_options,
    pack_settings,
    resolve_create_request_id,
    resolve_request_id,
)
from relfeed._streaming import Items
from relfeed._validation import MAX_COUNT, parse_duration
from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.rpc.http.values import (
    JsonId,
    JsonObject,
    JsonQuery,
    JsonVectors,
    Uint32,
    decode_id,
    decode_ids,
    decode_vectors,
)

_INTEGER_KEY = re.compile(r"0|-?[1-9][0-9]{0,3999}")

if TYPE_CHECKING:
    Method = JsonObject
else:  # the SDK's dataclass itself would ignore a misspelled parameter
    Method = msgspec.defstruct(
        "Method",
        [(field.name, field.type, field.default) for field in fields(relfeed.Method)],
        bases=(JsonObject,),
        omit_defaults=True,
        namespace={"__doc__": "A preset, or a selector and a ranker, with parameters. See relfeed.proto."},
    )


class Label(JsonObject):
    """A grade from 0 to 1, or null for a skip. A weight below 1 marks uncertain evidence."""

    id: JsonId
    grade: float | None
    weight: float | None = None


type Labels = dict[str, float | None] | list[Label]
type Weight = float | dict[str, float]


class Request(JsonObject):
    def fill_message(self, message: Any) -> None:
        """Set the fields of the RPC's request, except those in the path."""


class Page(Request, kw_only=True):
    page_token: str = ""

    def fill_message(self, message: Any) -> None:
        message.page_token = self.page_token


class SizedPage(Page, kw_only=True):
    page_size: Uint32 = 100

    def fill_message(self, message: pb.ListSessionsRequest | pb.ListCollectionsRequest) -> None:
        super().fill_message(message)
        message.page_size = self.page_size


class EventPage(Page, kw_only=True):
    disagreements_only: bool = False

    def fill_message(self, message: pb.ListFeedbackEventsRequest) -> None:
        super().fill_message(message)
        message.disagreements_only = self.disagreements_only


class SelectOptions(JsonObject):
    count: Uint32 = 5
    include: list[JsonId] | None = None
    exclude: list[JsonId] | None = None
    test_ids: list[JsonId] | None = None
    reviewer: str | None = None
    lease_duration: float | None = None

    def fill_options(self, options: pb.SelectOptions) -> None:
        pack_select_options(options, self.count, self.reviewer, self.lease_duration)
        pack_filter(options.filter, decode_ids(self.include), decode_ids(self.exclude))
        if self.test_ids is not None:
            pack_ids(decode_ids(self.test_ids), options.test_ids)


class SelectInformativeRequest(SelectOptions, Request):
    def fill_message(self, message: pb.SelectInformativeRequest) -> None:
        self.fill_options(message.select)


class RankOptions(JsonObject):
    """A `limit` of null means all items."""

    limit: Uint32 | None = 20
    offset: Uint32 = 0
    include_labeled: bool = False
    include: list[JsonId] | None = None
    exclude: list[JsonId] | None = None
    min_probability: float | None = None
    include_refined_query: bool = False

    def fill_options(self, options: pb.RankOptions) -> None:
        options.limit, options.offset = MAX_COUNT if self.limit is None else self.limit, self.offset
        options.include_labeled = self.include_labeled
        options.include_refined_query = self.include_refined_query
        pack_filter(options.filter, decode_ids(self.include), decode_ids(self.exclude))
        if self.min_probability is not None:
            options.min_probability = self.min_probability


class RankRequest(RankOptions, Request):
    def fill_message(self, message: pb.RankRequest) -> None:
        self.fill_options(message.rank)


class SubmitFeedbackRequest(Request, kw_only=True):
    relevant: list[JsonId] | None = None
    irrelevant: list[JsonId] | None = None
    skipped: list[JsonId] | None = None
    withdrawn: list[JsonId] | None = None
    graded: Labels | None = None
    weight: Weight | None = None
    reviewer: str | None = None
    select: SelectOptions | None = None
    rank: RankOptions | None = None
    request_id: str | None = None

    def fill_message(self, message: pb.SubmitFeedbackRequest) -> None:
        message.request_id = resolve_request_id(self.request_id)
        id_lists = {
            "relevant": decode_ids(self.relevant),
            "irrelevant": decode_ids(self.irrelevant),
            "skipped": decode_ids(self.skipped),
            "withdrawn": decode_ids(self.withdrawn),
        }
        listed_ids = {item_id for ids in id_lists.values() for item_id in ids or ()}
        _pack_labels(message.feedback, id_lists, self.graded, "graded", self.weight, listed_ids)
        message.feedback.reviewer = self.reviewer or ""
        if self.select:
            self.select.fill_options(message.select)
        if self.rank:
            self.rank.fill_options(message.rank)


class _Candidates(Request, kw_only=True):
    vectors: JsonVectors | None = None
    ids: list[JsonId] | None = None
    scores: list[float] | None = None
    feedback: Labels | None = None
    weight: Weight | None = None

    def fill_candidates(self, message: pb.Items) -> None:
        items = Items(decode_vectors(self.vectors, "vectors"), decode_ids(self.ids), self.scores)
        items.pack_items(slice(0, items.count), message)

    def fill_feedback(self, message: pb.Feedback, default_ids: range = range(0)) -> None:
        item_ids = default_ids if self.ids is None else set(decode_ids(self.ids))
        _pack_labels(message, {}, self.feedback, "feedback", self.weight, item_ids)


class _Search(_Candidates, kw_only=True):
    collection: str | None = None
    query: JsonQuery | None = None
    negative_query: JsonQuery | None = None
    query_ids: list[JsonId] | None = None
    metric: Literal["cosine", "euclidean", "dot"] = "cosine"
    method: str | Method = "auto"

    def fill_search(self, message: pb.CreateSessionRequest | pb.RerankRequest, feedback: pb.Feedback) -> None:
        if self.vectors is None and not self.collection:
            raise InvalidArgument("give `vectors`, or the name of a `collection`")
        self.fill_candidates(message.candidates)
        # Without `ids`, the service numbers the vectors from 0.
        self.fill_feedback(feedback, range(0 if self.vectors is None else MAX_COUNT))
        message.settings.collection = self.collection or ""
        method = self.method
        pack_settings(
            message.settings,
            query=decode_vectors(self.query, "query"),
            negative_query=decode_vectors(self.negative_query, "negative_query"),
            query_ids=decode_ids(self.query_ids),
            metric=self.metric,
            method=method if isinstance(method, str) else relfeed.Method(**msgspec.structs.asdict(method)),
            column_count=None,
        )


class CreateSessionRequest(_Search, kw_only=True):
    idle_timeout: float | None = None
    request_id: str | None = None

    def fill_message(self, message: pb.CreateSessionRequest) -> None:
        message.request_id = resolve_create_request_id(self.request_id)
        self.fill_search(message, message.feedback.add())
        if self.idle_timeout is not None:
            message.settings.idle_timeout.FromTimedelta(parse_duration(self.idle_timeout, "idle_timeout"))


class RerankRequest(_Search, kw_only=True):
    limit: Uint32 | None = None
    include_labeled: bool = True
    include_refined_query: bool = False
    select: SelectOptions | None = None

    def fill_message(self, message: pb.RerankRequest) -> None:
        self.fill_search(message, message.feedback)
        RankOptions(
            limit=self.limit,
            include_labeled=self.include_labeled,
            include_refined_query=self.include_refined_query,
        ).fill_options(message.rank)
        if self.select:
            self.select.fill_options(message.select)


class AddCandidatesRequest(_Candidates, kw_only=True):
    examples_only: bool = False
    request_id: str | None = None

    def fill_message(self, message: pb.AddCandidatesRequest) -> None:
        message.request_id = resolve_request_id(self.request_id)
        self.fill_candidates(message.candidates)
        message.candidates.examples_only = self.examples_only
        self.fill_feedback(message.feedback.add())


class ImportOptions(Request, kw_only=True):
    request_id: str | None = None

    def fill_message(self, message: pb.CreateSessionRequest) -> None:
        message.request_id = resolve_create_request_id(self.request_id)


class RemoveRequest(Request, kw_only=True):
    ids: list[JsonId]
    request_id: str | None = None

    def fill_message(self, message: pb.RemoveCandidatesRequest | pb.RemoveItemsRequest) -> None:
        message.request_id = resolve_request_id(self.request_id)
        pack_ids(decode_ids(self.ids), message.ids)


class LookUpCandidatesRequest(Request, kw_only=True):
    ids: list[JsonId] | None = None
    relevant_limit: Uint32 = 0

    def fill_message(self, message: pb.LookUpCandidatesRequest) -> None:
        pack_ids(decode_ids(self.ids or ()), message.ids)
        message.relevant_limit = self.relevant_limit


class CheckRecallRequest(Request, kw_only=True):
    target: float = 0.95
    confidence: float = 0.95

    def fill_message(self, message: pb.CheckRecallRequest) -> None:
        message.target, message.confidence = self.target, self.confidence


class ScoreVectorsRequest(Request, kw_only=True):
    vectors: JsonVectors

    def fill_message(self, message: pb.ScoreVectorsRequest) -> None:
        items = Items(decode_vectors(self.vectors, "vectors"))
        items.pack_vectors(slice(0, items.count), message)


class UpsertItemsRequest(Request, kw_only=True):
    vectors: JsonVectors
    ids: list[JsonId] | None = None
    request_id: str | None = None

    def fill_message(self, message: pb.UpsertItemsRequest | pb.CreateCollectionRequest) -> None:
        message.request_id = resolve_request_id(self.request_id)
        items = Items(decode_vectors(self.vectors, "vectors"), decode_ids(self.ids))
        items.pack_items(slice(0, items.count), message.items)


class CreateCollectionRequest(UpsertItemsRequest, kw_only=True):
    name: str

    def fill_message(self, message: pb.UpsertItemsRequest | pb.CreateCollectionRequest) -> None:
        super().fill_message(message)
        message.name = self.name


def _pack_labels(
    message: pb.Feedback,
    id_lists: dict[str, list[Id] | None],
    labels: Labels | None,
    field: str,
    weight: Weight | None,
    request_ids: set[Id] | range,
) -> None:
    """Fill `message`. JSON keys are strings: the key "7" means the id 7 only if `request_ids` has that."""

    def resolve_key(key: str) -> Id:
        is_integer = _INTEGER_KEY.fullmatch(key) and int(key) in request_ids
        return int(key) if is_integer and (isinstance(request_ids, range) or key not in request_ids) else key

    weights = {resolve_key(key): value for key, value in weight.items()} if isinstance(weight, dict) else {}
    grades: dict[Id, float | None] = {}
    if isinstance(labels, dict):
        grades = {resolve_key(key): grade for key, grade in labels.items()}
    else:
        for label in labels or ():
            if grades.setdefault(item_id := decode_id(label.id), label.grade) != label.grade:
                raise InvalidArgument(f"{field} has two grades for the id {item_id!r:.80}", "REPEATED_ID")
            if label.weight is not None:
                weights[item_id] = label.weight
    pack_feedback(message, id_lists, grades, field, weights or None)
    if isinstance(weight, float):
        message.weight = weight
