"""What a session or a collection must hold, given the writes that were sent and acknowledged.

Each write to a session has a marker: an item that it labels or removes, and that no other write touches. The
markers show which writes were committed, and in what order. Replaying those must give the session's labels
and vectors, and their count must give its version.
"""

import math
from dataclasses import dataclass, field

from relfeed import _conversion, _export_file

WITHDRAWN = "withdrawn"
VIOLATION_KINDS = ("lost", "doubled", "invented", "reordered")


@dataclass
class Write:
    marker_id: int
    answers: dict  # id: a grade, None for a skip, or WITHDRAWN. Empty if the write removes its marker
    start_time: float
    vector: list | None = None  # if the write also adds its marker to the candidates
    acknowledgment_time: float = math.inf  # infinite while the outcome is unknown

    @property
    def is_acknowledged(self):
        return self.acknowledgment_time < math.inf


@dataclass
class SessionHistory:
    session_id: str
    vectors: dict  # by id, at creation
    writes: list = field(default_factory=list)


@dataclass
class CollectionHistory:
    """Its writers use disjoint ids, and retry each write until it is acknowledged."""

    name: str
    vectors: dict  # by id, after the acknowledged writes
    writes: list = field(default_factory=list)  # each is {id: a vector, or None for a removal}

    def record_write(self, changes):
        self.writes.append(changes)
        for item_id, vector in changes.items():
            if vector:
                self.vectors[item_id] = vector
            else:
                del self.vectors[item_id]


@dataclass
class ObservedState:
    """A session or a collection, as a server has it."""

    version: int
    vectors: dict
    labels: dict = field(default_factory=dict)  # oldest first

    @classmethod
    def from_session(cls, session, export_path):
        session.export(export_path)
        vectors = {}
        for message in _export_file.read_messages(export_path):
            if ids := _conversion.unpack_ids(message.candidates.ids):
                matrix = _conversion.unpack_matrix(message.candidates.vectors, "")
                vectors |= zip(ids, matrix.tolist(), strict=True)
        return cls(session.info().state.version, vectors, session.feedback())

    @classmethod
    def from_collection(cls, client, name):
        collection, vectors = client.collection(name), {}
        for item_id in client.create_session(collection).rank(None).ids:
            session = client.create_session(collection, [item_id], query=item_id, metric="euclidean")
            vectors[item_id] = [round(value * 256) / 256 for value in session.refined_query()]
        return cls(collection.version, vectors)


def find_session_violations(history, observed):
    """Yield pairs of one of VIOLATION_KINDS and a description."""
    writes_by_marker = {write.marker_id: write for write in history.writes if write.answers}
    labelings = [writes_by_marker[item_id] for item_id in observed.labels if item_id in writes_by_marker]
    removals = [w for w in history.writes if not w.answers and w.marker_id not in observed.vectors]
    committed_markers = {write.marker_id for write in labelings + removals}
    for write in history.writes:
        if write.is_acknowledged and write.marker_id not in committed_markers:
            yield "lost", f"{write} was acknowledged"

    if excess := observed.version - 1 - len(committed_markers):
        kind = "doubled" if excess > 0 else "invented"
        yield kind, f"{len(committed_markers)} writes gave version {observed.version}"

    latest_start_time = -math.inf
    for write in labelings:
        if write.acknowledgment_time < latest_start_time:
            yield "reordered", f"{write} follows a write that started after it was acknowledged"
        latest_start_time = max(latest_start_time, write.start_time)

    labels, vectors = {}, dict(history.vectors)
    for write in labelings:
        labels |= write.answers
        vectors |= {write.marker_id: write.vector} if write.vector else {}
    for write in removals:
        del vectors[write.marker_id]
    labels = {item_id: answer for item_id, answer in labels.items() if answer != WITHDRAWN}
    yield from _compare_values("label", labels, observed.labels, [write.answers for write in labelings])
    yield from _compare_values("vector", vectors, observed.vectors, [])


def find_collection_violations(history, observed):
    if excess := observed.version - 1 - len(history.writes):
        kind = "doubled" if excess > 0 else "lost"
        yield kind, f"{len(history.writes)} writes gave the collection version {observed.version}"
    yield from _compare_values("vector", history.vectors, observed.vectors, history.writes)


def _compare_values(name, expected_values, actual_values, changes):
    """A missing value, or one from an earlier change, shows that a write was lost."""
    for item_id in expected_values.keys() | actual_values.keys():
        expected, actual = expected_values.get(item_id, WITHDRAWN), actual_values.get(item_id, WITHDRAWN)
        if expected != actual:
            is_stale = any(change.get(item_id, WITHDRAWN) == actual for change in changes)
            kind = "lost" if is_stale or actual == WITHDRAWN else "invented"
            yield kind, f"the {name} of {item_id} is {actual}, not {expected}"
