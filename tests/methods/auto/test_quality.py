"""The quality of auto on handwritten digits, and on clusters whose classes are known."""

from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score

from tests.methods.problems import (
    fit_model,
    get_ranking,
    make_clusters,
    make_runner,
    run_rounds,
    select_questions,
)

IMAGES, DIGITS = load_digits(return_X_y=True)
POOL, CLASSES, QUERIES = IMAGES[:600], DIGITS[:600], range(1000, 1020)


@cache
def run_searches(selector, ranker, round_count, goal="rank"):
    """Return the last model and the relevance of each item, for each query."""
    searches = []
    for query in QUERIES:
        runner = make_runner(POOL, [IMAGES[query]], method=(selector, ranker), goal=goal)
        is_relevant = DIGITS[query] == CLASSES
        searches.append((run_rounds(runner, is_relevant, round_count), is_relevant))
    return searches


def compute_mean_precision(searches):
    hits = [is_relevant[get_ranking(model, include_labeled=True).rows] for model, is_relevant in searches]
    return np.mean([average_precision_score(ranked, -np.arange(len(ranked))) for ranked in hits])


@pytest.mark.parametrize(
    "peer", [("top", "rocchio", 4), ("svm_active", "svm", 4), ("top", "auto", 2)], ids=str
)
def test_auto_after_ten_labels_outranks_the_peer(peer):
    assert compute_mean_precision(run_searches("auto", "auto", 2)) > compute_mean_precision(
        run_searches(*peer)
    )


def test_find_goal_labels_more_relevant_items():
    found, ranked = (
        sum(model.labels.grades.sum() for model, _ in run_searches("auto", "auto", 4, goal))
        for goal in ("find", "rank")
    )
    assert found > max(1.3 * ranked, 0.9 * 20 * len(QUERIES))


def test_probabilities_after_ten_labels_are_calibrated():
    pages = [(get_ranking(model, 100), is_relevant) for model, is_relevant in run_searches("auto", "auto", 2)]
    predicted = np.concatenate([page.probabilities for page, _ in pages])
    actual = np.concatenate([is_relevant[page.rows] for page, is_relevant in pages])
    assert np.abs(np.bincount((predicted * 10).astype(int), predicted - actual)).sum() / len(actual) < 0.1
    assert np.mean((predicted - actual) ** 2) < actual.var() / 2


def test_query_far_from_every_item_outranks_plain_search():
    items, gains = np.pad(POOL / np.linalg.norm(POOL, axis=1, keepdims=True), [(0, 0), (0, 1)]), []
    for query in QUERIES:
        vector = np.r_[0.3 * IMAGES[query] / np.linalg.norm(IMAGES[query]), 0.95]
        scores, is_relevant = (
            fit_model(items, (), [vector], metric="cosine").result.scores,
            DIGITS[query] == CLASSES,
        )
        gains.append(
            average_precision_score(is_relevant, scores)
            - average_precision_score(is_relevant, items @ vector)
        )
    assert np.mean(gains) > 0.03


def test_score_vectors_ranks_new_items_nearly_as_well_as_members():
    members, outsiders = [], []
    for (model, _), query in zip(run_searches("auto", "auto", 2), QUERIES[:8], strict=False):
        labels = zip(model.labels.rows, model.labels.grades, strict=True)
        is_relevant = DIGITS[600:800] == DIGITS[query]
        scores = fit_model(IMAGES[:800], labels, [IMAGES[query]]).result.scores[600:]
        members.append(average_precision_score(is_relevant, scores))
        outsiders.append(average_precision_score(is_relevant, model.score_vectors({"": IMAGES[600:800]})[0]))
    assert np.mean(outsiders) > 0.95 * np.mean(members)


def test_uncertain_labels_with_errors_outrank_the_same_labels_as_certain():
    rng, certain, uncertain = np.random.default_rng(0), [], []
    for query in QUERIES[:8]:
        is_relevant, rows = (
            DIGITS[query] == CLASSES,
            np.linalg.norm(POOL - IMAGES[query], axis=1).argsort()[:120:4],
        )
        labels = dict(zip(rows, is_relevant[rows] ^ (rng.random(30) < 0.2), strict=True))
        certain.append((fit_model(POOL, labels, [IMAGES[query]]), is_relevant))
        uncertain.append((fit_model(POOL, labels, [IMAGES[query]], dict.fromkeys(rows, 0.4)), is_relevant))
    assert compute_mean_precision(uncertain) > compute_mean_precision(certain) + 0.03


def test_items_without_a_score_near_the_relevant_labels_rank_high():
    vectors, classes, centers = make_clusters()
    scores = np.where(np.arange(160) < 80, np.random.default_rng(0).normal(size=160), np.nan)
    rows = get_ranking(fit_model(vectors, enumerate(classes[:12] == 0), centers[:1], scores=scores), 40).rows
    assert set(range(80, 160, 4)) <= set(rows)


def test_negative_query_lowers_the_rank_of_its_class():
    vectors, classes, centers = make_clusters()
    for negative in (0, 1):
        model = fit_model(vectors, (), [(centers[0] + centers[1]) / 2], negative=[centers[negative]])
        assert (classes[get_ranking(model, 20).rows] == 1 - negative).mean() >= 0.9


@pytest.mark.parametrize("goal", ["rank", "find"])
def test_questions_without_a_query_visit_every_cluster(goal):
    vectors, classes, _ = make_clusters(640, class_count=8, spread=0.3)
    model = run_rounds(make_runner(vectors, goal=goal), np.zeros(640, bool), 2, batch_size=4)
    assert set(classes[model.labels.rows]) == set(range(8))


@pytest.mark.parametrize("test_class", [1, 2])
def test_questions_with_test_rows_are_of_their_class(test_class):
    vectors, classes, centers = make_clusters()
    model = fit_model(vectors, (), centers[:1], shortlist=160)
    assert classes[select_questions(model, 1, np.flatnonzero(classes == test_class)).rows] == test_class


def test_batch_of_a_thousand_questions_is_distinct():
    vectors, _, centers = make_clusters(1100)
    assert len(set(select_questions(fit_model(vectors, (), centers[:1]), 1000).rows)) == 1000
