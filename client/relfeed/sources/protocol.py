"""What relfeed requires from a search engine."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol
from uuid import UUID

from numpy.typing import ArrayLike

from relfeed._conversion import FloatArray, Id
from relfeed.errors import InvalidArgument, RelfeedError

_UUID_PATTERN = re.compile(r"(?i)(urn:uuid:)?([0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})")


class Hits(list[Id]):
    """A list of ids, nearest first, with the engine's score for each: on any scale, higher is better."""

    def __init__(self, ids: Iterable[Id], scores: Iterable[float]) -> None:
        super().__init__(ids)
        self.scores = list(scores)


class Source(Protocol):
    """A source whose engine accepts several spellings of an id may also define `normalize_id(item_id)`.

    That plain method returns the spelling that `nearest` uses, for an id that `fetch` has found.
    """

    def metric(self) -> str:
        """Return cosine, euclidean or dot."""

    def nearest(self, queries: FloatArray, count: int, filter: Any, /) -> Sequence[Sequence[Id]]:
        """Return, for each row of `queries`, up to `count` ids that pass `filter`, nearest first.

        If they are `Hits`, a new session gets their scores.
        """

    def fetch(self, ids: list[Id], /) -> Mapping[Id, ArrayLike]:
        """Return the vectors of these items, omitting those that the engine doesn't have."""


class AsyncSource(Protocol):
    """The same methods as `Source`, to be awaited."""

    async def metric(self) -> str: ...
    async def nearest(self, queries: FloatArray, count: int, filter: Any, /) -> Sequence[Sequence[Id]]: ...
    async def fetch(self, ids: list[Id], /) -> Mapping[Id, ArrayLike]: ...


class SourceError(RelfeedError):
    """The search engine failed; its own error is the `__cause__`. All feedback is recorded."""


def normalize_uuid(item_id: object) -> str | None:
    """Return a simple, hyphenated or URN spelling of a UUID as hyphenated lower case; otherwise None."""
    match = _UUID_PATTERN.fullmatch(item_id) if isinstance(item_id, str) else None
    return str(UUID(match[2])) if match else None


def require_dimensions(queries: FloatArray, dimensions: int) -> None:
    if queries.shape[1] != dimensions:
        raise InvalidArgument(f"the query has {queries.shape[1]} dimensions, but the source has {dimensions}")
