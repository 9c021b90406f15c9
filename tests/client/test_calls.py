"""Each call of the SDK, end to end: sync and async, over gRPC and in process."""

import inspect
import uuid
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse

import relfeed
from relfeed import sources
from tests.client.helpers import open_client, run_python
from tests.servers import wait_until
from tests.session_helpers import make_clustered_vectors

VECTORS = make_clustered_vectors()
SCORES = np.random.default_rng(0).normal(size=len(VECTORS))
SCORE_ORDER = np.argsort(-SCORES).tolist()


def make_sparse_vectors(row_count, column_count=1_000_000):
    """Return rows with 30 non-zeros, whose columns depend on the class: the row number modulo 4."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(row_count), 30)
    columns = column_count - 1 - (100 * (rows % 4) + rng.integers(150, size=len(rows)))
    return scipy.sparse.csr_array((rng.random(len(rows)), (rows, columns)), (row_count, column_count))


@pytest.mark.parametrize(
    ("sync_type", "async_type"),
    [
        (relfeed.Client, relfeed.AsyncClient),
        (relfeed.Session, relfeed.AsyncSession),
        (relfeed.Collection, relfeed.AsyncCollection),
        (sources.Search, sources.AsyncSearch),
    ],
)
def test_async_handle_has_the_signatures_of_sync_handle(sync_type, async_type):
    def get_signatures(handle_type):
        methods = inspect.getmembers(handle_type, callable)
        return {name: inspect.signature(method) for name, method in methods if not name.startswith("_")}

    assert get_signatures(async_type) == get_signatures(sync_type)


def test_scores_set_the_order_until_first_label(any_client):
    session = any_client.create_session(VECTORS[:100], query=VECTORS[0], scores=SCORES[:100])
    assert session.add_candidates(VECTORS[100:], scores=SCORES[100:]) == 20
    assert session.rank(None).ids == any_client.rerank(VECTORS, scores=SCORES).ids == SCORE_ORDER
    collection = any_client.create_collection(uuid.uuid4().hex, VECTORS)
    ids = list(range(119, -1, -1))
    assert any_client.create_session(collection, ids, scores=SCORES[ids]).rank(None).ids == SCORE_ORDER
    assert any_client.create_session(collection, scores=SCORES).rank(None).ids == SCORE_ORDER
    assert any_client.rerank(collection.name, scores=SCORES).ids == SCORE_ORDER
    for arguments in ({"scores": SCORES[1:]}, {"scores": {0: 1}}, {"ids": {0, 1}, "scores": [1, 2]}):
        with pytest.raises(relfeed.InvalidArgument, match="scores"):
            any_client.create_session(collection, **arguments)


def test_weight_below_one_keeps_item_in_ranking(any_client):
    session = any_client.create_session(VECTORS, feedback={0: 1, 1: 0}, weight={1: 0.2})
    session.submit_feedback(relevant=[4], weight=0.3)
    session.add_candidates(VECTORS[:1] + 1, ["new"], feedback={"new": 1}, weight=0.5)
    ranking = session.step([8, 12], weight={8: 0.4}, top=200).ranking
    assert {*range(120), "new"} - set(ranking.ids) == {0, 12}
    weights = {event.id: event.weight for event in session.list_feedback_events()}
    assert weights == {0: 1, 1: 0.2, 4: 0.3, "new": 0.5, 8: 0.4, 12: 1}
    for weight in (0, 1.5, np.nan, [0.5], {9: 0.5}):
        with pytest.raises(relfeed.InvalidArgument, match="weight"):
            session.submit_feedback([2], weight=weight)


def test_rerank_matches_session_with_same_labels(any_client):
    arguments = {
        "query": VECTORS[0],
        "scores": SCORES,
        "feedback": {3: 1, 4: 0, 5: None, 6: 1},
        "weight": {6: 0.3},
    }
    expected = any_client.create_session(VECTORS, **arguments).rank(None, include_labeled=True)
    ranking = any_client.rerank(VECTORS, **arguments)
    assert (ranking.ids, ranking.ids[0], ranking.ids[-1]) == (expected.ids, 3, 4)
    assert ranking.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert any_client.rerank(VECTORS, **arguments, limit=7).ids == expected.ids[:7]


def test_named_vectors_work_in_every_call(any_client):
    vectors = {"embedding": VECTORS, "tfidf": make_sparse_vectors(120)}
    collection = any_client.create_collection(uuid.uuid4().hex, vectors)
    assert collection.named_dimensions == {"embedding": 8, "tfidf": 1_000_000}
    session = any_client.create_session(collection, query={"tfidf": vectors["tfidf"][0]})
    assert session.info().named_dimensions == collection.named_dimensions
    ranking = session.step([4, 8], [1, 2, 3]).ranking
    assert all(item_id % 4 == 0 for item_id in ranking.ids)
    scores = np.array(session.score_vectors(vectors).scores)
    assert scores[::4].min() > np.median(scores)
    query = session.refined_query()
    assert {name: vector.shape for name, vector in query.items()} == {
        "embedding": (8,),
        "tfidf": (1_000_000,),
    }
    assert all(item_id % 4 == 0 for item_id in any_client.rerank(vectors, query=query, limit=20).ids)


def test_sparse_upload_of_several_messages_keeps_rows_aligned(any_client):
    vectors = make_sparse_vectors(9000)
    session = any_client.create_session(vectors, query=vectors[8999], method="rocchio")
    assert session.rank(1).ids == [8999]
    assert np.argmax(session.score_vectors(vectors).scores) == 8999


def test_sparse_matrix_works_without_scipy(server):
    code = """
import sys
sys.modules["scipy"] = None
import relfeed
vectors = relfeed.SparseMatrix([1, 2, 3], [0, 99_999, 5], [0, 1, 2, 3], (3, 100_000))
session = relfeed.Client(sys.argv[1]).create_session(vectors, query=vectors[1:2], method="rocchio")
print(session.rank(1).ids[0], session.refined_query().argmax())
"""
    assert run_python(code, server.address).split() == ["1", "99999"]


def test_score_vectors_of_any_row_count_returns_row_order(any_client):
    session = any_client.create_session(VECTORS, feedback={0: 1, 4: 1, 1: 0, 2: 0})
    state, expected = session.info().state, session.score_vectors(VECTORS)
    repeated = session.score_vectors(np.tile(VECTORS, (150, 1)))
    assert repeated.scores == pytest.approx(expected.scores * 150, abs=1e-4)
    assert repeated.probabilities == pytest.approx(expected.probabilities * 150, abs=1e-4)
    assert session.score_vectors(VECTORS[7]).scores == pytest.approx(expected.scores[7:8], abs=1e-4)
    assert session.score_vectors([]).scores == session.score_vectors(VECTORS[:0]).scores == []
    assert session.info().state == state
    assert (
        any_client.create_session(VECTORS, query=0, method="svm").score_vectors(VECTORS).probabilities is None
    )


def test_score_vectors_with_nan_in_later_message_names_its_row(any_client):
    vectors = np.tile(VECTORS, (100, 1))
    vectors[11_000, 2] = np.nan
    with pytest.raises(relfeed.InvalidArgument, match=r"row 11000\b"):
        any_client.create_session(VECTORS).score_vectors(vectors)


def test_check_recall_after_screening_reports_all_fields(any_client):
    session = any_client.create_session(VECTORS, query=VECTORS[0], method=relfeed.Method(goal="find"))
    assert not session.check_recall().reached
    step = session.step(ask=10)
    for _ in range(10):
        step = session.step(graded={item_id: item_id % 4 == 0 for item_id in step.questions.ids}, ask=10)
    session.submit_feedback(skipped=step.questions.ids[:1])
    result = session.check_recall(target=0.8, confidence=0.9)
    assert (result.reached, result.relevant_count, result.unresolved_count) == (True, 30, 1)
    assert (result.sample_size, result.state.label_count) == (100, 101)
    assert result.p_value < 0.1 < 0.8 <= result.recall_lower_bound
    with pytest.raises(relfeed.InvalidArgument, match="target"):
        session.check_recall(target=95)


def test_reviewers_get_disjoint_questions_until_lease_expires(any_client):
    session = any_client.create_session(VECTORS[:10])
    first = session.select_informative(4, reviewer="reviewer-1").ids
    second = session.step(ask=4, reviewer="reviewer-2", lease_duration=timedelta(hours=1)).questions.ids
    assert len({*first, *second}) == 8
    assert session.select_informative(4, reviewer="reviewer-1", lease_duration=0.05).ids == first
    wait_until(lambda: len(session.select_informative(10, reviewer="reviewer-3").ids) == 6)
    with pytest.raises(relfeed.InvalidArgument, match="requires a reviewer"):
        session.select_informative(lease_duration=60)


def test_feedback_events_record_reviewers_and_disagreements(any_client):
    session, start_time = any_client.create_session(VECTORS[:3], ["a", 2**70, "c"]), datetime.now(UTC)
    session.submit_feedback(["a", 2**70], skipped="c", reviewer="reviewer-1")
    session.step(2**70, "a", reviewer="reviewer-2")
    session.submit_feedback(withdrawn="c")
    events = session.list_feedback_events()
    assert [event.reviewer for event in events] == ["reviewer-1"] * 3 + ["reviewer-2"] * 2 + [None]
    assert [(e.grade, e.withdrawn) for e in events if e.id == "c"] == [(None, False), (None, True)]
    assert all(start_time - timedelta(seconds=1) <= event.time <= datetime.now(UTC) for event in events)
    assert session.list_disagreements() == {"a": [event for event in events if event.id == "a"]}


def test_collection_changes_reach_open_session(any_client):
    collection = any_client.create_collection(uuid.uuid4().hex, VECTORS[:10])
    session = any_client.create_session(collection, query=VECTORS[50], method="rocchio", feedback={1: None})
    assert collection.upsert_items(VECTORS[50:52], [3, "new"]) == 1
    assert collection.remove_items([1, 2, "absent"]) == 2
    assert (collection.item_count, collection.version, collection.error_reason) == (9, 3, None)
    assert (session.rank().ids[0], session.rank().total, session.feedback()) == (3, 9, {})


def test_remove_candidates_erases_labels_and_history(any_client):
    session = any_client.create_session(VECTORS[:5], feedback={0: 1, 1: 0})
    assert session.remove_candidates([1, 2, 99]) == 2
    assert sorted(session.rank(include_labeled=True).ids) == [0, 3, 4]
    assert [event.id for event in session.list_feedback_events()] == [0]


@pytest.mark.parametrize("id_length", [1, 15, 16])
def test_write_repeated_with_request_id_is_applied_once(any_client, id_length):
    request_id, name = "7" * id_length, uuid.uuid4().hex
    for _ in range(2):
        session = any_client.create_session(VECTORS[:5], request_id=request_id)
        collection = any_client.create_collection(name, VECTORS[:5], request_id=request_id)
        assert session.add_candidates(VECTORS[5:8], request_id="add") == 3
        assert session.remove_candidates([0], request_id="remove") == 1
        assert collection.upsert_items(VECTORS[5:7], [4, 5], request_id="upsert") == 1
        assert collection.remove_items([5], request_id="remove") == 1
    assert (session.info().state.item_count, collection.item_count) == (7, 5)
    with pytest.raises(relfeed.AlreadyExists):
        any_client.create_session(VECTORS[:6], request_id=request_id)
    session.delete()


@pytest.mark.parametrize("is_async", [False, True])
def test_data_directory_keeps_sessions_after_close(tmp_path, is_async):
    with open_client(is_async, data_directory=tmp_path / "new/data") as client:
        session_id = client.create_session(VECTORS, feedback={3: 1}).id
    with open_client(not is_async, data_directory=str(tmp_path / "new/data")) as client:
        assert client.session(session_id).feedback() == {3: 1}
    with open_client(is_async, ":memory:") as client:
        assert client.list_sessions() == []


def test_results_render_as_html_tables_with_escaped_text(memory_client):
    ids = ["<script>alert(1)</script>", '"&amp;', *range(118)]
    session = memory_client.create_session(VECTORS, ids, scores=-np.arange(120))
    ranking = session.rank(None)
    table = ElementTree.fromstring(ranking._repr_html_())
    assert [cell.text for cell in table.iter("th")] == ["id", "score", "probability"]
    assert [row[0].text for row in table.find("tbody")] == list(map(str, ids[:50]))
    assert "50 of 120" in table.findtext("caption")
    step = session.step(ids[:1], reviewer=ids[0], include_labeled=True, ask=119)
    results = [step, step.state, session.info(), session.check_recall(), session.score_vectors(VECTORS)]
    for result in results + session.list_feedback_events():
        page = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
        assert {element.tag for element in page.iter()} == {
            "div",
            "table",
            "caption",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
