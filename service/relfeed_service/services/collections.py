"""Creating, changing, listing and deleting collections."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from relfeed_service.domain.additions import ItemBatch, NewItems
from relfeed_service.domain.collection import Collection, CollectionChange, CollectionIdentity
from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids, make_field_error
from relfeed_service.domain.ids import Id, IdIndex, compute_id_checksums
from relfeed_service.domain.requests import RequestRecord, check_request_id
from relfeed_service.services.context import TenantContext
from relfeed_service.services.ingestion import Upload
from relfeed_service.services.listing import UnreadableRecord, summarize_records, suppress_corruption_error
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
from relfeed_service.storage.collection_repository import MAX_NAME_BYTES
from relfeed_service.storage.record_log import LogState, Stored, make_upload_lost_error

type CollectionWrite = PlannedWrite[CollectionChange]


class CollectionService:
    def __init__(self, context: TenantContext) -> None:
        self._context, self._repository = context, context.collections

    def check_new_collection(self, name: str, request_id: str) -> None:
        """Check what needs no vectors, so that the caller doesn't upload them in vain."""
        check_request_id(request_id)
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise make_field_error(f"a collection's name must have 1 to {MAX_NAME_BYTES} bytes")
        if (existing := self._repository.find_collection(name)) and request_id not in existing.state.requests:
            raise _make_name_conflict_error(name)

    def create_collection(self, name: str, request_id: str, upload: Upload) -> Collection:
        batch, key = upload.finish_batch(()), self._repository.get_key(name)
        if not _require_plain_items(batch).vectors:
            raise make_field_error("a collection needs at least one item")
        request = WriteRequest(
            request_id,
            compute_checksum("create", upload.checksum),
            lambda: format1.compute_request_checksum(upload.iterate_format1_messages(), None),
        )
        with (
            self._context.record_cache.lock_record(key),
            ItemWriter(self._context, key, is_creation=True) as writer,
        ):
            if not self._repository.find_collection(name):
                empty = Collection(name, CollectionIdentity(os.urandom(12).hex(), time.time()))
                rows, record = np.arange(upload.spool.row_count), RequestRecord(request.checksum)
                new_items = NewItems(rows, batch.id_index or IdIndex(range(len(rows))), rows)
                table, segment = writer.plan_table_change(
                    empty.table, new_items=new_items, upload_spool=upload.spool
                )
                change = CollectionChange(1, {request_id: record} if request_id else {}, table)
                planned = PlannedWrite(change, record, segment)
                if stored := commit_creation(
                    self._context, self._repository, Stored(empty, LogState(key)), planned
                ):
                    return stored.state
        if (existing := self._repository.find_collection(name)) is None:
            raise make_upload_lost_error()
        if not (earlier := existing.state.requests.get(request_id)) or not request.is_retry_of(earlier):
            raise _make_name_conflict_error(name)
        self._context.tenant.store.confirm_durability(key, existing.log.end)
        return existing.state

    def get_collection(self, name: str) -> Collection:
        return self._repository.get_collection(name).state

    def list_collections(
        self, page_size: int, page_token: str
    ) -> tuple[list[Collection | UnreadableRecord], str]:
        tenant = self._context.tenant
        hex_names, next_token = tenant.list_page(tenant.collection_prefix, page_size, page_token)
        names = [bytes.fromhex(name).decode() for name in hex_names]
        return summarize_records(names, self.get_collection), next_token

    def upsert_items(self, name: str, request_id: str, upload: Upload) -> tuple[Collection, int]:
        """Return the collection afterwards, and how many items were new."""
        request = WriteRequest(request_id, compute_checksum("upsert", upload.checksum))

        def plan_upsert(collection: Collection, writer: ItemWriter) -> CollectionWrite:
            table = collection.table
            batch = _require_plain_items(upload.finish_batch(collection.table.fields))
            if batch.vectors and batch.id_index is None:
                raise make_field_error("ids: an upsert needs an id for each vector")
            id_index = batch.id_index or IdIndex([])
            rows = table.items.find_rows(id_index.ids)
            existing_items = table.items.select_rows(rows[rows >= 0])
            self._context.loader.load_vectors(
                self._repository.get_key(name), [p.segment for p in existing_items.parts]
            )
            is_new, is_changed = rows < 0, table.items.find_changed_vectors(rows, batch.vectors)
            if not len(written_rows := np.flatnonzero(is_new | is_changed)):
                return _plan_no_op(collection, request)
            serials = table.next_serial - 1 + np.cumsum(is_new)
            serials[is_changed] = table.items.serials[rows[is_changed]]
            new_items = NewItems.from_rows(id_index, written_rows, serials[written_rows])
            change, segment = writer.plan_table_change(table, rows[is_changed], new_items, upload.spool)
            record = RequestRecord(request.checksum, result_count=int(is_new.sum()))
            return PlannedWrite(CollectionChange(collection.version + 1, table=change), record, segment)

        return self._change_items(name, request, plan_upsert)

    def remove_items(self, name: str, request_id: str, ids: Sequence[Id]) -> tuple[Collection, int]:
        """Return the collection afterwards, and how many items it had of `ids`."""
        request = WriteRequest(request_id, compute_removal_checksum(ids))

        def plan_removal(collection: Collection, writer: ItemWriter) -> CollectionWrite:
            items = collection.table.items
            rows = items.find_rows(ids)
            if not len(rows := np.unique(rows[rows >= 0])):
                return _plan_no_op(collection, request)
            change, segment = writer.plan_table_change(collection.table, rows)
            change = replace(change, removed_id_checksums=compute_id_checksums(items.get_ids(rows)))
            record = RequestRecord(request.checksum, result_count=len(rows))
            return PlannedWrite(CollectionChange(collection.version + 1, table=change), record, segment, True)

        return self._change_items(name, request, plan_removal)

    def delete_collection(self, name: str) -> None:
        context, key, segments = self._context, self._repository.get_key(name), None
        with suppress_corruption_error():
            stored = self._repository.find_collection(name)
            if stored is None:
                context.tenant.store.confirm_durability(key)
            segments = (stored or self._repository.get_collection(name)).state.table.segments
        if not context.tenant.store.delete_record(key):
            session_count = self._repository.get_session_index(name).prune_members()
            if session_count or not context.tenant.store.delete_record(key):
                raise ServiceError(
                    ErrorReason.COLLECTION_IN_USE,
                    f"the collection {format_ids([name])} is in use by {session_count or 1:,} session(s): "
                    "delete them first",
                )
        context.tenant.index.remove_if_deleted(key)
        context.record_cache.remove_entry(key)
        for segment in segments or ():
            context.files.remove_segment_files(segment.metadata.name)

    def _change_items(
        self,
        name: str,
        request: WriteRequest,
        plan_change: Callable[[Collection, ItemWriter], CollectionWrite],
    ) -> tuple[Collection, int]:
        context, key = self._context, self._repository.get_key(name)
        with context.record_cache.lock_record(key), ItemWriter(context, key) as writer:
            stored = self._repository.load_collection(name)
            if stored.log.is_format1:  # its sessions name items by id, which a removal must not leave behind
                for session_key in self._repository.get_session_index(name).iterate_members():
                    with suppress_corruption_error():
                        context.sessions.upgrade_format(
                            session_key.removeprefix(context.tenant.session_prefix)
                        )
            stored, record = commit_write(
                self._repository, stored, request, lambda state: plan_change(state, writer)
            )
        return stored.state, record.result_count


def _plan_no_op(collection: Collection, request: WriteRequest) -> CollectionWrite:
    """Store the request id alone, so that a late retry can't undo a later change."""
    change = CollectionChange(collection.version) if request.id else None
    return PlannedWrite(change, RequestRecord(request.checksum, is_no_op=True), is_essential=True)


def _require_plain_items(batch: ItemBatch) -> ItemBatch:
    if batch.member_ids or batch.example_ids:
        raise make_field_error("a collection needs a vector for each item, and no examples_only")
    if len(batch.collection_scores) or not np.isnan(batch.vector_scores).all():
        raise make_field_error("scores belong to a query: give them to the session, not to the collection")
    return batch


def _make_name_conflict_error(name: str) -> ServiceError:
    return ServiceError(
        ErrorReason.COLLECTION_EXISTS,
        f"a collection named {format_ids([name])} exists: delete it, or choose another name",
    )
