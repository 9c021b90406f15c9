"""Graphs, Laplacians and priors, cached in the store so that another replica needn't rebuild them."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from relfeed_service import methods
from relfeed_service.domain.errors import ServiceError
from relfeed_service.domain.model_arrays import CachedArrays, ModelArrays
from relfeed_service.storage.executor import BackgroundExecutor
from relfeed_service.storage.record_cache import IDLE_SECONDS
from relfeed_service.storage.serialization import decode_value, encode_value
from relfeed_service.storage.store import LOG_START
from relfeed_service.storage.tenant_store import TenantStore

_MAX_BACKLOG = 8
_WRITE_DELAY_SECONDS = 0.05  # so that a write delays neither the first questions nor a program's first rounds
_RESERVED_BYTES = 32 << 20  # a cache never takes the last of a store's space

logger = logging.getLogger(__name__)


class ModelCache:
    """A background thread writes the entries. One that is missing, corrupt or stale is rebuilt on use."""

    def __init__(self) -> None:
        self._executor = BackgroundExecutor(1, "model-cache")
        self._backlog = threading.Semaphore(_MAX_BACKLOG)
        source_paths = sorted(Path(methods.__file__).parent.rglob("*.py"))
        self._source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, source_paths))).hexdigest()[:16]

    def load_arrays(self, tenant: TenantStore, session_id: str, pool_fingerprint: str) -> ModelArrays:
        key, stored, sizes = tenant.get_cache_key(session_id), {}, {}
        try:
            names = tenant.cache_store.list_blob_names(key)
            for name, blob in zip(
                names, tenant.cache_store.get_blobs(key, names) if names else (), strict=True
            ):
                fields, arrays, _ = decode_value(blob or b"")
                sizes[name] = len(blob or b"")
                if fields.get("source") == self._source_hash and fields["inputs"].startswith(
                    pool_fingerprint
                ):
                    stored[name] = CachedArrays(fields["inputs"], arrays)
        except ServiceError as error:
            logger.info("rebuilding a cached model that can't be read: %s", error)
        return ModelArrays(pool_fingerprint, stored, sizes)

    def save_arrays(self, tenant: TenantStore, session_id: str, arrays: ModelArrays, ttl: float) -> None:
        built, arrays.built = arrays.built, {}
        self._submit_background_task(
            lambda: self._write_arrays(tenant, session_id, built, arrays.stored_sizes, ttl)
        )

    def renew_expiry(self, tenant: TenantStore, session_id: str, ttl: float = IDLE_SECONDS) -> None:
        key = tenant.get_cache_key(session_id)
        self._submit_background_task(lambda: tenant.cache_store.set_expiry(key, LOG_START, ttl))

    def close(self) -> None:
        self._executor.shutdown()

    def _write_arrays(
        self,
        tenant: TenantStore,
        session_id: str,
        built: dict[str, CachedArrays],
        sizes: dict[str, int],
        ttl: float,
    ) -> None:
        key, session_key = tenant.get_cache_key(session_id), tenant.session_prefix + session_id
        if not tenant.store.has_record(session_key):
            return
        blobs = {
            name: encode_value({"source": self._source_hash, "inputs": entry.fingerprint}, entry.arrays)
            for name, entry in built.items()
        }
        new_sizes = {name: len(blob) for name, blob in blobs.items()}
        has_space = sum(new_sizes.values()) + _RESERVED_BYTES < tenant.cache_store.get_available_bytes(key)
        if has_space and tenant.reserve_cache_quota(session_id, sum((sizes | new_sizes).values())):
            sizes |= new_sizes
            tenant.cache_store.put_blobs(key, blobs, ttl)
            if not tenant.store.has_record(session_key):
                tenant.delete_cache(session_id)

    def _submit_background_task(self, task: Callable[[], None]) -> None:
        start_time = time.monotonic() + _WRITE_DELAY_SECONDS

        def run_task() -> None:
            try:
                time.sleep(max(start_time - time.monotonic(), 0))
                task()
            except Exception as error:
                logger.warning("a model was not cached: %s", error)
            finally:
                self._backlog.release()

        if self._backlog.acquire(blocking=False):
            self._executor.submit(run_task)
