"""Loads and stores one tenant's collections."""

from dataclasses import replace

from relfeed_service.domain.collection import Collection, CollectionChange
from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids
from relfeed_service.domain.limits import Limits
from relfeed_service.storage import format1
from relfeed_service.storage.record_cache import HEAP_BYTES_PER_REQUEST, RecordCache
from relfeed_service.storage.record_index import RecordIndex
from relfeed_service.storage.record_log import (
    LogState,
    PendingEntry,
    Stored,
    append_entry,
    prepare_entry,
    read_entries,
    retry_on_missing_blobs,
    stage_entry,
)
from relfeed_service.storage.schema import decode_collection_change, encode_collection_change
from relfeed_service.storage.segments import SegmentLoader, StagedSegment
from relfeed_service.storage.tenant_store import TenantStore

MAX_NAME_BYTES = 256


class CollectionRepository:
    """It keeps the worker's copy of each collection, which all sessions on it share."""

    def __init__(
        self, tenant: TenantStore, loader: SegmentLoader, cache: RecordCache, limits: Limits
    ) -> None:
        self.tenant, self._loader, self._cache, self._limits = tenant, loader, cache, limits

    def get_key(self, name: str) -> str:
        return self.tenant.collection_prefix + name.encode().hex()

    def get_session_index(self, name: str) -> RecordIndex:
        """Return the sessions on a collection. The store doesn't delete a collection while there are any."""
        return RecordIndex(self.tenant.store, self.get_key(name))

    def find_collection(self, name: str) -> Stored[Collection] | None:
        """Return the current state, without loading its ids."""
        key = self.get_key(name)
        known: Stored[Collection] | None = self._cache.get_entry(key)
        if len(name) > MAX_NAME_BYTES or not (
            new := read_entries(self.tenant, known.log if known else LogState(key))
        ):
            self._cache.remove_entry(key)
            return None
        collection = known.state if known else None
        for entry in new.entries:
            decode_change = format1.convert_collection if new.log.is_format1 else decode_collection_change
            change = decode_change(entry, self._loader.get_segment)
            if change.identity:
                collection = Collection(name, change.identity)
            assert collection
            collection = collection.apply_change(change)
        assert collection
        return self.keep_copy(Stored(collection, new.log))

    def get_collection(self, name: str, expected_id: str | None = None) -> Stored[Collection]:
        if (stored := self.find_collection(name)) is None:
            raise ServiceError(
                ErrorReason.COLLECTION_NOT_FOUND, f"there is no collection named {format_ids([name])}"
            )
        if expected_id not in (None, stored.state.identity.id):
            raise ServiceError(
                ErrorReason.COLLECTION_NOT_FOUND, f"the collection {format_ids([name])} was replaced"
            )
        return stored

    @retry_on_missing_blobs
    def load_collection(self, name: str, expected_id: str | None = None) -> Stored[Collection]:
        """Return the current state, with its ids loaded."""
        stored = self.get_collection(name, expected_id)
        self._loader.load_ids(stored.log.key, stored.state.table.segments)
        return stored

    def load_vectors(self, collection: Collection) -> None:
        self._loader.load_vectors(self.get_key(collection.name), collection.table.segments)

    def refresh_record(self, stored: Stored[Collection]) -> Stored[Collection]:
        return self.load_collection(stored.state.name)

    def prepare_change(
        self,
        stored: Stored[Collection],
        change: CollectionChange,
        segment: StagedSegment | None,
        is_essential: bool,
    ) -> tuple[Collection, PendingEntry]:
        """Check the limits and stage the change. Return the state after it, and its entry."""
        collection = stored.state.apply_change(change)
        if is_snapshot := stored.log.needs_snapshot(self._limits.max_log_bytes):
            change = collection.to_snapshot()
            collection = replace(collection, requests=change.requests)
        entry = prepare_entry(stored.log, encode_collection_change(change), is_snapshot, segment)
        if not is_essential:
            self._limits.check_item_count(collection.table.item_count)
            collection.table.check_limits(self._limits)
        stage_entry(self.tenant, entry, collection.table.stored_bytes, is_essential)
        return collection, entry

    def append_change(self, collection: Collection, entry: PendingEntry) -> Stored[Collection] | None:
        log = append_entry(self.tenant, entry, None)
        return self.keep_copy(Stored(collection, log)) if log else None

    def keep_copy(self, stored: Stored[Collection]) -> Stored[Collection]:
        heap_bytes = stored.state.table.heap_bytes + HEAP_BYTES_PER_REQUEST * len(stored.state.requests)
        self._cache.put_entry(stored.log.key, stored, heap_bytes + stored.log.byte_count)
        return stored
