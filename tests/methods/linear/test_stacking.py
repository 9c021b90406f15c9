import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import make_moons
from sklearn.metrics import average_precision_score

from relfeed_service.methods.linear import components
from relfeed_service.methods.linear.stacking import fit_global_model
from tests.methods.problems import (
    get_ranking,
    make_clusters,
    make_labels,
    make_runner,
    make_training_data,
    run_rounds,
    select_questions,
)


def make_documents(item_count=900, seed=0):
    """Return term weights with Zipf frequencies, and the labels. Relevant items favor 40 rare terms."""
    rng = np.random.default_rng(seed)
    is_relevant, rates = np.arange(item_count) % 15 == 0, np.tile(8 / np.arange(4, 3004), (item_count, 1))
    rates[is_relevant, 1000:1040] += 0.08
    return sparse.csr_array(np.log1p(rng.poisson(rates)).astype(np.float32)), is_relevant


def compute_held_out_precision(vectors, is_relevant, label_count, **options):
    data = make_training_data(vectors, enumerate(is_relevant[:label_count]), **options)
    return average_precision_score(
        is_relevant[label_count:], fit_global_model(data).score_corpus()[label_count:]
    )


def test_term_component_with_rare_topical_terms_improves_on_ridge_regression(monkeypatch):
    precision = compute_held_out_precision(*make_documents(), 150, metric="cosine")
    monkeypatch.setattr(components, "MAX_TERM_DENSITY", 0)
    assert precision > compute_held_out_precision(*make_documents(), 150, metric="cosine") + 0.05


def test_term_component_held_out_score_of_an_unpredictable_label_is_not_inflated():
    vectors, _ = make_documents(300)
    data = make_training_data(vectors, {row: row % 10 == 1 for row in range(200)}, metric="cosine")
    terms, is_relevant = list(components.fit_components(data))[-1], data.labels.is_relevant
    in_sample = data.example_points.matrices[0] @ terms.direction
    others = terms.held_out[~is_relevant]
    assert abs(terms.held_out[is_relevant].mean() - others.mean()) < others.std()
    assert in_sample[is_relevant].mean() > others.mean() + 3 * others.std()


def test_global_model_on_two_moons_follows_the_curves():
    vectors, classes = make_moons(1500, noise=0.06, random_state=0)
    assert compute_held_out_precision(vectors, classes == 0, 200) > 0.999


def test_global_model_under_euclidean_separates_a_compact_class_from_a_surrounding_one():
    is_relevant = np.arange(1000) % 5 == 0
    vectors = np.random.default_rng(0).normal(size=(1000, 64)) * np.where(is_relevant, 0.5, 1)[:, None]
    assert compute_held_out_precision(vectors, is_relevant, 200) > 0.99


@pytest.mark.parametrize("goal", ["rank", "find"])
def test_global_model_on_overlapping_classes_predicts_the_relevant_count(goal):
    vectors, classes, _ = make_clusters(4000, 64, class_count=10, spread=3.0)
    data = make_training_data(vectors, enumerate(classes[:1000] == 0), metric="cosine", goal=goal)
    model = fit_global_model(data)
    scores = model.score_corpus()
    assert expit(scores[1000:]).sum() == pytest.approx(300, rel=0.25)
    np.testing.assert_allclose(
        model.score_points(data.dataset.take_points(np.arange(50))), scores[:50], atol=1e-3
    )


def test_inclusion_probability_of_an_unrelated_name_is_low():
    vectors, classes, _ = make_clusters(800, 40, class_count=5, spread=2.0)
    unrelated = np.random.default_rng(1).permutation(vectors)
    data = make_training_data({"a": vectors, "b": unrelated}, enumerate(classes[:300] == 0), metric="cosine")
    assert fit_global_model(data).inclusions == pytest.approx([1, 0], abs=0.1)


def test_find_goal_on_documents_finds_more_than_an_svm_and_asks_the_top_of_the_ranking():
    vectors, is_relevant = make_documents()
    model, svm = (
        run_rounds(
            make_runner(vectors, metric="cosine", goal="find", method=method),
            is_relevant,
            12,
            20,
            {0: 1.0, 1: 0.0},
        )
        for method in [("auto", "auto"), ("top", "svm")]
    )
    assert model.labels.grades.sum() > svm.labels.grades.sum()
    assert select_questions(model, 10).rows.tolist() == get_ranking(model, 10).rows.tolist()


def test_warm_started_model_agrees_with_a_new_one():
    vectors, classes, _ = make_clusters(1500, 40, spread=2.0)
    warm, cold = (make_runner(vectors, metric="cosine", goal="find") for _ in range(2))
    warm.fit_labels(make_labels(enumerate(classes[:1100] == 1)))
    labels = make_labels(enumerate(classes[:1110] == 0))
    scores = cold.fit_labels(labels).result.scores
    np.testing.assert_allclose(warm.fit_labels(labels).result.scores, scores, atol=1e-3 * np.ptp(scores))
