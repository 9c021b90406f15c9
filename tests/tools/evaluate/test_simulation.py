from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import relfeed
from relfeed_service.tools.evaluate.comparison import compare_methods, resolve_methods
from relfeed_service.tools.evaluate.datasets import (
    Dataset,
    EvaluationError,
    generate_synthetic_dataset,
    load_digits_dataset,
)
from relfeed_service.tools.evaluate.experiment import prepare_experiment
from relfeed_service.tools.evaluate.measures import compute_average_precision, compute_ndcg
from relfeed_service.tools.evaluate.protocols import PROTOCOLS, TASK_MEASURES, Protocol
from relfeed_service.tools.evaluate.simulation.feedback import simulate_feedback
from relfeed_service.tools.evaluate.simulation.judge import create_judge
from relfeed_service.tools.evaluate.simulation.peers import FEEDBACK_PEERS
from relfeed_service.tools.evaluate.simulation.remote import RemoteMethod, parse_method, upload_collection
from relfeed_service.tools.evaluate.simulation.screening import compute_recall_p_value, simulate_review


def prepare_digits(**settings):
    return prepare_experiment(load_digits_dataset(), Protocol(**settings))


def run_comparison(client, experiment, names, concurrency=1):
    return compare_methods(client, experiment, resolve_methods(experiment, names), concurrency)


def make_review_dataset():
    """Return 300 items whose 30 relevant ones are recognizable by a term, and not by the embedding."""
    rng, labels = np.random.default_rng(0), np.arange(300) < 30
    tfidf = sparse.csr_array(np.column_stack([labels, rng.random((300, 40)) < 0.05]).astype(float))
    return replace(Dataset.from_arrays("review", rng.normal(size=(300, 8)), labels, "cosine"), tfidf=tfidf)


def test_feedback_measures_match_direct_sdk_loop(client):
    experiment = prepare_digits(
        query_count=1, pool_size=300, error_rate=0.2, measures=TASK_MEASURES["feedback"]
    )
    result = {
        key: values[0, -1] for key, values in run_comparison(client, experiment, ["auto"])["auto"].items()
    }
    trial, vectors = experiment.trials[0], experiment.vectors
    session = client.create_session(vectors[trial.pool], trial.pool, query=trial.query)
    is_relevant, positives, negatives = trial.is_relevant, [], []
    for _ in range(4):
        for row in session.select_informative(5).ids:
            (positives if is_relevant[row] != (row in trial.mislabeled_rows) else negatives).append(row)
        session.submit_feedback(positives, negatives)

    def approximate_map(ranking):
        return pytest.approx(
            compute_average_precision(is_relevant[positives + ranking], is_relevant.sum()), abs=1e-3
        )

    page = session.rank(None)
    assert result["map"] == approximate_map(page.ids)
    assert result["precision"] == result["scope"][1] == is_relevant[page.ids[:20]].mean()
    assert result["hits"] == is_relevant[(positives + page.ids)[:20]].sum()
    assert result["found"] == is_relevant[positives].sum()
    assert result["left"] == pytest.approx([page.relevant_left, is_relevant[page.ids].sum()], rel=1e-3)
    average_vector = 2 * np.vstack([trial.query, vectors[positives]]).mean(axis=0) - vectors[negatives].mean(
        axis=0
    )
    for query, actual in zip((session.refined_query(), average_vector), result["refined"], strict=True):
        assert actual == approximate_map(
            [row for row in np.argsort(-vectors @ query) if row not in positives + negatives]
        )


def test_judge_measures_match_direct_rerank_call(client):
    protocol = replace(PROTOCOLS["judge"], query_count=1, budgets=(12,), ndcg_cutoff=50)
    experiment = prepare_experiment(generate_synthetic_dataset(), protocol)
    trial = experiment.trials[0]
    judge = create_judge(experiment, trial)
    ranking = client.rerank(
        experiment.vectors[trial.pool],
        ids=trial.pool,
        query=trial.query,
        metric="euclidean",
        judge=lambda ids: judge(np.array(ids)),
        budget=12,
    )
    expected = compute_ndcg(trial.gains[ranking.ids], trial.qrels.ideal_gains, 50)
    assert run_comparison(client, experiment, ["auto"])["auto"]["ndcg"][0, 1] == pytest.approx(expected)


def test_review_stops_where_the_peers_test_would(client):
    experiment = prepare_experiment(make_review_dataset(), PROTOCOLS["screening"])
    trial = experiment.trials[0]
    review = simulate_review(RemoteMethod(client, relfeed.Method(goal="find")).open_review, experiment, trial)
    labels = trial.is_relevant[review.screened_rows]
    assert labels.sum() == 30 and len(set(review.screened_rows)) == len(labels)
    expected_stop_count = next(
        count
        for count in range(2, 300, 10)
        if compute_recall_p_value(labels[2:count], labels[:count].sum(), 300 - count, 0, 0.95) < 0.05
    )
    assert review.stop_count == expected_stop_count


def test_screening_uses_terms_unless_dense_only(client):
    def measure_effort(**settings):
        experiment = prepare_experiment(
            make_review_dataset(), replace(PROTOCOLS["screening"], query_count=1, **settings)
        )
        results = run_comparison(client, experiment, ["auto:goal=find"])
        return {name: result["screened_at_target"][0] for name, result in results.items()}

    effort = measure_effort()
    assert max(effort["auto:goal=find"], effort["asreview_tfidf"]) < 0.4
    assert (
        min(
            effort["random_order"],
            effort["asreview_svm"],
            measure_effort(is_dense_only=True)["auto:goal=find"],
        )
        > 0.6
    )


@pytest.mark.parametrize("name", ["claprid", "svm_margin"])
def test_small_pool_is_asked_once_and_skipped_items_stay_ranked(client, name):
    experiment = prepare_digits(query_count=1, pool_size=12, error_rate=0.3, skip_rate=0.4)
    trial = experiment.trials[0]
    with upload_collection(client, experiment) as collection:
        method = FEEDBACK_PEERS.get(name) or RemoteMethod(client, parse_method(name), collection)
        rounds = list(simulate_feedback(method.open_search, experiment, trial))
    assert [len(state.answers.asked_rows) for state in rounds] == [0, 5, 10, 12, 12]
    assert sorted(rounds[-1].answers.asked_rows) == trial.pool.tolist()
    assert sorted(rounds[-1].response.ranking) == trial.skipped_rows.tolist() != []


def test_concurrency_changes_no_result(client):
    experiment = prepare_digits(query_count=4, pool_size=150, error_rate=0.2)
    names = ["auto", "asreview_svm", "svm_margin", "continuous_active_learning"]
    np.testing.assert_equal(
        run_comparison(client, experiment, names), run_comparison(client, experiment, names, 5)
    )


def test_random_questions_use_ranker_of_first_method():
    names = ["svm_top", "lod+svm:svm_c=1e2:kernel=linear:standardize=True", "auto"]
    methods = resolve_methods(prepare_digits(query_count=1), names)
    assert list(methods) == ["no_feedback", "random_questions", *names]
    assert methods["random_questions"] == relfeed.Method(
        selector="random", ranker="svm", svm_c=100, kernel="linear", standardize=True
    )


@pytest.mark.parametrize("text", ["", "top+", "claprid:alfa=1", "claprid:alpha"])
def test_parse_method_with_malformed_text_raises_error(text):
    with pytest.raises(EvaluationError, match="method"):
        parse_method(text)
