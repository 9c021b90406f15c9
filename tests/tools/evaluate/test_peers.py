from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import hypergeom, zscore
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.svm import SVC

from relfeed_service.tools.evaluate.comparison import run_trials
from relfeed_service.tools.evaluate.datasets import Dataset, generate_synthetic_dataset
from relfeed_service.tools.evaluate.experiment import prepare_experiment
from relfeed_service.tools.evaluate.protocols import PROTOCOLS, Protocol
from relfeed_service.tools.evaluate.simulation import judge, peers, screening
from relfeed_service.tools.evaluate.simulation.feedback import simulate_feedback
from relfeed_service.tools.evaluate.simulation.peers import FEEDBACK_PEERS, NO_FEEDBACK


class FinalRound:
    """The last round of a search with both kinds of label, as vectors."""

    def __init__(self, peer_name, engine_scores=None):
        protocol = Protocol(query_count=1, pool_size=200, error_rate=0.3, round_count=3)
        experiment = prepare_experiment(generate_synthetic_dataset(), protocol)
        trial, vectors = replace(experiment.trials[0], engine_scores=engine_scores), experiment.vectors
        self.rounds = list(simulate_feedback(FEEDBACK_PEERS[peer_name].open_search, experiment, trial))
        answers, ranking = self.rounds[-1].answers, self.rounds[-1].response.ranking
        self.trial, self.pool, self.ranked = trial, vectors[trial.pool], vectors[ranking]
        self.ranked_indices = np.searchsorted(trial.pool, ranking)
        self.positives = np.vstack([trial.query, vectors[answers.positive_rows]])
        self.negatives = vectors[answers.negative_rows]
        self.examples = np.vstack([self.positives, self.negatives])
        self.labels = np.arange(len(self.examples)) < len(self.positives)
        self.kernel_width = cdist([trial.query], self.pool, "sqeuclidean").mean()


def assert_descending(scores, tolerance=1e-9):
    assert np.diff(scores).max() < tolerance


@pytest.mark.parametrize("name", ["qdrant_average_vector", "qdrant_best_score"])
def test_qdrant_peer_matches_qdrant(name):
    from qdrant_client import QdrantClient, models

    state = FinalRound(name)
    qdrant = QdrantClient(":memory:")
    qdrant.create_collection(
        "c", models.VectorParams(size=state.ranked.shape[1], distance=models.Distance.EUCLID)
    )
    qdrant.upload_collection("c", state.ranked, ids=range(len(state.ranked)))
    request = models.RecommendInput(
        positive=state.positives.tolist(),
        negative=state.negatives.tolist(),
        strategy=name.removeprefix("qdrant_"),
    )
    points = qdrant.query_points(
        "c", models.RecommendQuery(recommend=request), limit=len(state.ranked)
    ).points
    assert [point.id for point in points] == list(range(len(state.ranked)))


def test_gaussian_svm_matches_scikit_learn_kernel():
    state = FinalRound("svm_top_wide")
    svm = SVC(C=10, gamma=1 / (4 * state.kernel_width)).fit(state.examples, state.labels)
    assert_descending(svm.decision_function(state.ranked), tolerance=5e-3)  # libsvm's tolerance


def test_gp_ucb_matches_scikit_learn_posterior():
    state = FinalRound("gp_ucb")
    model = GaussianProcessRegressor(RBF(np.sqrt(state.kernel_width)), alpha=0.1, optimizer=None)
    assert_descending(model.fit(state.examples, state.labels.astype(float)).predict(state.ranked))
    pool_indices = np.searchsorted(state.trial.pool, state.rounds[1].answers.judged_rows)
    model.fit(
        np.vstack([state.trial.query, state.pool[pool_indices]]),
        np.r_[1.0, state.rounds[1].answers.is_positive],
    )
    means, deviations = model.predict(state.pool, return_std=True)
    bounds = means + 0.5 * deviations
    bounds[pool_indices] = -np.inf
    np.testing.assert_array_equal(
        state.rounds[1].response.question_rows, state.trial.pool[np.argsort(-bounds)[:5]]
    )


@pytest.mark.parametrize("name", ["rocchio_textbook", "rocchio_textbook_fused"])
def test_textbook_rocchio_matches_formula(name):
    engine_scores = np.random.default_rng(0).normal(scale=30, size=200)
    state = FinalRound(name, engine_scores)
    query = (
        state.trial.query + 0.75 * state.positives[1:].mean(axis=0) - 0.15 * state.negatives.mean(axis=0)
    ) / 1.6
    scores = zscore(-cdist([query], state.pool, "sqeuclidean")[0])
    assert_descending((scores + 0.5 * zscore(engine_scores) * name.endswith("fused"))[state.ranked_indices])
    np.testing.assert_array_equal(
        state.rounds[0].response.ranking, state.trial.pool[np.argsort(-engine_scores)]
    )


def test_manifold_ranking_matches_fixed_point_iteration():
    state = FinalRound("manifold_ranking")
    nodes, answers = np.vstack([state.pool, state.trial.query]), state.rounds[-1].answers
    distances = cdist(nodes, nodes, "sqeuclidean")
    is_edge = np.isin(distances.argsort(axis=1).argsort(axis=1), range(1, 11))
    weights = is_edge * np.exp(-distances / distances[is_edge].mean())
    weights += weights.T
    transition = weights / np.sqrt(np.outer(weights.sum(axis=1), weights.sum(axis=1)))
    sources = np.r_[np.zeros(200), 1]
    sources[np.searchsorted(state.trial.pool, answers.judged_rows)] = np.where(answers.is_positive, 1, -0.25)
    scores = sources
    for _ in range(600):
        scores = 0.95 * transition @ scores + sources
    assert_descending(scores[state.ranked_indices])


def test_manifold_ranking_puts_items_outside_graph_last_in_first_stage_order(monkeypatch):
    monkeypatch.setattr(peers, "_MAX_GRAPH_SIZE", 50)
    state = FinalRound("manifold_ranking")
    first_stage_order = np.argsort(cdist([state.trial.query], state.pool)[0])
    np.testing.assert_array_equal(state.ranked_indices[-150:], first_stage_order[50:])


def test_every_feedback_peer_outperforms_no_feedback():
    experiment = prepare_experiment(generate_synthetic_dataset(), Protocol(query_count=15, pool_size=400))
    results = run_trials(experiment, {"no_feedback": NO_FEEDBACK, **FEEDBACK_PEERS}, 1)
    final_maps = {name: result["map"][:, -1].mean() for name, result in results.items()}
    assert [name for name in FEEDBACK_PEERS if final_maps[name] <= final_maps["no_feedback"]] == []


@pytest.mark.parametrize("pool_size", [1, 3, 0])
@pytest.mark.parametrize(
    ("protocol", "methods"), [("standard", FEEDBACK_PEERS), ("judge", judge.JUDGE_PEERS)]
)
def test_peers_with_identical_vectors_return_finite_measures(protocol, methods, pool_size):
    dataset = Dataset.from_arrays("", np.zeros((50, 2)), np.arange(50) % 2, "euclidean")
    experiment = prepare_experiment(dataset, replace(PROTOCOLS[protocol], query_count=2, pool_size=pool_size))
    assert all(np.isfinite(result["map"]).all() for result in run_trials(experiment, methods, 1).values())


@pytest.mark.parametrize("error_rate", [0, 0.1, 0.3])
def test_judge_errs_at_requested_rate_and_repeats_its_grades(error_rate):
    dataset = Dataset.from_arrays("", np.ones((10_000, 2)), np.arange(10_000) % 2, "cosine")
    experiment = prepare_experiment(dataset, Protocol(query_count=1, pool_size=0, error_rate=error_rate))
    trial = experiment.trials[0]
    grades = judge.create_judge(experiment, trial)(trial.pool)
    assert np.mean((grades > 0.5) != trial.is_relevant) == pytest.approx(error_rate, abs=0.015)
    np.testing.assert_array_equal(judge.create_judge(experiment, trial)(trial.pool[::-7]), grades[::-7])


@pytest.mark.parametrize("name", judge.JUDGE_PEERS)
def test_judge_peer_uses_exact_budget_and_ranks_whole_pool(name):
    experiment = prepare_experiment(generate_synthetic_dataset(), replace(PROTOCOLS["judge"], query_count=1))
    trial, judged_rows = experiment.trials[0], []

    def record_call(rows):
        judged_rows.extend(rows)
        return judge.create_judge(experiment, trial)(rows)

    response = judge.JUDGE_PEERS[name].rerank_pool(experiment, trial, record_call, 13)
    assert len(judged_rows) == len(set(judged_rows)) == 13
    assert sorted(response.ranking) == trial.pool.tolist()


def test_every_judge_peer_outperforms_first_stage():
    protocol = replace(PROTOCOLS["judge"], query_count=12, budgets=(30,))
    experiment = prepare_experiment(generate_synthetic_dataset(), protocol)
    for result in run_trials(experiment, {"rerank_top": judge.RERANK_TOP, **judge.JUDGE_PEERS}, 1).values():
        assert result["ndcg"][:, 1].mean() > result["ndcg"][:, 0].mean()
    first_stage = run_trials(experiment, {"": judge.NO_JUDGE}, 1)[""]["ndcg"]
    np.testing.assert_array_equal(first_stage[:, 0], first_stage[:, 1])


@pytest.mark.parametrize("seed", range(5))
def test_recall_p_value_is_minimum_over_all_suffixes(seed):
    labels = np.random.default_rng(seed).random(300) < np.linspace(0.9, 0, 300) ** 4
    found_count = labels.sum()
    missed_count = next(count for count in range(100) if found_count / (found_count + count) < 0.95)
    expected = min(
        hypergeom.cdf(labels[-size:].sum(), 200 + size, labels[-size:].sum() + missed_count, size)
        for size in range(1, 301)
    )
    assert screening.compute_recall_p_value(labels, found_count, 200, 0, 0.95) == pytest.approx(expected)
    assert screening.compute_recall_p_value(labels, found_count, 200, missed_count, 0.95) == 1
    assert screening.compute_recall_p_value(labels, found_count, missed_count - 1, 0, 0.95) == 0
