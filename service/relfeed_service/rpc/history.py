"""Pages of a session's labels and history, as messages."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed_service.domain.errors import make_field_error
from relfeed_service.domain.feedback import WITHDRAWN
from relfeed_service.domain.ids import Id
from relfeed_service.domain.session import Session
from relfeed_service.methods.arrays import IndexArray
from relfeed_service.rpc.requests import GRADES_BY_FIELD
from relfeed_service.rpc.responses import PAGE_BYTES, count_id_bytes, fill_id, fill_time

_MAX_PAGE_EVENTS = 20_000
_PAGE_TOKEN_PATTERN = re.compile(r"([0-9]{1,9})\.([0-9]{1,18})")


class Event(NamedTuple):
    id: Id
    grade: float
    weight: float
    time: float
    reviewer: str
    round_index: int


def read_page(session: Session, indices: IndexArray | None, page_token: str) -> tuple[list[Event], str]:
    """Return the events that fit one response, of those at `indices` or of all, and the next token.

    A token names the next event by its round and item, so it stays valid while the history changes.
    """
    if not (match := _PAGE_TOKEN_PATTERN.fullmatch(page_token or "0.0")):
        raise make_field_error("page_token must come from an earlier response")
    events = session.history.events
    start, round_stop = events["round"].searchsorted([int(match[1]), int(match[1]) + 1]).tolist()
    if page_token and len(matches := np.flatnonzero(events["serial"][start:round_stop] == int(match[2]))):
        start += int(matches[0])
    events = events[start:] if indices is None else events.take(indices[indices >= start])
    candidates, page, available_bytes = events[:_MAX_PAGE_EVENTS], list[Event](), PAGE_BYTES
    ids = session.pool.items.get_serial_ids(candidates["serial"])
    for item_id, (_, grade, weight, time, reviewer_index, round_index) in zip(
        ids, candidates.tolist(), strict=True
    ):
        reviewer = session.history.reviewers[reviewer_index]
        # An id can appear three times in a Feedback message: graded, weighted, and as a question.
        if (
            available_bytes := available_bytes - 3 * count_id_bytes(item_id) - len(reviewer.encode())
        ) < 0 and page:
            break
        page.append(Event(item_id, grade, weight, time, reviewer, round_index))
    if len(page) == len(events):
        return page, ""
    return page, f"{events['round'][len(page)]}.{events['serial'][len(page)]}"


def fill_event(event: Event, message: pb.FeedbackEvent) -> None:
    fill_id(event.id, message.id)
    if event.grade >= 0:
        message.grade = event.grade
    message.weight = event.weight
    message.reviewer = event.reviewer
    message.withdrawn = event.grade == WITHDRAWN
    fill_time(event.time, message.time)


def build_label_messages(events: Sequence[Event]) -> Iterator[pb.Feedback]:
    """Yield one message for each round."""
    for _, round_events in itertools.groupby(events, lambda event: event.round_index):
        yield _build_feedback(listed_events := list(round_events), len(listed_events))


def build_history_pages(session: Session) -> Iterator[list[pb.Feedback]]:
    """Yield the whole history, for an import to replay. Each draw goes with the first answer about it."""
    history, token = session.history, ""
    draws = session.questions.list_draws(session.pool.epoch, history)
    draw_indices = {
        item_id: index for index, item_id in enumerate(session.pool.items.get_serial_ids(draws["serial"]))
    }
    while True:
        events, token = read_page(session, None, token)
        messages = []
        for _, group in itertools.groupby(events, lambda event: event.round_index):
            round_events = list(group)
            # `graded` is parsed last, so the order survives if it takes all that follow the last non-grade.
            named_count = max((i + 1 for i, event in enumerate(round_events) if event.grade < 0), default=0)
            message = _build_feedback(round_events, named_count)
            fill_time(round_events[0].time, message.time)
            drawn_ids = sorted((draw_indices.pop(e.id), e.id) for e in round_events if e.id in draw_indices)
            _conversion.pack_ids([item_id for _, item_id in drawn_ids], message.questions)
            messages.append(message)
        yield messages
        if not token:
            return


def _build_feedback(events: Sequence[Event], named_count: int) -> pb.Feedback:
    """Of the first `named_count` events, those with grade 1 or 0 go in `relevant` or `irrelevant`."""
    message = pb.Feedback(reviewer=events[0].reviewer)
    for field, grade in GRADES_BY_FIELD.items():
        if ids := [event.id for event in events[:named_count] if event.grade == grade]:
            _conversion.pack_ids(ids, getattr(message, field))
    if graded := [event for i, event in enumerate(events) if 0 < event.grade < 1 or i >= named_count]:
        _conversion.pack_ids([event.id for event in graded], message.graded)
        message.grades.extend(event.grade for event in graded)
    if weighted := [event for event in events if event.weight < 1]:
        _conversion.pack_ids([event.id for event in weighted], message.weighted)
        message.weights.extend(event.weight for event in weighted)
    return message
