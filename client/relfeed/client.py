"""The entry point of the SDK."""

import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Self

from relfeed import _export_file
from relfeed._grpc_transport import GrpcTransport, Tls
from relfeed._in_process import InProcessTransport
from relfeed._judging import DEFAULT_BATCH_SIZE, Judge, JudgeLoop
from relfeed._operations import FunctionCall, Operation, make_async_method, make_sync_method
from relfeed._paging import fetch_token_pages
from relfeed._requests import (
    pack_feedback,
    pack_initial_feedback,
    pack_settings,
    resolve_create_request_id,
    resolve_request_id,
)
from relfeed._streaming import MIN_UPLOAD_BYTES_PER_SECOND, Items, ProgressCallback, resolve_progress_callback
from relfeed._transport import RetryingChannel, RpcCall, Transport, allocate_channel_index
from relfeed._validation import MAX_COUNT, Grades, Ids, Weight, parse_count, parse_duration, parse_text
from relfeed._vectors import Vectors
from relfeed.collection import AsyncCollection, BaseCollection, Collection
from relfeed.errors import InvalidArgument
from relfeed.session import AsyncSession, BaseSession, Session
from relfeed.types import Method, Ranking, SessionInfo
from relfeed.v1 import relfeed_pb2 as pb

_DEFAULT_TARGET = "127.0.0.1:50051"
_MEMORY_TARGET = ":memory:"
_LIST_PAGE_SIZE = 1000


class BaseClient[S: BaseSession, C: BaseCollection]:
    _is_async: ClassVar[bool]
    _session_type: type[S]
    _collection_type: type[C]

    def __init__(
        self,
        target: str | Sequence[str] | None = None,
        *,
        data_directory: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        tls: Tls | bool | None = None,
        timeout: float = 60.0,
        patience: float = 10.0,
    ) -> None:
        """`target` is host:port or a list of replicas, by default 127.0.0.1:50051. Nothing is sent yet.

        The target ":memory:" runs the service in this process. So does `data_directory`, on a durable store.
        `timeout` limits each call in seconds, retries included; an upload gets a second more for each MiB.
        `patience` is the retry timeout for a server that is starting, restarting or overloaded.
        """
        if not timeout > 0:
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
        transport: Transport
        if data_directory is None and target != _MEMORY_TARGET:
            transport = GrpcTransport(
                _DEFAULT_TARGET if target is None else target, api_key, tls, self._is_async
            )
        elif data_directory is not None and target is not None:
            raise InvalidArgument("give either target or data_directory, not both")
        elif api_key or tls:
            raise InvalidArgument("api_key and tls apply to a server, not to an in-process client")
        elif data_directory == "":
            raise InvalidArgument("data_directory must not be empty")
        else:
            transport = InProcessTransport(
                None if data_directory is None else Path(data_directory).expanduser()
            )
        self._channel = RetryingChannel(transport, timeout, patience, allocate_channel_index())

    def session(self, session_id: str) -> S:
        """Return a handle on a session that any process created. Sends nothing."""
        return self._session_type(self._channel.create_sibling(hash(session_id)), session_id)

    def _create_session(
        self,
        vectors: Vectors,
        ids: Ids | None = None,
        *,
        query: Any = None,
        negative_query: Any = None,
        query_ids: Ids | None = None,
        scores: Any = None,
        metric: str = "cosine",
        method: str | Method = "auto",
        feedback: Grades | None = None,
        weight: Weight | None = None,
        idle_timeout: float | timedelta | None = None,
        request_id: str | None = None,
    ) -> Operation[S]:
        """Open a search over `vectors`: dense or sparse rows, {name: rows}, or a collection or its name.

        `ids` name the rows, by default 0, 1, 2 and so on; on a collection they select some of its items.
        `query` is one vector, several, {name: vectors}, an item's id, or absent. `query_ids` names several
        items. `scores` are the first-stage engine's, on any scale, higher is better.
        `metric` is cosine, euclidean or dot. `feedback` maps ids to grades, which have the given `weight`.
        The session is deleted, with its feedback, after `idle_timeout` seconds without use.
        A repeated call with the same `request_id` returns the same session.
        """
        request = pb.CreateSessionRequest(request_id=resolve_create_request_id(request_id))
        items, column_count = _parse_candidates(request.settings, vectors, ids, scores)
        pack_settings(
            request.settings,
            query=query,
            negative_query=negative_query,
            query_ids=query_ids,
            metric=metric,
            method=method,
            column_count=column_count,
        )
        if idle_timeout is not None:
            request.settings.idle_timeout.FromTimedelta(parse_duration(idle_timeout, "idle_timeout"))
        pack_initial_feedback(request, feedback, weight)
        channel = self._channel.create_sibling()  # the handle stays with the worker that has the vectors
        response = yield items.create_upload(channel, "CreateSession", request)
        return self._session_type(channel, response.session.id)

    def _rerank(
        self,
        vectors: Vectors,
        ids: Ids | None = None,
        *,
        query: Any = None,
        negative_query: Any = None,
        query_ids: Ids | None = None,
        scores: Any = None,
        metric: str = "cosine",
        method: str | Method = "auto",
        feedback: Grades | None = None,
        weight: Weight | None = None,
        limit: int | None = None,
        judge: Judge | None = None,
        budget: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        grades: Grades | None = None,
    ) -> Operation[Ranking]:
        """Rank every item, or the top `limit`, the labeled ones included, and store nothing.

        The arguments up to `weight` are those of `create_session`. `judge(ids)` returns a grade from 0 to 1
        for each of at most `batch_size` ids, and is asked about at most `budget` ids in all. Its grades have
        a weight below 1, unless `weight` is given. The result and any exception have them as `.grades`; pass
        that as `grades` to resume. Those count toward `budget`.
        """
        request = pb.RerankRequest()
        items, column_count = _parse_candidates(request.settings, vectors, ids, scores)
        pack_settings(
            request.settings,
            query=query,
            negative_query=negative_query,
            query_ids=query_ids,
            metric=metric,
            method=method,
            column_count=column_count,
        )
        items.pack_items(slice(0, items.count), request.candidates)
        request.rank.limit = MAX_COUNT if limit is None else parse_count(limit, "limit")
        request.rank.include_labeled = True
        channel = self._channel.create_sibling()  # no worker has state, so calls are spread over them
        if judge is not None:
            loop = JudgeLoop(judge, budget, batch_size, grades, feedback, weight)
            return (yield from loop.run_rounds(channel, request))
        if budget is not None or grades is not None:
            raise InvalidArgument("budget and grades require a judge; pass other labels as feedback")
        pack_feedback(request.feedback, {}, feedback, "feedback", weight)
        response = yield RpcCall(channel, "Rerank", request)
        return Ranking.from_message(response.ranking)

    def _import_session(self, path: str | os.PathLike[str], *, request_id: str | None = None) -> Operation[S]:
        """Recreate an exported session under its own id. A session on a collection requires that one."""
        export_path, create_request_id = Path(path), resolve_create_request_id(request_id)
        yield FunctionCall(_export_file.verify_file, (export_path,))

        def stream_requests() -> Iterator[pb.CreateSessionRequest]:
            for index, request in enumerate(_export_file.read_messages(export_path)):
                if index == 0:
                    request.request_id = create_request_id
                yield request

        channel = self._channel.create_sibling()
        extra_timeout = export_path.stat().st_size / MIN_UPLOAD_BYTES_PER_SECOND
        response = yield RpcCall(channel, "CreateSession", None, stream_requests, extra_timeout=extra_timeout)
        return self._session_type(channel, response.session.id)

    def _list_sessions(self) -> Operation[list[SessionInfo]]:
        """Return all of the tenant's sessions."""
        request = pb.ListSessionsRequest(page_size=_LIST_PAGE_SIZE)
        pages = yield from fetch_token_pages(self._channel, "ListSessions", request)
        return [SessionInfo.from_message(message) for page in pages for message in page.sessions]

    def _create_collection(
        self,
        name: str,
        vectors: Vectors,
        ids: Ids | None = None,
        *,
        progress: ProgressCallback | bool | None = None,
        request_id: str | None = None,
    ) -> Operation[C]:
        """Upload vectors once, for any number of sessions. A failed upload stores nothing.

        A terminal shows a progress bar. `progress` turns it on or off, or is called with (sent, total).
        """
        request = pb.CreateCollectionRequest(
            name=parse_text(name, "name"), request_id=resolve_request_id(request_id)
        )
        items, report_progress = Items(vectors, ids), resolve_progress_callback(progress)
        response = yield items.create_upload(self._channel, "CreateCollection", request, report_progress)
        return self._collection_type(self._channel, response.collection)

    def _collection(self, name: str) -> Operation[C]:
        """Return the collection with this name."""
        request = pb.GetCollectionRequest(name=parse_text(name, "name"))
        response = yield RpcCall(self._channel, "GetCollection", request)
        return self._collection_type(self._channel, response.collection)

    def _list_collections(self) -> Operation[list[C]]:
        """Return all of the tenant's collections, sorted by name."""
        request = pb.ListCollectionsRequest(page_size=_LIST_PAGE_SIZE)
        pages = yield from fetch_token_pages(self._channel, "ListCollections", request)
        return [
            self._collection_type(self._channel, message) for page in pages for message in page.collections
        ]


def _parse_candidates(
    settings: pb.SessionSettings, vectors: Vectors, ids: Ids | None, scores: Any
) -> tuple[Items, int | None]:
    """Return the items and their column count, if known. A collection's name is set in `settings`."""
    if isinstance(vectors, BaseCollection):
        settings.collection = vectors.name
        return Items(None, ids, scores), vectors.dimensions
    if isinstance(vectors, str):
        settings.collection = parse_text(vectors, "collection")
        return Items(None, ids, scores), None
    items = Items(vectors, ids, scores)
    return items, items.matrices[""].shape[1] if "" in items.matrices else None


_SyncBase = BaseClient[Session, Collection]
_AsyncBase = BaseClient[AsyncSession, AsyncCollection]


class Client(_SyncBase):
    """A client of a relfeed server, or of the service in this process. Safe to share between threads."""

    _is_async, _session_type, _collection_type = False, Session, Collection

    create_session = make_sync_method(_SyncBase._create_session)
    rerank = make_sync_method(_SyncBase._rerank)
    import_session = make_sync_method(_SyncBase._import_session)
    list_sessions = make_sync_method(_SyncBase._list_sessions)
    create_collection = make_sync_method(_SyncBase._create_collection)
    collection = make_sync_method(_SyncBase._collection)
    list_collections = make_sync_method(_SyncBase._list_collections)

    def close(self) -> None:
        self._channel.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_AsyncBase):
    """The same methods as `Client`, to be awaited."""

    _is_async, _session_type, _collection_type = True, AsyncSession, AsyncCollection

    create_session = make_async_method(_AsyncBase._create_session)
    rerank = make_async_method(_AsyncBase._rerank)
    import_session = make_async_method(_AsyncBase._import_session)
    list_sessions = make_async_method(_AsyncBase._list_sessions)
    create_collection = make_async_method(_AsyncBase._create_collection)
    collection = make_async_method(_AsyncBase._collection)
    list_collections = make_async_method(_AsyncBase._list_collections)

    async def close(self) -> None:
        await self._channel.transport.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
