"""The log entries of format 2. Every stored name is spelled out here, not derived from an attribute."""

from collections.abc import Callable

import numpy as np

from relfeed_service.domain.candidates import PoolChange
from relfeed_service.domain.collection import CollectionChange, CollectionIdentity
from relfeed_service.domain.feedback import EVENT_DTYPE, FeedbackHistory
from relfeed_service.domain.item_table import TableChange
from relfeed_service.domain.items import Segment, SegmentMetadata
from relfeed_service.domain.questions import DRAW_DTYPE, OpenQuestions, QuestionBatch
from relfeed_service.domain.requests import RequestLog, RequestRecord
from relfeed_service.domain.session import SessionChange, SessionOpening
from relfeed_service.domain.settings import SessionSettings
from relfeed_service.domain.vectors import VectorField
from relfeed_service.methods.arrays import Matrix, NamedArrays, NamedVectors
from relfeed_service.methods.parameters import Parameters
from relfeed_service.methods.registry import Method
from relfeed_service.storage.serialization import Fields, StoredValue, join_matrix, split_matrix

type SegmentLookup = Callable[[SegmentMetadata], Segment]

_PARAMETER_ATTRIBUTES = {  # by stored name, in the order of format 1
    "kernel": "kernel",
    "kernel_width": "kernel_width",
    "neighbours": "neighbours",
    "alpha": "alpha",
    "beta": "beta",
    "gamma": "gamma",
    "shortlist": "shortlist",
    "svm_c": "svm_c",
    "beta0": "beta0",
    "push": "push",
    "solver": "solver",
    "goal": "goal",
    "seed": "seed",
    "standardize": "standardize",
}


def encode_collection_change(change: CollectionChange) -> StoredValue:
    value = StoredValue({"version": change.version, "requests": _encode_requests(change.requests)}, {})
    if change.identity:
        value.fields["identity"] = {"id": change.identity.id, "created_at": change.identity.created_at}
    if change.table:
        _encode_table(change.table, value)
    return value


def decode_collection_change(value: StoredValue, get_segment: SegmentLookup) -> CollectionChange:
    identity = value.fields.get("identity")
    return CollectionChange(
        value.fields["version"],
        _decode_requests(value.fields["requests"]),
        decode_table(value, get_segment),
        identity and CollectionIdentity(identity["id"], identity["created_at"]),
    )


def encode_session_change(change: SessionChange) -> StoredValue:
    fields, arrays, _ = value = StoredValue({"requests": _encode_requests(change.requests)}, {})
    if opening := change.opening:
        fields["opening"] = {
            "settings": encode_settings(opening.settings, arrays),
            "created_at": opening.created_at,
            "collection_id": opening.collection_id,
            "follows_collection": opening.follows_collection,
        }
    if pool := change.pool:
        fields["pool"] = {"revision": pool.revision, "growth_count": pool.growth_count}
        arrays["joined_serials"], arrays["removed_serials"] = pool.joined_serials, pool.removed_serials
        arrays["example_serials"] = pool.example_serials
        arrays["scored_serials"], arrays["scores"] = pool.scored_serials, pool.scores
        if pool.table:
            _encode_table(pool.table, value)
    if change.query_serials is not None:
        arrays["query_serials"] = change.query_serials
    if history := change.history:
        fields["history"] = {"reviewers": history.reviewers, "round_count": history.round_count}
        arrays["events"] = history.events.view(np.uint8)
    if questions := change.questions:
        fields["batches"] = {
            reviewer: [batch.serials.tolist(), batch.epoch, batch.asked_round, batch.expires_at]
            for reviewer, batch in questions.batches.items()
        }
        arrays["draws"] = questions.draws.view(np.uint8)
    return value


def decode_session_change(value: StoredValue, get_segment: SegmentLookup) -> SessionChange:
    fields, arrays, _ = value
    pool = history = questions = None
    if "pool" in fields:
        pool = PoolChange(
            fields["pool"]["revision"],
            fields["pool"]["growth_count"],
            decode_table(value, get_segment),
            arrays["joined_serials"],
            arrays["removed_serials"],
            arrays["example_serials"],
            arrays["scored_serials"],
            arrays["scores"],
        )
    if stored := fields.get("history"):
        events = arrays["events"].view(EVENT_DTYPE)
        history = FeedbackHistory(events, tuple(stored["reviewers"]), stored["round_count"])
    if "batches" in fields:
        batches = {
            reviewer: QuestionBatch(np.array(serials, np.intp), epoch, asked_round, expires_at)
            for reviewer, (serials, epoch, asked_round, expires_at) in fields["batches"].items()
        }
        questions = OpenQuestions(batches, arrays["draws"].view(DRAW_DTYPE))
    requests = _decode_requests(fields["requests"])
    return SessionChange(
        requests, decode_opening(value), pool, arrays.get("query_serials"), history, questions
    )


def decode_opening(value: StoredValue) -> SessionOpening | None:
    if not (opening := value.fields.get("opening")):
        return None
    stored = opening["settings"]
    settings = SessionSettings(
        _decode_vectors(stored["query"], value.arrays, "query"),
        _decode_vectors(stored["negative_query"], value.arrays, "negative_query"),
        stored["metric"],
        stored["preset"],
        decode_method(stored["method"]),
        stored["collection"],
        stored["idle_timeout"],
    )
    return SessionOpening(
        settings, opening["created_at"], opening["collection_id"], opening["follows_collection"]
    )


def encode_settings(settings: SessionSettings, arrays: NamedArrays) -> Fields:
    """Return the fields, and add the query vectors to `arrays`."""
    return {
        "query": _encode_vectors(settings.query, arrays, "query"),
        "negative_query": _encode_vectors(settings.negative_query, arrays, "negative_query"),
        "metric": settings.metric,
        "preset": settings.preset,
        "method": encode_method(settings.method),
        "collection": settings.collection_name,
        "idle_timeout": settings.idle_timeout,
    }


def encode_method(method: Method) -> Fields:
    parameters = {
        name: getattr(method.parameters, attribute) for name, attribute in _PARAMETER_ATTRIBUTES.items()
    }
    return {"selector": method.selector, "ranker": method.ranker, "parameters": parameters}


def decode_method(fields: Fields) -> Method:
    parameters = {_PARAMETER_ATTRIBUTES[name]: value for name, value in fields["parameters"].items()}
    return Method(fields["selector"], fields["ranker"], Parameters(**parameters))


def decode_table(value: StoredValue, get_segment: SegmentLookup) -> TableChange | None:
    """Decode the change to the items, which is stored alike for sessions and collections."""
    if not (table := value.fields.get("table")):
        return None
    return TableChange(
        _decode_fields(table["fields"]),
        table["next_serial"],
        tuple(get_segment(_decode_segment(segment)) for segment in table["segments"]),
        tuple(table["retired"]),
        {name.removeprefix("dead/"): rows for name, rows in value.arrays.items() if name.startswith("dead/")},
        value.arrays["removed_id_checksums"],
    )


def _encode_table(table: TableChange, value: StoredValue) -> None:
    value.fields["table"] = {
        "fields": _encode_fields(table.fields),
        "next_serial": table.next_serial,
        "segments": [_encode_segment(segment.metadata) for segment in table.segments],
        "retired": table.retired_names,
    }
    value.arrays.update({f"dead/{name}": rows for name, rows in table.dead_rows.items()})
    value.arrays["removed_id_checksums"] = table.removed_id_checksums


def _encode_segment(metadata: SegmentMetadata) -> Fields:
    return {
        "name": metadata.name,
        "row_count": metadata.row_count,
        "fields": _encode_fields(metadata.fields),
        "stored_bytes": metadata.stored_bytes,
        "nonzero_count": metadata.nonzero_count,
        "chunk_row_counts": metadata.chunk_row_counts,
        "format1": [metadata.format1_checksum, metadata.format1_first_serial],
    }


def _decode_segment(fields: Fields) -> SegmentMetadata:
    return SegmentMetadata(
        fields["name"],
        fields["row_count"],
        _decode_fields(fields["fields"]),
        fields["stored_bytes"],
        fields["nonzero_count"],
        tuple(fields["chunk_row_counts"]),
        *fields["format1"],
    )


def _encode_fields(fields: tuple[VectorField, ...]) -> list[Fields]:
    return [
        {"name": f.name, "columns": f.column_count, "sparse": f.is_sparse, "dtype": f.dtype} for f in fields
    ]


def _decode_fields(fields: list[Fields]) -> tuple[VectorField, ...]:
    return tuple(VectorField(f["name"], f["columns"], f["sparse"], f["dtype"]) for f in fields)


def _encode_vectors(vectors: NamedVectors, arrays: NamedArrays, prefix: str) -> dict[str, int]:
    """Return the column count by name, and add the matrices to `arrays`."""
    for name, matrix in sorted(vectors.items()):
        arrays.update(split_matrix(matrix, f"{prefix}/{name}/"))
    return {name: matrix.shape[1] for name, matrix in sorted(vectors.items())}


def _decode_vectors(column_counts: dict[str, int], arrays: NamedArrays, prefix: str) -> dict[str, Matrix]:
    return {name: join_matrix(arrays, count, f"{prefix}/{name}/") for name, count in column_counts.items()}


def _encode_requests(requests: RequestLog) -> Fields:
    return {
        request_id: [r.checksum, int(r.is_no_op), r.result_count, r.first_generated_id, int(r.is_format1)]
        for request_id, r in requests.items()
    }


def _decode_requests(fields: Fields) -> RequestLog:
    return {
        request_id: RequestRecord(checksum, bool(is_no_op), count, first_id, bool(is_format1))
        for request_id, (checksum, is_no_op, count, first_id, is_format1) in fields.items()
    }
