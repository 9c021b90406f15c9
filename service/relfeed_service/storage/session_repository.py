"""Loads and stores one tenant's sessions."""

import time
from contextlib import suppress
from dataclasses import replace

from relfeed_service.domain.candidates import FIRST_OWN_SERIAL
from relfeed_service.domain.collection import Collection
from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.domain.items import Segment
from relfeed_service.domain.limits import Limits
from relfeed_service.domain.session import (
    Session,
    SessionChange,
    SessionOpening,
    SessionStatus,
    SessionSummary,
)
from relfeed_service.storage import format1
from relfeed_service.storage.collection_repository import CollectionRepository
from relfeed_service.storage.record_log import (
    LogState,
    NewEntries,
    PendingEntry,
    Stored,
    append_entry,
    decode_entries,
    prepare_entry,
    read_entries,
    retry_on_missing_blobs,
    set_ttl,
    stage_entry,
)
from relfeed_service.storage.schema import (
    decode_opening,
    decode_session_change,
    decode_table,
    encode_session_change,
)
from relfeed_service.storage.segments import MissingBlobError, SegmentLoader, StagedSegment

# Feedback is ordinary, and so exempt from the quota, while the log stays within these sizes.
_ORDINARY_LOG_BYTES = 48 << 10
_ORDINARY_LOG_BYTES_PER_LABEL = 1 << 10
_MAX_TTL_SLACK = 30.0


class SessionRepository:
    def __init__(self, collections: CollectionRepository, loader: SegmentLoader, limits: Limits) -> None:
        self.tenant = collections.tenant
        self._collections = collections
        self._loader = loader
        self._limits = limits

    def get_key(self, session_id: str) -> str:
        return self.tenant.session_prefix + session_id

    @retry_on_missing_blobs
    def find_session(self, session_id: str, known: Stored[Session] | None = None) -> Stored[Session] | None:
        """Return the current state, with its ids loaded. Only the entries after `known` are read."""
        if not (new := read_entries(self.tenant, known.log if known else LogState(self.get_key(session_id)))):
            return None
        if known and not new.entries:
            return self._follow_collection(Stored(known.state, new.log))
        if new.log.is_format1:
            return Stored(self._replay_format1(session_id, new), new.log)
        session = known.state if known else None
        for entry in new.entries:
            change = decode_session_change(entry, self._loader.get_segment)
            if change.opening:
                session = Session.from_opening(session_id, change.opening, None)
            assert session
            session = session.apply_change(change)
        assert session
        self._loader.load_ids(new.log.key, session.pool.table.segments)
        collection = self._load_collection(session.opening)
        return Stored(session.follow_collection(collection) if collection else session, new.log)

    def refresh_record(self, stored: Stored[Session]) -> Stored[Session]:
        if current := self.find_session(stored.state.id, stored):
            return current
        raise make_session_not_found_error(stored.state.id)

    def _follow_collection(self, stored: Stored[Session]) -> Stored[Session]:
        session, collection = stored.state, self._load_collection(stored.state.opening)
        if collection and session.pool.collection and collection.version != session.pool.collection.version:
            return Stored(session.follow_collection(collection), stored.log)
        return stored

    def load_vectors(self, stored: Stored[Session]) -> Stored[Session]:
        """Return the session with its vectors loaded: `stored`, or after a merge, a later state."""
        while True:
            session = stored.state
            try:
                self.load_pool_vectors(session)
                return stored
            except MissingBlobError:
                if (
                    stored := self.refresh_record(stored)
                ).state.items_fingerprint == session.items_fingerprint:
                    raise

    def load_pool_vectors(self, session: Session) -> None:
        self._loader.load_vectors(self.get_key(session.id), session.pool.table.segments)
        if session.pool.collection:
            self._collections.load_vectors(session.pool.collection)

    def find_summary(self, session_id: str) -> tuple[SessionSummary, LogState, bool] | None:
        """Return the summary, the log's end, and whether there is feedback. It rarely replays the log."""
        key = self.get_key(session_id)
        if (tail := self.tenant.store.read_log_ends(key)) is None:
            return None
        first, last = (entries := decode_entries(tail))[0], entries[-1]
        if (opening := decode_opening(first)) and (table := decode_table(first, Segment)):
            name, counts = opening.settings.collection_name, last.fields["summary"]
            collection = self._collections.get_collection(name, opening.collection_id).state if name else None
            if counts["collection_version"] == (version := collection.version if collection else 1):
                log = set_ttl(LogState(key, tail.end), tail.ttl)
                status = SessionStatus(
                    tail.end.version + version - 1,
                    counts["item_count"],
                    counts["label_count"],
                    log.expires_at,
                )
                fields = collection.table.fields if collection else table.fields
                return SessionSummary(session_id, opening, fields, status), log, counts["has_feedback"]
        stored = self.find_session(session_id)
        return stored and (summarize_session(stored), stored.log, stored.state.has_feedback)

    def prepare_change(
        self,
        stored: Stored[Session],
        change: SessionChange,
        segment: StagedSegment | None,
        is_essential: bool,
    ) -> tuple[Session, PendingEntry]:
        """Check the limits and stage the change. Return the state after it, and its entry."""
        session, changes_pool = stored.state.apply_change(change), change.pool is not None
        if is_snapshot := stored.log.needs_snapshot(self._limits.max_log_bytes):
            change = session.to_snapshot()
            session = replace(session, requests=change.requests)
        pool, label_count, value = session.pool, len(session.history.labels), encode_session_change(change)
        value.fields["summary"] = {
            "item_count": pool.items.item_count,
            "label_count": label_count,
            "has_feedback": session.has_feedback,
            "collection_version": pool.collection.version if pool.collection else 1,
        }
        entry = prepare_entry(stored.log, value, is_snapshot, segment)
        if not is_essential:
            if label_count > len(stored.state.history.labels):
                self._limits.check_label_count(label_count)
            self._limits.check_log_bytes(entry.log.byte_count)
            if changes_pool:
                self._limits.check_item_count(pool.items.item_count)
                pool.table.check_limits(self._limits)
        ordinary_bytes = (
            _ORDINARY_LOG_BYTES + _ORDINARY_LOG_BYTES_PER_LABEL * label_count + 2 * pool.array_bytes
        )
        is_essential |= (
            not changes_pool and entry.log.byte_count <= ordinary_bytes + 2 * session.settings.query_bytes
        )
        stage_entry(self.tenant, entry, pool.table.stored_bytes, is_essential)
        return session, entry

    def append_change(self, session: Session, entry: PendingEntry) -> Stored[Session] | None:
        log = append_entry(self.tenant, entry, self.compute_ttl(session.opening, session.has_feedback))
        return Stored(session, log) if log else None

    def upgrade_format(self, session_id: str) -> None:
        """Rewrite a log of format 1, which names items by id, so that it no longer holds any id."""
        while (stored := self.find_session(session_id)) and stored.log.is_format1:
            _, entry = self.prepare_change(stored, SessionChange(), None, is_essential=True)
            expires_at = stored.log.expires_at
            append_entry(self.tenant, entry, expires_at and max(expires_at - time.time(), 1))

    def compute_ttl(self, opening: SessionOpening, has_feedback: bool) -> float | None:
        """Return the idle timeout plus some slack, which lets most reads skip renewing the expiry."""
        timeout = self._limits.resolve_idle_timeout(opening.settings.idle_timeout, has_feedback)
        return timeout and timeout + _compute_slack(timeout)

    def refresh_ttl(self, stored: Stored[Session]) -> Stored[Session]:
        """Postpone the expiry, since the session was used. A failure doesn't fail the read."""
        session, log = stored
        ttl = self.compute_ttl(session.opening, session.has_feedback)
        if ttl is None or log.expires_at is None:
            is_current = ttl == log.expires_at
        else:
            is_current = abs(log.expires_at - time.time() - ttl) < _compute_slack(ttl) / 2
        if not is_current:
            with suppress(ServiceError):
                self.tenant.store.set_expiry(log.key, log.end, ttl)
                return Stored(session, set_ttl(log, ttl))
        return stored

    def _load_collection(self, opening: SessionOpening) -> Collection | None:
        name = opening.settings.collection_name
        return self._collections.load_collection(name, opening.collection_id).state if name else None

    def _replay_format1(self, session_id: str, new: NewEntries) -> Session:
        entries = new.entries
        if not new.is_from_start:  # a server of format 1 appended, during a rolling upgrade
            entries = (read_entries(self.tenant, LogState(new.log.key)) or new).entries[: new.log.entry_count]
        opening = format1.convert_opening(entries[0])
        table = format1.convert_table(entries, FIRST_OWN_SERIAL, self._loader.get_segment)
        self._loader.load_ids(new.log.key, table.segments)
        session = Session.from_opening(session_id, opening, self._load_collection(opening))
        return format1.replay_session(session, entries, table)


def get_session_status(stored: Stored[Session]) -> SessionStatus:
    session, log = stored
    change_count = session.pool.collection.version - 1 if session.pool.collection else 0
    item_count, label_count = session.pool.items.item_count, len(session.history.labels)
    return SessionStatus(log.end.version + change_count, item_count, label_count, log.expires_at)


def summarize_session(stored: Stored[Session]) -> SessionSummary:
    session = stored.state
    return SessionSummary(session.id, session.opening, session.pool.fields, get_session_status(stored))


def make_session_not_found_error(session_id: str) -> ServiceError:
    return ServiceError(
        ErrorReason.SESSION_NOT_FOUND,
        f"there is no session {format_ids([session_id])}: it may have expired or been deleted",
    )


def _compute_slack(timeout: float) -> float:
    return min(timeout / 100, _MAX_TTL_SLACK)
