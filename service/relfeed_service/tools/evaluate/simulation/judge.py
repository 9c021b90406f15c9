"""Reranking with a fixed number of calls to a fallible judge, such as a language model; and its peers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr, ndtri

from relfeed_service.methods.arrays import FloatArray, IndexArray
from relfeed_service.tools.evaluate.experiment import Experiment, Trial
from relfeed_service.tools.evaluate.similarity import (
    argsort_descending,
    compute_squared_distances,
    exclude_rows,
    standardize_scores,
)
from relfeed_service.tools.evaluate.simulation.feedback import Answers, Response, Round
from relfeed_service.tools.evaluate.simulation.peers import Pool, TrainingSet, predict_gaussian_process

_GRAPH_NEIGHBOR_COUNT = 8
_FEEDBACK_QUERY_WEIGHT = 4.0

type Judge = Callable[[IndexArray], FloatArray]
"""Returns a grade from 0 to 1 for each database row."""
type Reranker = Callable[[Experiment, Trial, Judge, int], Response]
"""Ranks the whole pool after passing at most the given number of rows to the judge."""


def create_judge(experiment: Experiment, trial: Trial) -> Judge:
    """Return a judge whose grade is on the wrong side of 0.5 with probability `protocol.error_rate`.

    The grade is Phi(+/-m + e), with e standard normal and independent for each item, and Phi(-m) the error
    rate. An item gets the same grade from every call and for every method.
    """
    protocol = experiment.protocol
    margin = -ndtri(protocol.error_rate)
    noise = np.random.default_rng([protocol.seed, 2, trial.index]).standard_normal(len(trial.pool))
    grades: FloatArray = ndtr(np.where(trial.is_relevant[trial.pool], margin, -margin) + noise)
    return lambda rows: grades[np.searchsorted(trial.pool, rows)]


def simulate_judging(rerank: Reranker, experiment: Experiment, trial: Trial) -> Iterator[Round]:
    """Yield the result of an independent run for each budget. No item is pinned by its grade."""
    judge, no_answers = create_judge(experiment, trial), Answers.from_questions(trial, trial.pool[:0])
    for budget in experiment.protocol.label_counts:
        yield Round(no_answers, rerank(experiment, trial, judge, budget))


def _order_by_first_stage(examples: TrainingSet, score_bonus: FloatArray, batch_index: int = 0) -> IndexArray:
    return argsort_descending(examples.pool.first_stage_scores)


def _order_by_graph(examples: TrainingSet, score_bonus: FloatArray, batch_index: int) -> IndexArray:
    """MacAvaney et al. 2022: alternate between the first stage and the neighbors of the best-graded items."""
    first_stage_order = _order_by_first_stage(examples, score_bonus)
    if batch_index % 2 == 0:
        return first_stage_order
    vectors = examples.pool.vectors
    seeds = examples.indices[argsort_descending(examples.item_grades)]
    distances = compute_squared_distances(vectors[seeds], vectors)
    frontier = np.argsort(distances, kind="stable")[:, : _GRAPH_NEIGHBOR_COUNT + 1].ravel()
    return np.array(list(dict.fromkeys([*frontier, *first_stage_order])))


def _order_by_feedback_query(examples: TrainingSet, score_bonus: FloatArray, batch_index: int) -> IndexArray:
    """Qdrant's relevance feedback query, with fixed weights in place of trained ones.

    It adds, for each pair of judged items, their grade difference times the candidate's difference in
    similarity to them. That sum is the similarity to one vector: the covariance of grades and vectors.
    """
    if not batch_index:
        return _order_by_first_stage(examples, score_bonus)
    pool, grades = examples.pool, examples.item_grades
    covariance = (grades - grades.mean()) @ pool.vectors[examples.indices] / len(grades)
    scores = pool.compute_similarity(pool.query + _FEEDBACK_QUERY_WEIGHT * covariance)
    return argsort_descending(scores + score_bonus)


def _order_by_upper_bound(examples: TrainingSet, score_bonus: FloatArray, batch_index: int) -> IndexArray:
    prediction = predict_gaussian_process(examples)
    return argsort_descending(prediction.scores + prediction.exploration_bonus + score_bonus)


def _rank_judged_first(examples: TrainingSet, score_bonus: FloatArray) -> IndexArray:
    judged = examples.indices[argsort_descending(examples.item_grades + score_bonus[examples.indices])]
    return np.concatenate([judged, exclude_rows(_order_by_first_stage(examples, score_bonus), judged)])


def _rank_by_posterior_mean(examples: TrainingSet, score_bonus: FloatArray) -> IndexArray:
    if not len(examples.indices):
        return _order_by_first_stage(examples, score_bonus)
    return argsort_descending(predict_gaussian_process(examples).scores + score_bonus)


@dataclass(frozen=True)
class JudgePeer:
    """A peer for the judge task. Both functions return pool indices, and receive a bonus for each item.

    Attributes:
        order_candidates: The order in which to judge; it also receives the index of the batch.
        rank_pool: The final ranking.
        fusion_weight: The bonus is this multiple of the standardized first-stage score.
    """

    order_candidates: Callable[[TrainingSet, FloatArray, int], IndexArray]
    rank_pool: Callable[[TrainingSet, FloatArray], IndexArray] = _rank_judged_first
    fusion_weight: float = 0.0

    def rerank_pool(self, experiment: Experiment, trial: Trial, judge: Judge, budget: int) -> Response:
        pool, batch_size = Pool(experiment, trial), experiment.protocol.batch_size
        score_bonus = self.fusion_weight * standardize_scores(pool.first_stage_scores)
        examples = TrainingSet(pool, np.zeros(0, np.intp), np.zeros(0))
        for batch_index, call_count in enumerate(range(0, min(budget, len(trial.pool)), batch_size)):
            order = self.order_candidates(examples, score_bonus, batch_index)
            batch = exclude_rows(order, examples.indices)[: min(batch_size, budget - call_count)]
            grades = np.concatenate([examples.item_grades, judge(trial.pool[batch])])
            examples = TrainingSet(pool, np.concatenate([examples.indices, batch]), grades)
        return Response(trial.pool[:0], trial.pool[self.rank_pool(examples, score_bonus)])


_create_gp_peer = partial(JudgePeer, _order_by_upper_bound, _rank_by_posterior_mean)
NO_JUDGE = JudgePeer(_order_by_first_stage, _order_by_first_stage)
RERANK_TOP = JudgePeer(_order_by_first_stage)
JUDGE_PEERS = {
    "rerank_top_fused": JudgePeer(_order_by_first_stage, fusion_weight=0.1),
    "graph_rerank": JudgePeer(_order_by_graph),
    "graph_rerank_fused": JudgePeer(_order_by_graph, fusion_weight=0.1),
    "qdrant_feedback_fused": JudgePeer(_order_by_feedback_query, fusion_weight=0.05),
    "gp_ucb": _create_gp_peer(),
    "gp_ucb_fused": _create_gp_peer(fusion_weight=0.05),
}
