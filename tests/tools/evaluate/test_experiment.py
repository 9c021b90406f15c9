from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import zscore

from relfeed_service.tools.evaluate.datasets import (
    Dataset,
    EvaluationError,
    JudgedQuery,
    Qrels,
    ScoredRows,
    generate_synthetic_dataset,
    load_digits_dataset,
)
from relfeed_service.tools.evaluate.experiment import prepare_experiment
from relfeed_service.tools.evaluate.protocols import PROTOCOLS, Protocol

POINTS = np.random.default_rng(0).normal(size=(300, 8)) * np.arange(1, 9)
LABELS = np.arange(300) % 3
ENGINE_RESULT = ScoredRows(np.arange(0, 300, 3), np.random.default_rng(1).normal(size=100))


def make_query_dataset(vector=POINTS[1], engine_result=ENGINE_RESULT):
    return Dataset("queries", POINTS, [JudgedQuery(vector, Qrels.from_rows(np.array([0, 1])), engine_result)])


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_pool_contains_nearest_items_and_excludes_query(metric):
    dataset = Dataset.from_arrays("", POINTS, LABELS, metric)
    experiment = prepare_experiment(dataset, Protocol(query_count=0, pool_size=25))
    vectors = experiment.vectors
    assert (len(experiment.trials), len(vectors)) == (60, 240)
    for trial in experiment.trials:
        distances = -vectors @ trial.query if metric == "dot" else cdist([trial.query], vectors, metric)[0]
        assert set(trial.pool) == set(np.argsort(distances)[:25])
        assert not (vectors == trial.query).all(axis=1).any()


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e25, 0), (1e-25, 0)])
def test_pool_with_scaled_or_shifted_vectors_is_unchanged(scale, offset):
    def list_pools(points):
        dataset = Dataset.from_arrays("", points.astype(np.float32), LABELS, "euclidean")
        trials = prepare_experiment(dataset, Protocol(query_count=5, pool_size=10)).trials
        return [trial.pool.tolist() for trial in trials]

    assert list_pools(POINTS * scale + offset) == list_pools(POINTS)


def test_pool_with_engine_scores_contains_top_scored_items():
    (trial,) = prepare_experiment(make_query_dataset(vector=None), Protocol(pool_size=10)).trials
    expected = np.sort(np.argsort(-ENGINE_RESULT.scores)[:10])
    np.testing.assert_array_equal(trial.pool, ENGINE_RESULT.rows[expected])
    np.testing.assert_array_equal(trial.engine_scores, ENGINE_RESULT.scores[expected])


def test_hybrid_first_stage_sums_standardized_score_and_similarity():
    (trial,) = prepare_experiment(make_query_dataset(), Protocol(is_hybrid=True)).trials
    similarity = -cdist(POINTS[1:2], POINTS[ENGINE_RESULT.rows], "cosine")[0]
    np.testing.assert_allclose(trial.engine_scores, zscore(ENGINE_RESULT.scores) + zscore(similarity))
    with pytest.raises(EvaluationError, match="--hybrid needs"):
        prepare_experiment(make_query_dataset(engine_result=None), Protocol(is_hybrid=True))


@pytest.mark.parametrize("protocol", ["claprid", "bmpm", "screening"])
def test_class_protocol_with_judged_queries_raises_error(protocol):
    with pytest.raises(EvaluationError, match="needs class labels"):
        prepare_experiment(make_query_dataset(), PROTOCOLS[protocol])


def test_wrong_and_skipped_answers_have_requested_rates_and_are_independent():
    trials = prepare_experiment(load_digits_dataset(), Protocol(error_rate=0.1, skip_rate=0.3)).trials
    assert np.mean([len(trial.mislabeled_rows) for trial in trials]) == pytest.approx(100, abs=4)
    assert np.mean([len(trial.skipped_rows) for trial in trials]) == pytest.approx(300, abs=6)
    trials_without_skips = prepare_experiment(load_digits_dataset(), Protocol(error_rate=0.1)).trials
    np.testing.assert_array_equal(trials_without_skips[-1].mislabeled_rows, trials[-1].mislabeled_rows)


def test_claprid_protocol_holds_out_20_items_per_class():
    trials = prepare_experiment(load_digits_dataset(), PROTOCOLS["claprid"]).trials
    assert np.bincount([int(trial.class_name) for trial in trials]).tolist() == [20] * 10
    assert len(trials[0].pool) == 1797 - 200


def test_bmpm_protocol_starts_from_3_and_8_examples_of_smallest_class():
    trials = prepare_experiment(generate_synthetic_dataset(), PROTOCOLS["bmpm"]).trials
    assert len({tuple(trial.example_rows) for trial in trials}) == 30
    for trial in trials:
        assert (trial.is_relevant.sum(), len(trial.pool)) == (30, 930)
        assert trial.is_relevant[trial.example_rows].tolist() == [True] * 3 + [False] * 8


@pytest.mark.parametrize(
    ("names", "target_class", "expected"),
    [([0, 1], None, "1"), ([False, True], None, "True"), (["a", "b"], None, "a"), (["a", "b"], "b", "b")],
)
def test_screening_target_is_requested_then_positive_then_smallest_class(names, target_class, expected):
    dataset = Dataset.from_arrays("", POINTS, np.array(names)[np.minimum(LABELS, 1)], "cosine")
    protocol = replace(PROTOCOLS["screening"], target_class=target_class)
    assert prepare_experiment(dataset, protocol).trials[0].class_name == expected
    with pytest.raises(EvaluationError, match="--relevant-class is 'c'"):
        prepare_experiment(dataset, replace(protocol, target_class="c"))


def test_screening_with_three_classes_requires_relevant_class():
    with pytest.raises(EvaluationError, match="two classes, or --relevant-class"):
        prepare_experiment(Dataset.from_arrays("", POINTS, LABELS, "cosine"), PROTOCOLS["screening"])


def test_off_manifold_queries_are_far_from_every_item():
    experiment = prepare_experiment(load_digits_dataset(), Protocol(query_count=10, is_off_manifold=True))
    assert all((experiment.vectors @ trial.query).max() < 0.4 for trial in experiment.trials)
    with pytest.raises(EvaluationError, match="cosine"):
        prepare_experiment(generate_synthetic_dataset(), Protocol(is_off_manifold=True))


def test_queries_without_direction_or_relevant_item_are_excluded():
    points, labels = POINTS * (np.arange(300) % 2)[:, None], np.minimum(np.arange(300), 150)
    trials = prepare_experiment(Dataset.from_arrays("", points, labels, "cosine"), Protocol()).trials
    assert trials and all(trial.query.any() and trial.is_relevant.any() for trial in trials)
    with pytest.raises(EvaluationError, match="a class needs several items"):
        prepare_experiment(Dataset.from_arrays("", POINTS, np.arange(300), "cosine"), Protocol())
