"""The rounds of a search: record answers, pick questions, and rank."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from relfeed_service.domain.errors import ServiceError, make_field_error
from relfeed_service.domain.feedback import FeedbackRound
from relfeed_service.domain.items import take_rows
from relfeed_service.domain.questions import QuestionBatch
from relfeed_service.domain.requests import RequestRecord
from relfeed_service.domain.session import Session, SessionChange, SessionStatus
from relfeed_service.methods.arrays import FloatArray, NamedVectors
from relfeed_service.methods.parameters import MethodError
from relfeed_service.services.context import TenantContext
from relfeed_service.services.ingestion import Upload
from relfeed_service.services.opening import OpeningRequest, plan_first_change, plan_opening
from relfeed_service.services.queries import (
    Questions,
    Ranking,
    RankOptions,
    SelectOptions,
    SessionModel,
    check_options,
)
from relfeed_service.services.session_cache import CachedSession, SessionCache
from relfeed_service.services.writes import PlannedWrite, WriteRequest, commit_write, compute_checksum
from relfeed_service.storage import format1
from relfeed_service.storage.segments import build_segment
from relfeed_service.storage.session_repository import get_session_status
from relfeed_service.storage.spool import VectorSpool


class RoundResult(NamedTuple):
    status: SessionStatus
    questions: Questions | None
    ranking: Ranking | None


class RoundService:
    def __init__(self, context: TenantContext, cache: SessionCache) -> None:
        self._context = context
        self._repository = context.sessions
        self._cache = cache
        self._limits = context.limits

    def run_round(
        self,
        session_id: str,
        request_id: str = "",
        feedback: FeedbackRound | None = None,
        select: SelectOptions | None = None,
        rank: RankOptions | None = None,
    ) -> RoundResult:
        """Validate, append the feedback, fit, then select and rank. Each part is optional."""
        with self._cache.open_session(session_id, allow_stale=feedback is not None) as cached:
            if feedback:
                self._record_feedback(cached, request_id, feedback, select, rank)
            else:
                check_options(cached.session, select, rank, self._limits)
            try:
                questions = self._select_questions(cached, select) if select else None
                ranking = self._cache.load_model(cached).rank_items(cached.session, rank) if rank else None
            except (MethodError, ServiceError) as error:
                if feedback:
                    error.args = (f"the feedback was recorded, but {error}",)
                raise
            return RoundResult(get_session_status(cached.stored), questions, ranking)

    def score_vectors(
        self, session_id: str, vectors: NamedVectors
    ) -> tuple[SessionStatus, FloatArray, FloatArray | None]:
        with self._cache.open_session(session_id) as cached:
            scores = self._cache.load_model(cached).score_vectors(cached.session, vectors, self._limits)
            return get_session_status(cached.stored), *scores

    def rerank_items(
        self,
        opening: OpeningRequest,
        upload: Upload,
        rounds: Sequence[FeedbackRound],
        select: SelectOptions | None,
        rank: RankOptions,
    ) -> tuple[Questions | None, Ranking]:
        """Run one round on a session that exists only in memory."""
        if select and select.reviewer:
            raise make_field_error("reviewer: a lease needs a session, and Rerank stores nothing")
        plan = plan_opening(self._context, "", opening, upload)
        new_items, spool = plan.addition.new_items, upload.spool
        if len(new_items.rows) < spool.row_count:  # the collection has the others
            spool = VectorSpool(None)
            spool.append_vectors(take_rows(upload.spool.get_vectors(), new_items.rows))
        segment = build_segment("", new_items.id_index, new_items.serials, spool)
        table = plan.empty_session.pool.table.to_snapshot().add_segment(segment)
        session = plan.empty_session.apply_change(plan_first_change(plan, table, opening, rounds))
        self._limits.check_label_count(len(session.history.labels))
        check_options(session, select, rank, self._limits)
        model = SessionModel(session, None)
        questions = model.select_questions(session, select, time.time()) if select else None
        return questions, model.rank_items(session, rank)

    def _record_feedback(
        self,
        cached: CachedSession,
        request_id: str,
        feedback: FeedbackRound,
        select: SelectOptions | None,
        rank: RankOptions | None,
    ) -> None:
        request = WriteRequest(
            request_id,
            compute_checksum("feedback", rounds=[feedback]),
            lambda: format1.compute_request_checksum((), [feedback]),
        )

        def plan_write(session: Session) -> PlannedWrite[SessionChange]:
            check_options(session, select, rank, self._limits)
            batch = (
                self._find_answered_batch(cached, session, feedback)
                if session.settings.asks_top_items
                else None
            )
            change = session.plan_feedback([feedback], time.time(), batch)
            is_no_op = not (change.history and len(change.history.events))
            return PlannedWrite(change, RequestRecord(request.checksum, is_no_op))

        cached.stored, _ = commit_write(self._repository, cached.stored, request, plan_write)
        cached.unleased_batch = None

    def _find_answered_batch(
        self, cached: CachedSession, session: Session, feedback: FeedbackRound
    ) -> QuestionBatch | None:
        """Return the unleased questions that `feedback` may answer, unless the log has them already.

        Asking stores nothing. So they are the ones that this worker last gave out or, if another worker
        asked, the ones that the session asks now.
        """
        items = session.pool.items
        serials = items.serials[items.require_rows(list(feedback.answers), "feedback")]
        new_serials = set(serials[~session.history.has_labels(serials)].tolist())
        if cached.unleased_batch and not new_serials.isdisjoint(cached.unleased_batch.serials.tolist()):
            return cached.unleased_batch
        if not new_serials.difference(
            *(batch.serials.tolist() for batch in session.questions.batches.values())
        ):
            return None
        options = SelectOptions(min(len(new_serials), self._limits.max_questions))
        # After an error the answers are still recorded, though not as draws.
        with suppress(MethodError, ServiceError):
            model = self._cache.get_model(cached, session)
            return model.select_questions(session, options, time.time()).batch
        return None

    def _select_questions(self, cached: CachedSession, options: SelectOptions) -> Questions:
        questions = self._cache.load_model(cached).select_questions(cached.session, options, time.time())
        if not options.reviewer:
            if questions.batch.epoch is not None:
                cached.unleased_batch = questions.batch
            return questions
        selected_from = cached.session

        def plan_lease(session: Session) -> PlannedWrite[SessionChange]:
            nonlocal questions
            if session is not selected_from:  # another worker wrote, and may have leased these questions
                questions = self._cache.get_model(cached, session).select_questions(
                    session, options, time.time()
                )
            change = session.questions.plan_lease(options.reviewer, questions.batch, time.time())
            return PlannedWrite(SessionChange(questions=change), RequestRecord(0))

        cached.stored, _ = commit_write(self._repository, cached.stored, WriteRequest("", 0), plan_lease)
        return questions
