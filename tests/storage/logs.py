"""Helpers that write logs and check errors."""

import os
from contextlib import contextmanager

import pytest

from relfeed_service.domain.errors import ServiceError
from relfeed_service.storage.store import ENTRY_ID_BYTES, LOG_START


def make_entry(payload=b""):
    return os.urandom(ENTRY_ID_BYTES) + payload


def append_entries(store, key, count, ttl=None):
    """Start a log. Return its entries, and its positions from LOG_START to the end."""
    entries, positions = [make_entry(bytes([index])) for index in range(count)], [LOG_START]
    for entry in entries:
        assert store.append_entry(key, positions[-1], entry, ttl)
        positions.append(positions[-1].advance_past(entry))
    return entries, positions


@contextmanager
def expect_error(reason, match=None):
    with pytest.raises(ServiceError, match=match) as caught:
        yield
    assert caught.value.reason is reason, caught.value


def is_healthy(store):
    try:
        store.check_health()
    except ServiceError:
        return False
    return True
