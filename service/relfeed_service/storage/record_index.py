"""Lists of records: a tenant's sessions and collections, and the sessions that use a collection.

A member is a record's key. It is added while the record is staged and removed after the record is deleted,
so an index may name a record that has expired, but never misses one that exists.
"""

import os
from collections.abc import Iterator

from relfeed_service.storage.store import Store

_PAGE_SIZE = 500


class RecordIndex:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key

    def add_member(self, member: str, size: int = 0, limit: int | None = None) -> bool:
        """Add or resize a member, unless the total size would exceed `limit`."""
        return self._store.add_member(self._key, member, size, limit)

    def remove_if_deleted(self, member: str) -> bool:
        """Remove a member whose record doesn't exist, and return whether it was removed."""
        if self._store.has_record(member):
            return False
        size = self._store.remove_member(self._key, member)
        if size is not None and self._store.has_record(member):  # created again in the meantime
            self._store.add_member(self._key, member, size)
            return False
        return True

    def list_page(self, prefix: str, after: str, count: int) -> list[str]:
        members = self._store.list_members(self._key, prefix + after, count)
        return [member for member in members if member.startswith(prefix)]

    def iterate_members(self, prefix: str = "") -> Iterator[str]:
        after = ""
        while page := self.list_page(prefix, after, _PAGE_SIZE):
            yield from page
            after = page[-1].removeprefix(prefix)

    def prune_members(self, prefix: str = "") -> int:
        """Remove the members whose records are deleted, and count the others."""
        return sum(not self.remove_if_deleted(member) for member in self.iterate_members(prefix))

    def list_random_sample(self, prefix: str, count: int) -> list[str]:
        """Return consecutive members from a random start. Their names are random hexadecimal."""
        members = self.list_page(prefix, os.urandom(4).hex(), count)
        return (
            members
            if len(members) == count
            else list({*members, *self.list_page(prefix, "", count - len(members))})
        )

    def prune_random_sample(self, prefix: str, count: int = 2) -> None:
        """Called about as often as members are added, this bounds the fraction of stale ones."""
        for member in self.list_random_sample(prefix, count):
            self.remove_if_deleted(member)
