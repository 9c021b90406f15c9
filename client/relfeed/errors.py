"""The exceptions that the SDK raises."""

from typing import Any

import grpc

REASON_KEY = "relfeed-reason"
RETRY_KEY = "grpc-retry-pushback-ms"


class RelfeedError(Exception):
    """`reason` is a stable code, such as UNKNOWN_ID. `retry_after` is in seconds, if a retry may help."""

    def __init__(self, message: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.reason, self.retry_after = reason, retry_after


class InvalidArgument(RelfeedError, ValueError):
    """The request is invalid, or exceeds a limit."""

    def __init__(self, message: str, reason: str = "INVALID_FIELD", retry_after: float | None = None) -> None:
        super().__init__(message, reason, retry_after)


class NotFound(RelfeedError):
    """The session or collection doesn't exist, has expired, or belongs to another tenant."""


class AlreadyExists(RelfeedError):
    """The name, session id or request id already exists."""


class FailedPrecondition(RelfeedError):
    """The state must change first, as when a collection is still in use."""


class Unauthenticated(RelfeedError):
    """The API key is missing or invalid."""


class ResourceExhausted(RelfeedError):
    """The server is overloaded, its store is full, or the tenant's quota is exhausted."""


class Unavailable(RelfeedError):
    """The server or its store didn't respond. A write may be committed: retry with its `request_id`."""


class DeadlineExceeded(RelfeedError):
    """The timeout expired. A write may be committed: retry with its `request_id`."""


class DataLoss(RelfeedError):
    """Stored data is corrupt."""


class JudgeError(RelfeedError):
    """The judge of `rerank` raised the `__cause__`, or returned an invalid grade."""

    grades: dict[str | int, float | None]
    """The judge's valid grades so far. Pass them to `rerank` as `grades` to resume."""


ERROR_TYPES: dict[grpc.StatusCode, type[RelfeedError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPrecondition,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.DATA_LOSS: DataLoss,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,  # how a stopping server ends a call
}


def convert_rpc_error(error: grpc.RpcError, address: str) -> RelfeedError:
    """Return the SDK's exception for a failed call to `address`."""
    error_type, message = ERROR_TYPES.get(error.code(), RelfeedError), error.details() or ""
    trailers: Any = error.trailing_metadata() or ()
    metadata = dict(iter(trailers))
    if REASON_KEY in metadata:
        retry_after = int(metadata[RETRY_KEY]) / 1000 if RETRY_KEY in metadata else None
        return error_type(message, metadata[REASON_KEY], retry_after)
    # The rest comes from gRPC itself.
    if error_type is Unavailable:
        return error_type(f"no relfeed server answered at {address}: {message}", "UNREACHABLE", 0.0)
    if error_type is DeadlineExceeded:
        return error_type(f"{address} did not answer within the timeout", "DEADLINE_EXCEEDED")
    if error_type is ResourceExhausted and "larger than max" in message:
        return InvalidArgument(f"the request is too large: {message}", "LIMIT_EXCEEDED")
    if error_type is ResourceExhausted:
        return error_type(f"{address} is overloaded: {message}", "OVERLOADED", 0.1)
    return error_type(f"{address} answered {error.code().name}: {message}")
