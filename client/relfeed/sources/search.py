"""A session whose pool follows the feedback through a search engine."""

import math
from datetime import timedelta
from typing import Any

import numpy as np

from relfeed._conversion import Id, pack_ids, unpack_ids
from relfeed._operations import Operation, is_async_callable, make_async_method, make_sync_method
from relfeed._requests import parse_query_id
from relfeed._transport import RpcCall
from relfeed._validation import parse_count
from relfeed._vectors import parse_dense_matrix
from relfeed.client import BaseClient
from relfeed.errors import InvalidArgument, NotFound
from relfeed.session import AsyncSession, BaseSession, Session, unpack_refined_query
from relfeed.sources import pool_expansion
from relfeed.sources.protocol import AsyncSource, Hits, Source
from relfeed.sources.source_adapter import SourceAdapter
from relfeed.types import Method, Ranking
from relfeed.v1 import relfeed_pb2 as pb

_DEFAULT_INITIAL_POOL_SIZE = 300
_DEFAULT_MAX_POOL_SIZE = 3000


class BaseSearch(BaseSession):
    """Holds no state of the search, so any number of processes can share one."""

    def __init__(
        self,
        session: BaseSession,
        source: Source | AsyncSource,
        *,
        filter: Any,
        hits: int = _DEFAULT_INITIAL_POOL_SIZE,
        max_pool: int = _DEFAULT_MAX_POOL_SIZE,
    ) -> None:
        """Resume a search. The server doesn't store the `filter`, so pass it again, or None."""
        _validate_arguments(type(self), type(session), source, hits, max_pool)
        super().__init__(session._channel, session.id)
        self._source = SourceAdapter(source, filter, "All feedback is recorded, but the pool did not grow")
        self._initial_pool_size, self._max_pool_size = int(hits), int(max_pool)

    def _send_feedback(self, request: pb.SubmitFeedbackRequest) -> Operation[Any]:
        """Record the feedback before calling the engine. If the pool then grows, refresh the response."""
        response = yield from super()._send_feedback(request)
        if not (yield from self._grow()):
            return response
        if request.HasField("select"):
            select_request = pb.SelectInformativeRequest(session_id=self.id, select=request.select)
            select_response = yield RpcCall(self._channel, "SelectInformative", select_request)
            response.questions.CopyFrom(select_response.questions)
        rank_response = yield RpcCall(
            self._channel, "Rank", pb.RankRequest(session_id=self.id, rank=request.rank)
        )
        response.state.CopyFrom(rank_response.state)
        response.ranking.CopyFrom(rank_response.ranking)
        return response

    def _grow(self) -> Operation[int]:
        """Add neighbors of the refined query and of the relevant items, and return how many.

        Feedback does this automatically. Call it after the engine has failed.
        """
        request = pb.RankRequest(session_id=self.id, rank=pb.RankOptions(include_refined_query=True))
        summary = yield RpcCall(self._channel, "Rank", request)
        # Both are upper bounds: the ranking includes skipped items, and the item count includes examples.
        unjudged_count = min(summary.ranking.total, summary.state.item_count - summary.state.label_count)
        if not pool_expansion.has_capacity(unjudged_count, self._max_pool_size):
            return 0
        hit_lists = yield from self._find_neighbors(summary)
        lookup = yield self._create_lookup_call(pool_expansion.interleave_unique(hit_lists), 0)
        missing_ids = unpack_ids(lookup.new_ids)
        if not pool_expansion.should_expand(hit_lists, set(missing_ids), unjudged_count):
            return 0
        vectors = yield from self._source.fetch_vectors(missing_ids[: self._max_pool_size - unjudged_count])
        return (yield from self._add_candidates(list(vectors.values()), list(vectors))) if vectors else 0

    def _find_neighbors(self, summary: pb.RankResponse) -> Operation[list[list[Id]]]:
        """Return the engine's hits for the refined query, and for each of the latest relevant items."""
        lookup = yield self._create_lookup_call([], pool_expansion.ANCHOR_COUNT)
        query_depth, anchor_depth = pool_expansion.compute_search_depths(
            self._initial_pool_size,
            self._max_pool_size,
            lookup.relevant_count,
            Ranking.from_message(summary.ranking).relevant_left,
        )
        queries = np.array([unpack_refined_query(summary.ranking)])
        hit_lists = yield from self._source.find_nearest(queries, summary.state.label_count + query_depth)
        if anchors := (yield from self._source.fetch_vectors(unpack_ids(lookup.relevant_ids))):
            queries = parse_dense_matrix(list(anchors.values()), "the source's vectors")
            hit_lists += yield from self._source.find_nearest(queries, anchor_depth)
        return hit_lists

    def _create_lookup_call(self, ids: list[Id], relevant_limit: int) -> RpcCall:
        request = pb.LookUpCandidatesRequest(session_id=self.id, relevant_limit=relevant_limit)
        pack_ids(ids, request.ids)
        return RpcCall(self._channel, "LookUpCandidates", request)


def _open(
    search_type: type[Any],
    client: BaseClient[Any, Any],
    source: Source | AsyncSource,
    query: Any,
    *,
    filter: Any = None,
    hits: int = _DEFAULT_INITIAL_POOL_SIZE,
    max_pool: int = _DEFAULT_MAX_POOL_SIZE,
    negative_query: Any = None,
    method: str | Method = "auto",
    idle_timeout: float | timedelta | None = None,
    request_id: str | None = None,
) -> Operation[Any]:
    """Open a session on the engine's top `hits` for `query`: one vector, several, or an item's id.

    `filter` goes to the engine with every search. The pool stops growing at `max_pool` unjudged items.
    """
    _validate_arguments(search_type, client._session_type, source, hits, max_pool)
    adapter = SourceAdapter(source, filter, "No session was opened")
    metric = yield from adapter.get_metric()
    examples: dict[Id, Any] = {}
    if (query_id := parse_query_id(query)) is not None:
        if not (examples := (yield from adapter.fetch_vectors([query_id]))):
            raise InvalidArgument(f"query: the source has no item {query_id!r}", "UNKNOWN_ID")
        query = adapter.normalize_id(query_id)
        examples = {query: examples[query_id]}
    queries = parse_dense_matrix(list(examples.values()) or query, "query", allow_1d=True)
    has_zero_cosine_query = metric == "cosine" and not queries.any(axis=1).all()
    if not queries.size or not np.isfinite(queries).all() or has_zero_cosine_query:
        raise InvalidArgument("query must be finite numbers, and under cosine not all zero", "INVALID_VECTOR")

    hit_lists = yield from adapter.find_nearest(queries, int(hits) + len(examples))
    hit_ids = [item_id for item_id in pool_expansion.interleave_unique(hit_lists) if item_id not in examples]
    if not (vectors := (yield from adapter.fetch_vectors(hit_ids[:hits]))):
        raise NotFound("the source found nothing: it is empty, or no item passes the filter", "NO_HITS")
    vectors |= examples
    session = yield from client._create_session(
        list(vectors.values()),
        list(vectors),
        query=query if examples else queries,
        negative_query=negative_query,
        # The engine's order ignores a negative query, and would override it until the first label.
        scores=_merge_scores(hit_lists, list(vectors)) if negative_query is None else None,
        metric=metric,
        method=method,
        idle_timeout=idle_timeout,
        request_id=request_id,
    )
    return search_type(session, source, filter=filter, hits=hits, max_pool=max_pool)


def _merge_scores(hit_lists: list[list[Id]], ids: list[Id]) -> list[float] | None:
    """Return each id's best score over the queries, or None if the source gives no scores."""
    scores: dict[Id, float] = {}
    for hits in hit_lists:
        if not isinstance(hits, Hits):
            return None
        for item_id, score in zip(hits, hits.scores, strict=True):
            scores[item_id] = max(score, scores.get(item_id, -math.inf))
    best_score = max(scores.values())  # for the query item, if the filter excluded it
    return [scores.get(item_id, best_score) for item_id in ids]


def _validate_arguments(
    search_type: type, session_type: type, source: object, hits: int, max_pool: int
) -> None:
    if not all(hasattr(source, name) for name in ("metric", "nearest", "fetch")):
        raise InvalidArgument(f"a {type(source).__name__} is not a source: wrap it in one of relfeed.sources")
    is_async = issubclass(search_type, AsyncSession)
    if is_async != issubclass(session_type, AsyncSession):
        raise InvalidArgument("use Search with Client, and AsyncSearch with AsyncClient")
    if not is_async and is_async_callable(getattr(source, "nearest", None)):
        raise InvalidArgument(f"{type(source).__name__} must be awaited: use AsyncSearch")
    if not 1 <= parse_count(hits, "hits") <= parse_count(max_pool, "max_pool"):
        raise InvalidArgument(f"hits must be from 1 to max_pool, which is {max_pool}, not {hits}")


class Search(BaseSearch, Session):
    """A `Session` that grows after feedback. Safe to share between threads."""

    open = classmethod(make_sync_method(_open))
    grow = make_sync_method(BaseSearch._grow)


class AsyncSearch(BaseSearch, AsyncSession):
    """The same methods as `Search`, to be awaited. A source that blocks is called in a thread."""

    open = classmethod(make_async_method(_open))
    grow = make_async_method(BaseSearch._grow)
