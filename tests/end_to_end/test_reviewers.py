"""Leases, the history of answers, and disagreements."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

import relfeed
from tests.servers import Server, wait_until
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors()


@pytest.fixture
def session(any_client):
    return any_client.create_session(VECTORS, query=VECTORS[0], method=relfeed.Method(goal="find"))


def test_reviewers_get_disjoint_questions_and_keep_unanswered_ones(session):
    first_ids, second_ids = (session.select_informative(5, reviewer=name).ids for name in ("first", "second"))
    assert len({*first_ids, *second_ids, *session.select_informative(5).ids}) == 15
    assert session.select_informative(5, reviewer="first").ids == first_ids
    next_ids = session.step(relevant=first_ids[:2], reviewer="first").questions.ids
    assert next_ids[:3] == first_ids[2:]
    assert not set(next_ids) & set(second_ids)


def test_select_without_reviewer_writes_nothing(session):
    session.select_informative(5)
    assert session.info().state.version == 1


def test_expired_lease_releases_its_questions(session):
    ids = session.select_informative(5, reviewer="first", lease_duration=0.05).ids
    wait_until(lambda: session.select_informative(5).ids == ids)
    assert session.select_informative(5, reviewer="second").ids == ids
    assert not set(session.select_informative(5, reviewer="first").ids) & set(ids)


def test_history_records_corrections_and_survives_export(any_client, session, tmp_path):
    started_at = datetime.now(UTC)
    session.submit_feedback(graded={1: 0, 4: 1}, skipped=[9], reviewer="first")
    session.submit_feedback(graded={1: 0, 4: 1}, reviewer="first")
    session.submit_feedback(relevant=[4, 1], weight={1: 0.5}, reviewer='=ü"}{')
    session.submit_feedback(withdrawn=[9])
    events = session.list_feedback_events()
    assert [(e.id, e.grade, e.weight, e.reviewer, e.withdrawn) for e in events] == [
        (9, None, 1, "first", False),
        (1, 0, 1, "first", False),
        (4, 1, 1, "first", False),
        (4, 1, 1, '=ü"}{', False),
        (1, 1, 0.5, '=ü"}{', False),
        (9, None, 1, None, True),
    ]
    assert started_at <= events[0].time < events[-1].time <= datetime.now(UTC)
    session.export(tmp_path / "export")
    session.delete()
    assert any_client.import_session(tmp_path / "export").list_feedback_events() == events


def test_disagreement_ends_when_reviewer_corrects_answer(session):
    session.submit_feedback(relevant=[1, 4, 8], reviewer="first")
    session.submit_feedback(relevant=[4], irrelevant=[1, 8], reviewer="second")
    assert {i: [e.reviewer for e in events] for i, events in session.list_disagreements().items()} == {
        1: ["first", "second"],
        8: ["first", "second"],
    }
    session.submit_feedback(irrelevant=[1], reviewer="first")
    assert list(session.list_disagreements()) == [8]


def test_history_of_100_000_labels_is_listed_in_pages(client):
    session = client.create_session(make_clustered_vectors(100_001, 2), method="rocchio")
    session.submit_feedback(irrelevant=range(60_000))
    session.submit_feedback(relevant=range(60_000, 100_000))
    assert [event.id for event in session.list_feedback_events()] == list(range(100_000))
    assert len(session.feedback()) == 100_000
    with pytest.raises(relfeed.InvalidArgument, match="--max-labels"):
        session.submit_feedback(relevant=[100_000])
    session.delete()


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_eight_reviewers_on_two_workers_never_share_a_question(tmp_path, redis_server, store):
    flags = ["--redis-url", redis_server.url] if store == "redis" else ["--data-dir", tmp_path / "data"]
    reviewers_by_id, lock = {}, threading.Lock()

    def review_items(index):
        session, reviewer = clients[index % 2].session(session_id), f"reviewer-{index}"
        while ids := session.select_informative(3, reviewer=reviewer).ids:
            with lock:
                assert not reviewers_by_id.keys() & ids
                reviewers_by_id.update(dict.fromkeys(ids, reviewer))
            session.submit_feedback(graded={i: i % 4 == 0 for i in ids}, reviewer=reviewer)

    with ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path / name, *flags)) for name in "ab"]
        clients = [stack.enter_context(relfeed.Client(server.address)) for server in servers]
        session = clients[0].create_session(make_clustered_vectors(240), method=relfeed.Method(goal="find"))
        session_id = session.id
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(review_items, range(8)))
        events = session.list_feedback_events()
        assert len(events) == 240
        assert {event.id: event.reviewer for event in events} == reviewers_by_id
        assert session.check_recall().sample_size == 240
