"""`Method`, and the results of calls."""

from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, Literal, Self

from relfeed._conversion import Id, unpack_id, unpack_ids, unpack_parameters
from relfeed._display import render_table
from relfeed._interchange import unwrap_scalar
from relfeed.errors import InvalidArgument
from relfeed.v1 import relfeed_pb2 as pb


@dataclass(frozen=True)
class Method:
    """`Method("claprid", alpha=1e-3)` tunes a preset; `Method(selector="top", ranker="svm")` pairs freely.

    A parameter left as `None` gets a default that suits the data. The comments of relfeed.proto
    explain each one.
    """

    preset: str = "auto"
    selector: str | None = None
    ranker: str | None = None
    kernel: Literal["gaussian", "linear"] | None = None
    kernel_width: float | None = None
    neighbours: int | None = None
    alpha: float | None = None
    beta: float | None = None
    gamma: float | None = None
    shortlist: int | None = None
    svm_c: float | None = None
    beta0: float | None = None
    push: float | None = None
    solver: Literal["newton", "sdp"] | None = None
    goal: Literal["rank", "find"] | None = None
    seed: int | None = None
    standardize: bool | None = None

    def fill_message(self, message: pb.Method) -> None:
        for name in (field.name for field in fields(self)):
            if (value := getattr(self, name)) is not None:
                target = message if name in pb.Method.DESCRIPTOR.fields_by_name else message.parameters
                try:
                    setattr(target, name, unwrap_scalar(value))
                except (TypeError, ValueError) as error:
                    raise InvalidArgument(f"method: {name} can't be {value!r}: {error}") from None

    @classmethod
    def from_message(cls, message: pb.Method) -> Self:
        return cls(message.preset, message.selector, message.ranker, **unpack_parameters(message.parameters))


class _Record:
    """A dataclass that notebooks show as a table of its fields."""

    def _repr_html_(self) -> str:
        values = vars(self)
        return render_table(type(self).__name__, {"field": list(values), "value": list(values.values())})


@dataclass(frozen=True)
class SessionState(_Record):
    version: int  # increases with each write to the session or its collection
    item_count: int
    label_count: int  # judged or skipped
    expire_time: datetime | None  # unless the session is used before; None if it never expires

    @classmethod
    def from_message(cls, message: pb.SessionState) -> Self:
        expire_time = message.expire_time.ToDatetime(UTC) if message.HasField("expire_time") else None
        return cls(message.version, message.item_count, message.label_count, expire_time)


@dataclass(frozen=True)
class SessionInfo(_Record):
    id: str
    state: SessionState
    metric: str
    method: Method
    dimensions: int  # for named vectors, the sum of `named_dimensions`
    collection: str | None
    create_time: datetime
    named_dimensions: dict[str, int]
    error_reason: str | None  # in a listing, why the session is unreadable; only `id` is then valid

    @classmethod
    def from_message(cls, message: pb.Session) -> Self:
        return cls(
            message.id,
            SessionState.from_message(message.state),
            pb.Metric.Name(message.metric).removeprefix("METRIC_").lower(),
            Method.from_message(message.method),
            message.dimensions,
            message.collection or None,
            message.create_time.ToDatetime(UTC),
            dict(message.named_dimensions),
            message.error_reason or None,
        )


@dataclass(frozen=True)
class Design:
    weights: list[float]  # lambda, for each question
    gap: float  # relative duality gap
    support: int  # the number of candidates with a positive weight


@dataclass(frozen=True)
class Questions:
    ids: list[Id]  # most informative first
    exhausted: bool  # no question remains after these
    design: Design | None  # from claprid and covted
    stand_in: str | None  # the fallback model that replaced the chosen one, and why
    parameters: dict[str, Any]  # the values in use

    @classmethod
    def from_message(cls, message: pb.Questions) -> Self:
        design = None
        if message.HasField("design"):
            design = Design(message.design.weights[:], message.design.gap, message.design.support)
        return cls(
            unpack_ids(message.ids),
            message.exhausted,
            design,
            message.stand_in or None,
            unpack_parameters(message.parameters),
        )

    def _repr_html_(self) -> str:
        columns = {"id": self.ids, "weight": self.design.weights if self.design else None}
        return render_table("Questions, most informative first", columns)


@dataclass(frozen=True)
class WorstCase:
    """Estimated lower bounds on the accuracy for each class."""

    relevant: float
    irrelevant: float


@dataclass(frozen=True)
class Ranking:
    ids: list[Id]  # best first
    scores: list[float]
    probabilities: list[float] | None  # of relevance; from the auto ranker
    total: int  # the number of items in the complete ranking
    relevant_left: float | None  # an estimate of the relevant items not judged yet; from the auto ranker
    worst_case: WorstCase | None  # from mpm and bmpm
    stand_in: str | None  # the fallback model that replaced the chosen one, and why
    parameters: dict[str, Any]  # the values in use
    grades: dict[Id, float | None] | None = None  # from the judge of `rerank`, in the order of asking

    @classmethod
    def from_message(cls, message: pb.Ranking) -> Self:
        is_calibrated, worst_case = message.HasField("relevant_left"), None
        if message.HasField("worst_case"):
            worst_case = WorstCase(message.worst_case.relevant, message.worst_case.irrelevant)
        return cls(
            unpack_ids(message.ids),
            message.scores[:],
            message.probabilities[:] or ([] if is_calibrated else None),
            message.total,
            message.relevant_left if is_calibrated else None,
            worst_case,
            message.stand_in or None,
            unpack_parameters(message.parameters),
        )

    def _repr_html_(self) -> str:
        grades = [self.grades.get(item_id) for item_id in self.ids] if self.grades else None
        return render_table(
            f"Ranking of {self.total:,} items, best first",
            {"id": self.ids, "score": self.scores, "probability": self.probabilities, "grade": grades},
        )


@dataclass(frozen=True)
class Step:
    questions: Questions
    ranking: Ranking
    state: SessionState

    def _repr_html_(self) -> str:
        return self.questions._repr_html_() + self.ranking._repr_html_()


@dataclass(frozen=True)
class VectorScores:
    """One value for each row, in row order."""

    scores: list[float]
    probabilities: list[float] | None  # of relevance; from the auto ranker

    def _repr_html_(self) -> str:
        columns = {"row": range(len(self.scores)), "score": self.scores, "probability": self.probabilities}
        return render_table("Scores", columns)


@dataclass(frozen=True)
class RecallCheck(_Record):
    """The result of a recall test. It applies to the session's pool only."""

    reached: bool  # whether `p_value` is below 1 - confidence
    p_value: float  # of the hypothesis that recall is below the target
    recall_lower_bound: float  # the largest target that is reached at this confidence
    relevant_count: int  # the relevant items found
    sample_size: int  # the labels that count as a sample
    unresolved_count: int  # skipped items, and those with a weight below 1; each counts as a miss
    note: str | None  # what prevents or delays a result, other than too few labels
    state: SessionState

    @classmethod
    def from_message(cls, message: pb.CheckRecallResponse) -> Self:
        return cls(
            message.reached,
            message.p_value,
            message.recall_lower_bound,
            message.relevant_count,
            message.sample_size,
            message.unresolved_count,
            message.note or None,
            SessionState.from_message(message.state),
        )


@dataclass(frozen=True)
class FeedbackEvent(_Record):
    """One answer in a session's history."""

    id: Id
    grade: float | None  # None if the item was skipped or its answer withdrawn
    weight: float
    reviewer: str | None
    time: datetime | None  # None for an answer that release 0.1 stored
    withdrawn: bool

    @classmethod
    def from_message(cls, message: pb.FeedbackEvent) -> Self:
        return cls(
            unpack_id(message.id),
            message.grade if message.HasField("grade") else None,
            message.weight,
            message.reviewer or None,
            message.time.ToDatetime(UTC) if message.HasField("time") else None,
            message.withdrawn,
        )
