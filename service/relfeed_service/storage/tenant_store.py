"""One tenant's part of the store: its keys, its index of records, and its quota."""

from relfeed_service.domain.errors import ErrorReason, ServiceError, make_field_error
from relfeed_service.storage.record_index import RecordIndex
from relfeed_service.storage.store import Store

_RECORD_OVERHEAD_BYTES = 1024
_DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE = 100, 1000


class TenantStore:
    """Names enter keys in hexadecimal, so any text is safe there."""

    def __init__(self, tenant: str, store: Store, cache_store: Store, quota: int | None) -> None:
        self.store, self.cache_store, self._quota = store, cache_store, quota
        self._prefix = tenant.encode().hex()
        self._index_key = f"{self._prefix}:all"
        self.index = RecordIndex(store, self._index_key)
        self.session_prefix = f"{self._prefix}:session:"
        self.collection_prefix = f"{self._prefix}:collection:"
        self.policy_key = f"{self._prefix}:policy"
        self._cache_prefix = f"{self._prefix}:cache:"  # of the index members that stand for model caches

    @staticmethod
    def get_tenant_name(key: str) -> str:
        return bytes.fromhex(key.partition(":")[0]).decode()

    def get_cache_key(self, session_id: str) -> str:
        return f"{self.session_prefix}{session_id}:cache"

    def get_stored_bytes(self) -> int:
        return self.store.get_total_size(self._index_key)

    def list_page(self, prefix: str, page_size: int, page_token: str) -> tuple[list[str], str]:
        """Return the hexadecimal names on one page, and the token of the next page."""
        if page_token.strip("0123456789abcdef"):
            raise make_field_error("page_token must come from an earlier response")
        page_size = min(page_size or _DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE)
        names = [key.removeprefix(prefix) for key in self.index.list_page(prefix, page_token, page_size + 1)]
        return names[:page_size], names[page_size - 1] if len(names) > page_size else ""

    def require_space(self, key: str, byte_count: int) -> None:
        if byte_count > (available_bytes := self.store.get_available_bytes(key)):
            raise ServiceError(
                ErrorReason.STORE_FULL,
                f"the write requires {byte_count:,} bytes, but the store has {max(available_bytes, 0):,} "
                "available: delete sessions or collections, or increase its capacity. "
                "Ordinary feedback is still accepted",
            )

    def reserve_quota(self, key: str, byte_count: int, is_enforced: bool) -> None:
        """Set the size of a record. At the quota, first release expired records and model caches."""
        size, quota = byte_count + _RECORD_OVERHEAD_BYTES, self._quota if is_enforced else None
        if self.index.add_member(key, size, quota):
            return
        for member in self.index.iterate_members(self._cache_prefix):
            self.delete_cache(member.removeprefix(self._cache_prefix))
        self.index.prune_members(self.session_prefix)
        self.index.prune_members(self.collection_prefix)
        if not self.index.add_member(key, size, quota):
            raise ServiceError(
                ErrorReason.QUOTA_EXCEEDED,
                f"{byte_count:,} bytes would exceed the tenant's quota of {quota:,}: "
                "delete sessions or collections",
            )

    def reserve_cache_quota(self, session_id: str, byte_count: int) -> bool:
        return self.index.add_member(self._cache_prefix + session_id, byte_count, self._quota)

    def delete_cache(self, session_id: str) -> None:
        self.cache_store.delete_record(self.get_cache_key(session_id))
        self.store.remove_member(self._index_key, self._cache_prefix + session_id)

    def prune_expired_records(self, sample_size: int) -> None:
        """Release the quota of some sessions and model caches that have expired."""
        self.index.prune_random_sample(self.session_prefix, sample_size)
        for member in self.index.list_random_sample(self._cache_prefix, sample_size):
            if not self.cache_store.has_record(self.get_cache_key(member.removeprefix(self._cache_prefix))):
                self.store.remove_member(self._index_key, member)
