"""The errors that a call can end with."""

from collections.abc import Sequence
from enum import StrEnum

_MAX_LISTED_IDS = 8
_MAX_ID_CHARACTERS = 60


class ErrorReason(StrEnum):
    """The values are part of the API."""

    INVALID_FIELD = "INVALID_FIELD"
    INVALID_VECTOR = "INVALID_VECTOR"
    UNKNOWN_ID = "UNKNOWN_ID"
    REPEATED_ID = "REPEATED_ID"
    LIMIT_EXCEEDED = "LIMIT_EXCEEDED"
    SESSION_NOT_FOUND = "SESSION_NOT_FOUND"
    COLLECTION_NOT_FOUND = "COLLECTION_NOT_FOUND"
    SESSION_EXISTS = "SESSION_EXISTS"
    COLLECTION_EXISTS = "COLLECTION_EXISTS"
    REQUEST_ID_REUSED = "REQUEST_ID_REUSED"
    COLLECTION_IN_USE = "COLLECTION_IN_USE"
    NEWER_FORMAT = "NEWER_FORMAT"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    QUOTA_EXCEEDED = "QUOTA_EXCEEDED"
    STORE_FULL = "STORE_FULL"
    OVERLOADED = "OVERLOADED"
    STORE_UNAVAILABLE = "STORE_UNAVAILABLE"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    DAMAGED_DATA = "DAMAGED_DATA"
    INTERNAL = "INTERNAL"


class ServiceError(Exception):
    """The message goes to the caller, so it names the field, the id and the remedy."""

    def __init__(self, reason: ErrorReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def make_field_error(message: str) -> ServiceError:
    return ServiceError(ErrorReason.INVALID_FIELD, message)


def make_corruption_error(cause: str) -> ServiceError:
    return ServiceError(
        ErrorReason.DAMAGED_DATA, f"{cause}: restore the store from a backup, or delete the corrupt record"
    )


def format_ids(ids: Sequence[object]) -> str:
    """Format the first few ids, truncated so that the message fits gRPC's metadata."""
    texts = [repr(item_id) for item_id in ids[:_MAX_LISTED_IDS]]
    text = ", ".join(t if len(t) <= _MAX_ID_CHARACTERS else f"{t[:_MAX_ID_CHARACTERS]}..." for t in texts)
    return text if len(ids) == len(texts) else f"{text} and {len(ids) - len(texts):,} more"
