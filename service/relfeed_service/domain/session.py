"""A session's state: the fold of its log. States are immutable, so a write plans without side effects."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relfeed_service.domain.candidates import Pool, PoolChange
from relfeed_service.domain.collection import Collection
from relfeed_service.domain.feedback import FeedbackHistory, FeedbackRound
from relfeed_service.domain.items import NO_ROWS
from relfeed_service.domain.questions import DRAW_DTYPE, OpenQuestions, QuestionBatch
from relfeed_service.domain.requests import RequestLog, prune_requests
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import IndexArray, NamedVectors
from relfeed_service.methods.labels import Labels


@dataclass(frozen=True, eq=False)
class SessionOpening:
    settings: SessionSettings
    created_at: float
    collection_id: str = ""
    follows_collection: bool = False


@dataclass(frozen=True, eq=False)
class SessionChange:
    """One log entry. The first entry of a log has `opening`, and holds the whole state."""

    requests: RequestLog = field(default_factory=dict)
    opening: SessionOpening | None = None
    pool: PoolChange | None = None
    query_serials: IndexArray | None = None
    history: FeedbackHistory | None = None
    questions: OpenQuestions | None = None


@dataclass(frozen=True)
class SessionStatus:
    version: int  # grows with each write to the session or its collection
    item_count: int
    label_count: int
    expires_at: float | None


@dataclass(frozen=True, eq=False)
class SessionSummary:
    id: str
    opening: SessionOpening
    fields: tuple[VectorField, ...]
    status: SessionStatus


@dataclass(frozen=True, eq=False)
class Session:
    id: str
    opening: SessionOpening
    pool: Pool
    query_serials: IndexArray = field(default_factory=NO_ROWS.view)  # items whose vectors join the query
    history: FeedbackHistory = field(default_factory=FeedbackHistory)
    questions: OpenQuestions = field(default_factory=OpenQuestions)
    requests: RequestLog = field(default_factory=dict)

    @classmethod
    def from_opening(cls, session_id: str, opening: SessionOpening, collection: Collection | None) -> Session:
        return cls(session_id, opening, Pool(collection, opening.follows_collection))

    @property
    def settings(self) -> SessionSettings:
        return self.opening.settings

    @property
    def items_fingerprint(self) -> str:
        """Equal for two states of the session only if they have the same items in the same rows."""
        return f"{self.pool.revision}/{self.pool.collection.version if self.pool.collection else 0}"

    @property
    def has_feedback(self) -> bool:
        return self.history.round_count > 0

    @property
    def query_rows(self) -> IndexArray:
        rows = self.pool.items.find_serial_rows(self.query_serials)
        return rows[rows >= 0]

    @property
    def hidden_rows(self) -> IndexArray:
        """The items that are never ranked or asked about."""
        return np.concatenate([self.pool.example_rows, self.query_rows])

    def take_query_item_vectors(self) -> NamedVectors:
        return self.pool.items.corpus.take_rows(rows) if len(rows := self.query_rows) else {}

    def build_labels(self) -> tuple[Labels, IndexArray]:
        """Return the graded items as rows of the pool, and the rows of the skipped ones."""
        labels = self.history.labels
        rows, grades = self.pool.items.find_serial_rows(labels["serial"]), labels["grade"]
        order = rows.argsort(kind="stable")
        order = order[grades[order] >= 0]
        return Labels(rows[order], grades[order], labels["weight"][order]), rows[grades < 0]

    def apply_change(self, change: SessionChange) -> Session:
        session = self
        if change.pool and len(change.pool.removed_serials):
            session = self._drop_items(change.pool.removed_serials)
        return Session(
            self.id,
            self.opening,
            self.pool.apply_change(change.pool) if change.pool else self.pool,
            session.query_serials if change.query_serials is None else change.query_serials,
            session.history.append_events(change.history) if change.history else session.history,
            session.questions.apply_change(change.questions) if change.questions else session.questions,
            {**self.requests, **change.requests},
        )

    def follow_collection(self, collection: Collection) -> Session:
        """Return the session on this state of its collection, without the labels of removed items."""
        session = self
        if self.pool.collection is None or self.pool.collection.version != collection.version:
            session = replace(self, pool=replace(self.pool, collection=collection))
        if not len(collection.table.removed_id_checksums):
            return session
        serials = self.history.events["serial"]
        return session._drop_items(serials[session.pool.items.find_serial_rows(serials) < 0])

    def to_snapshot(self) -> SessionChange:
        """Return the change that turns an empty session into this one."""
        requests, pool = prune_requests(self.requests), self.pool.to_snapshot()
        return SessionChange(requests, self.opening, pool, self.query_serials, self.history, self.questions)

    def plan_feedback(
        self, rounds: Sequence[FeedbackRound], now: float, unleased_batch: QuestionBatch | None = None
    ) -> SessionChange:
        """Return the change that records `rounds`. They may answer `unleased_batch`, or leased questions."""
        if not rounds:
            return SessionChange()
        items = self.pool.items
        ids = list({item_id: None for feedback in rounds for item_id in feedback.answers})
        serials = dict(zip(ids, items.serials[items.require_rows(ids, "feedback")].tolist(), strict=True))
        history, questions = self.history.plan_events(rounds, serials, now), None
        if imported_draws := [
            (serials[item_id], self.pool.epoch, round_index)
            for round_index, feedback in enumerate(rounds, self.history.round_count)
            for item_id in feedback.question_ids
            if item_id in serials
        ]:
            questions = OpenQuestions(draws=np.array(imported_draws, DRAW_DTYPE))
        elif unleased_batch or self.questions.batches:
            questions = self.questions.plan_draws(unleased_batch, self.history.append_events(history), items)
        return SessionChange(history=history, questions=questions)

    def _drop_items(self, serials: IndexArray) -> Session:
        if not len(serials):
            return self
        draws = self.questions.draws
        return replace(
            self,
            query_serials=self.query_serials[~np.isin(self.query_serials, serials)],
            history=self.history.keep_events(~np.isin(self.history.events["serial"], serials)),
            questions=replace(self.questions, draws=draws[~np.isin(draws["serial"], serials)]),
        )
