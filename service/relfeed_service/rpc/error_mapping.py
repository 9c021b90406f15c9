"""Maps exceptions to error reasons, and reasons to the status of each transport."""

import errno
import logging
from typing import NamedTuple

from google.protobuf.message import DecodeError
from grpc import StatusCode

from relfeed.errors import InvalidArgument
from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.methods.parameters import MethodError

_MAX_MESSAGE_BYTES = 2000  # gRPC sends the message percent-encoded, within 8 KiB of metadata

logger = logging.getLogger(__name__)


class ErrorStatus(NamedTuple):
    reason: str
    grpc_code: StatusCode
    http_code: int
    retry_after: float | None = None  # seconds; None if a retry can't help


STATUSES = {
    ErrorReason.INVALID_FIELD: ErrorStatus("INVALID_FIELD", StatusCode.INVALID_ARGUMENT, 400),
    ErrorReason.INVALID_VECTOR: ErrorStatus("INVALID_VECTOR", StatusCode.INVALID_ARGUMENT, 400),
    ErrorReason.UNKNOWN_ID: ErrorStatus("UNKNOWN_ID", StatusCode.INVALID_ARGUMENT, 400),
    ErrorReason.REPEATED_ID: ErrorStatus("REPEATED_ID", StatusCode.INVALID_ARGUMENT, 400),
    ErrorReason.LIMIT_EXCEEDED: ErrorStatus("LIMIT_EXCEEDED", StatusCode.INVALID_ARGUMENT, 400),
    ErrorReason.SESSION_NOT_FOUND: ErrorStatus("SESSION_NOT_FOUND", StatusCode.NOT_FOUND, 404),
    ErrorReason.COLLECTION_NOT_FOUND: ErrorStatus("COLLECTION_NOT_FOUND", StatusCode.NOT_FOUND, 404),
    ErrorReason.SESSION_EXISTS: ErrorStatus("SESSION_EXISTS", StatusCode.ALREADY_EXISTS, 409),
    ErrorReason.COLLECTION_EXISTS: ErrorStatus("COLLECTION_EXISTS", StatusCode.ALREADY_EXISTS, 409),
    ErrorReason.REQUEST_ID_REUSED: ErrorStatus("REQUEST_ID_REUSED", StatusCode.ALREADY_EXISTS, 409),
    ErrorReason.COLLECTION_IN_USE: ErrorStatus("COLLECTION_IN_USE", StatusCode.FAILED_PRECONDITION, 409),
    ErrorReason.NEWER_FORMAT: ErrorStatus("NEWER_FORMAT", StatusCode.FAILED_PRECONDITION, 409),
    ErrorReason.UNAUTHENTICATED: ErrorStatus("UNAUTHENTICATED", StatusCode.UNAUTHENTICATED, 401),
    ErrorReason.QUOTA_EXCEEDED: ErrorStatus("QUOTA_EXCEEDED", StatusCode.RESOURCE_EXHAUSTED, 429),
    ErrorReason.STORE_FULL: ErrorStatus("STORE_FULL", StatusCode.RESOURCE_EXHAUSTED, 429, 30.0),
    ErrorReason.OVERLOADED: ErrorStatus("OVERLOADED", StatusCode.RESOURCE_EXHAUSTED, 429, 0.1),
    ErrorReason.STORE_UNAVAILABLE: ErrorStatus("STORE_UNAVAILABLE", StatusCode.UNAVAILABLE, 503, 0.1),
    ErrorReason.DEADLINE_EXCEEDED: ErrorStatus("DEADLINE_EXCEEDED", StatusCode.DEADLINE_EXCEEDED, 408),
    ErrorReason.DAMAGED_DATA: ErrorStatus("DAMAGED_DATA", StatusCode.DATA_LOSS, 500),
    ErrorReason.INTERNAL: ErrorStatus("INTERNAL", StatusCode.INTERNAL, 500),
}
_INVALID_ARGUMENT_REASONS = {
    status.reason: reason
    for reason, status in STATUSES.items()
    if status.grpc_code is StatusCode.INVALID_ARGUMENT
}
SERVER_FAULTS = frozenset({"STORE_FULL", "STORE_UNAVAILABLE", "DAMAGED_DATA", "INTERNAL"})
"""The reasons that require the operator's attention."""


class CallError(Exception):
    """A failed call, as every transport reports it."""

    def __init__(self, reason: ErrorReason, message: str) -> None:
        super().__init__(message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))
        self.status = STATUSES[reason]


def map_error(error: BaseException, rpc_name: str) -> CallError:
    """Return the error to report to the caller, and log it if it is a server fault."""
    mapped = _classify_error(error)
    if (reason := mapped.status.reason) == "INTERNAL":
        logger.error("%s failed", rpc_name, exc_info=error, extra={"rpc": rpc_name})
    elif reason in SERVER_FAULTS:
        logger.warning("%s", error, extra={"rpc": rpc_name, "reason": reason})
    return mapped


def _classify_error(error: BaseException) -> CallError:
    match error:
        case ServiceError():
            return CallError(error.reason, str(error))
        case InvalidArgument():  # from the SDK's conversions; the request is at fault whatever the reason
            return CallError(
                _INVALID_ARGUMENT_REASONS.get(error.reason, ErrorReason.INVALID_FIELD), str(error)
            )
        case MethodError() | DecodeError():
            return CallError(ErrorReason.INVALID_FIELD, str(error))
        case TimeoutError():
            return CallError(ErrorReason.DEADLINE_EXCEEDED, str(error) or "the caller's deadline passed")
        case _ if not isinstance(error, Exception):  # such as GeneratorExit and KeyboardInterrupt
            return CallError(ErrorReason.DEADLINE_EXCEEDED, "the call was cancelled")
        case MemoryError():
            return CallError(ErrorReason.OVERLOADED, "the server is out of memory")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return CallError(ErrorReason.STORE_FULL, "the disk of the server's --cache-dir is full")
        case OSError(errno=errno.EROFS | errno.EACCES | errno.EPERM):
            return CallError(
                ErrorReason.STORE_UNAVAILABLE,
                f"the server can't write to its cache directory ({error.strerror}): "
                "set --cache-dir to a writable directory",
            )
    return CallError(
        ErrorReason.INTERNAL, f"the server failed with {type(error).__name__}; its log has the details"
    )
