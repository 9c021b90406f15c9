"""A worker's copy of each session that it served lately, with its model."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.domain.model_arrays import ModelArrays
from relfeed_service.domain.questions import QuestionBatch
from relfeed_service.domain.session import Session
from relfeed_service.services.context import TenantContext
from relfeed_service.services.queries import SessionModel
from relfeed_service.storage.record_cache import HEAP_BYTES_PER_REQUEST, IDLE_SECONDS
from relfeed_service.storage.record_log import Stored
from relfeed_service.storage.session_repository import make_session_not_found_error

SESSION_ID_PATTERN = re.compile("[0-9a-f]{32}")
_HEAP_BYTES_PER_SESSION = 8 << 10


@dataclass(eq=False)
class CachedSession:
    stored: Stored[Session]
    model: SessionModel | None = None
    unleased_batch: QuestionBatch | None = None  # this worker's latest questions without a lease
    unmodeled_revision: str | None = None  # of a pool that this worker just wrote, so it has no cached model
    cache_renewed_at: float = 0.0

    @property
    def session(self) -> Session:
        return self.stored.state

    @property
    def nbytes(self) -> int:
        session, log = self.stored
        state_bytes = 3 * log.byte_count + HEAP_BYTES_PER_REQUEST * len(session.requests)
        return (
            _HEAP_BYTES_PER_SESSION
            + state_bytes
            + session.pool.heap_bytes
            + (self.model.nbytes if self.model else 0)
        )


class SessionCache:
    def __init__(self, context: TenantContext) -> None:
        self._context, self._repository = context, context.sessions

    @contextmanager
    def lock_session(self, session_id: str) -> Iterator[str]:
        """Exclude this worker's other calls on the session, and yield its key."""
        if not SESSION_ID_PATTERN.fullmatch(session_id):
            raise make_session_not_found_error(session_id)
        key = self._repository.get_key(session_id)
        with self._context.record_cache.lock_record(key):
            yield key

    @contextmanager
    def open_session(self, session_id: str, allow_stale: bool = False) -> Iterator[CachedSession]:
        """Yield the session, locked and current. A write can `allow_stale`, since its append detects that."""
        record_cache = self._context.record_cache
        with self.lock_session(session_id) as key:
            cached: CachedSession | None = record_cache.get_entry(key)
            try:
                cached = self._refresh_copy(session_id, cached, allow_stale)
                yield cached
            except ServiceError as error:
                if error.reason in (ErrorReason.SESSION_NOT_FOUND, ErrorReason.COLLECTION_NOT_FOUND):
                    cached = None
                    record_cache.remove_entry(key)
                raise
            finally:
                if cached:
                    self.keep_copy(cached)

    def load_model(self, cached: CachedSession) -> SessionModel:
        """Return the session's model. Loading its vectors may advance `cached` to a later state."""
        cached.stored = self._repository.load_vectors(cached.stored)
        return self.get_model(cached, cached.session)

    def get_model(self, cached: CachedSession, session: Session) -> SessionModel:
        """Return the model for `session`, which is the state of `cached` or a later one."""
        context, fingerprint = self._context, session.items_fingerprint
        if cached.model is None or cached.model.pool_fingerprint != fingerprint:
            self._repository.load_pool_vectors(session)
            if cached.unmodeled_revision == session.pool.revision:
                sizes = cached.model.arrays.stored_sizes if cached.model and cached.model.arrays else {}
                arrays = ModelArrays(fingerprint, {}, sizes)
            else:
                arrays = context.model_cache.load_arrays(context.tenant, session.id, fingerprint)
            cached.model = SessionModel(session, arrays)
        return cached.model

    def keep_copy(self, cached: CachedSession) -> None:
        """Count the copy against the worker's budget, and share the arrays that its model built."""
        context, (session, log), now = self._context, cached.stored, time.time()
        context.record_cache.put_entry(log.key, cached, cached.nbytes)
        if cached.model and (arrays := cached.model.arrays):
            ttl = IDLE_SECONDS if log.expires_at is None else min(max(log.expires_at - now, 1), IDLE_SECONDS)
            if arrays.built:
                context.model_cache.save_arrays(context.tenant, session.id, arrays, ttl)
                cached.cache_renewed_at = now
            elif arrays.stored_sizes and now - cached.cache_renewed_at > ttl / 3:
                context.model_cache.renew_expiry(context.tenant, session.id, ttl)
                cached.cache_renewed_at = now

    def _refresh_copy(
        self, session_id: str, cached: CachedSession | None, allow_stale: bool
    ) -> CachedSession:
        if cached and allow_stale and not cached.session.pool.collection:
            return cached
        if (stored := self._repository.find_session(session_id, cached.stored if cached else None)) is None:
            raise make_session_not_found_error(session_id)
        if cached is None or cached.session.opening.created_at != stored.state.opening.created_at:
            cached = CachedSession(stored)
        cached.stored = stored if allow_stale else self._repository.refresh_ttl(stored)
        return cached
