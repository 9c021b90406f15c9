"""The quality measures of one trial."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray
from relfeed_service.tools.evaluate.experiment import Experiment, Trial
from relfeed_service.tools.evaluate.similarity import argsort_descending, compute_similarity, exclude_rows
from relfeed_service.tools.evaluate.simulation.feedback import Answers, Round
from relfeed_service.tools.evaluate.simulation.peers import Pool, TrainingSet, compute_average_vector
from relfeed_service.tools.evaluate.simulation.screening import Review

type Measurements = dict[str, FloatArray]
"""An array for each measure. Except in screening, its first axis is the round."""

SCOPES = np.arange(10, 101, 10)
SCREENED_FRACTIONS = np.arange(101) / 100
_CALIBRATION_CUTOFF, _CALIBRATION_BIN_COUNT = 100, 10


def compute_average_precision(is_relevant: BoolArray, relevant_count: int) -> float:
    """`is_relevant` is in rank order. `relevant_count` includes the relevant items that are not ranked."""
    ranks = np.flatnonzero(is_relevant) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / relevant_count)


def compute_ndcg(gains: FloatArray, ideal_gains: FloatArray, cutoff: int) -> float:
    """Return nDCG as trec_eval defines it: the gain is the grade, and the discount is log2(rank + 1)."""
    actual, ideal = (
        top @ (1 / np.log2(np.arange(len(top)) + 2)) for top in (gains[:cutoff], ideal_gains[:cutoff])
    )
    return float(actual / ideal)


def compute_reliability_bins(probabilities: FloatArray, is_relevant: BoolArray) -> FloatArray:
    """Return four sums for each probability bin: items, probabilities, relevant items and squared errors."""
    bins = np.minimum((probabilities * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    summands = (np.ones(len(bins)), probabilities, is_relevant, (probabilities - is_relevant) ** 2)
    return np.array([np.bincount(bins, weights, _CALIBRATION_BIN_COUNT) for weights in summands], float)


def measure_rounds(experiment: Experiment, trial: Trial, rounds: Iterable[Round]) -> Measurements:
    values = [_measure_round(experiment, trial, state) for state in rounds]
    return {measure: np.array([entry[measure] for entry in values], float) for measure in values[0]}


def _measure_round(experiment: Experiment, trial: Trial, state: Round) -> dict[str, Any]:
    protocol, response, gains = experiment.protocol, state.response, trial.gains
    is_relevant, relevant_count = gains > 0, len(trial.qrels.ideal_gains)
    result_hits, ranking_hits = is_relevant[state.result_rows], is_relevant[response.ranking]
    values: dict[str, Any] = {
        "map": compute_average_precision(result_hits, relevant_count),
        "ndcg": compute_ndcg(gains[state.result_rows], trial.qrels.ideal_gains, protocol.ndcg_cutoff),
        "hits": result_hits[: protocol.cutoff].sum(),
    }
    if response.probabilities is not None:
        top = slice(_CALIBRATION_CUTOFF)
        values["calibration"] = compute_reliability_bins(response.probabilities[top], ranking_hits[top])
    if protocol.task == "judge":
        return values
    values["precision"] = ranking_hits[: protocol.cutoff].sum() / protocol.cutoff
    values["scope"] = [ranking_hits[:scope].sum() / scope for scope in SCOPES]
    values["found"] = is_relevant[exclude_rows(state.answers.positive_rows, trial.example_rows)].sum()
    if response.relevant_left is not None:
        values["left"] = response.relevant_left, ranking_hits.sum()
    if response.refined_query is not None:
        average_vector = compute_average_vector(
            TrainingSet.from_answers(Pool(experiment, trial), state.answers)
        )
        values["refined"] = [
            compute_average_precision(
                is_relevant[_search_database(experiment, query, state.answers)], relevant_count
            )
            for query in (response.refined_query, average_vector)
        ]
    return values


def _search_database(experiment: Experiment, query: FloatArray, answers: Answers) -> IndexArray:
    order = argsort_descending(compute_similarity(experiment.vectors, query, experiment.dataset.metric))
    return np.concatenate([answers.positive_rows, exclude_rows(order, answers.judged_rows)])


def measure_review(experiment: Experiment, trial: Trial, review: Review) -> Measurements:
    """A relevant item counts as found once it is screened, unless the reviewer skips or mislabels it."""
    is_found = trial.is_relevant
    is_found[trial.mislabeled_rows] = is_found[trial.skipped_rows] = False
    # found_counts[n] is the number found among the first n screened items, for n up to the item count.
    found_counts = np.zeros(trial.item_count + 1, int)
    found_counts[1 : len(review.screened_rows) + 1] = is_found[review.screened_rows]
    found_counts = found_counts.cumsum()
    relevant_count = len(trial.qrels.rows)
    required_count = math.ceil(round(experiment.protocol.target_recall * relevant_count, 9))
    recalls = found_counts / relevant_count
    return {
        "screened_at_target": np.minimum(found_counts.searchsorted(required_count) / trial.item_count, 1.0),
        "screened_at_stop": np.array(review.stop_count / trial.item_count),
        "recall_at_stop": recalls[review.stop_count],
        "recall": recalls[np.rint(SCREENED_FRACTIONS * trial.item_count).astype(int)],
    }
