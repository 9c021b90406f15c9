"""Unusual input gets a correct result or a clear error from every method and both clients."""

import numpy as np
import pandas as pd
import pytest

import relfeed
from tests.session_helpers import PRESETS, list_session_ids, make_clustered_vectors, run_rounds

X = make_clustered_vectors()
every_method = pytest.mark.parametrize("method", PRESETS)


def get_round_ids(session):
    return [(questions.ids, ranking.ids) for questions, ranking in run_rounds(session)]


@every_method
def test_select_informative_among_duplicates_returns_distinct_vectors_first(any_client, method):
    session = any_client.create_session(np.repeat(X[:4], 30, axis=0), query=X[0], method=method)
    question_ids = session.select_informative(10).ids
    assert len(set(question_ids)) == 10
    assert {row // 30 for row in question_ids[:4]} == {0, 1, 2, 3}
    ranking = session.step(relevant=[0, 1, 30], irrelevant=[2, 60], top=120).ranking
    assert len(ranking.ids) == 115
    assert np.isfinite(ranking.scores).all()


@every_method
@pytest.mark.parametrize("query", [X[0], None])
@pytest.mark.parametrize("answer", ["relevant", "irrelevant"])
def test_step_first_answer_of_either_class_changes_ranking(any_client, method, query, answer):
    session = any_client.create_session(X, query=query, method=method)
    assert len(session.select_informative(5).ids) == 5
    before = session.rank(None).ids
    judged_id = before.pop(10)
    after = session.step(**{answer: judged_id}, top=120)
    assert len(after.questions.ids) == 5
    assert sorted(after.ranking.ids) == sorted(before)
    assert after.ranking.ids != before


@every_method
@pytest.mark.parametrize("item_count", [1, 2, 7])
def test_select_informative_on_small_pool_reports_exhaustion(any_client, method, item_count):
    session = any_client.create_session(X[:item_count], query=X[50], method=method)
    questions = session.select_informative(50)
    assert (sorted(questions.ids), questions.exhausted) == (list(range(item_count)), True)
    assert session.select_informative(1).exhausted == (item_count == 1)
    last = session.step(relevant=questions.ids[:1], irrelevant=questions.ids[1:])
    assert (last.questions.ids, last.questions.exhausted, last.ranking.ids) == ([], True, [])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_create_session_with_non_finite_value_names_the_id(any_client, value, dtype):
    invalid, earlier_ids = X.astype(dtype), list_session_ids(any_client)
    invalid[77, 3] = value
    with pytest.raises(relfeed.InvalidArgument, match="'item-77'"):
        any_client.create_session(invalid, ids=[f"item-{row}" for row in range(len(X))])
    with pytest.raises(relfeed.InvalidArgument, match="query: NaN or infinity"):
        any_client.create_session(X, query=invalid[77])
    assert list_session_ids(any_client) <= earlier_ids


@every_method
def test_rank_zero_vector_under_cosine_is_last(any_client, method):
    session = any_client.create_session(np.vstack([np.zeros(8), X]), query=X[0], method=method)
    for ranking in (session.rank(None), session.step(relevant=1, irrelevant=[2, 3], top=200).ranking):
        assert ranking.ids[-1] == 0
        assert np.isfinite(ranking.scores).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"query": np.zeros(8)}, "all-zero"),
        ({"query": np.ones(9)}, "9 dimensions, but the candidates have 8"),
        ({"negative_query": np.ones(9)}, "negative_query: 9 dimensions"),
        ({"query": "a text"}, "no items with the ids 'a text'"),
        ({"ids": [7] * 120}, "repeated ids 7"),
        ({"ids": ["a"]}, "1 ids for 120 vectors"),
        ({"ids": np.arange(120.0)}, "not float"),
        ({"metric": "manhattan"}, "cosine, euclidean, dot"),
        ({"method": "magic"}, "choose from auto"),
        ({"method": relfeed.Method("claprid", beta=-1)}, "beta must be a positive"),
        ({"method": relfeed.Method(kernel="cubic")}, "gaussian or linear"),
        ({"feedback": {500: 1}}, "ids 500"),
        ({"idle_timeout": 0}, "idle_timeout"),
        ({"vectors": []}, "at least one candidate"),
        ({"vectors": X[0]}, "one row for each vector"),
        ({"vectors": [[1, 2], [3]]}, "all of one length"),
        ({"vectors": [["a", "b"]]}, "real numbers"),
        ({"vectors": np.zeros((3, 0))}, "at least one dimension"),
    ],
)
def test_create_session_with_invalid_argument_names_the_cause(any_client, arguments, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        any_client.create_session(**{"vectors": X} | arguments)


@every_method
def test_create_session_with_any_array_layout_matches_float32(any_client, method):
    rows = np.round(10 * X)
    read_only = rows.copy()
    read_only.flags.writeable = False
    variants = [rows.astype(dtype) for dtype in (np.int8, np.int64, np.float16, np.float64, ">f4")]
    variants += [
        read_only,
        np.asfortranarray(rows),
        rows.repeat(2, 1)[:, ::2],
        rows.tolist(),
        pd.DataFrame(rows),
    ]
    expected = run_rounds(any_client.create_session(rows, query=rows[0], method=method), 1)
    for vectors in variants:
        assert (
            run_rounds(any_client.create_session(vectors, query=np.asarray(vectors)[0], method=method), 1)
            == expected
        )
        np.testing.assert_array_equal(vectors, read_only)


@every_method
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
def test_ranking_is_invariant_to_scale_and_origin(client, method, metric):
    vectors = X.astype(float)
    variants = [vectors * 1e-40, vectors * 3e7, vectors * 1e100] + [vectors + 1e7] * (metric == "euclidean")
    expected = get_round_ids(client.create_session(vectors, query=vectors[0], metric=metric, method=method))
    for variant in variants:
        assert (
            get_round_ids(client.create_session(variant, query=variant[0], metric=metric, method=method))
            == expected
        )


@pytest.mark.parametrize(
    "ids",
    [
        [2**63 - 1, -(2**63), 2**53 + 1],
        [2**64 - 1, 10**40, -(10**40)],
        np.array([2**64 - 1, 5, 6], np.uint64),
        [np.int8(1), np.int64(2), 3],
        np.array(["a", "b", "c"]),
        ["", "\0", "}{"],
        ["é", "e\u0301", "😀\u2028 "],
        [1, "1", "01"],
    ],
)
def test_session_with_extreme_ids_returns_them_exactly(any_client, ids):
    expected_ids = [item.item() if isinstance(item, np.generic) else item for item in ids]
    session = any_client.create_session(X[:3], ids=ids, query=X[0])
    assert set(session.rank().ids) == set(session.select_informative().ids) == set(expected_ids)
    session.submit_feedback(relevant=ids[:1], irrelevant=ids[1:2], skipped=ids[2:])
    assert list(any_client.session(session.id).feedback().items()) == list(
        zip(expected_ids, [1, 0, None], strict=True)
    )


def test_session_with_over_4_mib_of_ids_returns_all(any_client):
    vectors, ids = make_clustered_vectors(6000, 256), [f"{row:01000}" for row in range(6000)]
    session = any_client.create_session(vectors, ids=ids, query=vectors[0], method="rocchio")
    assert sorted(session.rank(None).ids) == sorted(session.step(top=6000).ranking.ids) == ids
    session.submit_feedback(relevant=ids[:5], skipped=ids[5:])
    assert sorted(session.feedback()) == ids
    session.delete()


@pytest.mark.parametrize(
    ("feedback", "reason", "cause"),
    [
        ({"relevant": [1, 900], "skipped": ["1"]}, "UNKNOWN_ID", "900, '1'"),
        ({"relevant": [1, 2], "irrelevant": [2]}, "REPEATED_ID", "ids 2 have two"),
        ({"relevant": [1], "graded": {2: 1.5}}, "INVALID_FIELD", "from 0 to 1"),
        ({"relevant": [1], "graded": {2: np.nan}}, "INVALID_FIELD", "from 0 to 1"),
        ({"relevant": [1], "irrelevant": np.array([True, False])}, "INVALID_FIELD", "not bool"),
        ({"relevant": [1], "ask": 5000}, "LIMIT_EXCEEDED", "--max-questions"),
        ({"relevant": [1], "include": [900]}, "UNKNOWN_ID", "include"),
        ({"relevant": [1], "top": -1}, "INVALID_FIELD", "top"),
    ],
)
def test_step_with_invalid_feedback_records_nothing(any_client, feedback, reason, cause):
    session = any_client.create_session(X)
    with pytest.raises(relfeed.InvalidArgument, match=cause) as failure:
        session.step(**feedback)
    assert failure.value.reason == reason
    assert session.feedback() == {}


def test_submit_feedback_with_one_string_labels_one_id(any_client):
    session = any_client.create_session(X[:3], ids=["a", "b", "ab"])
    session.submit_feedback(relevant="ab")
    assert session.feedback() == {"ab": 1.0}
    assert session.rank(exclude="ab").total == 2


@every_method
@pytest.mark.parametrize("copy_count", [20, 800])
def test_rank_pages_with_tied_scores_concatenate_to_full_ranking(any_client, method, copy_count):
    session = any_client.create_session(np.tile(X[:3], (copy_count, 1)), query=X[0], method=method)
    session.submit_feedback(relevant=[3], irrelevant=[4])
    for labeled in (False, True):
        full_ranking, page_size = session.rank(None, include_labeled=labeled), copy_count // 3 + 1
        pages = [
            session.rank(page_size, offset=offset, include_labeled=labeled)
            for offset in range(0, 4 * copy_count, page_size)
        ]
        assert [item for page in pages for item in page.ids] == full_ranking.ids
        assert len(set(full_ranking.ids)) == full_ranking.total == 3 * copy_count - 2 * (not labeled)
        assert full_ranking.scores == sorted(full_ranking.scores, reverse=True)
