"""API keys, and the tenants that they belong to."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from relfeed_service.domain.errors import ErrorReason, ServiceError

DEFAULT_TENANT = "default"
_ENTRY = re.compile(r"(?:(?P<tenant>[\w.-]{1,64}):\s*)?(?P<key>[!-9;-~]{16,})", re.ASCII)


@dataclass(frozen=True, repr=False)
class ApiKeyRegistry:
    """Holds only hashes, so the duration of a lookup reveals nothing about a key.

    An empty registry accepts every caller as `DEFAULT_TENANT`.
    """

    tenants_by_hash: Mapping[bytes, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.tenants_by_hash)

    @property
    def tenants(self) -> set[str]:
        return set(self.tenants_by_hash.values()) or {DEFAULT_TENANT}

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `TENANT:KEY` entries, separated by lines or commas. An unnamed key is its own tenant."""
        lines = re.sub(r"(?m)^\s*#.*", "", text).splitlines()
        entries = [entry.strip() for line in lines for entry in line.split(",")]
        tenants_by_hash: dict[bytes, str] = {}
        for number, entry in enumerate(filter(None, entries), 1):
            if not (match := _ENTRY.fullmatch(entry)):
                raise ValueError(
                    f"API key {number} must be TENANT:KEY, where the key has 16 or more characters, "
                    "with no space, colon or comma. `openssl rand -hex 24` generates one"
                )
            key_hash = _hash_key(match["key"])
            tenant = match["tenant"] or "key-" + hashlib.sha256(key_hash).hexdigest()[:32]
            if tenants_by_hash.setdefault(key_hash, tenant) != tenant:
                raise ValueError(f"API key {number} belongs to two tenants")
        if not tenants_by_hash:
            raise ValueError("the list of API keys is empty")
        return cls(tenants_by_hash)

    def authenticate_tenant(self, authorization: str) -> str:
        """Return the tenant of an `authorization` header's value, or raise UNAUTHENTICATED."""
        if not self.tenants_by_hash:
            return DEFAULT_TENANT
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (tenant := self.tenants_by_hash.get(_hash_key(key.strip()))):
            return tenant
        raise ServiceError(
            ErrorReason.UNAUTHENTICATED, "the API key is missing or invalid: send `authorization: Bearer KEY`"
        )


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
