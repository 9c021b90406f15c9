"""Questions that await answers: reviewers' leases, and the draws of the recall test.

An answer is a draw if the session itself asked the question, with `goal="find"` and no filter, and every
earlier question of that batch is answered too. A caller who answers selectively therefore produces no draws.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relfeed_service.domain.feedback import FeedbackHistory
from relfeed_service.domain.items import NO_ROWS, ItemList
from relfeed_service.methods.arrays import IndexArray

DRAW_DTYPE = np.dtype([("serial", "<i8"), ("epoch", "<i8"), ("round", "<i8")])
"""Part of the stored format. `epoch` is that of the pool when the question was asked."""
type DrawArray = NDArray[Any]
NO_DRAWS: DrawArray = np.zeros(0, DRAW_DTYPE)


@dataclass(frozen=True, eq=False)
class QuestionBatch:
    serials: IndexArray  # in the order of asking
    epoch: int | None  # of the pool; None if the answers don't count as draws
    asked_round: int
    expires_at: float = 0.0  # of the lease; a batch without a reviewer has none


CLOSED_BATCH = QuestionBatch(NO_ROWS, None, 0)


@dataclass(frozen=True, eq=False)
class OpenQuestions:
    """It also represents a change, in which CLOSED_BATCH deletes a reviewer's batch."""

    batches: Mapping[str, QuestionBatch] = field(default_factory=dict)  # by reviewer, or "" for none
    draws: DrawArray = field(default_factory=NO_DRAWS.view)

    def apply_change(self, change: OpenQuestions) -> OpenQuestions:
        batches = {
            name: batch for name, batch in {**self.batches, **change.batches}.items() if len(batch.serials)
        }
        return OpenQuestions(
            batches, np.frombuffer(self.draws.tobytes() + change.draws.tobytes(), DRAW_DTYPE)
        )

    def list_leases(self, now: float) -> dict[str, QuestionBatch]:
        return {reviewer: batch for reviewer, batch in self.batches.items() if batch.expires_at > now}

    def plan_lease(self, reviewer: str, batch: QuestionBatch, now: float) -> OpenQuestions:
        """Return the change that gives `reviewer` this batch, and deletes the expired leases."""
        expired = {name: CLOSED_BATCH for name, old in self.batches.items() if name and old.expires_at <= now}
        return OpenQuestions(expired | {reviewer: batch})

    def plan_draws(
        self, unleased_batch: QuestionBatch | None, history: FeedbackHistory, items: ItemList
    ) -> OpenQuestions:
        """Return the change that turns the answered prefix of each batch into draws.

        `history` includes the latest answers, and `unleased_batch` replaces the batch without a reviewer.
        """
        changed_batches = {} if unleased_batch is None else {"": unleased_batch}
        draws = list[tuple[int, int, int]]()
        for reviewer, batch in {**self.batches, **changed_batches}.items():
            is_open = ~history.has_labels(batch.serials) & (items.find_serial_rows(batch.serials) >= 0)
            if closed_count := int(is_open.argmax()) if is_open.any() else len(is_open):
                changed_batches[reviewer] = replace(batch, serials=batch.serials[closed_count:])
                if batch.epoch is not None:
                    closed_serials = batch.serials[:closed_count].tolist()
                    draws += [(serial, batch.epoch, history.round_count - 1) for serial in closed_serials]
        return OpenQuestions(changed_batches, np.array(draws, DRAW_DTYPE))

    def list_draws(self, epoch: int, history: FeedbackHistory) -> DrawArray:
        """Return the first draw, in this epoch, of each item that has a label, in the order of drawing."""
        draws = self.draws[(self.draws["epoch"] == epoch) & history.has_labels(self.draws["serial"])]
        return np.asarray(draws[np.sort(np.unique(draws["serial"], return_index=True)[1])])
