from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel
from sklearn.metrics import average_precision_score, brier_score_loss, ndcg_score

from relfeed_service.tools.evaluate.comparison import run_trials
from relfeed_service.tools.evaluate.datasets import Dataset, load_digits_dataset
from relfeed_service.tools.evaluate.experiment import prepare_experiment
from relfeed_service.tools.evaluate.measures import (
    compute_average_precision,
    compute_ndcg,
    compute_reliability_bins,
    measure_review,
)
from relfeed_service.tools.evaluate.protocols import PROTOCOLS, Protocol
from relfeed_service.tools.evaluate.reports import summary
from relfeed_service.tools.evaluate.simulation.peers import FEEDBACK_PEERS, NO_FEEDBACK
from relfeed_service.tools.evaluate.simulation.screening import Review


@given(st.lists(st.booleans(), min_size=1).filter(any))
def test_average_precision_matches_scikit_learn(labels):
    expected = average_precision_score(labels, -np.arange(len(labels)))
    assert compute_average_precision(np.array(labels), sum(labels)) == pytest.approx(expected)


@given(st.lists(st.integers(0, 3), min_size=2).filter(any), st.integers(1, 12))
def test_ndcg_matches_scikit_learn(grades, cutoff):
    expected = ndcg_score([grades], [-np.arange(len(grades))], k=cutoff)
    ideal_gains = np.array(sorted(filter(None, grades), reverse=True))
    assert compute_ndcg(np.array(grades), ideal_gains, cutoff) == pytest.approx(expected)


def test_measures_count_unranked_relevant_items_as_missed():
    assert compute_average_precision(np.array([False, True]), relevant_count=2) == 0.25
    assert compute_ndcg(np.array([1.0]), np.array([2.0, 1.0]), 10) == pytest.approx(1 / (2 + 1 / np.log2(3)))


def test_calibration_pools_items_of_all_trials():
    probabilities = np.array([[1.0, 0.9, 0.25, 0.25], [0.95, 0.95, 0.25, 0.25]])
    labels = np.array([[1, 0, 0, 0], [1, 1, 1, 1]], bool)
    bins = np.array([[compute_reliability_bins(*pair)] for pair in zip(probabilities, labels, strict=True)])
    result = summary.summarize_calibration(bins)
    assert result["ece"] == pytest.approx([(abs(0.95 - 0.75) + abs(0.25 - 0.5)) / 2])
    assert result["brier"] == pytest.approx([brier_score_loss(labels.ravel(), probabilities.ravel())])
    assert result["constant_brier"] == pytest.approx([brier_score_loss(labels.ravel(), [5 / 8] * 8)])


def test_relevant_left_summary_reports_absolute_and_relative_errors():
    result = summary.summarize_relevant_left(np.array([[12.0], [1], [2]]), np.array([[10.0], [5], [0]]))
    assert result["mean_absolute_error"] == pytest.approx([8 / 3])
    assert result["median_relative_error"] == pytest.approx([0.8])


def test_summary_has_paired_intervals_and_best_peer_of_each_round():
    experiment = prepare_experiment(load_digits_dataset(), Protocol(query_count=8, pool_size=200))
    peers = {name: FEEDBACK_PEERS[name] for name in ("svm_top", "svm_margin", "manifold_ranking")}
    baselines = {"no_feedback": NO_FEEDBACK, "random_questions": NO_FEEDBACK}
    results = run_trials(experiment, baselines | peers, 1)
    methods = summary.summarize_experiment(experiment, results, [])["methods"]
    gain = methods["svm_top"]["map"]["versus"]["no_feedback"]
    low, high = ttest_rel(
        results["svm_top"]["map"][:, 4], results["no_feedback"]["map"][:, 4]
    ).confidence_interval()
    assert (gain["mean"][4], gain["margin"][4]) == pytest.approx(((low + high) / 2, (high - low) / 2))
    best_means = np.max([methods[name]["map"]["mean"] for name in peers], axis=0)
    baseline = methods["no_feedback"]["map"]
    assert baseline["versus"]["best_peer"]["mean"] == pytest.approx(baseline["mean"] - best_means)


def test_review_measures_follow_screening_order():
    dataset = Dataset.from_arrays("", np.ones((100, 2)), np.arange(100) < 20, "cosine")
    experiment = prepare_experiment(dataset, PROTOCOLS["screening"])
    trial = experiment.trials[0]
    relevant, irrelevant = np.flatnonzero(trial.is_relevant), np.flatnonzero(~trial.is_relevant)
    review = Review(np.r_[relevant[:18], irrelevant[:11], relevant[18:]], stop_count=25)
    result = measure_review(experiment, trial, review)
    assert (result["screened_at_target"], result["screened_at_stop"], result["recall_at_stop"]) == (
        0.3,
        0.25,
        0.9,
    )
    assert result["recall"][[0, 10, 29, 31, 100]].tolist() == [0, 0.5, 0.9, 1, 1]
    result = measure_review(experiment, replace(trial, mislabeled_rows=relevant[:2]), review)
    assert (result["screened_at_target"], result["recall_at_stop"]) == (1, 0.8)
