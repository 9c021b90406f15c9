"""Every method on a corpus that is larger than its working set."""

import tracemalloc

import numpy as np
import pytest

from relfeed_service.methods import base, pool
from relfeed_service.methods.corpus import Block, Corpus, Part
from relfeed_service.methods.fitted_model import RowFilter
from relfeed_service.methods.priors import LaplacianPrior
from relfeed_service.methods.rankers import scoring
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
    make_training_data,
    run_rounds,
    select_questions,
)

VECTORS, CLASSES, CENTERS = make_clusters(1600, 24, spread=0.5)
LABELS = {row: float(CLASSES[row] == 0) for row in range(24)}


@pytest.fixture
def small_working_set(monkeypatch):
    """Scale the limits down, so that VECTORS is a large corpus at a low cost."""
    monkeypatch.setattr(pool, "MAX_FULL_POOL_SIZE", 300)
    monkeypatch.setattr(pool, "WORKING_SET_SIZE", 150)
    monkeypatch.setattr(scoring, "OPERATION_BUDGET", 1 << 20)
    monkeypatch.setattr(scoring, "MIN_EXACT_COUNT", 60)


def compute_top_precision(model, is_relevant):
    unlabeled_count = np.count_nonzero(is_relevant) - np.count_nonzero(is_relevant[model.labels.rows])
    return is_relevant[get_ranking(model, unlabeled_count).rows].mean()


@every_ranker
@pytest.mark.parametrize("metric", METRICS)
def test_ranker_ranks_relevant_items_outside_the_working_set_first(small_working_set, method, metric):
    labels = {row: float(CLASSES[row] < 2) for row in range(60)}
    model = fit_model(VECTORS, labels, CENTERS[:1], method=method, metric=metric)
    assert compute_top_precision(model, CLASSES < 2) > 0.9


@every_ranker
def test_ranker_after_many_other_labels_retains_early_relevant_ones(small_working_set, monkeypatch, method):
    monkeypatch.setattr(base, "MAX_KERNEL_EXAMPLE_COUNT", 100)
    later = {row: CLASSES[row] == 0 for row in range(160, 1200) if CLASSES[row] != 1}

    def compute_z_score(labels):
        scores = fit_model(VECTORS, labels, method=method).result.scores
        return (scores[CLASSES == 1].mean() - scores.mean()) / scores.std()

    assert compute_z_score(dict.fromkeys(range(1, 160, 4), 1.0) | later) > compute_z_score(later) + 0.1


@every_method
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("query_count", [0, 1])
def test_method_on_reordered_and_split_rows_gives_the_same_result(
    small_working_set, method, metric, query_count
):
    order = np.random.default_rng(0).permutation(len(VECTORS))
    corpus = Corpus([Part(Block({"": VECTORS[rows]})) for rows in np.split(order, [100, 1500])])
    labels = {int(np.flatnonzero(order == row)[0]): grade for row, grade in LABELS.items()}
    options = {"positive": CENTERS[:query_count], "method": method, "metric": metric}
    expected, model = fit_model(VECTORS, LABELS, **options), fit_model(corpus, labels, **options)
    scores = expected.result.scores
    np.testing.assert_allclose(model.result.scores, scores[order], atol=1e-4 * np.ptp(scores))
    assert order[select_questions(model).rows].tolist() == select_questions(expected).rows.tolist()


@every_method
def test_method_after_labels_in_reverse_order_gives_the_same_result(small_working_set, method):
    rankings = []
    for answers in (list(LABELS.items()), list(LABELS.items())[::-1]):
        runner = make_runner(VECTORS, method=method)
        models = [runner.fit_labels(make_labels(answers[:count])) for count in (1, 8, 16, 24)]
        rankings.append(get_ranking(models[-1]))
    assert rankings[0].rows.tolist() == rankings[1].rows.tolist()


@every_method
def test_selector_with_a_filter_outside_the_working_set_fills_the_batch(small_working_set, method):
    model, included = fit_model(VECTORS, LABELS, CENTERS[:1], method=method), np.arange(103, 200, 4)
    selection, is_exhausted = model.select_questions(RowFilter(included[:2], included), 8, included)
    assert len(set(selection.rows) & set(included[2:])) == 8
    assert not is_exhausted


@pytest.mark.parametrize("kernel", KERNELS)
def test_laplacian_prior_outside_the_working_set_extends_the_cached_matrix(small_working_set, kernel):
    data = make_training_data(VECTORS, LABELS, CENTERS[:1], kernel=kernel, alpha=0.1)
    prior, inside = LaplacianPrior(data), data.pool.rows[:20]
    rows = np.concatenate([inside, [1001]])
    assert data.pool.find_indices(rows)[-1] == -1
    expected = prior.compute_covariance(inside, inside)
    np.testing.assert_allclose(
        prior.compute_covariance(rows, rows)[:20, :20], expected, atol=2e-3 * expected.max()
    )


def test_kernel_examples_past_the_limit_keep_the_total_weight_of_each_class(monkeypatch):
    monkeypatch.setattr(base, "MAX_KERNEL_EXAMPLE_COUNT", 50)
    examples, points = make_training_data(VECTORS, {row: row < 7 for row in range(900)}).kernel_examples
    assert len(examples) == len(points) == 50
    assert examples.weights[examples.is_relevant].tolist() == [1] * 7
    assert examples.weights[~examples.is_relevant].sum() == 893


@pytest.mark.parametrize(
    "method", [("auto", "auto"), ("claprid", "laprls"), ("svm_active", "svm")], ids="+".join
)
def test_method_with_20_000_labels_allocates_no_quadratic_matrix(method):
    vectors, classes, _ = make_clusters(24_000, 24)
    tracemalloc.start()
    model = fit_model(vectors, enumerate(classes[:20_000] == 0), method=method)
    select_questions(model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6
    assert compute_top_precision(model, classes == 0) > 0.99


@pytest.mark.parametrize("dimensions", [2, 32])
@pytest.mark.parametrize("has_own_questions", [False, True])
def test_auto_on_four_separated_classes_gives_the_relevant_one_a_high_probability(
    dimensions, has_own_questions
):
    rng, classes = np.random.default_rng(0), np.arange(20_000) % 4
    centers = np.outer([1, 0, 2, 3], [10, 0]) if dimensions == 2 else 2 * rng.normal(size=(4, dimensions))
    vectors = (centers[classes] + rng.normal(size=(20_000, dimensions))).astype(np.float32)
    runner = make_runner(vectors, vectors[:1])
    if has_own_questions:
        model = run_rounds(runner, classes == 0, 12, 20)
    else:
        model = runner.fit_labels(make_labels(enumerate(classes[:240] == 0)))
    likely = get_ranking(model, include_labeled=True, min_probability=0.5).rows
    assert (classes[likely] == 0).mean() > 0.95
    assert np.count_nonzero(classes[likely] == 0) > 0.95 * 5000
