"""A handle on vectors that many sessions share."""

from datetime import UTC

from relfeed._conversion import pack_ids
from relfeed._operations import Operation, make_async_method, make_sync_method
from relfeed._requests import resolve_request_id
from relfeed._streaming import Items, ProgressCallback, resolve_progress_callback
from relfeed._transport import RetryingChannel, RpcCall
from relfeed._validation import Ids, parse_ids
from relfeed._vectors import Vectors
from relfeed.v1 import relfeed_pb2 as pb


class BaseCollection:
    """The attributes describe the collection as of this handle's latest call."""

    def __init__(self, channel: RetryingChannel, message: pb.Collection) -> None:
        self._channel = channel
        self._set_attributes(message)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self.item_count} x {self.dimensions}>"

    def _set_attributes(self, message: pb.Collection) -> None:
        self.name, self.item_count, self.version = message.name, message.item_count, message.version
        self.dimensions, self.named_dimensions = message.dimensions, dict(message.named_dimensions)
        self.create_time = message.create_time.ToDatetime(UTC)
        self.error_reason = message.error_reason or None  # in a listing, why the collection is unreadable

    def _upsert_items(
        self,
        vectors: Vectors,
        ids: Ids,
        *,
        progress: ProgressCallback | bool | None = False,
        request_id: str | None = None,
    ) -> Operation[int]:
        """Add items or replace their vectors, atomically, and return how many were new.

        Open sessions follow the change, and a label stays with its item.
        """
        request = pb.UpsertItemsRequest(name=self.name, request_id=resolve_request_id(request_id))
        report_progress = resolve_progress_callback(progress)
        response = yield Items(vectors, ids).create_upload(
            self._channel, "UpsertItems", request, report_progress
        )
        self._set_attributes(response.collection)
        return int(response.added_count)

    def _remove_items(self, ids: Ids, *, request_id: str | None = None) -> Operation[int]:
        """Erase items from the collection and from every session on it, and return how many existed."""
        request = pb.RemoveItemsRequest(name=self.name, request_id=resolve_request_id(request_id))
        pack_ids(parse_ids(ids, "ids"), request.ids)
        response = yield RpcCall(self._channel, "RemoveItems", request)
        self._set_attributes(response.collection)
        return int(response.removed_count)

    def _delete(self) -> Operation[None]:
        """Delete the collection. Raises FailedPrecondition while a session uses it."""
        yield RpcCall(self._channel, "DeleteCollection", pb.DeleteCollectionRequest(name=self.name))


class Collection(BaseCollection):
    upsert_items = make_sync_method(BaseCollection._upsert_items)
    remove_items = make_sync_method(BaseCollection._remove_items)
    delete = make_sync_method(BaseCollection._delete)


class AsyncCollection(BaseCollection):
    """The same methods as `Collection`, to be awaited."""

    upsert_items = make_async_method(BaseCollection._upsert_items)
    remove_items = make_async_method(BaseCollection._remove_items)
    delete = make_async_method(BaseCollection._delete)
