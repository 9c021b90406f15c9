"""The checker must be able to fail: each test changes a real session as a faulty server would."""

import pytest

from tests.faults.model import (
    WITHDRAWN,
    CollectionHistory,
    ObservedState,
    SessionHistory,
    Write,
    find_collection_violations,
    find_session_violations,
)

VECTORS = [[float(index), 1.0] for index in range(10)]
FIRST = Write(5, {5: 0.25, 0: 1.0, 1: None}, start_time=0, acknowledgment_time=1)
CORRECTION = Write(6, {6: 0.5, 0: 0.0}, start_time=2, acknowledgment_time=3)


@pytest.fixture
def session(client):
    return client.create_session(VECTORS)


@pytest.fixture
def get_violation_kinds(session, tmp_path):
    def check_writes(*writes):
        history = SessionHistory(session.id, dict(enumerate(VECTORS)), list(writes))
        observed = ObservedState.from_session(session, tmp_path / "export")
        return {kind for kind, _ in find_session_violations(history, observed)}

    return check_writes


def submit_writes(session, *writes):
    for write in writes:
        session.submit_feedback(graded=write.answers)


def test_checker_with_correct_server_finds_nothing(session, get_violation_kinds):
    submit_writes(session, FIRST, CORRECTION)
    session.submit_feedback(graded={7: 0.75}, withdrawn=[1])
    withdrawal = Write(7, {7: 0.75, 1: WITHDRAWN}, start_time=4, acknowledgment_time=5)
    assert get_violation_kinds(FIRST, CORRECTION, withdrawal) == set()


def test_checker_allows_unacknowledged_write_to_be_missing_or_late(session, get_violation_kinds):
    unacknowledged = Write(FIRST.marker_id, FIRST.answers, start_time=0)
    submit_writes(session, CORRECTION)
    assert get_violation_kinds(unacknowledged, CORRECTION) == set()
    submit_writes(session, unacknowledged)
    assert get_violation_kinds(unacknowledged, CORRECTION) == set()


@pytest.mark.parametrize(
    ("applied", "acknowledged", "expected"),
    [
        pytest.param([FIRST], [FIRST, CORRECTION], {"lost"}, id="missing"),
        pytest.param([Write(5, {5: 0.25, 0: 1.0}, 0)], [FIRST], {"lost"}, id="partial"),
        pytest.param([FIRST, CORRECTION, FIRST], [FIRST, CORRECTION], {"doubled", "lost"}, id="repeated"),
        pytest.param([FIRST, CORRECTION], [FIRST], {"doubled", "invented"}, id="unsent"),
        pytest.param([Write(5, FIRST.answers | {5: 0.125}, 0)], [FIRST], {"invented"}, id="changed-grade"),
        pytest.param([CORRECTION, FIRST], [FIRST, CORRECTION], {"reordered"}, id="swapped"),
    ],
)
def test_checker_finds_wrong_labels(session, get_violation_kinds, applied, acknowledged, expected):
    submit_writes(session, *applied)
    assert get_violation_kinds(*acknowledged) == expected


def test_checker_finds_extra_write_that_leaves_labels_unchanged(session, get_violation_kinds):
    submit_writes(session, FIRST, FIRST)
    assert get_violation_kinds(FIRST) == {"doubled"}


def test_checker_finds_changed_vector(session, get_violation_kinds):
    session.add_candidates([[3.0, 4.0]], [10], feedback={10: 0.5})
    assert get_violation_kinds(Write(10, {10: 0.5}, 0, [3.0, 4.0], acknowledgment_time=1)) == set()
    assert get_violation_kinds(Write(10, {10: 0.5}, 0, [3.0, 5.0], acknowledgment_time=1)) == {"invented"}


def test_checker_finds_lost_removal(session, get_violation_kinds):
    removal = Write(8, {}, start_time=0, acknowledgment_time=1)
    assert get_violation_kinds(removal) == {"lost"}
    session.remove_candidates([8])
    assert get_violation_kinds(removal) == set()


def test_checker_finds_lost_and_repeated_collection_writes(client, request):
    def get_kinds():
        observed = ObservedState.from_collection(client, history.name)
        return {kind for kind, _ in find_collection_violations(history, observed)}

    history = CollectionHistory(request.node.name, dict(enumerate(VECTORS)))
    collection = client.create_collection(history.name, VECTORS)
    history.record_write({1: [7.0, 7.0]})
    collection.upsert_items([[7.0, 7.0]], [1])
    assert get_kinds() == set()
    history.record_write({1: None})
    assert get_kinds() == {"lost"}
    collection.remove_items([1])
    assert get_kinds() == set()
    collection.upsert_items([[7.0, 7.0]], [1])
    assert get_kinds() == {"doubled", "lost"}
