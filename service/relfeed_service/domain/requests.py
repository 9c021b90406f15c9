"""The request ids that a record has seen, which make its writes idempotent."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from relfeed_service.domain.errors import make_field_error

MAX_REQUEST_ID_CHARACTERS = 128
_MAX_REQUEST_COUNT = 100_000
_MAX_NO_OP_COUNT = 128


class RequestRecord(NamedTuple):
    checksum: int  # of the content; tells a retry from another request with the same id
    is_no_op: bool = False
    result_count: int = 0  # how many items the write added or removed
    first_generated_id: int | None = None
    is_format1: bool = False  # whether `checksum` was computed as in format 1


type RequestLog = Mapping[str, RequestRecord]
"""By request id, oldest first."""


def check_request_id(request_id: str) -> None:
    if len(request_id) > MAX_REQUEST_ID_CHARACTERS:
        raise make_field_error(f"request_id must have at most {MAX_REQUEST_ID_CHARACTERS} characters")


def prune_requests(requests: RequestLog) -> RequestLog:
    """Keep the first request and the latest ones, with few no-ops, so that repeats take bounded space."""
    no_op_ids = [request_id for request_id, record in requests.items() if record.is_no_op]
    dropped_ids = set(no_op_ids[:-_MAX_NO_OP_COUNT])
    dropped_ids.update(itertools.islice(requests, 1, max(len(requests) - _MAX_REQUEST_COUNT, 1)))
    return {request_id: record for request_id, record in requests.items() if request_id not in dropped_ids}
