"""Feedback over a whole corpus that stays in the caller's search engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relfeed.sources.arrays import NumpySource
from relfeed.sources.protocol import AsyncSource, Hits, Source, SourceError
from relfeed.sources.search import AsyncSearch, Search

if TYPE_CHECKING:
    from relfeed.sources.faiss import FaissSource as FaissSource
    from relfeed.sources.pgvector import AsyncPgvectorSource as AsyncPgvectorSource
    from relfeed.sources.pgvector import PgvectorSource as PgvectorSource
    from relfeed.sources.qdrant import AsyncQdrantSource as AsyncQdrantSource
    from relfeed.sources.qdrant import QdrantSource as QdrantSource

__all__ = ["AsyncSearch", "AsyncSource", "Hits", "NumpySource", "Search", "Source", "SourceError"]

_EXTRAS = {  # each is also the name of a module here
    "FaissSource": "faiss",
    "QdrantSource": "qdrant",
    "AsyncQdrantSource": "qdrant",
    "PgvectorSource": "pgvector",
    "AsyncPgvectorSource": "pgvector",
}


def __getattr__(name: str) -> Any:
    if name not in _EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    extra = _EXTRAS[name]
    try:
        return getattr(import_module(f"{__name__}.{extra}"), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{name} needs relfeed[{extra}]: in a clone, pip install ".[{extra}]"', name=error.name
        ) from error
