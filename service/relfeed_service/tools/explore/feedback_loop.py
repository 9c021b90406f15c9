"""The feedback loop of one search, on the public SDK: questions, answers, undo and matches."""

from collections.abc import Set
from dataclasses import dataclass

import relfeed
from relfeed import Id

type Labels = dict[Id, float | None]  # 1 is relevant, 0 irrelevant, None skipped

QUESTIONS_PER_ROUND = 6
MIN_LIKELY_PROBABILITY = 0.5


@dataclass(frozen=True)
class Matches:
    confirmed_ids: list[Id]
    ranking: relfeed.Ranking  # of the items that are neither confirmed nor rejected
    likely_count: int | None  # None if the method estimates no probabilities

    @property
    def probabilities(self) -> dict[Id, float]:
        return dict(zip(self.ranking.ids, self.ranking.probabilities or (), strict=False))


@dataclass(frozen=True)
class _UndoEntry:
    item_id: Id
    previous_label: Labels  # empty if the item had none
    question_ids: list[Id]
    round_number: int


class FeedbackLoop:
    """Each answer is submitted at once, so the matches follow it. Questions change once per round."""

    def __init__(self, session: relfeed.Session) -> None:
        self.session = session
        self.round_number = 1 + len(session.feedback()) // QUESTIONS_PER_ROUND
        self._question_ids: list[Id] = []
        self._undo_stack: list[_UndoEntry] = []

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    def replace_session(self, session: relfeed.Session) -> None:
        """Continue on `session`, which has the same labels and perhaps another method."""
        self.session, self._question_ids = session, []

    def get_questions(self, excluded_ids: Set[Id]) -> list[Id]:
        """Return the current round's questions, or start the next round if all are answered."""
        question_ids = [item_id for item_id in self._question_ids if item_id not in excluded_ids]
        if question_ids and self.session.feedback().keys() >= set(question_ids):
            question_ids = []
            self.round_number += 1
        if not question_ids or question_ids != self._question_ids:
            count, exclude = QUESTIONS_PER_ROUND - len(question_ids), [*excluded_ids, *question_ids]
            self._question_ids = question_ids + self.session.select_informative(count, exclude=exclude).ids
        return self._question_ids

    def get_matches(self, limit: int, excluded_ids: Set[Id]) -> Matches:
        """Return the confirmed items, and the best `limit` others."""
        labels, exclude = self.session.feedback(), list(excluded_ids)
        confirmed_ids = [
            item_id for item_id, grade in labels.items() if grade and item_id not in excluded_ids
        ]
        ranking = self.session.rank(limit, exclude=exclude)
        if not ranking.probabilities:
            return Matches(confirmed_ids, ranking, None)
        likely_count = self.session.rank(0, exclude=exclude, min_probability=MIN_LIKELY_PROBABILITY).total
        return Matches(confirmed_ids, ranking, likely_count)

    def set_label(self, item_id: Id, grade: float | None) -> None:
        self._apply_undoable_change(item_id, {item_id: grade})

    def clear_label(self, item_id: Id) -> None:
        self._apply_undoable_change(item_id, {})

    def undo_last_change(self) -> None:
        if self._undo_stack:
            entry = self._undo_stack[-1]
            self._submit_label(entry.item_id, entry.previous_label)
            self._undo_stack.pop()
            self._question_ids, self.round_number = entry.question_ids, entry.round_number

    def _apply_undoable_change(self, item_id: Id, label: Labels) -> None:
        labels = self.session.feedback()
        previous_label = {item_id: labels[item_id]} if item_id in labels else {}
        if label != previous_label:
            self._submit_label(item_id, label)
            self._undo_stack.append(
                _UndoEntry(item_id, previous_label, self._question_ids, self.round_number)
            )

    def _submit_label(self, item_id: Id, label: Labels) -> None:
        self.session.submit_feedback(graded=label, withdrawn=[] if label else [item_id])
