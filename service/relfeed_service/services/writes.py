"""What every write does: recognize a retry, or else plan a change and append it exactly once."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from relfeed_service.domain.additions import NewItems
from relfeed_service.domain.collection import Collection, CollectionChange
from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.domain.feedback import FeedbackRound
from relfeed_service.domain.ids import Id, IdIndex, compute_id_checksums
from relfeed_service.domain.item_table import ItemTable, TableChange
from relfeed_service.domain.items import NO_ROWS, SLICE_ROWS, take_rows
from relfeed_service.domain.requests import RequestRecord, check_request_id
from relfeed_service.domain.session import Session, SessionChange
from relfeed_service.methods.arrays import IndexArray
from relfeed_service.methods.deadline import check_deadline
from relfeed_service.services.context import TenantContext
from relfeed_service.storage.cleanup import WriteRegistration
from relfeed_service.storage.record_log import PendingEntry, Stored, make_upload_lost_error
from relfeed_service.storage.segments import StagedSegment, build_segment
from relfeed_service.storage.spool import VectorSpool
from relfeed_service.storage.tenant_store import TenantStore


@dataclass(frozen=True)
class WriteRequest:
    id: str
    checksum: int
    compute_format1_checksum: Callable[[], int] | None = None

    def __post_init__(self) -> None:
        check_request_id(self.id)

    def is_retry_of(self, record: RequestRecord) -> bool:
        if not record.is_format1:
            return record.checksum == self.checksum
        return (
            self.compute_format1_checksum is not None and record.checksum == self.compute_format1_checksum()
        )

    def require_retry_of(self, record: RequestRecord) -> None:
        if not self.is_retry_of(record):
            raise ServiceError(
                ErrorReason.REQUEST_ID_REUSED,
                f"request_id {format_ids([self.id])} was used for another write: give each write a new one",
            )


class PlannedWrite[Change](NamedTuple):
    change: Change | None  # None if there is nothing to store
    record: RequestRecord
    segment: StagedSegment | None = None
    is_essential: bool = False  # succeeds at the limits and the quota, as a removal must


class Repository[State, Change](Protocol):
    tenant: TenantStore

    def refresh_record(self, stored: Stored[State]) -> Stored[State]: ...

    def prepare_change(
        self, stored: Stored[State], change: Change, segment: StagedSegment | None, is_essential: bool
    ) -> tuple[State, PendingEntry]: ...

    def append_change(self, state: State, entry: PendingEntry, /) -> Stored[State] | None: ...


def compute_checksum(operation: str, upload_checksum: int = 0, rounds: Sequence[FeedbackRound] = ()) -> int:
    """Return the stored checksum of a write. The order of the answers within a round doesn't matter."""
    checksum = zlib.crc32(f"{operation} {upload_checksum:x}".encode())
    for feedback in rounds:
        answers = np.array(list(feedback.answers.values()), "<f8")
        id_checksums = compute_id_checksums(list(feedback.answers)).tolist()
        answer_sum = sum(map(zlib.crc32, answers, id_checksums, strict=True))
        checksum = zlib.crc32(f"{answer_sum:x} {feedback.reviewer}".encode(), checksum)
    return checksum


def compute_removal_checksum(ids: Sequence[Id]) -> int:
    return compute_checksum("remove", int(np.unique(compute_id_checksums(ids)).sum()))


def commit_write[State: (Session, Collection), Change: (SessionChange, CollectionChange)](
    repository: Repository[State, Change],
    stored: Stored[State],
    request: WriteRequest,
    plan_write: Callable[[State], PlannedWrite[Change]],
) -> tuple[Stored[State], RequestRecord]:
    """Return the state after the write, and its record.

    It plans against `stored`, the worker's copy, so a write usually takes one trip to the store. If the copy
    turns out to be stale, it reads the new entries and plans again.
    """
    while True:
        check_deadline()
        rejection, is_appended = None, False
        if (record := stored.state.requests.get(request.id)) is None:
            try:
                planned = plan_write(stored.state)
            except ServiceError as error:
                rejection = error
            else:
                record = planned.record
                if is_appended := planned.change is not None:
                    change: Any = planned.change
                    change = replace(change, requests={request.id: record} if request.id else {})
                    prepared = repository.prepare_change(
                        stored, change, planned.segment, planned.is_essential
                    )
                    if committed := repository.append_change(*prepared):
                        return committed, record
        copy, stored = stored, repository.refresh_record(stored)
        was_stale = (
            stored.log.end != copy.log.end or stored.state.items_fingerprint != copy.state.items_fingerprint
        )
        if was_stale and request.id not in stored.state.requests:
            continue
        if earlier_record := stored.state.requests.get(request.id):
            request.require_retry_of(record := earlier_record)
        elif record is None or is_appended:
            raise rejection or make_upload_lost_error()
        repository.tenant.store.confirm_durability(stored.log.key, stored.log.end)
        return stored, record


class ItemWriter:
    """Builds the segments of one write to a record's items, and has them cleaned up when it ends."""

    def __init__(self, context: TenantContext, key: str, is_creation: bool = False) -> None:
        self._context, self._key, self._is_creation = context, key, is_creation
        self._registration = WriteRegistration.from_record_key(key)
        self._spools, self._segment_count = ExitStack(), 0

    def plan_table_change(
        self,
        table: ItemTable,
        dead_rows: IndexArray = NO_ROWS,
        new_items: NewItems | None = None,
        upload_spool: VectorSpool | None = None,
    ) -> tuple[TableChange, StagedSegment]:
        """Plan to delete `dead_rows` of the table, and to add `new_items` from `upload_spool`."""
        context, new_items = self._context, new_items or NewItems(NO_ROWS, IdIndex([]), NO_ROWS)
        if not (self._segment_count or self._is_creation):  # the blobs of a failed creation expire
            context.cleaner.register_write(self._registration)
        name = f"{self._registration.write_id}.{self._segment_count}"
        self._segment_count += 1

        change, moved_items = table.plan_merge(dead_rows, len(new_items.rows))
        spool, id_index, serials = upload_spool, new_items.id_index, new_items.serials
        if spool is None or moved_items.item_count or len(new_items.rows) < spool.row_count:
            context.loader.load_vectors(self._key, [part.segment for part in moved_items.parts])
            spool = self._spools.enter_context(VectorSpool(context.files))
            for _, vectors in moved_items.iterate_slices():
                spool.append_vectors(vectors)
            uploaded_vectors = upload_spool.get_vectors() if upload_spool else {}
            for start in range(0, len(new_items.rows), SLICE_ROWS):
                spool.append_vectors(take_rows(uploaded_vectors, new_items.rows[start : start + SLICE_ROWS]))
            id_index = IdIndex([*moved_items.get_ids(np.arange(moved_items.item_count)), *id_index.ids])
            serials = np.concatenate([moved_items.serials, serials])
        staged = StagedSegment(
            context.loader.register_segment(build_segment(name, id_index, serials, spool)), spool
        )
        return change.add_segment(staged.segment), staged

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._spools.close()
        if self._segment_count and not self._is_creation:
            self._context.cleaner.finish_write(self._registration)
            if error_type:  # release the quota and the space now
                self._context.cleaner.clean_record(self._context.tenant, self._key)


def commit_creation[State, Change](
    context: TenantContext,
    repository: Repository[State, Change],
    empty: Stored[State],
    planned: PlannedWrite[Change],
    before_append: Callable[[], None] | None = None,
) -> Stored[State] | None:
    """Stage a new record and append its first entry. Return None if another upload came first."""
    store, key, segment, committed = context.tenant.store, empty.log.key, planned.segment, None
    assert segment and planned.change
    orphaned_blobs = store.list_blob_names(key)  # of an earlier attempt whose server died
    try:
        prepared = repository.prepare_change(empty, planned.change, segment, is_essential=False)
        if before_append:
            before_append()
    except BaseException:
        _discard_upload(context, key, segment)
        raise
    # If the append raises, it may have committed, so the blobs stay. Otherwise they expire.
    if (committed := repository.append_change(*prepared)) is None:
        _discard_upload(context, key, segment)
    elif orphaned_blobs:
        store.delete_blobs(key, orphaned_blobs)
    return committed


def _discard_upload(context: TenantContext, key: str, segment: StagedSegment) -> None:
    context.files.remove_segment_files(segment.name)
    with suppress(ServiceError):  # what can't be deleted now expires
        store = context.tenant.store
        if names := [name for name in store.list_blob_names(key) if name.startswith(segment.name)]:
            store.delete_blobs(key, names)
        context.tenant.index.remove_if_deleted(key)
