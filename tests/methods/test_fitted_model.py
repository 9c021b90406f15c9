"""First-stage scores, label weights, duplicates and the scoring of new vectors, for every method."""

import numpy as np
import pytest

from relfeed_service.methods.duplicates import group_duplicates
from relfeed_service.methods.fitted_model import RowFilter
from tests.methods.problems import (
    ALL_ROWS,
    METRICS,
    every_method,
    every_ranker,
    fit_model,
    get_ranking,
    make_clusters,
    make_runner,
    make_training_data,
    run_rounds,
    select_questions,
)

VECTORS, CLASSES, CENTERS = make_clusters(spread=0.8)
LABELS = {0: 1.0, 1: 0.0, 2: 0.0, 4: 1.0, 7: 0.0}
SCORES = np.random.default_rng(1).normal(size=160)
every_query = pytest.mark.parametrize("positive", [[], [CENTERS[0]]], ids=["no query", "a query"])


@every_method
@every_query
def test_ranking_before_any_label_follows_the_first_stage_scores(method, positive):
    scores, vectors = np.round(SCORES, 1) * 1e12, VECTORS.copy()
    scores[[3, 50, 90]], vectors[scores.argmax()] = np.nan, 0
    ranking = get_ranking(fit_model(vectors, (), positive, scores=scores, method=method, metric="cosine"))
    assert ranking.rows[:-3].tolist() == np.argsort(-scores, kind="stable")[:-3].tolist()
    assert sorted(ranking.rows[-3:]) == [3, 50, 90]
    assert (np.diff(ranking.scores) <= 0).all()
    assert ranking.probabilities is None or (np.diff(ranking.probabilities) <= 0).all()


@every_ranker
@every_query
def test_ranking_after_one_irrelevant_label_keeps_most_of_the_first_stage_top(method, positive):
    scores = SCORES + 0.1 * VECTORS @ CENTERS[0]
    order = np.argsort(-scores)
    model = fit_model(VECTORS, {order[2]: 0.0}, positive, scores=scores, method=method)
    assert len(set(get_ranking(model, 10).rows) & set(order[:11])) >= 7


@every_ranker
def test_ranking_after_many_labels_overrules_misleading_first_stage_scores(method):
    model = fit_model(VECTORS, enumerate(CLASSES[:60] == 0), scores=SCORES + (CLASSES == 1), method=method)
    assert (CLASSES[get_ranking(model, 20).rows] == 0).mean() >= 0.9


@every_ranker
def test_ranking_on_monotonically_transformed_scores_is_unchanged(method):
    first, second = (
        fit_model(VECTORS, LABELS, scores=s, method=method) for s in (SCORES, np.exp(5 * SCORES))
    )
    assert get_ranking(first).rows.tolist() == get_ranking(second).rows.tolist()


@every_method
def test_uncertain_label_is_ranked_by_the_model_and_is_never_a_question(method):
    labels = dict(enumerate(CLASSES[:40] == 0)) | {41: 1.0, 44: 0.0}
    model = fit_model(VECTORS, labels, weights={41: 0.02, 44: 0.02}, method=method)
    rows = get_ranking(model).rows.tolist()
    assert sorted(rows) == list(range(40, 160))
    assert rows.index(44) < rows.index(41)
    assert not {41, 44} & set(select_questions(model, 160).rows)


def test_ranking_pages_with_labeled_items_form_one_order():
    model = fit_model(VECTORS, LABELS | {9: 0.7, 10: 0.2})
    row_filter = RowFilter(np.array([4, 20]), np.arange(100))
    pages = [model.get_ranking_page(row_filter, start, start + 30, True, None) for start in range(0, 120, 30)]
    rows = np.concatenate([page.rows for page in pages]).tolist()
    assert {page.total_count for page in pages} == {len(set(rows))} == {98}
    assert rows[:2] == [0, 9]
    assert (rows[-4], sorted(rows[-3:])) == (10, [1, 2, 7])


def test_relevant_left_is_the_sum_of_the_probabilities_in_the_ranking():
    model = fit_model(VECTORS, LABELS)
    expected = get_ranking(model).probabilities.sum()
    assert model.estimate_relevant_left(ALL_ROWS) == pytest.approx(expected, rel=1e-4)


@every_method
def test_opposite_labels_on_identical_vectors_leave_the_ranking_of_the_query(method):
    vectors = np.vstack([VECTORS, VECTORS[:1]])
    model = fit_model(vectors, {0: 1.0, 160: 0.0}, CENTERS[1:2], method=method)
    expected = get_ranking(fit_model(vectors, (), CENTERS[1:2], method=method)).rows
    assert get_ranking(model).rows.tolist() == [row for row in expected if row not in (0, 160)]
    assert "identical vectors" in model.result.fallback_reason


@every_method
@pytest.mark.parametrize("goal", ["rank", "find"])
@pytest.mark.parametrize("metric", METRICS)
def test_questions_among_copies_that_differ_by_1e_6_do_not_repeat(method, goal, metric):
    originals, classes, centers = make_clusters(40, 64)
    originals /= np.linalg.norm(originals, axis=1, keepdims=True)
    vectors = np.tile(originals, (5, 1)) + 1e-6 * np.random.default_rng(0).normal(size=(200, 64))
    is_relevant = np.tile(classes == 0, 5) & (goal == "rank")
    model = run_rounds(
        make_runner(vectors, centers[:1], method=method, metric=metric, goal=goal), is_relevant, 6
    )
    assert len(set(model.labels.rows % 40)) == 30
    assert len(set(select_questions(model, 170).rows)) == 170


@every_method
def test_find_goal_asks_next_about_a_copy_of_a_confirmed_item(method):
    vectors = np.vstack([VECTORS, VECTORS[[1, 3]] + 1e-6])
    labels = dict(enumerate(CLASSES[:40] == 0)) | {3: 1.0}
    rows = select_questions(fit_model(vectors, labels, method=method, goal="find"), 122).rows
    assert (rows[0], rows[-1]) == (161, 160)


@every_method
def test_zero_vector_under_cosine_is_ranked_and_asked_last(method):
    vectors = np.vstack([np.zeros((1, 12)), VECTORS])
    model = fit_model(vectors, {1: 1.0, 2: 0.0}, method=method, metric="cosine")
    assert get_ranking(model).rows[-1] == select_questions(model, 159).rows[-1] == 0
    assert model.score_vectors({"": vectors})[0].argmin() == 0


@every_ranker
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("labels", [{}, {0: 1.0}, LABELS], ids=["no labels", "one class", "two classes"])
def test_score_vectors_scores_each_row_independently_as_the_ranking_does(method, metric, labels):
    vectors = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    model = fit_model(vectors, labels, vectors[8:9] + 0.05, method=method, metric=metric)
    scores, probabilities = model.score_vectors({"": vectors})
    np.testing.assert_allclose(model.score_vectors({"": vectors[30:32]})[0], scores[30:32], atol=1e-3)
    ranking = get_ranking(model)
    if method[1] == "auto":
        assert np.corrcoef(probabilities[ranking.rows], ranking.probabilities)[0, 1] > 0.9
    else:
        np.testing.assert_allclose(scores[ranking.rows], ranking.scores, atol=1e-3)
        assert probabilities is None


def test_group_duplicates_in_a_dense_cluster_does_not_chain_distinct_items():
    vectors = 1 + 4e-3 * np.random.default_rng(0).normal(size=(1500, 384))
    firsts = group_duplicates(make_training_data(vectors, metric="cosine").dataset, np.arange(1500))
    assert (firsts == np.arange(1500)).mean() > 0.98
