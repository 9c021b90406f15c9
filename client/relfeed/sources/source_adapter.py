"""Calls a source from an operation, and validates what it returns."""

from typing import Any

from relfeed._conversion import FloatArray, Id
from relfeed._operations import FunctionCall, Operation
from relfeed._validation import parse_id_list
from relfeed._vectors import parse_scores
from relfeed.errors import InvalidArgument
from relfeed.sources.protocol import AsyncSource, Hits, Source, SourceError


class SourceAdapter:
    def __init__(self, source: Source | AsyncSource, filter: Any, consequence: str) -> None:
        """`consequence` is a sentence for error messages that says what a failure means."""
        self._source, self._filter, self._consequence = source, filter, consequence

    def get_metric(self) -> Operation[str]:
        return str((yield from self._call_source("metric")))

    def find_nearest(self, queries: FloatArray, count: int) -> Operation[list[list[Id]]]:
        hit_lists = yield from self._call_source("nearest", queries, count, self._filter)
        return [_parse_hits(hits, count) for hits in hit_lists]

    def normalize_id(self, item_id: Id) -> Id:
        normalize = getattr(type(self._source), "normalize_id", None)
        return normalize(self._source, item_id) if normalize else item_id

    def fetch_vectors(self, ids: list[Id]) -> Operation[dict[Id, Any]]:
        """Return the vectors in the order of `ids`, without the items that the source lacks."""
        vectors = (yield from self._call_source("fetch", ids)) if ids else {}
        return {item_id: vectors[item_id] for item_id in ids if item_id in vectors}

    def _call_source(self, method_name: str, *arguments: Any) -> Operation[Any]:
        try:
            return (yield FunctionCall(getattr(self._source, method_name), arguments))
        except InvalidArgument as error:
            raise InvalidArgument(f"{error}. {self._consequence}", error.reason) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()}"
            message = f"{type(self._source).__name__} failed. {self._consequence}. The cause: {cause}"
            raise SourceError(message, "SOURCE_FAILED") from error


def _parse_hits(hits: Any, count: int) -> list[Id]:
    ids = parse_id_list(hits, "the source's ids")
    if isinstance(hits, Hits):
        return Hits(ids[:count], parse_scores(hits.scores, ids)[:count].tolist())
    return ids[:count]
