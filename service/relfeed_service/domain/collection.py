"""A collection: items that are uploaded once and searched by many sessions."""

from dataclasses import dataclass, field, replace

from relfeed_service.domain.item_table import ItemTable, TableChange
from relfeed_service.domain.requests import RequestLog, prune_requests


@dataclass(frozen=True)
class CollectionIdentity:
    id: str  # random, since a name can be used again for other items
    created_at: float


@dataclass(frozen=True, eq=False)
class CollectionChange:
    """One log entry. The first entry of a log has `identity`, and holds the whole state."""

    version: int
    requests: RequestLog = field(default_factory=dict)
    table: TableChange | None = None
    identity: CollectionIdentity | None = None


@dataclass(frozen=True, eq=False)
class Collection:
    name: str
    identity: CollectionIdentity
    version: int = 0  # grows with each change to the items
    table: ItemTable = field(default_factory=ItemTable)
    requests: RequestLog = field(default_factory=dict)

    @property
    def items_fingerprint(self) -> str:
        return f"{self.identity.id}/{self.version}"

    def apply_change(self, change: CollectionChange) -> Collection:
        table = self.table.apply_change(change.table) if change.table else self.table
        return replace(
            self, version=change.version, table=table, requests={**self.requests, **change.requests}
        )

    def to_snapshot(self) -> CollectionChange:
        """Return the change that turns an empty collection into this one."""
        return CollectionChange(
            self.version, prune_requests(self.requests), self.table.to_snapshot(), self.identity
        )
