"""The behavior that `Store` requires, on every implementation."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relfeed_service.storage.redis_scripts import BUCKET_BYTES
from relfeed_service.storage.store import LOG_START, LogPosition
from tests.servers import wait_until
from tests.storage.logs import append_entries, make_entry


def test_reads_of_missing_record_return_nothing(store, key):
    assert store.read_log(key) is None
    assert store.read_log_ends(key) is None
    assert not store.has_record(key)
    assert store.get_blobs(key, ["a", "b"]) == [None, None]
    assert store.list_blob_names(key) == []
    assert store.get_total_size(key) == 0


def test_writes_to_missing_record_do_not_create_it(store, key):
    store.put_blobs(key, {}, 100)
    store.set_expiry(key, LOG_START, 100)
    store.confirm_durability(key)
    assert not store.swap_blobs(key, {"a": (b"", b"x")})
    assert store.delete_blobs(key, ["a"])
    assert store.delete_record(key)
    assert not store.has_record(key)


def test_read_log_from_known_position_returns_later_entries(store, key):
    entries, positions = append_entries(store, key, 12)
    for version, known in enumerate(positions):
        assert store.read_log(key, known) == (entries[version:], positions[-1], version == 0, None)


@pytest.mark.parametrize("version", [1, 3, 7])
def test_read_log_from_other_history_returns_all_entries(store, key, version):
    entries, positions = append_entries(store, key, 3)
    assert store.read_log(key, LogPosition(version, b"other id")) == (entries, positions[-1], True, None)


@pytest.mark.parametrize(("count", "indices"), [(1, [0]), (2, [0, 1]), (11, [0, 10])])
def test_read_log_ends_returns_first_and_last_entry(store, key, count, indices):
    entries, positions = append_entries(store, key, count)
    assert store.read_log_ends(key) == ([entries[index] for index in indices], positions[-1], True, None)


def test_append_at_stale_position_is_rejected(store, key):
    entries, positions = append_entries(store, key, 2)
    for end in (LOG_START, positions[1], LogPosition(2, b"other id"), LogPosition(3, positions[2].entry_id)):
        assert not store.append_entry(key, end, make_entry(), None)
    assert store.read_log(key).entries == entries


def test_append_with_truncate_replaces_earlier_entries(store, key):
    _, positions = append_entries(store, key, 3)
    end = positions[-1]
    for _ in range(2):
        snapshot, next_entry = make_entry(), make_entry()
        assert store.append_entry(key, end, snapshot, None, truncate=True)
        snapshot_end = end.advance_past(snapshot)
        assert store.read_log_ends(key) == ([snapshot], snapshot_end, True, None)
        assert store.append_entry(key, snapshot_end, next_entry, None)
        end = snapshot_end.advance_past(next_entry)
        for known in positions:
            assert store.read_log(key, known) == ([snapshot, next_entry], end, True, None)
        assert store.read_log(key, snapshot_end) == ([next_entry], end, False, None)
        assert store.read_log_ends(key).entries == [snapshot, next_entry]


def test_append_after_delete_does_not_recreate_record(store, key):
    _, positions = append_entries(store, key, 2)
    assert store.delete_record(key)
    assert not store.append_entry(key, positions[-1], make_entry(), None)
    store.set_expiry(key, positions[-1], 100)
    assert not store.has_record(key)


def test_concurrent_appends_commit_exactly_one(open_store, key):
    with ExitStack() as stack, ThreadPoolExecutor(4) as executor:
        stores, end = [stack.enter_context(closing(open_store())) for _ in range(4)], LOG_START
        for _ in range(15):
            entries = [make_entry() for _ in stores]
            futures = [
                executor.submit(store.append_entry, key, end, entry, None)
                for store, entry in zip(stores, entries, strict=True)
            ]
            (winner,) = [entry for entry, future in zip(entries, futures, strict=True) if future.result()]
            assert stores[0].read_log(key, end).entries == [winner]
            end = end.advance_past(winner)


def test_append_with_required_blob_needs_that_blob(store, key):
    assert not store.append_entry(key, LOG_START, make_entry(), None, required_blob="vectors")
    store.put_blobs(key, {"vectors": b"data"}, 100)
    assert store.append_entry(key, LOG_START, make_entry(), None, required_blob="vectors")
    assert store.read_log(key).ttl is None


def test_confirm_durability_changes_nothing(store, key):
    entries, positions = append_entries(store, key, 2)
    for end in positions:
        store.confirm_durability(key, end)
    assert store.read_log(key).entries == entries
    assert store.list_blob_names(key) == []


def test_put_blobs_accepts_any_name_and_buffer(store, key):
    blobs = {name: name.encode() + b"\0\xff" for name in ("version", "1", "}{", "ünï", "bucket:x")}
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    store.put_blobs(key, dict.fromkeys(blobs, b"old"), 100)
    store.put_blobs(key, blobs | {"matrix": matrix.data, "array": bytearray(b"ab"), "empty": b""}, 100)
    expected = blobs | {"matrix": matrix.tobytes(), "array": b"ab", "empty": b""}
    assert store.get_blobs(key, list(expected)) == list(expected.values())
    assert sorted(store.list_blob_names(key)) == sorted(expected)
    assert store.has_record(key)
    assert store.read_log(key) is None
    assert store.read_log_ends(key) is None


def test_large_record_is_read_changed_and_deleted_completely(store, key):
    blobs = {f"segment/{index}": os.urandom(2 << 20) for index in range(BUCKET_BYTES >> 20)}
    for name, data in blobs.items():
        store.put_blobs(key, {name: data}, 100)
    first_name, *_, last_name = blobs
    assert store.append_entry(key, LOG_START, make_entry(), None, required_blob=last_name)
    assert store.swap_blobs(key, {last_name: (blobs[last_name][:8], b"new")})
    assert store.delete_blobs(key, [first_name])
    assert store.get_blobs(key, list(blobs)) == list((blobs | {first_name: None, last_name: b"new"}).values())
    assert store.delete_blobs(key, list(blobs)[:-1])
    assert store.list_blob_names(key) == [last_name]
    assert store.delete_record(key)
    assert store.get_blobs(key, [last_name]) == [None]


def test_swap_blobs_replaces_only_matching_blobs(store, key):
    store.put_blobs(key, {"a": b"v1 a", "b": b"v2 b", "c": b"v"}, 100)
    swaps = dict.fromkeys(("a", "b", "c", "missing"), (b"v1", b"new"))
    assert not store.swap_blobs(key, swaps)
    assert store.get_blobs(key, list(swaps)) == [b"new", b"v2 b", b"v", None]
    assert store.swap_blobs(key, {"a": (b"new", b"1"), "b": (b"", b"2")})
    assert store.get_blobs(key, ["a", "b"]) == [b"1", b"2"]


def test_delete_blobs_with_stale_end_deletes_nothing(store, key):
    store.put_blobs(key, {"a": b"1", "b": b"2"}, 100)
    _, positions = append_entries(store, key, 2)
    assert not store.delete_blobs(key, ["a"], positions[1])
    assert store.delete_blobs(key, ["b"], positions[2])
    assert store.list_blob_names(key) == ["a"]


def test_delete_blobs_of_last_blob_deletes_only_staged_record(store, key):
    append_entries(store, key + "log", 1)
    for name in (key, key + "log"):
        store.put_blobs(name, {"only": b"x"}, 100)
        store.delete_blobs(name, ["only", "missing"])
    assert not store.has_record(key)
    assert store.has_record(key + "log")


def test_blob_operations_match_dictionary(open_store):
    names = st.sampled_from("abcd")
    operations = st.tuples(st.sampled_from(["put", "swap", "delete"]), names, st.binary(max_size=3))

    @given(st.lists(operations, max_size=12))
    def check_sequence(sequence):
        key, expected = os.urandom(8).hex(), {}
        for operation, name, data in sequence:
            if operation == "put":
                store.put_blobs(key, {name: data}, 100)
                expected[name] = data
            elif operation == "delete":
                store.delete_blobs(key, [name])
                expected.pop(name, None)
            else:
                is_match = name in expected and expected[name].startswith(data[:1])
                assert store.swap_blobs(key, {name: (data[:1], data)}) == is_match
                expected |= {name: data} if is_match else {}
        assert store.get_blobs(key, list("abcd")) == [expected.get(name) for name in "abcd"]
        assert store.has_record(key) == bool(expected)

    with closing(open_store()) as store:
        check_sequence()


def test_staged_ttl_applies_only_to_staged_record(store, key):
    append_entries(store, key + "log", 1)
    for name in (key + "log", key):
        store.put_blobs(name, {"blob": b"x"}, 0.05)
    wait_until(lambda: not store.has_record(key))
    store.run_maintenance()
    assert store.get_blobs(key, ["blob"]) == [None]
    assert store.get_blobs(key + "log", ["blob"]) == [b"x"]


def test_set_expiry_at_log_start_applies_to_staged_record(store, key):
    store.put_blobs(key, {"blob": b"x"}, 1000)
    store.set_expiry(key, LOG_START, 0.05)
    wait_until(lambda: not store.has_record(key))


def test_expired_record_is_missing_and_its_key_is_reusable(store, key):
    _, positions = append_entries(store, key, 2, ttl=100)
    store.put_blobs(key, {"blob": b"x"}, 100)
    assert 0 < store.read_log(key).ttl <= 100
    store.set_expiry(key, positions[-1], 0.05)
    wait_until(lambda: store.read_log(key) is None)
    entries, positions = append_entries(store, key, 1)
    store.run_maintenance()
    assert store.read_log(key) == (entries, positions[-1], True, None)
    assert store.list_blob_names(key) == []


def test_set_expiry_with_stale_end_is_ignored(store, key):
    _, positions = append_entries(store, key, 2)
    store.set_expiry(key, positions[1], 100)
    assert store.read_log(key).ttl is None


def test_list_members_returns_ascending_pages(store, key):
    members = sorted(os.urandom(4).hex() for _ in range(25))
    for member in reversed(members):
        assert store.add_member(key, member, 0)
    assert store.list_members(key, "", 10) == members[:10]
    assert store.list_members(key, members[19], 10) == members[20:]
    assert store.remove_member(key, members[0]) == 0


def test_add_member_keeps_total_size_within_limit(store, key):
    assert store.add_member(key, "a", 6 << 30, 10 << 30)
    assert not store.add_member(key, "b", 5 << 30, 10 << 30)
    assert store.add_member(key, "a", 5 << 30, 1)  # shrinking is always allowed
    assert store.add_member(key, "b", 5 << 30, 10 << 30)
    assert store.get_total_size(key) == 10 << 30
    assert store.remove_member(key, "a") == 5 << 30
    assert store.remove_member(key, "a") is None
    assert store.add_member(key, "c", 4 << 30, 10 << 30)
    assert store.list_members(key, "", 10) == ["b", "c"]
    assert store.get_total_size(key) == 9 << 30


def test_delete_record_with_members_is_rejected(store, key):
    append_entries(store, key, 1)
    store.add_member(key, "user", 0)
    assert not store.delete_record(key)
    assert store.has_record(key)
    store.remove_member(key, "user")
    assert store.delete_record(key)
    assert not store.has_record(key)


def test_empty_store_is_healthy_and_has_available_bytes(store, key):
    store.check_health()
    assert store.get_available_bytes(key) > 1 << 20
