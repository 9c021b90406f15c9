"""Listing and deleting records of which some are unreadable."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.methods.deadline import check_deadline

_MISSING_REASONS = (ErrorReason.SESSION_NOT_FOUND, ErrorReason.COLLECTION_NOT_FOUND)
_UNREADABLE_REASONS = (ErrorReason.DAMAGED_DATA, ErrorReason.NEWER_FORMAT)


class UnreadableRecord(NamedTuple):
    name: str
    reason: ErrorReason


def summarize_records[T](names: Iterable[str], get_summary: Callable[[str], T]) -> list[T | UnreadableRecord]:
    """Leave out the records that are deleted. List an unreadable one, so that its owner can delete it."""
    summaries: list[T | UnreadableRecord] = []
    for name in names:
        check_deadline()
        try:
            summaries.append(get_summary(name))
        except ServiceError as error:
            if error.reason in _UNREADABLE_REASONS:
                summaries.append(UnreadableRecord(name, error.reason))
            elif error.reason not in _MISSING_REASONS:
                raise
    return summaries


@contextmanager
def suppress_corruption_error() -> Iterator[None]:
    """Skip the rest of the block if stored data is corrupt."""
    try:
        yield
    except ServiceError as error:
        if error.reason is not ErrorReason.DAMAGED_DATA:
            raise
