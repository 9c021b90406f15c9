"""Runs a method on a corpus of any size."""

from dataclasses import replace
from functools import partial

import numpy as np

from relfeed_service.methods.arrays import FloatArray, NamedArrays
from relfeed_service.methods.base import TrainingData
from relfeed_service.methods.corpus import Corpus
from relfeed_service.methods.dataset import Dataset, Query
from relfeed_service.methods.duplicates import group_duplicates
from relfeed_service.methods.fitted_model import FittedModel
from relfeed_service.methods.labels import Labels
from relfeed_service.methods.pool import ModelCache, PoolProvider
from relfeed_service.methods.registry import RANKERS, Method

__all__ = ["ModelCache", "ModelRunner", "Query"]


class ModelRunner:
    """Holds what can be reused between rounds. Its results depend only on the set of labels.

    `corpus` must not be empty. In `first_stage_scores`, NaN marks an item without a score.
    """

    def __init__(
        self,
        corpus: Corpus,
        query: Query,
        method: Method,
        first_stage_scores: FloatArray | None = None,
        cache: ModelCache | None = None,
    ) -> None:
        self._dataset = Dataset(corpus, query, method.parameters, first_stage_scores)
        self._method = method
        self._pools = PoolProvider(self._dataset, cache)
        self._warm_starts: dict[str, NamedArrays] = {}
        self._model: FittedModel | None = None

    @property
    def nbytes(self) -> int:
        return self._dataset.nbytes + self._pools.nbytes + (self._model.nbytes if self._model else 0)

    def fit_labels(self, labels: Labels) -> FittedModel:
        """Return the model for `labels`. It is the same object while `labels` is."""
        if self._model is None or self._model.labels is not labels:
            is_contradictory = _is_contradictory(self._dataset, labels)
            data = self.prepare_data(labels[:0] if is_contradictory else labels)
            result = RANKERS[self._method.ranker](data)
            if is_contradictory:
                reason = "the only labels are opposite ones on identical vectors: ranked without them"
                result = replace(result, fallback_reason=reason)
            self._model = FittedModel(labels, data, result, self._method)
        return self._model

    def prepare_data(self, labels: Labels) -> TrainingData:
        labels = labels[np.lexsort((labels.grades, self._dataset.compute_content_keys(labels.rows)))]
        get_pool = partial(self._pools.get_pool, labels)
        return TrainingData(self._dataset, labels, self._method.parameters, get_pool, self._warm_starts)


def _is_contradictory(dataset: Dataset, labels: Labels) -> bool:
    """Return whether the labels cancel each other within every group of duplicate items."""
    evidence = labels.weights * (labels.grades - 0.5)
    if abs(evidence.sum()) > 1e-9 or not labels.has_both_classes:
        return False
    return bool(np.abs(np.bincount(group_duplicates(dataset, labels.rows), evidence)).max() < 1e-9)
