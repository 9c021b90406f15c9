"""Combines the local model of the working set with the global model of all items and labels.

An item's log-odds is a weighted mean of the two. The local model is the better one while labels are few, so
it starts with all the weight. It loses weight as the labels grow numerous or fall outside the working set.
"""

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray
from relfeed_service.methods.auto.local_model import LocalModel
from relfeed_service.methods.base import RankerResult, TrainingData
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.linear.stacking import fit_global_model
from relfeed_service.methods.points import Points
from relfeed_service.methods.pool import Pool
from relfeed_service.methods.space import MAX_DENSE_COLUMN_COUNT

# The local model's weight falls from 1 to 0 between these label counts.
LOCAL_LABEL_RANGE_BY_GOAL = {"rank": (100, 300), "find": (20, 150)}
# This many labels outside the working set halve that weight for the items outside.
OUTSIDE_LABEL_SCALE = 5.0
MAX_OUTSIDE_SLOPE = 10.0
# A factor of that weight if all names are so wide that the local model has only hashed features.
HASHED_FEATURE_WEIGHT = 0.5


def fit_auto(data: TrainingData) -> RankerResult:
    model = Ensemble(data)
    parameters = model.local_model.parameters if model.local_model else {}
    return RankerResult(
        model.log_odds, model.score_points, boundary=0.0, is_log_odds=True, parameters=parameters, model=model
    )


class Ensemble:
    def __init__(self, data: TrainingData) -> None:
        start, stop = LOCAL_LABEL_RANGE_BY_GOAL[data.parameters.goal]
        self._data, self._weight = data, min(max((stop - len(data.labels)) / (stop - start), 0.0), 1.0)
        if len(data.labels) and min(data.dataset.corpus.column_counts.values()) > MAX_DENSE_COLUMN_COUNT:
            self._weight *= HASHED_FEATURE_WEIGHT
        self._global_model = fit_global_model(data) if self._needs_global_model() else None
        self._outside_map = 1.0, 0.0
        self.local_model: LocalModel | None = None
        self.log_odds = self._score_corpus_globally()
        if self._weight:
            self._pool = pool = self._select_informative_names()
            examples = data.examples
            examples = Labels(pool.find_indices(examples.rows), examples.grades, examples.weights)
            is_inside = examples.rows >= 0
            self.local_model = LocalModel(pool, examples[is_inside], data.parameters)
            self._blend_scores(self.local_model.logits, float(examples.weights @ ~is_inside))

    def score_points(self, points: Points) -> FloatArray:
        global_scores, (slope, offset) = self._score_points_globally(points), self._outside_map
        scores = slope * global_scores.astype(np.float64) + offset
        if self.local_model and len(inside := np.flatnonzero(self._is_inside(points))):
            local_scores = self.local_model.score_points(self._pool.convert_to_dense(points[inside]))
            scores[inside] = self._weight * local_scores + (1 - self._weight) * global_scores[inside]
        return scores

    def _needs_global_model(self) -> bool:
        data = self._data
        if len(data.labels):
            return self._weight < 1 or not data.pool.is_complete or len(data.dataset.spaces) > 1
        # With only positive queries, the scan that selected the working set suffices.
        return not (data.pool.is_complete or data.examples.is_relevant.all())

    def _select_informative_names(self) -> Pool:
        """The local model weights all names equally, so omit those that are uninformative."""
        pool = self._data.pool
        if not self._global_model:
            return pool
        inclusions = self._global_model.inclusions
        subset = pool.select_names(np.flatnonzero(inclusions >= 0.5 * inclusions.max()).tolist())
        retains_queries = subset is pool or subset.vectors.squared_lengths[pool.item_count :].all()
        return subset if retains_queries else pool

    def _score_corpus_globally(self) -> FloatArray:
        """Without a global model, return any scores that order the items outside the working set."""
        dataset, labels = self._data.dataset, self._data.labels
        if self._global_model:
            # A label of weight w is taken to be right with the probability (1 + w) / 2.
            evidence = 2 * np.arctanh(np.minimum(labels.weights, 0.999) * (2 * labels.grades - 1))
            scores = self._global_model.score_corpus()
            scores[labels.rows] = self._global_model.held_out + evidence
            return scores
        if dataset.query_grades.any() and not self._data.pool.is_complete:
            return dataset.query_similarities.copy()
        if dataset.first_stage_prior is not None:
            return dataset.first_stage_prior.copy()
        return np.zeros(dataset.item_count)

    def _score_points_globally(self, points: Points) -> FloatArray:
        dataset = self._data.dataset
        if self._global_model:
            return self._global_model.score_points(points)
        if dataset.query_grades.any():
            return dataset.compute_query_similarities(lambda function: function.compute_values(points), 1)
        return np.zeros(len(points))

    def _blend_scores(self, local_scores: FloatArray, outside_label_weight: float) -> None:
        """Outside the working set, the local model is represented by an affine map of the global scores.

        The map matches the mean and the variance of the local scores, but never flattens the global model.
        """
        pool, scores = self._data.pool, self.log_odds
        global_scores = scores[pool.rows]
        if not pool.is_complete:
            slope = float(local_scores.std()) / max(float(global_scores.std()), 1e-4)
            slope = min(max(slope, 1.0), MAX_OUTSIDE_SLOPE) if self._global_model else slope
            offset = float(local_scores.mean()) - slope * float(global_scores.mean())
            weight = self._weight * OUTSIDE_LABEL_SCALE / (OUTSIDE_LABEL_SCALE + outside_label_weight)
            self._outside_map = 1 + weight * (slope - 1), weight * offset
            scores *= self._outside_map[0]
            scores += self._outside_map[1]
            label_weight = float(self._data.labels.weights.sum())
            self._weight *= 1 - outside_label_weight / (label_weight + OUTSIDE_LABEL_SCALE)
        scores[pool.rows] = self._weight * local_scores + (1 - self._weight) * global_scores

    def _is_inside(self, points: Points) -> BoolArray:
        """Return whether each point is as similar to the working set's mean as most of its members are."""
        pool = self._data.pool
        if pool.is_complete:
            return np.ones(len(points), bool)
        members = pool.vectors[: pool.item_count]
        mean = Points(
            tuple(vector[None] / len(members) for vector in members.sum_rows(np.ones(len(members))))
        )
        similarity = self._data.dataset.make_similarity_function(mean)
        return similarity.compute_values(points) >= np.quantile(similarity.compute_values(members), 0.1)
