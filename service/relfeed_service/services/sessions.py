"""Creating, listing and deleting sessions, and changing their pools."""

import hashlib
import os
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from relfeed_service.domain.additions import Addition, generate_revision, plan_addition
from relfeed_service.domain.candidates import PoolChange
from relfeed_service.domain.errors import ErrorReason, ServiceError, make_field_error
from relfeed_service.domain.feedback import FeedbackRound
from relfeed_service.domain.ids import Id, compute_id_checksums
from relfeed_service.domain.requests import RequestRecord, check_request_id
from relfeed_service.domain.session import Session, SessionChange, SessionStatus, SessionSummary
from relfeed_service.methods.arrays import NamedArrays
from relfeed_service.services.context import TenantContext
from relfeed_service.services.ingestion import Upload
from relfeed_service.services.listing import UnreadableRecord, summarize_records
from relfeed_service.services.opening import OpeningRequest, plan_first_change, plan_opening
from relfeed_service.services.session_cache import SESSION_ID_PATTERN, CachedSession, SessionCache
from relfeed_service.services.writes import (
    ItemWriter,
    PlannedWrite,
    WriteRequest,
    commit_creation,
    commit_write,
    compute_checksum,
    compute_removal_checksum,
)
from relfeed_service.storage import format1
from relfeed_service.storage.record_log import LogState, Stored, make_upload_lost_error
from relfeed_service.storage.schema import encode_settings
from relfeed_service.storage.segments import StagedSegment
from relfeed_service.storage.serialization import encode_value
from relfeed_service.storage.session_repository import (
    get_session_status,
    make_session_not_found_error,
    summarize_session,
)

_MIN_CREATION_REQUEST_ID_CHARACTERS = 16


class SessionService:
    def __init__(self, context: TenantContext, cache: SessionCache) -> None:
        self._context, self._repository, self._cache = context, context.sessions, cache

    def choose_session_id(self, request_id: str, requested_id: str) -> str:
        """A retry names the same session, since by default the id is a hash of `request_id`."""
        check_request_id(request_id)
        if 0 < len(request_id) < _MIN_CREATION_REQUEST_ID_CHARACTERS:
            raise make_field_error("request_id needs at least 16 characters here: use a UUID")
        if requested_id and not SESSION_ID_PATTERN.fullmatch(requested_id):
            raise make_field_error("session_id must be 32 lower-case hexadecimal digits, or empty")
        seed = self._repository.get_key(request_id).encode() if request_id else os.urandom(32)
        return requested_id or hashlib.sha256(seed).hexdigest()[:32]

    def create_session(
        self,
        session_id: str,
        request_id: str,
        opening: OpeningRequest,
        upload: Upload,
        rounds: Sequence[FeedbackRound],
    ) -> SessionSummary:
        request = WriteRequest(
            request_id,
            compute_checksum("create", upload.checksum + _compute_opening_checksum(opening), rounds),
            lambda: format1.compute_request_checksum(
                upload.iterate_format1_messages(), rounds, opening.settings, opening.query_ids
            ),
        )
        with self._cache.lock_session(session_id) as key:
            stored = self._repository.find_session(session_id)
            if stored is None and (
                stored := self._store_session(session_id, request, opening, upload, rounds)
            ):
                self._cache.keep_copy(CachedSession(stored, unmodeled_revision=stored.state.pool.revision))
                return summarize_session(stored)
            if not (stored := stored or self._repository.find_session(session_id)):
                raise make_upload_lost_error()
            if request_id not in stored.state.requests:
                raise ServiceError(
                    ErrorReason.SESSION_EXISTS, f"the session {session_id} exists: delete it first"
                )
            request.require_retry_of(stored.state.requests[request_id])
            self._context.tenant.store.confirm_durability(key, stored.log.end)
            return summarize_session(stored)

    def get_session(self, session_id: str, with_vectors: bool = False) -> tuple[Session, SessionSummary]:
        """Return the current state, which is immutable and so needs no lock afterwards."""
        with self._cache.open_session(session_id) as cached:
            if with_vectors:
                cached.stored = self._repository.load_vectors(cached.stored)
            return cached.session, summarize_session(cached.stored)

    def list_sessions(
        self, page_size: int, page_token: str
    ) -> tuple[list[SessionSummary | UnreadableRecord], str]:
        """Listing neither postpones an expiry nor fills the worker's memory."""

        def get_summary(session_id: str) -> SessionSummary:
            if found := self._repository.find_summary(session_id):
                return found[0]
            raise make_session_not_found_error(session_id)

        tenant = self._context.tenant
        session_ids, next_token = tenant.list_page(tenant.session_prefix, page_size, page_token)
        return summarize_records(session_ids, get_summary), next_token

    def delete_session(self, session_id: str) -> None:
        context, tenant = self._context, self._context.tenant
        with self._cache.lock_session(session_id) as key:
            cached: CachedSession | None = context.record_cache.get_entry(key)
            context.record_cache.remove_entry(key)
            stored = None
            try:
                if not (
                    stored := self._repository.find_session(session_id, cached.stored if cached else None)
                ):
                    tenant.store.confirm_durability(key)
                    raise make_session_not_found_error(session_id)
            except ServiceError as error:
                if error.reason not in (ErrorReason.DAMAGED_DATA, ErrorReason.COLLECTION_NOT_FOUND):
                    raise
            tenant.store.delete_record(key)
            tenant.index.remove_if_deleted(key)
            with suppress(ServiceError):  # it expires
                tenant.delete_cache(session_id)
            if stored:
                if name := stored.state.settings.collection_name:
                    context.collections.get_session_index(name).remove_if_deleted(key)
                for segment in stored.state.pool.table.segments:
                    context.files.remove_segment_files(segment.metadata.name)

    def add_candidates(
        self, session_id: str, request_id: str, upload: Upload, rounds: Sequence[FeedbackRound]
    ) -> tuple[SessionStatus, RequestRecord]:
        request = WriteRequest(
            request_id,
            compute_checksum("add", upload.checksum, rounds),
            lambda: format1.compute_request_checksum(upload.iterate_format1_messages(), rounds),
        )
        # By pool fingerprint, so that concurrent feedback doesn't cause the vectors to be stored again.
        plans: dict[str, tuple[Addition, PoolChange | None, StagedSegment | None]] = {}

        def plan_write(session: Session) -> PlannedWrite[SessionChange]:
            pool = session.pool
            if session.items_fingerprint not in plans:
                self._repository.load_pool_vectors(session)
                addition = plan_addition(pool, upload.finish_batch(pool.fields))
                pool_change, segment = None if addition.is_no_op else addition.change, None
                if len(addition.new_items.rows):
                    table, segment = writer.plan_table_change(
                        pool.table, new_items=addition.new_items, upload_spool=upload.spool
                    )
                    pool_change = replace(addition.change, table=table)
                plans[session.items_fingerprint] = addition, pool_change, segment
            addition, pool_change, segment = plans[session.items_fingerprint]
            change = session.apply_change(SessionChange(pool=pool_change)).plan_feedback(rounds, time.time())
            is_no_op = addition.is_no_op and not (change.history and len(change.history.events))
            record = RequestRecord(
                request.checksum, is_no_op, addition.added_count, addition.first_generated_id
            )
            return PlannedWrite(
                replace(change, pool=pool_change) if rounds or pool_change else None, record, segment
            )

        with (
            self._cache.open_session(session_id) as cached,
            ItemWriter(self._context, cached.stored.log.key) as writer,
        ):
            cached.stored, record = commit_write(self._repository, cached.stored, request, plan_write)
            cached.unmodeled_revision = cached.session.pool.revision
            return get_session_status(cached.stored), record

    def remove_candidates(
        self, session_id: str, request_id: str, ids: Sequence[Id]
    ) -> tuple[SessionStatus, int]:
        """Return the status afterwards, and how many items the pool had of `ids`."""
        request = WriteRequest(request_id, compute_removal_checksum(ids))

        def plan_write(session: Session) -> PlannedWrite[SessionChange]:
            pool, rows = session.pool, session.pool.items.find_rows(ids)
            if not len(rows := np.unique(rows[rows >= 0])):
                return PlannedWrite(
                    SessionChange() if request_id else None, RequestRecord(request.checksum, True)
                )
            own_rows = rows - pool.collection_items.item_count
            table, segment = writer.plan_table_change(pool.table, own_rows[own_rows >= 0])
            table = replace(table, removed_id_checksums=compute_id_checksums(pool.items.get_ids(rows)))
            change = PoolChange(
                generate_revision(), pool.growth_count, table, removed_serials=pool.items.serials[rows]
            )
            record = RequestRecord(request.checksum, result_count=len(rows))
            return PlannedWrite(SessionChange(pool=change), record, segment, is_essential=True)

        with (
            self._cache.open_session(session_id) as cached,
            ItemWriter(self._context, cached.stored.log.key) as writer,
        ):
            cached.stored, record = commit_write(self._repository, cached.stored, request, plan_write)
            cached.unmodeled_revision = cached.session.pool.revision
            return get_session_status(cached.stored), record.result_count

    def _store_session(
        self,
        session_id: str,
        request: WriteRequest,
        opening: OpeningRequest,
        upload: Upload,
        rounds: Sequence[FeedbackRound],
    ) -> Stored[Session] | None:
        context, key = self._context, self._repository.get_key(session_id)
        plan = plan_opening(context, session_id, opening, upload)
        empty, record = plan.empty_session, RequestRecord(request.checksum)

        def join_collection() -> None:
            # Join first and check second: a deletion then either sees this session, or is seen by it.
            if collection := empty.pool.collection:
                session_index = context.collections.get_session_index(collection.name)
                session_index.add_member(key)
                context.collections.get_collection(collection.name, collection.identity.id)
                session_index.prune_random_sample(context.tenant.session_prefix)

        with ItemWriter(context, key, is_creation=True) as writer:
            table, segment = writer.plan_table_change(
                empty.pool.table, new_items=plan.addition.new_items, upload_spool=upload.spool
            )
            change = plan_first_change(plan, table, opening, rounds)
            change = replace(change, requests={request.id: record} if request.id else {})
            planned = PlannedWrite(change, record, segment)
            return commit_creation(
                context, self._repository, Stored(empty, LogState(key)), planned, join_collection
            )


def _compute_opening_checksum(opening: OpeningRequest) -> int:
    arrays: NamedArrays = {}
    settings_checksum = zlib.crc32(encode_value(encode_settings(opening.settings, arrays), arrays))
    return settings_checksum + int(compute_id_checksums(opening.query_ids).sum())
