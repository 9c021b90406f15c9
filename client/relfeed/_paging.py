"""Reads results that span several responses.

Pages must come from one version of the session, so a write between them restarts the read. After
`_MAX_RESTARTS`, the read continues across versions instead, so that it ends however fast others write.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relfeed._conversion import pack_ids, unpack_ids
from relfeed._operations import Operation
from relfeed._transport import RetryingChannel, RpcCall
from relfeed.types import Ranking
from relfeed.v1 import relfeed_pb2 as pb

_MAX_RESTARTS = 3


def fetch_pages(
    channel: RetryingChannel, rpc_name: str, get_next_request: Callable[[list[Any]], Any]
) -> Operation[list[Any]]:
    """Return all responses. `get_next_request` takes those so far, and returns None after the last."""
    pages: list[Any] = []
    restart_count = 0
    while (request := get_next_request(pages)) is not None:
        page = yield RpcCall(channel, rpc_name, request)
        is_stale = bool(pages) and hasattr(page, "state") and page.state.version != pages[0].state.version
        if is_stale and restart_count < _MAX_RESTARTS:
            pages, restart_count = [], restart_count + 1
        else:
            pages.append(page)
    return pages


def fetch_token_pages(channel: RetryingChannel, rpc_name: str, request: Any) -> Operation[list[Any]]:
    """Return all responses of an RPC that pages by `page_token`."""

    def get_next_request(pages: list[Any]) -> Any:
        request.page_token = pages[-1].next_page_token if pages else ""
        return request if request.page_token or not pages else None

    return fetch_pages(channel, rpc_name, get_next_request)


def fetch_remaining_ranking(
    channel: RetryingChannel, session_id: str, options: pb.RankOptions, response: Any
) -> Operation[Ranking]:
    """Return the ranking that `options` requests, given a first `response` that may be truncated."""
    ranking, version = Ranking.from_message(response.ranking), response.state.version
    is_complete = len(ranking.ids) >= min(options.limit, ranking.total - options.offset)
    restart_count = 0
    while not is_complete:
        request = pb.RankRequest(session_id=session_id, rank=options)
        request.rank.limit -= len(ranking.ids)
        ignores_version = restart_count == _MAX_RESTARTS
        if ignores_version:  # an offset into another version's order could repeat or miss items
            request.rank.filter.ClearField("exclude")
            pack_ids(unpack_ids(options.filter.exclude) + ranking.ids, request.rank.filter.exclude)
        else:
            request.rank.offset += len(ranking.ids)
        response = yield RpcCall(channel, "Rank", request)
        if ranking.ids and response.state.version != version and not ignores_version:
            ranking, restart_count = replace(ranking, ids=[]), restart_count + 1
            continue
        page, version = Ranking.from_message(response.ranking), response.state.version
        is_complete = len(page.ids) >= min(request.rank.limit, page.total - request.rank.offset)
        ranking = _join_rankings(ranking, page) if ranking.ids else page
    return ranking


def _join_rankings(head: Ranking, tail: Ranking) -> Ranking:
    probabilities = head.probabilities and head.probabilities + (tail.probabilities or [])
    return replace(
        head, ids=head.ids + tail.ids, scores=head.scores + tail.scores, probabilities=probabilities
    )
