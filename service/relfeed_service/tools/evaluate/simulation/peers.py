"""Published relevance-feedback methods, which run in this process on the same pools and answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from sklearn.svm import SVC, LinearSVC

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray
from relfeed_service.tools.evaluate.experiment import Experiment, Trial, get_query_or_proxy
from relfeed_service.tools.evaluate.similarity import (
    argsort_descending,
    compute_similarity,
    compute_squared_distances,
    exclude_rows,
    standardize_scores,
)
from relfeed_service.tools.evaluate.simulation.feedback import Answers, Response, StepFunction

_KERNEL_WIDTH_NEIGHBOR_COUNT = 300
_PRESUMED_NEGATIVE_COUNT = 100
_GP_NOISE_VARIANCE, _UCB_DEVIATION_WEIGHT = 0.1, 0.5
_MAX_GRAPH_SIZE, _GRAPH_NEIGHBOR_COUNT = 2000, 10
_DIFFUSION_ALPHA, _NEGATIVE_SOURCE_WEIGHT = 0.95, -0.25
_FUSION_WEIGHT = 0.5


class Pool:
    """One trial's candidates, with the statistics that peers reuse in every round."""

    def __init__(self, experiment: Experiment, trial: Trial) -> None:
        self.trial, self.metric = trial, experiment.dataset.metric
        self.vectors = experiment.get_pool_vectors(trial)
        self.query = get_query_or_proxy(trial, experiment.vectors)

    def compute_similarity(self, query: FloatArray) -> FloatArray:
        return compute_similarity(self.vectors, query, self.metric)

    @cached_property
    def first_stage_scores(self) -> FloatArray:
        scores = self.trial.engine_scores
        return self.compute_similarity(self.query) if scores is None else scores

    @cached_property
    def kernel_width(self) -> float:
        """The mean squared distance from the query to its nearest items."""
        distances = compute_squared_distances(self.query[None], self.vectors)[0]
        return float(np.sort(distances)[:_KERNEL_WIDTH_NEIGHBOR_COUNT].mean()) or 1.0

    @cached_property
    def graph_indices(self) -> IndexArray:
        """The first stage's top items. A graph over all items would take quadratic time."""
        return argsort_descending(self.first_stage_scores)[:_MAX_GRAPH_SIZE]

    @cached_property
    def diffusion_solver(self) -> SuperLU:
        """The factorization of I - alpha D^-1/2 W D^-1/2, whose nodes are `graph_indices` and the query."""
        nodes = np.vstack([self.vectors[self.graph_indices], self.query], dtype=np.float64)
        edges = kneighbors_graph(nodes, min(_GRAPH_NEIGHBOR_COUNT, len(nodes) - 1), mode="distance")
        squared_lengths = edges.data**2
        edges.data = np.exp(-squared_lengths / (squared_lengths.mean() or 1))
        laplacian = sparse.csgraph.laplacian(edges + edges.T, normed=True)
        identity = sparse.eye_array(len(nodes))
        return splu(sparse.csc_array((1 - _DIFFUSION_ALPHA) * identity + _DIFFUSION_ALPHA * laplacian))


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The labeled items of a pool. The query, if it is used, is the first example and has the grade 1."""

    pool: Pool
    indices: IndexArray  # into the pool
    item_grades: FloatArray  # from 0 to 1, one for each index

    @classmethod
    def from_answers(cls, pool: Pool, answers: Answers) -> TrainingSet:
        indices = np.searchsorted(pool.trial.pool, answers.judged_rows)
        return cls(pool, indices, answers.is_positive.astype(float))

    @property
    def includes_query(self) -> bool:
        return not len(self.pool.trial.example_rows)

    @cached_property
    def vectors(self) -> FloatArray:
        item_vectors = self.pool.vectors[self.indices]
        return np.vstack([self.pool.query, item_vectors]) if self.includes_query else item_vectors

    @property
    def grades(self) -> FloatArray:
        return np.concatenate([[1.0], self.item_grades]) if self.includes_query else self.item_grades

    @property
    def is_positive(self) -> BoolArray:
        return self.grades > 0.5

    def compute_kernels(self, width_factor: float) -> tuple[FloatArray, FloatArray]:
        """Return the Gaussian kernel among the examples, and from the examples to the pool."""
        width = width_factor * self.pool.kernel_width
        gram, cross_kernel = (
            np.exp(-compute_squared_distances(self.vectors, columns) / width)
            for columns in (self.vectors, self.pool.vectors)
        )
        return gram, cross_kernel


@dataclass(frozen=True, eq=False)
class Prediction:
    scores: FloatArray  # one for each pool item
    exploration_bonus: FloatArray | float = 0.0  # added to the scores to select the questions


def compute_average_vector(examples: TrainingSet, negative_weight: float = 1.0) -> FloatArray:
    """Return p + negative_weight (p - n), for the positive and negative means p and n."""
    vectors, is_positive = examples.vectors, examples.is_positive
    positive_mean = vectors[is_positive].mean(axis=0)
    if is_positive.all():
        return np.asarray(positive_mean)
    return np.asarray(positive_mean + negative_weight * (positive_mean - vectors[~is_positive].mean(axis=0)))


def fit_balanced_svm(
    vectors: FloatArray | sparse.csr_array, is_positive: BoolArray, penalty: float, class_ratio: float
) -> FloatArray:
    """Return the normal of ASReview's SVM. `class_ratio` is the total weight of positives over negatives."""
    weights = np.where(is_positive, class_ratio / is_positive.sum(), 1 / (~is_positive).sum())
    # The dual solver uses a global random state, which would make concurrent trials nondeterministic.
    svm = LinearSVC(C=penalty, dual=False, tol=1e-8).fit(vectors, is_positive, weights / weights.mean())
    return np.asarray(svm.coef_[0])


def fit_embedding_svm(vectors: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Fit ASReview's configuration for embeddings (ELAS h3), which expects vectors of unit length."""
    return fit_balanced_svm(_scale_to_unit_mean_norm(vectors), is_positive, penalty=0.067, class_ratio=9.724)


def _scale_to_unit_mean_norm(vectors: FloatArray) -> FloatArray:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1).mean() or 1))


def _predict_first_stage(examples: TrainingSet) -> Prediction:
    return Prediction(examples.pool.first_stage_scores)


def _predict_average_vector(examples: TrainingSet, negative_weight: float) -> Prediction:
    return Prediction(examples.pool.compute_similarity(compute_average_vector(examples, negative_weight)))


def _predict_rocchio(examples: TrainingSet) -> Prediction:
    """Rocchio's formula with the weights of Manning, Raghavan and Schuetze: 1, 0.75 and 0.15."""
    pool, is_positive = examples.pool, examples.item_grades > 0.5
    weights, centroids = [1.0], [pool.query]
    for weight, indices in ((0.75, examples.indices[is_positive]), (-0.15, examples.indices[~is_positive])):
        if len(indices):
            weights.append(weight)
            centroids.append(pool.vectors[indices].mean(axis=0))
    # Dividing by the sum of the weights keeps the query among the items under the Euclidean metric.
    return Prediction(pool.compute_similarity(np.average(centroids, axis=0, weights=weights)))


def _predict_best_score(examples: TrainingSet) -> Prediction:
    """Rank the items whose nearest example is positive, nearest first; then the others, farthest first."""
    distances = compute_squared_distances(examples.vectors, examples.pool.vectors).astype(np.float64)
    to_positive = distances[examples.is_positive].min(axis=0)
    to_negative = distances[~examples.is_positive].min(axis=0, initial=np.inf)
    return Prediction(np.where(to_positive < to_negative, -to_positive, to_negative - 3 * distances.max()))


def _predict_linear_svm(examples: TrainingSet) -> Prediction:
    if examples.is_positive.all():
        return _predict_average_vector(examples, negative_weight=0)
    return Prediction(examples.pool.vectors @ fit_embedding_svm(examples.vectors, examples.is_positive))


def _predict_gaussian_svm(examples: TrainingSet, width_factor: float, selects_margin: bool) -> Prediction:
    gram, cross_kernel = examples.compute_kernels(width_factor)
    if examples.is_positive.all():
        return Prediction(cross_kernel.mean(axis=0))
    svm = SVC(C=10, kernel="precomputed").fit(gram, examples.is_positive)
    scores = svm.dual_coef_[0] @ cross_kernel[svm.support_] + svm.intercept_[0]
    return Prediction(scores, -np.abs(scores) - scores if selects_margin else 0.0)


def _predict_continuous_active_learning(examples: TrainingSet) -> Prediction:
    """Cormack and Grossman's method: logistic regression with random unlabeled items as extra negatives."""
    pool = examples.pool
    rng = np.random.default_rng([pool.trial.index, len(examples.indices)])
    presumed = exclude_rows(rng.permutation(len(pool.vectors)), examples.indices)[:_PRESUMED_NEGATIVE_COUNT]
    labels = np.concatenate([examples.is_positive, np.zeros(len(presumed), bool)])
    if labels.all():
        return _predict_first_stage(examples)
    vectors = _scale_to_unit_mean_norm(np.vstack([examples.vectors, pool.vectors[presumed]]))
    model = LogisticRegression(alpha=0.1, class_weight="balanced").fit(vectors, labels)
    return Prediction(pool.vectors @ model.coef_[0])


def predict_gaussian_process(examples: TrainingSet) -> Prediction:
    """GP-UCB (Srinivas et al. 2010): the posterior mean of the grades, and a bonus for its uncertainty."""
    gram, cross_kernel = examples.compute_kernels(width_factor=2)
    coefficients = np.linalg.solve(gram + _GP_NOISE_VARIANCE * np.eye(len(gram)), cross_kernel)
    variances = 1 - np.einsum("ij,ij->j", coefficients, cross_kernel)
    return Prediction(examples.grades @ coefficients, _UCB_DEVIATION_WEIGHT * np.sqrt(variances.clip(0)))


def _predict_manifold_ranking(examples: TrainingSet) -> Prediction:
    """Zhou et al. 2004: diffuse the query and the labels over the nearest-neighbor graph."""
    pool = examples.pool
    sources = np.zeros(len(pool.vectors))
    sources[examples.indices] = np.where(examples.item_grades > 0.5, 1, _NEGATIVE_SOURCE_WEIGHT)
    diffused = pool.diffusion_solver.solve(np.append(sources[pool.graph_indices], 1))[:-1]
    # Items outside the graph follow, in first-stage order.
    scores = standardize_scores(pool.first_stage_scores)
    scores += diffused.min() - scores.max() - 1
    scores[pool.graph_indices] = diffused
    return Prediction(scores)


@dataclass(frozen=True)
class FeedbackPeer:
    """A peer for the feedback task.

    Attributes:
        is_fused: Whether the standardized first-stage scores are added to its standardized scores.
        predicts_without_labels: Whether it ranks before the first label; otherwise the first stage does.
    """

    predict: Callable[[TrainingSet], Prediction]
    is_fused: bool = False
    predicts_without_labels: bool = False

    @contextmanager
    def open_search(self, experiment: Experiment, trial: Trial) -> Iterator[StepFunction]:
        pool = Pool(experiment, trial)

        def run_step(_: Answers, answers: Answers, question_count: int) -> Response:
            prediction = self._predict_pool(TrainingSet.from_answers(pool, answers))
            ranking = trial.pool[argsort_descending(prediction.scores)]
            questions = trial.pool[argsort_descending(prediction.scores + prediction.exploration_bonus)]
            return Response(
                exclude_rows(questions, answers.asked_rows)[:question_count],
                exclude_rows(ranking, answers.judged_rows),
            )

        yield run_step

    def _predict_pool(self, examples: TrainingSet) -> Prediction:
        if not len(examples.indices) and not self.predicts_without_labels:
            return _predict_first_stage(examples)
        prediction = self.predict(examples)
        if not self.is_fused:
            return prediction
        first_stage_term = _FUSION_WEIGHT * standardize_scores(examples.pool.first_stage_scores)
        return Prediction(
            standardize_scores(prediction.scores) + first_stage_term, prediction.exploration_bonus
        )


def _create_svm_peer(width_factor: float, selects_margin: bool) -> FeedbackPeer:
    return FeedbackPeer(
        partial(_predict_gaussian_svm, width_factor=width_factor, selects_margin=selects_margin)
    )


NO_FEEDBACK = FeedbackPeer(_predict_first_stage)
FEEDBACK_PEERS = {
    "qdrant_average_vector": FeedbackPeer(partial(_predict_average_vector, negative_weight=1)),
    "qdrant_best_score": FeedbackPeer(_predict_best_score),
    "rocchio_push_0.5": FeedbackPeer(partial(_predict_average_vector, negative_weight=0.5)),
    "rocchio_push_2": FeedbackPeer(partial(_predict_average_vector, negative_weight=2)),
    "rocchio_textbook": FeedbackPeer(_predict_rocchio),
    "asreview_svm": FeedbackPeer(_predict_linear_svm),
    "svm_top": _create_svm_peer(width_factor=1, selects_margin=False),
    "svm_top_wide": _create_svm_peer(width_factor=4, selects_margin=False),
    "svm_margin": _create_svm_peer(width_factor=1, selects_margin=True),
    "svm_margin_wide": _create_svm_peer(width_factor=4, selects_margin=True),
    "continuous_active_learning": FeedbackPeer(_predict_continuous_active_learning),
    "gp_ucb": FeedbackPeer(predict_gaussian_process),
    "manifold_ranking": FeedbackPeer(_predict_manifold_ranking, predicts_without_labels=True),
    "rocchio_push_0.5_fused": FeedbackPeer(
        partial(_predict_average_vector, negative_weight=0.5), is_fused=True
    ),
    "rocchio_textbook_fused": FeedbackPeer(_predict_rocchio, is_fused=True),
    "asreview_svm_fused": FeedbackPeer(_predict_linear_svm, is_fused=True),
    "gp_ucb_fused": FeedbackPeer(predict_gaussian_process, is_fused=True),
}
