"""The rules of a session, as a caller sees them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relfeed
from tests.servers import wait_until
from tests.session_helpers import (
    PRESETS,
    get_session_snapshot,
    list_session_ids,
    make_clustered_vectors,
    run_rounds,
)

VECTORS = make_clustered_vectors()


@pytest.fixture
def session(any_client):
    return any_client.create_session(VECTORS, query=VECTORS[0])


@pytest.mark.parametrize("method", PRESETS)
def test_feedback_with_ambiguous_query_ranks_labeled_class_first(client, method):
    vectors = make_clustered_vectors(400, 16)
    session = client.create_session(
        vectors, query=vectors[1::4].mean(0) + vectors[::4].mean(0), method=method
    )
    session.submit_feedback(relevant=[0])
    assert np.mean(np.array(run_rounds(session, 3)[-1][1].ids) % 4 == 0) >= 0.95


def test_step_equals_separate_calls_that_change_no_state(session):
    step = session.step(relevant=[4], irrelevant=[1], ask=3, top=7)
    for _ in range(2):
        assert (session.select_informative(3), session.rank(7)) == (step.questions, step.ranking)
    assert session.info().state == step.state
    assert (step.state.version, step.state.label_count, step.state.item_count) == (2, 2, 120)


def test_feedback_after_corrections_returns_current_labels(any_client, session):
    session.submit_feedback(relevant=[4], irrelevant=[1], skipped=[2], graded={3: 0.25, 5: None})
    session.submit_feedback(relevant=[1], withdrawn=[4, 99])
    assert any_client.session(session.id).feedback() == {2: None, 3: 0.25, 5: None, 1: 1.0}


def test_rank_with_include_labeled_orders_labeled_items_by_grade(session):
    session.submit_feedback(graded={1: 0.6, 2: 1, 3: 0, 4: 0.3})
    assert session.rank(None, include_labeled=True).ids == [2, 1, *session.rank(None).ids, 4, 3]


def test_skip_keeps_ranking_and_excludes_item_from_questions(session):
    before = session.step(top=120)
    after = session.step(skipped=before.questions.ids, top=120)
    assert after.ranking == before.ranking
    assert not set(after.questions.ids) & set(before.questions.ids)


def test_withdrawal_restores_previous_results(session):
    session.submit_feedback(relevant=[4], irrelevant=[1])
    before = get_session_snapshot(session)
    session.submit_feedback(relevant=[2], irrelevant=[8], skipped=[9])
    assert get_session_snapshot(session) != before
    session.submit_feedback(withdrawn=[2, 8, 9])
    assert get_session_snapshot(session) == before


def test_higher_grade_raises_rank_of_its_class(session):
    def compute_mean_class_rank(grade):
        return np.flatnonzero(np.array(session.step(graded={1: grade}, top=120).ranking.ids) % 4 == 1).mean()

    assert compute_mean_class_rank(1) < compute_mean_class_rank(0.3) < compute_mean_class_rank(0)


def test_submit_retry_after_correction_keeps_correction(session):
    session.submit_feedback(relevant=[4], request_id="first")
    corrected = session.step(irrelevant=[4])
    assert session.step(relevant=[4], request_id="first") == corrected
    assert session.feedback() == {4: 0.0}
    with pytest.raises(relfeed.AlreadyExists, match="'first' was used for another write"):
        session.submit_feedback(relevant=[5], request_id="first")


def test_create_with_feedback_equals_later_submit(any_client, session):
    labels = {4: 1.0, 1: 0.0, 2: None, 3: 0.5}
    session.submit_feedback(graded=labels)
    assert get_session_snapshot(
        any_client.create_session(VECTORS, query=VECTORS[0], feedback=labels)
    ) == get_session_snapshot(session)


@pytest.mark.parametrize("method", PRESETS)
def test_multiple_and_negative_queries_shift_top_classes(client, method):
    def count_top_classes(**queries):
        ids = client.create_session(VECTORS, method=method, **queries).rank(40).ids
        return np.bincount(np.array(ids) % 4, minlength=4)

    centroids = np.array([VECTORS[kind::4].mean(0) for kind in range(4)])
    assert count_top_classes(query=centroids[:2])[:2].min() >= 8
    between = centroids[0] + centroids[1]
    assert (
        count_top_classes(query=between, negative_query=centroids[1])[1] < count_top_classes(query=between)[1]
    )


def test_query_item_is_neither_ranked_nor_asked(any_client):
    session = any_client.create_session(VECTORS, query=4)
    assert sorted(session.rank(None).ids) == sorted(session.select_informative(500).ids)
    assert set(range(120)) - set(session.rank(None).ids) == {4}


def test_filter_preserves_order(session):
    all_ids, subset = session.rank(None).ids, list(range(0, 120, 3))
    assert session.rank(None, include=subset).ids == [item for item in all_ids if item in subset]
    assert session.rank(None, exclude=[*subset, "unknown"]).ids == [
        item for item in all_ids if item not in subset
    ]
    assert session.rank(include=[]).ids == []
    step = session.step(include=subset[:8], exclude=subset[:2], ask=10)
    assert sorted(step.questions.ids) == sorted(step.ranking.ids) == subset[2:8]


def test_min_probability_returns_prefix_of_ranking(session):
    full_ranking = session.step(relevant=[4, 8], irrelevant=[1, 2], top=120).ranking
    likely = session.rank(None, min_probability=0.5)
    assert 0 < likely.total == sum(p >= 0.5 for p in full_ranking.probabilities) < full_ranking.total
    assert likely.ids == full_ranking.ids[: likely.total]
    assert 0 < full_ranking.relevant_left < full_ranking.total


def test_step_reports_method_specific_fields(client):
    def run_step(method, **feedback):
        return client.create_session(VECTORS, query=VECTORS[0], method=method).step(**feedback)

    designed = run_step(relfeed.Method("claprid", alpha=0.5, neighbours=7)).questions
    assert (designed.parameters["alpha"], designed.parameters["neighbours"]) == (0.5, 7)
    assert len(designed.design.weights) == 5
    assert designed.design.gap < 1e-2
    assert run_step("svm").ranking.stand_in
    minimax = run_step("bmpm", relevant=[4, 8], irrelevant=[1, 2, 3]).ranking
    assert minimax.stand_in is None
    assert 0 < minimax.worst_case.relevant <= 1
    with pytest.raises(relfeed.InvalidArgument, match="needs the auto ranker"):
        client.create_session(VECTORS, method="svm").rank(min_probability=0.5)


@pytest.mark.parametrize("method", PRESETS)
def test_refined_query_is_in_caller_vector_space(client, method):
    vectors = 1000 + 50 * VECTORS
    session = client.create_session(vectors, query=vectors[1], metric="euclidean", method=method)
    session.submit_feedback(relevant=range(0, 40, 4), irrelevant=range(1, 40, 4))
    nearest = np.argsort(np.linalg.norm(vectors - session.refined_query(), axis=1))[:10]
    assert np.mean(nearest % 4 == 0) >= 0.8


def test_add_candidates_keeps_feedback(any_client):
    grown = any_client.create_session(VECTORS[:70], query=VECTORS[0], feedback={4: 1, 1: 0})
    assert grown.add_candidates(VECTORS[60:], ids=range(60, 120)) == 50
    assert grown.add_candidates(VECTORS, ids=range(120)) == 0
    assert get_session_snapshot(grown) == get_session_snapshot(
        any_client.create_session(VECTORS, query=VECTORS[0], feedback={4: 1, 1: 0})
    )
    with pytest.raises(relfeed.InvalidArgument, match="ids 5 already exist with other vectors"):
        grown.add_candidates(VECTORS[6:8], ids=[5, "new"])
    with pytest.raises(relfeed.InvalidArgument, match="9 dimensions"):
        grown.add_candidates(np.ones((1, 9)))
    assert grown.add_candidates(VECTORS[:1] + 1) == 1
    assert 120 in grown.rank(None).ids


def test_examples_only_affect_model_and_are_not_ranked(session):
    assert not any(item_id % 4 == 1 for item_id in session.rank(20).ids)
    ids = ["v", "w", "x", "y", "z"]
    session.add_candidates(
        VECTORS[1:20:4] * 1.1 + 0.1, ids, examples_only=True, feedback=dict.fromkeys(ids, 1)
    )
    assert sorted(session.rank(None, include_labeled=True).ids) == list(range(120))
    assert np.mean(np.array(session.rank(20).ids) % 4 == 1) > 0.5


def test_deleted_session_raises_not_found(any_client, session):
    assert session.id in list_session_ids(any_client)
    session.delete()
    assert session.id not in list_session_ids(any_client)
    for call in (session.rank, session.delete, session.feedback, lambda: session.submit_feedback(1)):
        with pytest.raises(relfeed.NotFound, match=session.id):
            call()
    with pytest.raises(relfeed.NotFound):
        any_client.session("}{ not an id").info()


def test_default_expiry_applies_only_without_feedback(session):
    left = session.info().state.expire_time - datetime.now(UTC)
    assert timedelta(hours=23.9) < left < timedelta(hours=24.1)
    assert session.submit_feedback(relevant=[4]).expire_time is None


def test_idle_timeout_deletes_session_with_feedback(any_client):
    session = any_client.create_session(VECTORS, feedback={4: 1}, idle_timeout=0.2)
    wait_until(lambda: session.id not in list_session_ids(any_client))
    with pytest.raises(relfeed.NotFound, match="expired"):
        session.feedback()


def test_read_postpones_expiry(any_client):
    session = any_client.create_session(VECTORS, idle_timeout=timedelta(seconds=30))
    first = session.info().state.expire_time
    assert wait_until(lambda: session.info().state.expire_time > first + timedelta(seconds=0.1))


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(PRESETS),
    st.lists(st.dictionaries(st.integers(0, 12), st.sampled_from([0, 0.3, 1, None, "undo"]), max_size=4)),
)
def test_import_of_any_history_gives_same_results(client, tmp_path, method, history):
    session, expected = client.create_session(VECTORS[:40], query=VECTORS[0], method=method), {}
    for answers in history:
        withdrawn_ids = [item for item, grade in answers.items() if grade == "undo"]
        session.step(
            graded={i: g for i, g in answers.items() if i not in withdrawn_ids}, withdrawn=withdrawn_ids
        )
        expected = {i: g for i, g in (expected | answers).items() if g != "undo"}
    before = get_session_snapshot(session)
    assert before[2] == expected
    session.export(tmp_path / "export")
    session.delete()
    assert get_session_snapshot(client.import_session(tmp_path / "export")) == before
