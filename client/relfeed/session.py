"""A handle on one search."""

import os
from collections.abc import Generator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import numpy as np

from relfeed import _export_file
from relfeed._conversion import FloatArray, Id, SparseMatrix, pack_ids, unpack_ids, unpack_matrix
from relfeed._operations import Operation, make_async_method, make_sync_method
from relfeed._paging import fetch_pages, fetch_remaining_ranking, fetch_token_pages
from relfeed._requests import (
    pack_feedback,
    pack_filter,
    pack_initial_feedback,
    pack_select_options,
    resolve_request_id,
)
from relfeed._streaming import Items
from relfeed._transport import RetryingChannel, RpcCall
from relfeed._validation import (
    MAX_COUNT,
    Grades,
    Ids,
    Weight,
    parse_count,
    parse_ids,
    parse_number,
    parse_text,
)
from relfeed._vectors import Vectors, find_non_finite_row, parse_vectors
from relfeed.errors import InvalidArgument
from relfeed.types import (
    FeedbackEvent,
    Questions,
    Ranking,
    RecallCheck,
    SessionInfo,
    SessionState,
    Step,
    VectorScores,
)
from relfeed.v1 import relfeed_pb2 as pb

_EXPORT_TIMEOUT_SECONDS = 3600


class BaseSession:
    def __init__(self, channel: RetryingChannel, session_id: str) -> None:
        self._channel = channel
        self.id = parse_text(session_id, "session_id")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def _select_informative(
        self,
        count: int = 5,
        *,
        include: Ids | None = None,
        exclude: Ids = (),
        test_ids: Ids | None = None,
        reviewer: str | None = None,
        lease_duration: float | timedelta | None = None,
    ) -> Operation[Questions]:
        """Return the items most worth judging. Without `reviewer`, this changes nothing.

        `include` and `exclude` filter the candidates. A design lowers the variance over `test_ids`, if given.
        Questions are leased to `reviewer` for `lease_duration` seconds, by default 15 minutes.
        """
        request = pb.SelectInformativeRequest(session_id=self.id)
        pack_select_options(request.select, count, reviewer, lease_duration)
        pack_filter(request.select.filter, include, exclude)
        if test_ids is not None:
            pack_ids(parse_ids(test_ids, "test_ids"), request.select.test_ids)
        response = yield RpcCall(self._channel, "SelectInformative", request)
        return Questions.from_message(response.questions)

    def _submit_feedback(
        self,
        relevant: Ids = (),
        irrelevant: Ids = (),
        skipped: Ids = (),
        *,
        graded: Grades | None = None,
        withdrawn: Ids = (),
        weight: Weight | None = None,
        reviewer: str | None = None,
        request_id: str | None = None,
    ) -> Operation[SessionState]:
        """Record answers atomically and durably. A later answer for an id replaces the earlier one.

        `graded` maps ids to grades from 0 to 1, or to None for a skip. `weight`, a number in (0, 1] or
        {id: weight}, marks uncertain evidence, which the model may overrule. A write that is repeated with
        the same `request_id` is applied once.
        """
        request = pb.SubmitFeedbackRequest(session_id=self.id, request_id=resolve_request_id(request_id))
        id_lists = {
            "relevant": relevant,
            "irrelevant": irrelevant,
            "skipped": skipped,
            "withdrawn": withdrawn,
        }
        pack_feedback(request.feedback, id_lists, graded, "graded", weight, reviewer)
        response = yield from self._send_feedback(request)
        return SessionState.from_message(response.state)

    def _rank(
        self,
        limit: int | None = 20,
        *,
        offset: int = 0,
        include_labeled: bool = False,
        include: Ids | None = None,
        exclude: Ids = (),
        min_probability: float | None = None,
    ) -> Operation[Ranking]:
        """Return a page of the candidates, best first; with `limit=None`, all of them.

        Items judged with weight 1 are omitted unless `include_labeled`, which puts the relevant ones first
        and the irrelevant ones last. `min_probability` requires the auto ranker.
        """
        request = pb.RankRequest(session_id=self.id)
        options = request.rank
        options.limit = MAX_COUNT if limit is None else parse_count(limit, "limit")
        options.offset, options.include_labeled = parse_count(offset, "offset"), bool(include_labeled)
        pack_filter(options.filter, include, exclude)
        if min_probability is not None:
            options.min_probability = parse_number(min_probability, "min_probability")
        response = yield RpcCall(self._channel, "Rank", request)
        return (yield from fetch_remaining_ranking(self._channel, self.id, options, response))

    def _step(
        self,
        relevant: Ids = (),
        irrelevant: Ids = (),
        skipped: Ids = (),
        *,
        graded: Grades | None = None,
        withdrawn: Ids = (),
        weight: Weight | None = None,
        reviewer: str | None = None,
        lease_duration: float | timedelta | None = None,
        ask: int = 5,
        top: int = 20,
        include_labeled: bool = False,
        include: Ids | None = None,
        exclude: Ids = (),
        request_id: str | None = None,
    ) -> Operation[Step]:
        """Do `submit_feedback`, `select_informative(ask)` and `rank(top)` in one round trip."""
        request = pb.SubmitFeedbackRequest(session_id=self.id, request_id=resolve_request_id(request_id))
        id_lists = {
            "relevant": relevant,
            "irrelevant": irrelevant,
            "skipped": skipped,
            "withdrawn": withdrawn,
        }
        pack_feedback(request.feedback, id_lists, graded, "graded", weight, reviewer)
        options = request.rank
        options.limit, options.include_labeled = parse_count(top, "top"), bool(include_labeled)
        pack_filter(options.filter, include, exclude)
        if parse_count(ask, "ask"):
            pack_select_options(request.select, ask, reviewer, lease_duration)
            request.select.filter.CopyFrom(options.filter)
        response = yield from self._send_feedback(request)
        ranking = yield from fetch_remaining_ranking(self._channel, self.id, options, response)
        return Step(
            Questions.from_message(response.questions), ranking, SessionState.from_message(response.state)
        )

    def _refined_query(self) -> Operation[Any]:
        """Return a query for your own index, in the session's space and metric.

        It is a 1-D NumPy array, also for sparse vectors, or a dict of them for named vectors.
        """
        request = pb.RankRequest(session_id=self.id, rank=pb.RankOptions(include_refined_query=True))
        response = yield RpcCall(self._channel, "Rank", request)
        return unpack_refined_query(response.ranking)

    def _score_vectors(self, vectors: Vectors) -> Operation[VectorScores]:
        """Score each row of `vectors` by the session's model, without adding it to the pool."""
        items = Items(parse_vectors(vectors, "vectors", allow_1d=True))
        for matrix in items.matrices.values():  # the server would count rows from the start of one batch
            if (row := find_non_finite_row(matrix)) is not None:
                raise InvalidArgument(f"vectors: NaN or infinity in row {row}", "INVALID_VECTOR")
        batches = items.split_rows()

        def get_next_request(pages: list[Any]) -> pb.ScoreVectorsRequest | None:
            if len(pages) == len(batches):
                return None
            request = pb.ScoreVectorsRequest(session_id=self.id)
            items.pack_vectors(batches[len(pages)], request)
            return request

        pages = yield from fetch_pages(self._channel, "ScoreVectors", get_next_request)
        scores = [score for page in pages for score in page.scores]
        probabilities = [probability for page in pages for probability in page.probabilities]
        return VectorScores(scores, probabilities if len(probabilities) == len(scores) else None)

    def _check_recall(self, target: float = 0.95, confidence: float = 0.95) -> Operation[RecallCheck]:
        """Test whether the labels have found the fraction `target` of the pool's relevant items."""
        request = pb.CheckRecallRequest(
            session_id=self.id,
            target=parse_number(target, "target"),
            confidence=parse_number(confidence, "confidence"),
        )
        return RecallCheck.from_message((yield RpcCall(self._channel, "CheckRecall", request)))

    def _add_candidates(
        self,
        vectors: Vectors | None = None,
        ids: Ids | None = None,
        *,
        scores: Any = None,
        examples_only: bool = False,
        feedback: Grades | None = None,
        weight: Weight | None = None,
        request_id: str | None = None,
    ) -> Operation[int]:
        """Add items to the pool, keep all feedback, and return how many items were new.

        On a collection, `ids` alone name more of its items. Items that are `examples_only` can be labeled
        but are never ranked or asked about. `feedback`, with its `weight`, is recorded in the same write.
        """
        request = pb.AddCandidatesRequest(session_id=self.id, request_id=resolve_request_id(request_id))
        pack_initial_feedback(request, feedback, weight)
        items = Items(vectors, ids, scores, examples_only=examples_only)
        response = yield items.create_upload(self._channel, "AddCandidates", request)
        return int(response.added)

    def _remove_candidates(self, ids: Ids, *, request_id: str | None = None) -> Operation[int]:
        """Erase items from the pool, with their labels and history, and return how many existed."""
        request = pb.RemoveCandidatesRequest(session_id=self.id, request_id=resolve_request_id(request_id))
        pack_ids(parse_ids(ids, "ids"), request.ids)
        response = yield RpcCall(self._channel, "RemoveCandidates", request)
        return int(response.removed_count)

    def _feedback(self) -> Operation[dict[Id, float | None]]:
        """Return the grade of each judged id, and None for each skipped one, oldest first."""
        request = pb.ListFeedbackRequest(session_id=self.id)
        grades: dict[Id, float | None] = {}
        for page in (yield from fetch_token_pages(self._channel, "ListFeedback", request)):
            for feedback in page.feedback:
                grades |= dict.fromkeys(unpack_ids(feedback.relevant), 1.0)
                grades |= dict.fromkeys(unpack_ids(feedback.irrelevant), 0.0)
                grades |= zip(unpack_ids(feedback.graded), feedback.grades, strict=True)
                grades |= dict.fromkeys(unpack_ids(feedback.skipped))
        return grades

    def _list_feedback_events(self) -> Operation[list[FeedbackEvent]]:
        """Return every answer that changed a label or came from another reviewer, oldest first."""
        return self._fetch_events(disagreements_only=False)

    def _list_disagreements(self) -> Operation[dict[Id, list[FeedbackEvent]]]:
        """Return each reviewer's latest grade, for every id where those lie on both sides of 0.5."""
        disagreements: dict[Id, list[FeedbackEvent]] = {}
        for event in (yield from self._fetch_events(disagreements_only=True)):
            disagreements.setdefault(event.id, []).append(event)
        return disagreements

    def _info(self) -> Operation[SessionInfo]:
        """Return the session's settings, size and expiry time."""
        response = yield RpcCall(self._channel, "GetSession", pb.GetSessionRequest(session_id=self.id))
        return SessionInfo.from_message(response.session)

    def _export(self, path: str | os.PathLike[str]) -> Operation[None]:
        """Save the session to a file that `import_session` opens on any server."""
        request = pb.ExportSessionRequest(session_id=self.id)
        with _export_file.open_writer(Path(path)) as write_response:
            yield RpcCall(
                self._channel,
                "ExportSession",
                request,
                handle_response=write_response,
                extra_timeout=_EXPORT_TIMEOUT_SECONDS,
            )

    def _delete(self) -> Operation[None]:
        """Delete the session with its vectors and feedback."""
        yield RpcCall(self._channel, "DeleteSession", pb.DeleteSessionRequest(session_id=self.id))

    def _send_feedback(self, request: pb.SubmitFeedbackRequest) -> Operation[Any]:
        """Return the response to `request`. A `Search` overrides this to expand its pool."""
        return (yield RpcCall(self._channel, "SubmitFeedback", request))

    def _fetch_events(self, disagreements_only: bool) -> Operation[list[FeedbackEvent]]:
        request = pb.ListFeedbackEventsRequest(session_id=self.id, disagreements_only=disagreements_only)
        pages = yield from fetch_token_pages(self._channel, "ListFeedbackEvents", request)
        return [FeedbackEvent.from_message(event) for page in pages for event in page.events]


def unpack_refined_query(ranking: pb.Ranking) -> FloatArray | dict[str, FloatArray]:
    vectors = {}
    for name, message in sorted(ranking.named_refined_query.items()):
        matrix = unpack_matrix(message, "named_refined_query")
        vectors[name] = (matrix.to_dense() if isinstance(matrix, SparseMatrix) else matrix.astype(float))[0]
    return vectors.get("", vectors) if vectors else np.array(ranking.refined_query[:])


class Session(BaseSession):
    """Safe to share between threads."""

    select_informative = make_sync_method(BaseSession._select_informative)
    submit_feedback = make_sync_method(BaseSession._submit_feedback)
    rank = make_sync_method(BaseSession._rank)
    step = make_sync_method(BaseSession._step)
    refined_query = make_sync_method(BaseSession._refined_query)
    score_vectors = make_sync_method(BaseSession._score_vectors)
    check_recall = make_sync_method(BaseSession._check_recall)
    add_candidates = make_sync_method(BaseSession._add_candidates)
    remove_candidates = make_sync_method(BaseSession._remove_candidates)
    feedback = make_sync_method(BaseSession._feedback)
    list_feedback_events = make_sync_method(BaseSession._list_feedback_events)
    list_disagreements = make_sync_method(BaseSession._list_disagreements)
    info = make_sync_method(BaseSession._info)
    export = make_sync_method(BaseSession._export)
    delete = make_sync_method(BaseSession._delete)


class AsyncSession(BaseSession):
    """The same methods as `Session`, to be awaited."""

    select_informative = make_async_method(BaseSession._select_informative)
    submit_feedback = make_async_method(BaseSession._submit_feedback)
    rank = make_async_method(BaseSession._rank)
    step = make_async_method(BaseSession._step)
    refined_query = make_async_method(BaseSession._refined_query)
    score_vectors = make_async_method(BaseSession._score_vectors)
    check_recall = make_async_method(BaseSession._check_recall)
    add_candidates = make_async_method(BaseSession._add_candidates)
    remove_candidates = make_async_method(BaseSession._remove_candidates)
    feedback = make_async_method(BaseSession._feedback)
    list_feedback_events = make_async_method(BaseSession._list_feedback_events)
    list_disagreements = make_async_method(BaseSession._list_disagreements)
    info = make_async_method(BaseSession._info)
    export = make_async_method(BaseSession._export)
    delete = make_async_method(BaseSession._delete)

    def __await__(self) -> Generator[Any, None, Self]:
        """`await client.session(id)` also checks that the session exists."""
        yield from self.info().__await__()
        return self
