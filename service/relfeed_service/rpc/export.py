"""A session as the messages that create it again."""

import itertools
from collections.abc import Iterator

import numpy as np

from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.domain.items import take_rows
from relfeed_service.domain.session import Session
from relfeed_service.domain.vectors import count_matrix_bytes
from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray, NamedVectors
from relfeed_service.rpc.history import build_history_pages
from relfeed_service.rpc.responses import METRIC_NUMBERS, fill_method, fill_vectors
from relfeed_service.services.opening import get_collection_fingerprint

_MESSAGE_BYTES = 1 << 20
_MESSAGE_ITEMS = 1000  # so that the longest ids fit too


def export_session(session: Session) -> Iterator[pb.CreateSessionRequest]:
    """Yield the messages, each but the last with `more` set. The session's vectors are loaded."""
    history = (pb.CreateSessionRequest(feedback=page) for page in build_history_pages(session))
    previous = _build_first_message(session)
    for message in itertools.chain(_ItemExporter(session).build_messages(), history):
        previous.more = True
        yield previous
        previous = message
    yield previous


def _build_first_message(session: Session) -> pb.CreateSessionRequest:
    request, settings = pb.CreateSessionRequest(session_id=session.id), session.settings
    message = request.settings
    message.metric, message.collection = METRIC_NUMBERS[settings.metric], settings.collection_name
    message.collection_fingerprint = get_collection_fingerprint(session)
    message.follows_collection = session.pool.follows_collection
    fill_method(settings, message.method)
    _conversion.pack_ids(session.pool.items.get_ids(session.query_rows), message.query_ids)
    fill_vectors(settings.query, message.query, message.named_query)
    fill_vectors(settings.negative_query, message.negative_query, message.named_negative_query)
    if settings.idle_timeout:
        message.idle_timeout.FromNanoseconds(round(settings.idle_timeout * 1e9))
    return request


class _ItemExporter:
    def __init__(self, session: Session) -> None:
        self._pool, item_count = session.pool, session.pool.items.item_count
        scores = session.pool.build_first_stage_scores()
        self._scores: FloatArray = np.full(item_count, np.nan) if scores is None else scores
        self._is_example: BoolArray = np.zeros(item_count, bool)
        self._is_example[session.pool.example_rows] = True

    def build_messages(self) -> Iterator[pb.CreateSessionRequest]:
        pool, member_count = self._pool, self._pool.collection_items.item_count
        has_attributes = (
            self._is_example[:member_count].any() or not np.isnan(self._scores[:member_count]).all()
        )
        if pool.collection and (not pool.follows_collection or len(pool.exception_serials) or has_attributes):
            yield pb.CreateSessionRequest(candidates=pb.Items(ids=pb.Ids()))  # even if no member is left
            for start in range(0, member_count, _MESSAGE_ITEMS):
                yield from self._build_runs(np.arange(start, min(start + _MESSAGE_ITEMS, member_count)), {})
        for rows, vectors in pool.table.items.iterate_slices():
            row_bytes = sum(map(count_matrix_bytes, vectors.values())) // len(rows)
            step = min(max(_MESSAGE_BYTES // row_bytes, 1), _MESSAGE_ITEMS)
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                yield from self._build_runs(member_count + rows[part], take_rows(vectors, part))

    def _build_runs(self, rows: IndexArray, vectors: NamedVectors) -> Iterator[pb.CreateSessionRequest]:
        """Yield a message for each run of rows that agree in being examples and in having a score."""
        ids, kinds = self._pool.items.get_ids(rows), 2 * self._is_example[rows] + np.isnan(self._scores[rows])
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(rows)]):
            request, scores = pb.CreateSessionRequest(), self._scores[rows[start:stop]]
            message = request.candidates
            message.examples_only = bool(self._is_example[rows[start]])
            _conversion.pack_ids(ids[start:stop], message.ids)
            message.scores.extend(scores[~np.isnan(scores)].tolist())
            fill_vectors(take_rows(vectors, slice(start, stop)), message.vectors, message.named_vectors)
            yield request
