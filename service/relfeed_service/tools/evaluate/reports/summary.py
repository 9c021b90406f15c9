"""Means and confidence intervals over the trials, as the JSON report. A list has an entry for each round."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.comparison import BASELINES, PEERS
from relfeed_service.tools.evaluate.datasets import ClassLabels
from relfeed_service.tools.evaluate.experiment import Experiment
from relfeed_service.tools.evaluate.measures import SCOPES, SCREENED_FRACTIONS, Measurements

type Summary = dict[str, Any]

_LOWER_IS_BETTER = ("screened_at_target", "screened_at_stop")
# Every method of a task has these measures, so they have paired differences.
PAIRED_MEASURES = ("map", "ndcg", "precision", "hits", "found", *_LOWER_IS_BETTER, "recall_at_stop")
_PER_DATASET_KEYS = ("margin", "gain_margin", "versus", "by_class", "bins", "minimum")


def compute_interval(values: FloatArray) -> Summary:
    """Return the mean over the first axis, and half the width of its 95% t interval (None for one trial)."""
    trial_count = len(values)
    margin = np.full(values.shape[1:], None)
    if trial_count > 1:
        margin = stdtrit(trial_count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(trial_count)
    return {"mean": values.mean(axis=0).tolist(), "margin": margin.tolist()}


def summarize_calibration(reliability_bins: FloatArray) -> Summary:
    """Pool the items of all trials. Always predicting their true rate r has a Brier score of r (1 - r)."""
    item_counts, probability_sums, relevant_counts, squared_errors = reliability_bins.sum(axis=0).swapaxes(
        0, 1
    )
    total_counts = np.maximum(item_counts.sum(axis=1), 1)
    rates = relevant_counts.sum(axis=1) / total_counts
    return {
        "ece": (np.abs(probability_sums - relevant_counts).sum(axis=1) / total_counts).tolist(),
        "brier": (squared_errors.sum(axis=1) / total_counts).tolist(),
        "constant_brier": (rates * (1 - rates)).tolist(),
        "bins": {
            "items": item_counts.tolist(),
            "probability_sum": probability_sums.tolist(),
            "relevant": relevant_counts.tolist(),
        },
    }


def summarize_relevant_left(estimates: FloatArray, true_counts: FloatArray) -> Summary:
    errors = np.abs(estimates - true_counts)
    return {
        "mean_estimate": estimates.mean(axis=0).tolist(),
        "mean_truth": true_counts.mean(axis=0).tolist(),
        "mean_absolute_error": errors.mean(axis=0).tolist(),
        "median_relative_error": np.median(errors / np.maximum(true_counts, 1), axis=0).tolist(),
    }


def summarize_refined_query(refined_query_map: FloatArray, average_vector_map: FloatArray) -> Summary:
    gain = compute_interval(refined_query_map - average_vector_map)
    return {
        "refined_query": refined_query_map.mean(axis=0).tolist(),
        "average_vector": average_vector_map.mean(axis=0).tolist(),
        "gain": gain["mean"],
        "gain_margin": gain["margin"],
    }


def summarize_experiment(
    experiment: Experiment, results: Mapping[str, Measurements], reference_names: Sequence[str]
) -> Summary:
    """Return one data set's report, with paired differences to the baselines and to `reference_names`."""
    dataset, protocol, trials = experiment.dataset, experiment.protocol, experiment.trials
    summary: Summary = {
        "items": len(dataset.features),
        "dimensions": dataset.features.shape[1],
        "classes": len(dataset.relevance.names) if isinstance(dataset.relevance, ClassLabels) else None,
        "metric": dataset.metric,
        "columns": dataset.load_summary,
        "searches": len(trials),
        "pool": max(len(trial.pool) for trial in trials),
    }
    if protocol.task == "screening":
        summary |= {
            "terms": 0 if dataset.tfidf is None else dataset.tfidf.shape[1],
            "relevant_class": trials[0].class_name,
            "relevant": len(trials[0].qrels.rows),
            "screened": SCREENED_FRACTIONS.tolist(),
        }
    else:
        summary |= {"labels": protocol.label_counts, "scopes": SCOPES.tolist()}
    reference_names = [*BASELINES[protocol.task], *reference_names]
    return summary | {
        "methods": {name: _summarize_method(experiment, results, name, reference_names) for name in results}
    }


def average_summaries(summaries: Sequence[Summary]) -> Summary:
    """Return the unweighted mean over the data sets, for the methods that all of them have."""

    def average_values(values: list[Any]) -> Any:
        if not isinstance(values[0], dict):
            return np.mean(values, axis=0).tolist()
        return {
            key: average_values([value[key] for value in values])
            for key in values[0]
            if key not in _PER_DATASET_KEYS and all(key in value for value in values)
        }

    axes = {key: summaries[0][key] for key in ("labels", "screened") if key in summaries[0]}
    return axes | {"methods": average_values([summary["methods"] for summary in summaries])}


def _summarize_method(
    experiment: Experiment, results: Mapping[str, Measurements], name: str, reference_names: Sequence[str]
) -> Summary:
    summary: Summary = {}
    for measure, values in results[name].items():
        if measure == "calibration":
            summary[measure] = summarize_calibration(values)
        elif measure == "left":
            summary[measure] = summarize_relevant_left(values[..., 0], values[..., 1])
        elif measure == "refined":
            summary[measure] = summarize_refined_query(values[..., 0], values[..., 1])
        elif measure not in PAIRED_MEASURES:
            summary[measure] = values.mean(axis=0).tolist()
        else:
            references = {reference: results[reference][measure] for reference in reference_names}
            if peers := [
                results[peer][measure] for peer in results if peer in PEERS[experiment.protocol.task]
            ]:
                references["best_peer"] = _select_best_peer(np.array(peers), measure)
            differences = {key: compute_interval(values - other) for key, other in references.items()}
            summary[measure] = compute_interval(values) | {"versus": differences}
            if experiment.protocol.start == "per_class":
                summary[measure]["by_class"] = _average_by_class(experiment, values)
            if measure == "recall_at_stop":
                summary[measure]["minimum"] = float(values.min())
    return summary


def _select_best_peer(values: FloatArray, measure: str) -> FloatArray:
    """Return the values of each round's best peer. The axes of `values` are peer, trial and round."""
    means = values.mean(axis=1, keepdims=True)
    best_indices = (-means if measure in _LOWER_IS_BETTER else means).argmax(axis=0, keepdims=True)
    return np.asarray(np.take_along_axis(values, best_indices, axis=0)[0])


def _average_by_class(experiment: Experiment, values: FloatArray) -> Summary:
    class_names = np.array([trial.class_name for trial in experiment.trials])
    return {
        name: values[class_names == name].mean(axis=0).tolist() for name in np.unique(class_names).tolist()
    }
