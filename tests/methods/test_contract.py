"""The contract of every ranker and selector in the registry."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from relfeed_service.methods.arrays import select_top_k
from relfeed_service.methods.registry import RANKERS, SELECTORS
from tests.methods.problems import (
    KERNELS,
    METRICS,
    every_method,
    every_ranker,
    fit_model,
    get_ranking,
    make_clusters,
    make_labels,
    make_runner,
    run_with_expired_deadline,
    select_questions,
)
from tests.servers import ROOT

VECTORS, CLASSES, CENTERS = make_clusters()
LABELS = {0: 1.0, 1: 0.0, 2: 0.0, 4: 1.0, 7: 0.0}


def fit_default_model(method, vectors=VECTORS, centers=CENTERS, **options):
    return fit_model(vectors, LABELS, centers[:1], method=method, **options)


def check_round(model, count=5, test_rows=None):
    selection, ranking = select_questions(model, count, test_rows), get_ranking(model, include_labeled=True)
    item_count = len(model.result.scores)
    assert sorted(ranking.rows) == list(range(item_count))
    assert np.isfinite(ranking.scores).all()
    assert (np.diff(ranking.scores) <= 0).all()
    assert len(selection.rows) == len(set(selection.rows)) == min(count, item_count - len(model.labels))
    assert not set(selection.rows) & set(model.labels.rows)
    if ranking.probabilities is not None:
        assert ((ranking.probabilities >= 0) & (ranking.probabilities <= 1)).all()
    if selection.design:
        assert selection.design.weights.shape == selection.rows.shape
        assert (selection.design.weights >= 0).all()
        assert 0 <= selection.design.gap <= 1
    for query in model.compute_refined_query().values():
        assert np.isfinite(query).all()


def assert_identical(model, other):
    selection, other_selection = select_questions(model), select_questions(other)
    assert model.result.scores.tobytes() == other.result.scores.tobytes()
    assert selection.rows.tolist() == other_selection.rows.tolist()
    if selection.design:
        assert selection.design.weights.tobytes() == other_selection.design.weights.tobytes()


def assert_scores_close(model, other):
    scores = model.result.scores
    np.testing.assert_allclose(other.result.scores, scores, atol=2e-3 * np.ptp(scores))


def compute_class_z_score(model, target_class):
    scores = model.result.scores
    return (scores[target_class == CLASSES].mean() - scores.mean()) / (scores.std() or 1)


@pytest.mark.parametrize("method", list(product(SELECTORS, RANKERS)), ids="+".join)
def test_method_with_any_selector_and_ranker_completes_a_round(method):
    check_round(fit_default_model(method))
    check_round(fit_model(VECTORS, method=method))


INITIAL_STATES = {
    "nothing": {},
    "one query": {"positive": CENTERS[:1]},
    "several queries": {"positive": CENTERS[:2], "negative": CENTERS[2:]},
    "a negative query": {"negative": CENTERS[:1]},
    "only relevant": {"labels": {0: 1.0, 4: 1.0}},
    "only irrelevant": {"labels": {1: 0.0}},
    "grades": {"labels": {0: 0.9, 1: 0.2, 2: 0.5}},
    "tiny weights": {"labels": {0: 1.0, 1: 0.0}, "weights": {0: 1e-300, 1: 1e-9}},
    "a contradiction": {"positive": VECTORS[:1], "labels": {0: 0.0}},
    "only scores": {"scores": np.arange(160.0), "labels": {1: 0.0}},
}


@every_method
@pytest.mark.parametrize("state", INITIAL_STATES)
def test_method_in_any_initial_state_completes_a_round(method, state):
    for metric, kernel in product(METRICS, KERNELS):
        check_round(fit_model(VECTORS, method=method, metric=metric, kernel=kernel, **INITIAL_STATES[state]))


DEGENERATE_VECTORS = {
    "one item": VECTORS[:1],
    "two items": VECTORS[:2],
    "identical": np.ones((30, 4), np.float32),
    "zeros": np.zeros((30, 4), np.float32),
    "few distinct": VECTORS[np.arange(90) % 6],
    "one dimension": VECTORS[:, :1],
    "two dimensions": VECTORS[:, :2],
    "an outlier": np.vstack([VECTORS[:60], 1e6 * VECTORS[:1]]),
    "8,192 dimensions": make_clusters(30, 8192)[0],
}


@every_method
@pytest.mark.parametrize("name", DEGENERATE_VECTORS)
def test_method_on_degenerate_vectors_completes_a_round(method, name):
    vectors = DEGENERATE_VECTORS[name]
    labels = {0: 1.0, 1: 0.0} if len(vectors) > 2 else {}
    for metric, kernel in product(METRICS, KERNELS):
        check_round(
            fit_model(vectors, labels, vectors[:1] + 1, method=method, metric=metric, kernel=kernel), 8
        )


@every_method
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    vectors=arrays(np.float32, st.tuples(st.integers(4, 12), st.integers(1, 3)), elements=st.integers(-3, 3)),
    grades=st.lists(st.floats(0, 1), max_size=4),
    metric=st.sampled_from(METRICS),
    kernel=st.sampled_from(KERNELS),
    goal=st.sampled_from(["rank", "find"]),
    count=st.integers(1, 12),
)
def test_method_on_any_small_corpus_completes_a_round(method, vectors, grades, metric, kernel, goal, count):
    model = fit_model(vectors, enumerate(grades), method=method, metric=metric, kernel=kernel, goal=goal)
    check_round(model, count)


@every_method
@pytest.mark.parametrize(
    "parameters",
    [
        {"neighbours": 5, "alpha": 1e-3, "beta": 1e-6, "gamma": 1e9, "shortlist": 300},
        {"alpha": 1e300, "beta": 1e-300, "gamma": 1e-300, "kernel_width": 1e-300, "push": 1e300},
        {"alpha": 0, "beta": 1e300, "gamma": 1e300, "kernel_width": 1e300, "push": 0},
        {"svm_c": 1e300, "beta0": 1 - 1e-16, "neighbours": 100, "shortlist": 1},
        {"svm_c": 1e-300, "beta0": 0, "neighbours": 1, "seed": -1},
    ],
)
def test_method_with_extreme_parameters_completes_a_round(method, parameters):
    for kernel in KERNELS:
        check_round(fit_default_model(method, kernel=kernel, **parameters))


@every_method
def test_selector_with_any_batch_size_fills_the_batch(method):
    for count in (1, 120, len(VECTORS)):
        check_round(fit_default_model(method), count)
    check_round(fit_default_model(method, shortlist=10), 25)
    check_round(fit_default_model(method), test_rows=np.arange(0, 60, 3))


@every_method
def test_method_with_a_thousand_labels_ranks_the_class_first(method):
    vectors, classes, centers = make_clusters(1200, spread=0.8)
    model = fit_model(vectors, enumerate(classes[:1000] == 0), centers[:1], method=method)
    check_round(model)
    assert (classes[get_ranking(model, 30).rows] == 0).mean() >= 0.9


@every_ranker
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_ranker_with_queries_or_labels_ranks_the_positive_class_first(method, metric, kernel):
    centers = 4 * np.eye(4, 12)
    vectors = VECTORS - CENTERS[CLASSES] + centers[CLASSES]

    def get_top_classes(count, **evidence):
        scores = fit_model(vectors, method=method, metric=metric, kernel=kernel, **evidence).result.scores
        return set(CLASSES[select_top_k(scores, count)])

    assert get_top_classes(30, positive=centers[:1]) == {0}
    assert get_top_classes(30, labels=LABELS) == {0}
    assert get_top_classes(60, positive=centers[:2]) == {0, 1}
    assert 0 not in get_top_classes(30, negative=centers[:1])


@every_method
def test_ranking_under_dot_without_labels_is_by_inner_product(method):
    model = fit_model(np.array([[0.1, 0], [5, 1]]), positive=[[1.0, 0]], method=method, metric="dot")
    assert get_ranking(model).rows.tolist() == [1, 0]
    model = fit_model(VECTORS, positive=CENTERS[:1], method=method, metric="dot")
    assert get_ranking(model).rows.tolist() == np.argsort(-(VECTORS @ CENTERS[0])).tolist()


@every_ranker
@pytest.mark.parametrize("positive", [[], [CENTERS[:2].mean(axis=0)]], ids=["no query", "a query"])
def test_ranker_after_the_first_label_moves_its_class(method, positive):
    models = (fit_model(VECTORS, labels, positive, method=method) for labels in ({1: 0.0}, {}, {1: 1.0}))
    rejected, unlabeled, confirmed = (compute_class_z_score(model, 1) for model in models)
    assert rejected < unlabeled < confirmed


@every_ranker
def test_ranker_with_a_higher_grade_ranks_its_class_higher(method):
    models = (
        fit_model(VECTORS, {1: grade, 0: 1, 2: 0, 3: 0}, method=method, svm_c=0.5) for grade in (0, 0.7, 1)
    )
    irrelevant, partial, relevant = (compute_class_z_score(model, 1) for model in models)
    assert irrelevant < partial < relevant


@every_ranker
def test_ranker_with_a_higher_weight_ranks_its_class_higher(method):
    labels = {1: 1, 0: 1, 2: 0, 3: 0}
    models = (
        fit_model(VECTORS, labels, weights={1: weight}, method=method, svm_c=0.5) for weight in (0.05, 0.4, 1)
    )
    weak, medium, certain = (compute_class_z_score(model, 1) for model in models)
    assert weak < medium < certain


@every_method
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_method_on_rescaled_vectors_gives_the_same_result(method, metric, kernel):
    def fit_rescaled(scale):
        return fit_default_model(method, VECTORS * scale, CENTERS * scale, metric=metric, kernel=kernel)

    model = fit_rescaled(1)
    for scale in np.float32([2.0**-40, 2.0**40]):
        assert_identical(fit_rescaled(scale), model)
    assert_scores_close(model, fit_rescaled(1234.5))


@every_ranker
def test_ranker_on_translated_vectors_under_euclidean_gives_the_same_scores(method):
    assert_scores_close(fit_default_model(method), fit_default_model(method, VECTORS + 100, CENTERS + 100))


@every_method
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_method_with_its_effective_parameters_set_gives_the_same_result(method, metric, kernel):
    def fit_with_parameters(parameters):
        model = fit_default_model(
            method, VECTORS * 37, CENTERS * 37, metric=metric, kernel=kernel, **parameters
        )
        return model, {**model.result.parameters, **select_questions(model).parameters}

    model, parameters = fit_with_parameters({})
    repeated, repeated_parameters = fit_with_parameters(parameters)
    assert_identical(repeated, model)
    assert repeated_parameters == parameters


class DictionaryCache(dict):
    """A model cache that returns read-only copies."""

    def __call__(self, name, fingerprint, build):
        if (name, fingerprint) not in self:
            self[name, fingerprint] = build()
            return self[name, fingerprint]
        stored = self[name, fingerprint].items()
        return {
            key: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape) for key, array in stored
        }


@every_method
def test_method_after_earlier_calls_or_from_the_cache_gives_the_same_result(method):
    expected, cache = fit_default_model(method), DictionaryCache()
    assert_identical(fit_default_model(method, cache=cache), expected)
    stored_keys = set(cache)
    assert_identical(fit_default_model(method, cache=cache), expected)
    assert set(cache) == stored_keys
    runner, labels = make_runner(VECTORS, CENTERS[:1], method=method), make_labels(LABELS)
    for count in (1, 3, 0, 4):
        select_questions(runner.fit_labels(make_labels(dict.fromkeys(range(count), 1.0))), 7)
        select_questions(runner.fit_labels(labels[:count]), 3)
    assert_identical(runner.fit_labels(labels), expected)
    assert runner.fit_labels(labels) is runner.fit_labels(labels)


@pytest.mark.parametrize("method", [("auto", "auto"), ("claprid", "laprls")], ids="+".join)
def test_model_cache_holds_under_twice_the_bytes_of_the_vectors(method):
    (vectors, _, centers), cache = make_clusters(1000, 384), DictionaryCache()
    select_questions(fit_default_model(method, vectors, centers, metric="cosine", cache=cache))
    assert 0 < sum(array.nbytes for stored in cache.values() for array in stored.values()) <= 2.9e6


@every_method
def test_selector_after_the_deadline_raises_timeout_error(method):
    model = fit_default_model(method)
    with pytest.raises(TimeoutError):
        run_with_expired_deadline(lambda: select_questions(model))


def test_every_method_imports_neither_scikit_learn_nor_cvxpy():
    script = """
import sys
from tests.methods import problems
for method in problems.METHODS:
    model = problems.fit_model(problems.make_clusters()[0], {0: 1.0, 1: 0.0}, method=method)
    problems.select_questions(model)
sys.exit(" ".join({"sklearn", "cvxpy"} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
