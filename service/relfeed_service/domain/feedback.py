"""Answers, their history, and the labels that follow from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relfeed_service.domain.errors import ErrorReason, ServiceError, format_ids, make_field_error
from relfeed_service.domain.ids import Id
from relfeed_service.domain.items import find_indices
from relfeed_service.domain.limits import check_limit
from relfeed_service.methods.arrays import BoolArray, IndexArray

SKIPPED, WITHDRAWN = -1.0, -2.0
"""Stored in place of a grade."""
RELEVANT_GRADE = 0.5
"""The lowest grade of a relevant item."""
UNKNOWN_TIME = math.nan
_MAX_REVIEWER_BYTES = 256

EVENT_DTYPE = np.dtype(
    [
        ("serial", "<i8"),
        ("grade", "<f8"),
        ("weight", "<f8"),
        ("time", "<f8"),
        ("reviewer", "<i4"),
        ("round", "<i4"),
    ]
)
"""Part of the stored format. `time` is NaN if unknown, and `reviewer` is an index into a list of names."""
type EventArray = NDArray[Any]
NO_EVENTS: EventArray = np.zeros(0, EVENT_DTYPE)


class Answer(NamedTuple):
    grade: float  # from 0 to 1, SKIPPED or WITHDRAWN
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class FeedbackRound:
    """Answers that were given together."""

    answers: Mapping[Id, Answer]
    reviewer: str = ""
    time: float | None = None  # from an export
    question_ids: Sequence[Id] = ()  # from an export: the draws of the recall test


def collect_answers(
    grades: Sequence[tuple[Id, float]], weights: Mapping[Id, float], default_weight: float
) -> dict[Id, Answer]:
    """Validate answers. An id may be repeated only with the same grade."""
    grades_by_id = dict(grades)
    if conflicting_ids := list(dict.fromkeys(i for i, grade in grades if grades_by_id[i] != grade)):
        raise ServiceError(
            ErrorReason.REPEATED_ID,
            f"the ids {format_ids(conflicting_ids)} have two different answers: give one",
        )
    if not 0 < default_weight <= 1:
        raise make_field_error(f"weight must be above 0 and at most 1, not {default_weight}")
    if invalid_ids := [item_id for item_id, weight in weights.items() if not 0 < weight <= 1]:
        raise make_field_error(
            f"a weight must be above 0 and at most 1, unlike those of {format_ids(invalid_ids)}"
        )
    if unanswered_ids := [item_id for item_id in weights if item_id not in grades_by_id]:
        raise make_field_error(f"weight: the ids {format_ids(unanswered_ids)} have a weight but no grade")
    return {
        item_id: Answer(grade, weights.get(item_id, default_weight) if grade >= 0 else 1.0)
        for item_id, grade in grades_by_id.items()
    }


def check_reviewer(reviewer: str) -> None:
    check_limit(len(reviewer.encode()), "bytes in reviewer", _MAX_REVIEWER_BYTES)


@dataclass(frozen=True, eq=False)
class FeedbackHistory:
    """Events, oldest first. It also represents the events that one write appends."""

    events: EventArray = field(default_factory=NO_EVENTS.view)
    reviewers: tuple[str, ...] = ()
    round_count: int = 0  # including rounds whose items were removed

    @cached_property
    def _label_indices(self) -> IndexArray:
        last_indices = _find_last_indices(self.events["serial"])
        return np.compress(self.events["grade"][last_indices] != WITHDRAWN, last_indices)

    @cached_property
    def labels(self) -> EventArray:
        """The current answer for each judged or skipped item, by ascending serial number."""
        return self.events.take(self._label_indices)

    def list_label_indices(self) -> IndexArray:
        """Return the indices of the events that are current labels, ascending."""
        return np.sort(self._label_indices)

    def list_relevant_serials(self) -> IndexArray:
        labels = self.events.take(self.list_label_indices())
        return np.compress(labels["grade"] >= RELEVANT_GRADE, labels["serial"])

    def has_labels(self, serials: IndexArray) -> BoolArray:
        return find_indices(self.labels["serial"], serials) >= 0

    def append_events(self, later: FeedbackHistory) -> FeedbackHistory:
        """Append `later`, whose `reviewers` are the names that this history lacks."""
        # NumPy concatenates structured arrays field by field, which is several times slower than bytes.
        events = np.frombuffer(self.events.tobytes() + later.events.tobytes(), EVENT_DTYPE)
        return FeedbackHistory(events, self.reviewers + later.reviewers, later.round_count)

    def keep_events(self, is_kept: BoolArray) -> FeedbackHistory:
        return (
            self if is_kept.all() else FeedbackHistory(self.events[is_kept], self.reviewers, self.round_count)
        )

    def plan_events(
        self, rounds: Sequence[FeedbackRound], serials: Mapping[Id, int], now: float
    ) -> FeedbackHistory:
        """Return the events to append for `rounds`, without answers that a reviewer only repeats."""
        reviewer_indices = {name: index for index, name in enumerate(self.reviewers)}
        is_affected = (
            find_indices(np.sort(np.fromiter(serials.values(), np.intp)), self.events["serial"]) >= 0
        )
        current_answers, own_answers = dict[int, Answer](), dict[tuple[int, int], Answer]()
        for serial, grade, weight, _, reviewer, _ in self.events[is_affected].tolist():
            current_answers[serial] = own_answers[serial, reviewer] = Answer(grade, weight)

        events = []
        for round_index, feedback in enumerate(rounds, self.round_count):
            reviewer = reviewer_indices.get(feedback.reviewer, len(reviewer_indices))
            time = now if feedback.time is None else feedback.time
            for item_id, answer in feedback.answers.items():
                serial = serials[item_id]
                if answer == current_answers.get(serial, Answer(WITHDRAWN)) and (
                    answer.grade == WITHDRAWN or answer == own_answers.get((serial, reviewer))
                ):
                    continue
                current_answers[serial] = own_answers[serial, reviewer] = answer
                reviewer_indices[feedback.reviewer] = reviewer
                events.append((serial, *answer, time, reviewer, round_index))
        new_reviewers = tuple(reviewer_indices)[len(self.reviewers) :]
        return FeedbackHistory(np.array(events, EVENT_DTYPE), new_reviewers, self.round_count + len(rounds))

    def list_disagreement_indices(self) -> IndexArray:
        """Return the event of each reviewer's latest grade, for items where those include both classes."""
        indices_by_serial = dict[int, dict[int, int]]()
        for index, (serial, grade, _, _, reviewer, _) in enumerate(self.events.tolist()):
            if grade == WITHDRAWN:
                indices_by_serial.pop(serial, None)
            elif grade == SKIPPED:
                indices_by_serial.get(serial, {}).pop(reviewer, None)
            else:
                indices_by_serial.setdefault(serial, {})[reviewer] = index
        is_relevant = (self.events["grade"] >= RELEVANT_GRADE).tolist()
        groups = [group.values() for group in indices_by_serial.values()]
        disputed = [index for group in groups if len({is_relevant[i] for i in group}) > 1 for index in group]
        return np.array(sorted(disputed), np.intp)

    def get_first_rounds(self, serials: IndexArray) -> IndexArray:
        """Return the round of the first event of each item, all of which have events."""
        distinct_serials, first_indices = np.unique(self.events["serial"], return_index=True)
        return np.asarray(self.events["round"][first_indices[distinct_serials.searchsorted(serials)]])


def _find_last_indices(values: IndexArray) -> IndexArray:
    """Return the index of the last occurrence of each value, by ascending value."""
    order = values.argsort(kind="stable")
    is_last, sorted_values = np.ones(len(values), bool), values[order]
    is_last[:-1] = sorted_values[:-1] != sorted_values[1:]
    return order[is_last]
