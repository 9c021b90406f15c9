"""Near-duplicate items, and the candidates for a question, among which duplicates count once."""

from dataclasses import dataclass

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray, sample_evenly, select_top_k
from relfeed_service.methods.dataset import Dataset
from relfeed_service.methods.deadline import check_deadline

_FEATURE_TOLERANCE = 1.2e-5  # a difference in each feature, relative to the typical length of a vector


def _get_tolerance(dataset: Dataset) -> float:
    return float(_FEATURE_TOLERANCE * min(sum(dataset.corpus.column_counts.values()), 1024) ** 0.5)


def group_duplicates(dataset: Dataset, rows: IndexArray) -> IndexArray:
    """Return, for each of `rows`, the index of the first of them that it duplicates, or its own index.

    The rows are sorted by each fingerprint coordinate in turn, and a group is split at every gap.
    """
    tolerance, firsts = _get_tolerance(dataset), np.arange(len(rows))
    indices, groups = firsts.copy(), np.zeros(len(rows), np.intp)
    fingerprints = dataset.compute_fingerprints(rows)
    for coordinates in fingerprints.T:
        values = coordinates[indices]
        order = np.lexsort((values, groups)) if groups.any() else values.argsort()
        indices, groups, values = indices[order], groups[order], values[order]
        is_start = np.ones(len(indices) + 1, bool)
        is_start[1:-1] = (values[1:] - values[:-1] > tolerance) | (groups[1:] != groups[:-1])
        has_duplicate = ~(is_start[:-1] & is_start[1:])
        indices, groups = indices[has_duplicate], np.cumsum(is_start[:-1])[has_duplicate]
        if not len(indices):
            return firsts
    minima = np.full(groups[-1] + 1, len(rows))
    np.minimum.at(minima, groups, indices)
    # In a dense cluster, a chain of small gaps may connect distant items.
    is_near = np.abs(fingerprints[indices] - fingerprints[minima[groups]]).max(axis=1) <= 2 * tolerance
    firsts[indices[is_near]] = minima[groups[is_near]]
    return firsts


@dataclass(frozen=True, eq=False)
class QuestionCandidates:
    """The items that one call may ask about.

    A duplicate of a labeled item or of an earlier candidate is uninformative, so the methods omit it.
    """

    dataset: Dataset
    is_open: BoolArray  # for each item
    labeled_rows: IndexArray

    def remove_duplicates(self, rows: IndexArray) -> IndexArray:
        """Return those of `rows` that duplicate neither a labeled item nor an earlier one of `rows`."""
        offset = len(self.labeled_rows)
        firsts = group_duplicates(self.dataset, np.concatenate([self.labeled_rows, rows]))
        return rows[firsts[offset:] == offset + np.arange(len(rows))]

    def select_best(self, values: FloatArray, count: int) -> IndexArray:
        """Return the at most `count` distinct candidates with the highest `values`, in descending order."""
        values, top_count = np.where(self.is_open, values, -np.inf), count
        while True:
            check_deadline()
            rows = select_top_k(values, top_count)
            distinct = self.remove_duplicates(rows[self.is_open[rows]])
            if len(distinct) >= count or top_count >= np.count_nonzero(self.is_open):
                return distinct[:count]
            top_count *= 4

    def sample_rows(self, count: int) -> IndexArray:
        """Return at most `count` distinct candidates that are representative of all."""
        order = self.dataset.content_order
        return sample_evenly(
            self.remove_duplicates(sample_evenly(order[self.is_open[order]], 8 * count)), count
        )

    def find_copies(self, originals: IndexArray) -> IndexArray:
        """Return the ascending open items that duplicate one of the rows `originals`."""
        dataset, tolerance = self.dataset, _get_tolerance(self.dataset)
        keys, changes = dataset.compute_content_keys(originals), np.zeros(dataset.item_count + 1, np.intp)
        np.add.at(changes, dataset.sorted_content_keys.searchsorted(keys - tolerance), 1)
        np.add.at(changes, dataset.sorted_content_keys.searchsorted(keys + tolerance), -1)
        rows = dataset.content_order[np.cumsum(changes[:-1]) > 0]
        rows = np.sort(rows[self.is_open[rows]])
        return rows[
            group_duplicates(dataset, np.concatenate([originals, rows]))[len(originals) :] < len(originals)
        ]
