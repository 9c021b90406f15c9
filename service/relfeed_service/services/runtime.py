"""The services of one worker, with the caches and the background work that all tenants share."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relfeed_service.domain.errors import ServiceError
from relfeed_service.domain.limits import Limits
from relfeed_service.services.collections import CollectionService
from relfeed_service.services.context import TenantContext
from relfeed_service.services.expiry import apply_idle_timeout
from relfeed_service.services.rounds import RoundService
from relfeed_service.services.session_cache import SessionCache
from relfeed_service.services.sessions import SessionService
from relfeed_service.storage.cleanup import RecordCleaner
from relfeed_service.storage.collection_repository import CollectionRepository
from relfeed_service.storage.matrix_file_cache import MatrixFileCache
from relfeed_service.storage.model_cache import ModelCache
from relfeed_service.storage.record_cache import IDLE_SECONDS, RecordCache
from relfeed_service.storage.segments import SegmentLoader
from relfeed_service.storage.session_repository import SessionRepository
from relfeed_service.storage.store import Store
from relfeed_service.storage.tenant_store import TenantStore

_CLEANUP_INTERVAL = 3.0
_PRUNE_SAMPLE_SIZE = 64

logger = logging.getLogger(__name__)


class TenantServices(NamedTuple):
    context: TenantContext
    sessions: SessionService
    rounds: RoundService
    collections: CollectionService


class ServiceRuntime:
    def __init__(
        self,
        store: Store,
        cache_store: Store,
        matrix_directory: Path,
        limits: Limits,
        cache_size: int,
        matrix_directory_size: int | None,
    ) -> None:
        self._store, self._cache_store, self._limits = store, cache_store, limits
        self._files = MatrixFileCache(matrix_directory, matrix_directory_size)
        self._loader = SegmentLoader(store, self._files)
        self._cleaner = RecordCleaner(store, self._loader, self._files)
        self._record_cache, self._model_cache = RecordCache(cache_size), ModelCache()
        self._services: dict[str, TenantServices] = {}
        self._tenants_with_current_expiry: set[str] = set()
        self._cleaned_at, self._cleanup_lock = -math.inf, threading.Lock()

    @property
    def cached_bytes(self) -> int:
        return self._record_cache.byte_count

    def get_services(self, tenant_name: str) -> TenantServices:
        if tenant_name not in self._services:
            self._services[tenant_name] = self._create_services(tenant_name)
        return self._services[tenant_name]

    def get_stored_bytes(self, tenant_name: str) -> int:
        return self.get_services(tenant_name).context.tenant.get_stored_bytes()

    def check_health(self) -> None:
        """Raise ServiceError unless the store accepts durable writes."""
        self._store.check_health()

    def run_maintenance(self, tenant_names: Iterable[str]) -> None:
        """Evict, erase and expire. Call it about once a second; a step that fails is repeated later."""
        self._record_cache.evict_entries(idle_only=not self._files.is_space_requested())
        try:
            for store in {self._store, self._cache_store}:
                store.run_maintenance()
            if time.monotonic() - self._cleaned_at >= _CLEANUP_INTERVAL:
                self._cleaned_at = time.monotonic()
                self.erase_deleted_items()
                self._files.remove_idle_files(IDLE_SECONDS)
                for tenant_name in tenant_names:
                    self._expire_sessions(tenant_name)
        except (ServiceError, OSError) as error:
            logger.debug("maintenance is postponed: %s", error)

    def erase_deleted_items(self) -> None:
        with self._cleanup_lock:
            for key in self._cleaner.list_due_keys():
                self._cleaner.clean_record(
                    self.get_services(TenantStore.get_tenant_name(key)).context.tenant, key
                )
            self._cleaner.erase_matrix_files()

    def close(self) -> None:
        self._model_cache.close()
        self._loader.close()
        with suppress(ServiceError, OSError):  # the next server finds what is left
            self.erase_deleted_items()
        for store in {self._store, self._cache_store}:
            store.close()

    def _expire_sessions(self, tenant_name: str) -> None:
        context = self.get_services(tenant_name).context
        if tenant_name not in self._tenants_with_current_expiry:
            apply_idle_timeout(context)
            self._tenants_with_current_expiry.add(tenant_name)
        context.tenant.prune_expired_records(_PRUNE_SAMPLE_SIZE)

    def _create_services(self, tenant_name: str) -> TenantServices:
        tenant = TenantStore(tenant_name, self._store, self._cache_store, self._limits.tenant_quota)
        collections = CollectionRepository(tenant, self._loader, self._record_cache, self._limits)
        context = TenantContext(
            tenant,
            SessionRepository(collections, self._loader, self._limits),
            collections,
            self._limits,
            self._loader,
            self._files,
            self._record_cache,
            self._model_cache,
            self._cleaner,
        )
        cache = SessionCache(context)
        return TenantServices(
            context, SessionService(context, cache), RoundService(context, cache), CollectionService(context)
        )
