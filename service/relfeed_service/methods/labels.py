"""The current labels of a session, and the examples that a model is trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray, sample_evenly


@dataclass(frozen=True, eq=False)
class Labels:
    """Judged rows of a corpus. Their order has no effect. Skipped items are not labels."""

    rows: IndexArray
    grades: FloatArray  # from 0 (irrelevant) to 1
    weights: FloatArray  # in (0, 1], where 1 is certain

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: IndexArray | BoolArray | slice) -> Self:
        return type(self)(self.rows[indices], self.grades[indices], self.weights[indices])

    @property
    def is_relevant(self) -> BoolArray:
        return self.grades >= 0.5

    @property
    def has_both_classes(self) -> bool:
        return bool(0 < np.count_nonzero(self.is_relevant) < len(self))

    @property
    def class_weights(self) -> FloatArray:
        """Each label's weight as a member of its class: a grade of 0.5 counts half as much as 0 or 1."""
        return self.weights * np.maximum(self.grades, 1 - self.grades, dtype=np.float64)

    def compute_class_fractions(self, is_relevant: bool) -> FloatArray:
        """Return each label's coefficient in the mean of one class, or all zeros if the class is empty."""
        weights: FloatArray = self.class_weights * (self.is_relevant == is_relevant)
        return weights / (float(weights.sum()) or 1.0)

    def sample_by_class(self, count: int) -> IndexArray:
        """Return at most `count` ascending indices. The rarer class gets up to half of them."""
        rare, common = sorted((np.flatnonzero(self.is_relevant), np.flatnonzero(~self.is_relevant)), key=len)
        rare = sample_evenly(rare, count // 2)
        return np.sort(np.concatenate([rare, sample_evenly(common, count - len(rare))]))
