"""Reads the log entries of format 1 as changes of format 2.

A record is rewritten in format 2 by its next write. Its segments keep their layout until an item in them is
replaced or removed.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from relfeed_service.domain.candidates import PoolChange
from relfeed_service.domain.collection import CollectionChange, CollectionIdentity
from relfeed_service.domain.feedback import SKIPPED, UNKNOWN_TIME, WITHDRAWN, Answer, FeedbackRound
from relfeed_service.domain.ids import Id
from relfeed_service.domain.item_table import TableChange
from relfeed_service.domain.items import NO_ROWS, SegmentMetadata
from relfeed_service.domain.requests import RequestRecord
from relfeed_service.domain.session import Session, SessionChange, SessionOpening
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import IndexArray, NamedArrays
from relfeed_service.storage.schema import SegmentLookup, decode_method, encode_method
from relfeed_service.storage.serialization import StoredValue, encode_value

BLOB_BYTES = 2 << 20
_STORED_ANSWERS = {SKIPPED: None, WITHDRAWN: "withdrawn"}
_GRADES = {answer: grade for grade, answer in _STORED_ANSWERS.items()}


def list_blob_names(metadata: SegmentMetadata, kind: str) -> list[str]:
    """`kind` is "ids" or "vectors". The blobs are consecutive parts of one value."""
    (field,) = metadata.fields
    vector_bytes = metadata.row_count * field.column_count * np.dtype(field.dtype).itemsize
    byte_count = vector_bytes if kind == "vectors" else metadata.stored_bytes - vector_bytes
    return [f"{metadata.name}/{kind}/{index}" for index in range(-(-byte_count // BLOB_BYTES))]


def convert_table(
    entries: Sequence[StoredValue], first_serial: int, get_segment: SegmentLookup
) -> TableChange:
    """Return the items of a whole log, numbered in the order of their addition."""
    segments, next_serial = [], first_serial
    for layout in (entry.fields["segment"] for entry in entries if "segment" in entry.fields):
        if row_count := layout["rows"]:
            field = VectorField("", layout["columns"], False, layout["dtype"])
            stored_bytes = (
                row_count * field.column_count * np.dtype(field.dtype).itemsize + layout["id_bytes"]
            )
            metadata = SegmentMetadata(layout["name"], row_count, (field,), stored_bytes)
            metadata = replace(
                metadata, format1_checksum=layout["checksum"], format1_first_serial=next_serial
            )
            segments.append(get_segment(metadata))
            next_serial += row_count
    return TableChange(segments[0].metadata.fields if segments else (), next_serial, tuple(segments))


def convert_collection(entry: StoredValue, get_segment: SegmentLookup) -> CollectionChange:
    request_id, checksum = entry.fields["request"]
    return CollectionChange(
        1,
        {request_id: RequestRecord(checksum, is_format1=True)} if request_id else {},
        convert_table([entry], 0, get_segment),
        CollectionIdentity(entry.fields["segment"]["name"], entry.fields["created_at"]),
    )


def convert_opening(entry: StoredValue) -> SessionOpening:
    stored, arrays = entry.fields["settings"], entry.arrays
    settings = SessionSettings(
        {"": arrays["query"]} if len(arrays["query"]) else {},
        {"": arrays["negative_query"]} if len(arrays["negative_query"]) else {},
        stored["metric"],
        stored["preset"],
        decode_method(stored["method"]),
        stored["collection"],
        stored["idle_timeout"],
    )
    follows_collection = bool(settings.collection_name) and "members" not in arrays
    return SessionOpening(
        settings, entry.fields["created_at"], entry.fields.get("collection", ""), follows_collection
    )


def replay_session(session: Session, entries: Sequence[StoredValue], table: TableChange) -> Session:
    """Apply a whole log to the empty `session`. The ids of `table` and of the collection are loaded."""
    member_serials, requests = [_decode_members(entry.arrays) for entry in entries], {}
    for entry, members in zip(entries, member_serials, strict=True):
        request_id, checksum = entry.fields["request"]
        added_count = len(members) + entry.fields.get("segment", {}).get("rows", 0)
        if request_id:
            requests[request_id] = RequestRecord(checksum, result_count=added_count, is_format1=True)
    revision = "format1/" + str(sum("segment" in entry.fields for entry in entries))
    pool = PoolChange(revision, 0, table, np.concatenate(member_serials))
    session = session.apply_change(SessionChange(requests, pool=pool))

    def find_serials(ids: list[Id]) -> IndexArray:
        rows = session.pool.items.find_rows(ids)
        return session.pool.items.serials[rows[rows >= 0]]

    example_serials = find_serials(
        [item_id for entry in entries for item_id in entry.fields.get("hidden", ())]
    )
    query_serials = find_serials(entries[0].fields["settings"]["query_ids"])
    rounds = [
        FeedbackRound({item_id: Answer(_GRADES.get(answer, answer)) for item_id, answer in answers})
        for entry in entries
        for answers in entry.fields["rounds"]
    ]
    pool = PoolChange(revision, 0, example_serials=example_serials)
    feedback = session.plan_feedback(rounds, UNKNOWN_TIME)
    return session.apply_change(replace(feedback, pool=pool, query_serials=query_serials))


def compute_request_checksum(
    messages: Iterable[tuple[list[Id] | None, bool, bytes]],
    rounds: Sequence[FeedbackRound] | None,
    settings: SessionSettings | None = None,
    query_ids: Sequence[Id] = (),
) -> int:
    """Return the checksum that format 1 stored for a write, so that its retry is recognized.

    `messages` holds the ids, `examples_only` and the vectors' bytes of each message of the upload. The
    format used Python's `repr` of plain lists and tuples.
    """
    checksum = 0
    for ids, examples_only, vector_bytes in messages:
        checksum = zlib.crc32(vector_bytes, zlib.crc32(repr((ids, examples_only)).encode(), checksum))
    if settings:
        fields = {
            "query_ids": query_ids,
            "metric": settings.metric,
            "preset": settings.preset,
            "method": encode_method(settings.method),
            "collection": settings.collection_name,
            "idle_timeout": settings.idle_timeout,
        }
        matrices = {name: vectors.get("") for name, vectors in settings.queries.items()}
        arrays = {name: m if isinstance(m, np.ndarray) else np.zeros((0, 0)) for name, m in matrices.items()}
        checksum = zlib.crc32(encode_value(fields, arrays, format_version=1), checksum)
    if rounds is None:
        return checksum
    stored_rounds = [
        [(item_id, _STORED_ANSWERS.get(grade, grade)) for item_id, (grade, _) in feedback.answers.items()]
        for feedback in rounds
    ]
    return zlib.crc32(repr(stored_rounds).encode(), checksum)


def _decode_members(arrays: NamedArrays) -> IndexArray:
    """Rows of the collection were stored as their differences, split into byte planes and compressed."""
    if "members" not in arrays:
        return NO_ROWS
    planes = np.frombuffer(zlib.decompress(arrays["members"].data), np.uint8).reshape(4, -1)
    return np.cumsum(np.ascontiguousarray(planes.T).view("<u4"), dtype=np.intp)
