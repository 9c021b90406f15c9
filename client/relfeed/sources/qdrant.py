"""A Qdrant collection as a source."""

from functools import partial
from typing import Any

from qdrant_client import AsyncQdrantClient, QdrantClient, models

from relfeed._conversion import FloatArray, Id
from relfeed._operations import FunctionCall, Operation, make_async_method, make_sync_method
from relfeed.errors import InvalidArgument
from relfeed.sources.protocol import Hits, normalize_uuid

_METRICS = {models.Distance.COSINE: "cosine", models.Distance.EUCLID: "euclidean", models.Distance.DOT: "dot"}


class _BaseQdrantSource[C: (QdrantClient, AsyncQdrantClient)]:
    _client_type: type[C]

    def __init__(
        self,
        client: C,
        collection: str,
        *,
        using: str | None = None,
        search_params: models.SearchParams | None = None,
    ) -> None:
        """`using` names the vector, if points have named ones."""
        if not isinstance(client, self._client_type):
            raise InvalidArgument(
                f"{type(self).__name__} takes {self._client_type.__name__}, not {type(client).__name__}"
            )
        self._client: C = client
        self._collection, self._vector_name, self._search_params = collection, using or "", search_params
        self._latest_metric: str | None = None

    def normalize_id(self, item_id: Id) -> Id:
        """Qdrant accepts several spellings of a UUID, but returns only the hyphenated one."""
        return normalize_uuid(item_id) or item_id

    def _get_metric(self) -> Operation[str]:
        info = yield FunctionCall(self._client.get_collection, (self._collection,))
        config = info.config.params.vectors or {}
        configs_by_name = config if isinstance(config, dict) else {"": config}
        if (config := configs_by_name.get(self._vector_name)) is None:
            choices = ", ".join(f"using={name or None!r}" for name in configs_by_name) or "none is dense"
            raise InvalidArgument(f"choose one of the dense vectors of {self._collection!r}: {choices}")
        if config.multivector_config or config.distance not in _METRICS:
            raise InvalidArgument(
                f"{self._collection!r} needs one vector per point, under Cosine, Euclid or Dot"
            )
        self._latest_metric = _METRICS[config.distance]
        return self._latest_metric

    def _find_nearest(self, queries: FloatArray, count: int, filter: Any = None) -> Operation[list[Hits]]:
        metric = self._latest_metric or (yield from self._get_metric())
        sign = -1 if metric == "euclidean" else 1  # under Euclid, Qdrant's score is a distance
        options = {"using": self._vector_name or None, "filter": filter, "params": self._search_params}
        requests = [
            models.QueryRequest(query=query, limit=count, with_payload=False, **options)
            for query in queries.astype(float).tolist()
        ]
        responses = yield FunctionCall(self._client.query_batch_points, (self._collection, requests))
        return [
            Hits((point.id for point in response.points), (sign * point.score for point in response.points))
            for response in responses
        ]

    def _fetch_vectors(self, ids: list[Id]) -> Operation[dict[Id, Any]]:
        # A Qdrant server rejects the whole request if one id is neither a UUID nor a uint64.
        point_ids = {
            item_id: self.normalize_id(item_id)
            for item_id in ids
            if normalize_uuid(item_id) or (isinstance(item_id, int) and 0 <= item_id < 2**64)
        }
        with_vectors = [self._vector_name] if self._vector_name else True
        retrieve = partial(self._client.retrieve, with_payload=False, with_vectors=with_vectors)
        records = yield FunctionCall(retrieve, (self._collection, list(point_ids.values())))
        vectors = {
            record.id: record.vector.get(self._vector_name)
            if isinstance(record.vector, dict)
            else record.vector
            for record in records
        }
        return {
            item_id: vectors[point_id] for item_id, point_id in point_ids.items() if vectors.get(point_id)
        }


class QdrantSource(_BaseQdrantSource[QdrantClient]):
    """Ids are the points' own. A filter is a `models.Filter`, or the same as a dict."""

    _client_type = QdrantClient

    metric = make_sync_method(_BaseQdrantSource[QdrantClient]._get_metric)
    nearest = make_sync_method(_BaseQdrantSource[QdrantClient]._find_nearest)
    fetch = make_sync_method(_BaseQdrantSource[QdrantClient]._fetch_vectors)


class AsyncQdrantSource(_BaseQdrantSource[AsyncQdrantClient]):
    """The same as `QdrantSource`, over an `AsyncQdrantClient`."""

    _client_type = AsyncQdrantClient

    metric = make_async_method(_BaseQdrantSource[AsyncQdrantClient]._get_metric)
    nearest = make_async_method(_BaseQdrantSource[AsyncQdrantClient]._find_nearest)
    fetch = make_async_method(_BaseQdrantSource[AsyncQdrantClient]._fetch_vectors)
