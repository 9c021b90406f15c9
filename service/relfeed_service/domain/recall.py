"""The hypergeometric test of recall (Callaghan and Mueller-Hansen 2020).

Take any suffix of the draws as a sample, without replacement, from the items that were unlabeled when the
suffix began. If m relevant items are still unlabeled and the sample of size n holds k, then the population
held m + k, and p = P(at most k of them among n). The test takes the smallest p of all suffixes. It assumes
that a draw is at least as likely to be relevant as an item that was not drawn.

Whatever that assumption doesn't cover counts against recall:

- A label that is no draw is never part of a sample. If it came after the suffix began, its item stays in
  the population as an irrelevant one.
- Draws from before the pool last grew are no draws, since they couldn't reach the new items.
- An unresolved item counts as a relevant one that was missed. That is an item that is skipped, has a
  weight below 1, or is still leased although later questions were answered.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from relfeed_service.domain.errors import make_field_error
from relfeed_service.domain.feedback import RELEVANT_GRADE
from relfeed_service.domain.items import NO_ROWS, find_indices
from relfeed_service.domain.session import Session
from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray, iterate_slices


@dataclass(frozen=True)
class RecallResult:
    is_reached: bool
    p_value: float
    recall_lower_bound: float
    relevant_count: int
    sample_size: int
    unresolved_count: int
    note: str


@dataclass(frozen=True, eq=False)
class _Samples:
    """One element for each suffix."""

    population_sizes: IndexArray
    sample_sizes: IndexArray
    relevant_counts: IndexArray
    log_factorials: FloatArray  # of 0 up to the largest population size

    def compute_p_values(self, missing_count: int) -> FloatArray:
        """Sum the hypergeometric probabilities within six deviations. SciPy's `cdf` is too slow."""
        half_width = int(6 * math.sqrt(self.relevant_counts.max(initial=0))) + 10
        offsets, p_values = np.arange(2 * half_width + 1), np.empty(len(self.sample_sizes))
        for rows in iterate_slices(len(p_values), len(offsets)):
            N, n, k = (
                a[rows, None] for a in (self.population_sizes, self.sample_sizes, self.relevant_counts)
            )
            K = k + missing_count
            x = np.minimum(k, n * K // N + half_width) - offsets
            is_possible = (x >= 0) & (n - x <= N - K)
            x = np.where(is_possible, x, k)
            log_ways = self._compute_log_binomials(K, x) + self._compute_log_binomials(N - K, n - x)
            p_values[rows] = np.exp(log_ways - self._compute_log_binomials(N, n)).sum(
                axis=1, where=is_possible
            )
        return np.minimum(p_values, 1)

    def find_max_missing_count(self, unlabeled_count: int, significance: float) -> int:
        """Return the largest number of unlabeled relevant items that no suffix rejects, by bisection."""
        samples, low, high = self, 0, unlabeled_count
        while low < high and len(self.sample_sizes):
            middle = (low + high + 1) // 2
            is_rejected = samples.compute_p_values(middle) < significance
            if is_rejected.any():  # only these suffixes can reject a smaller count
                high, samples = middle - 1, samples.select_suffixes(is_rejected)
            else:
                low = middle
        return high

    def select_suffixes(self, mask: BoolArray) -> _Samples:
        arrays = self.population_sizes[mask], self.sample_sizes[mask], self.relevant_counts[mask]
        return _Samples(*arrays, self.log_factorials)

    def _compute_log_binomials(self, totals: IndexArray, counts: IndexArray) -> FloatArray:
        table = self.log_factorials
        return np.asarray(table[totals] - table[counts] - table[totals - counts])


def check_recall(session: Session, target: float, confidence: float, now: float) -> RecallResult:
    if not 0 < target <= 1:
        raise make_field_error(f"target must be above 0 and at most 1, not {target}")
    if not 0 < confidence < 1:
        raise make_field_error(f"confidence must be between 0 and 1, not {confidence}")
    history, items = session.history, session.pool.items
    hidden_serials = np.unique(items.serials[session.hidden_rows])
    labels = history.labels[~np.isin(history.labels["serial"], hidden_serials)]
    resolved = labels[(labels["grade"] >= 0) & (labels["weight"] == 1)]
    draws = session.questions.list_draws(session.pool.epoch, history)
    draws = draws[np.isin(draws["serial"], resolved["serial"])]

    unresolved_count = len(labels) - len(resolved) + _count_overtaken_leases(session, now)
    unlabeled_count = items.item_count - len(hidden_serials) - len(resolved) - unresolved_count
    relevant_count = int(np.count_nonzero(resolved["grade"] >= RELEVANT_GRADE))
    other_rounds = history.get_first_rounds(np.setdiff1d(resolved["serial"], draws["serial"]))
    is_relevant = resolved["grade"][find_indices(resolved["serial"], draws["serial"])] >= RELEVANT_GRADE
    samples = _list_samples(is_relevant, draws["round"], np.sort(other_rounds), unlabeled_count)

    # The fewest unlabeled relevant items that put recall below the target.
    missing_count = math.floor(min(relevant_count / target, 2**62) + 1) - relevant_count - unresolved_count
    if missing_count > unlabeled_count:
        p_value = 0.0
    elif missing_count <= 0 or not relevant_count:
        p_value = 1.0
    else:
        p_value = float(samples.compute_p_values(missing_count).min(initial=1.0))
    max_missed_count = unresolved_count + samples.find_max_missing_count(unlabeled_count, 1 - confidence)
    is_reached = p_value < 1 - confidence
    return RecallResult(
        is_reached,
        p_value,
        relevant_count / (relevant_count + max_missed_count) if max_missed_count else 1.0,
        relevant_count,
        len(draws),
        unresolved_count,
        ""
        if is_reached
        else _explain_result(session, relevant_count, len(resolved) - len(draws), unresolved_count),
    )


def _list_samples(
    is_relevant: BoolArray, draw_rounds: IndexArray, other_rounds: IndexArray, unlabeled_count: int
) -> _Samples:
    """Return the suffixes that can have the smallest p-value. `other_rounds` are of the other labels."""
    if not len(is_relevant):
        return _Samples(NO_ROWS, NO_ROWS, NO_ROWS, np.zeros(0))
    sample_sizes = np.arange(len(is_relevant), 0, -1)
    other_counts = len(other_rounds) - other_rounds.searchsorted(draw_rounds)
    population_sizes = unlabeled_count + other_counts + sample_sizes
    log_factorials = gammaln(np.arange(1, population_sizes.max() + 2))
    samples = _Samples(population_sizes, sample_sizes, np.cumsum(is_relevant[::-1])[::-1], log_factorials)
    # Extending a suffix by an irrelevant draw lowers its p-value, unless the population grows with it.
    return samples.select_suffixes(np.r_[True, is_relevant[:-1] | (np.diff(other_counts) < 0)])


def _count_overtaken_leases(session: Session, now: float) -> int:
    """Count the unanswered leased items that were asked before an item that is answered since."""
    events, count = session.history.events, 0
    for batch in session.questions.list_leases(now).values():
        later_serials = events["serial"][events["round"] >= batch.asked_round]
        if not np.isin(later_serials, batch.serials).all():
            exists = session.pool.items.find_serial_rows(batch.serials) >= 0
            count += int(np.count_nonzero(exists & ~session.history.has_labels(batch.serials)))
    return count


def _explain_result(session: Session, relevant_count: int, other_count: int, unresolved_count: int) -> str:
    if not session.settings.asks_top_items:
        return 'the test needs questions from the top of the ranking: use Method(goal="find")'
    notes = []
    if not relevant_count:
        notes.append("no relevant item is labeled")
    if unresolved_count:
        notes.append(
            f"{unresolved_count:,} skipped, weighted or leased item(s) count as missed until they are judged"
        )
    if other_count:
        notes.append(
            f"{other_count:,} label(s) are not part of the sample, since they were not the session's own "
            "unfiltered questions, answered in full since the pool last grew"
        )
    return "; ".join(notes)
