"""Reranks with a judge: rounds of the stateless Rerank RPC, each followed by one call to the judge."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from relfeed._conversion import Id, unpack_ids
from relfeed._interchange import import_foreign_array
from relfeed._operations import FunctionCall, Operation
from relfeed._requests import pack_feedback
from relfeed._transport import RetryingChannel, RpcCall
from relfeed._validation import (
    Grades,
    Weight,
    is_keyed_by_ids,
    parse_count,
    parse_grades,
    parse_number,
    parse_weight,
)
from relfeed.errors import InvalidArgument, JudgeError
from relfeed.types import Ranking
from relfeed.v1 import relfeed_pb2 as pb

type Judge = Callable[[list[Any]], Any]
"""Takes ids, and returns a grade from 0 to 1, or None, for each: in their order, or as a mapping."""

DEFAULT_JUDGE_WEIGHT = 0.9
DEFAULT_BATCH_SIZE = 5

_DEFAULT_GOAL = "find"  # only the top of a reranking matters
_NO_GRADE = object()


class JudgeLoop:
    def __init__(
        self,
        judge: Judge,
        budget: int | None,
        batch_size: int,
        grades: Grades | None,
        feedback: Grades | None,
        weight: Weight | None,
    ) -> None:
        if not callable(judge):
            raise InvalidArgument(f"judge must be a function of a list of ids, not {type(judge).__name__}")
        if budget is None:
            raise InvalidArgument("judge requires budget, the maximum number of ids to grade")
        self._judge, self._budget = judge, parse_count(budget, "budget")
        self._batch_size = parse_count(batch_size, "batch_size")
        if not self._batch_size:
            raise InvalidArgument("batch_size must be at least 1")
        self._grades = {} if grades is None else parse_grades(grades, "grades")
        self._feedback = {} if feedback is None else parse_grades(feedback, "feedback")
        self._weight = {} if weight is None else parse_weight(weight)
        # The server sees a weight only once it has a grade, which would be after the judge is paid.
        for value in self._weight.values() if isinstance(self._weight, dict) else [self._weight]:
            if not 0 < value <= 1:
                raise InvalidArgument(f"weight must be above 0 and at most 1, not {value}")

    def run_rounds(self, channel: RetryingChannel, request: pb.RerankRequest) -> Operation[Ranking]:
        """Return the final ranking. Any exception, an interrupt included, gets the attribute `grades`."""
        try:
            limit, request.rank.limit = request.rank.limit, 0
            parameters = request.settings.method.parameters
            parameters.goal = parameters.goal or _DEFAULT_GOAL
            while (remaining_count := self._budget - len(self._grades)) > 0:
                request.select.count = min(self._batch_size, remaining_count)
                response = yield self._create_rerank_call(channel, request)
                if not (ids := unpack_ids(response.questions.ids)):
                    break
                yield from self._grade_items(ids)
            request.ClearField("select")
            request.rank.limit = limit
            response = yield self._create_rerank_call(channel, request)
        except BaseException as error:
            vars(error)["grades"] = self._grades
            if self._grades:
                error.add_note(f"To keep the judge's {len(self._grades)} grades, pass grades=error.grades")
            raise
        return replace(Ranking.from_message(response.ranking), grades=self._grades)

    def _create_rerank_call(self, channel: RetryingChannel, request: pb.RerankRequest) -> RpcCall:
        labels, weight = self._grades | self._feedback, self._weight
        if isinstance(weight, dict):
            defaults = dict.fromkeys(self._grades, DEFAULT_JUDGE_WEIGHT) | dict.fromkeys(self._feedback, 1.0)
            weight = {
                key: weight.get(key, defaults[key]) for key, grade in labels.items() if grade is not None
            }
        request.ClearField("feedback")
        pack_feedback(request.feedback, {}, labels, "feedback", weight)
        return RpcCall(channel, "Rerank", request)

    def _grade_items(self, ids: list[Id]) -> Operation[None]:
        """Record the judge's valid grades for `ids`, and then raise JudgeError if any is invalid."""
        try:
            result = yield FunctionCall(self._judge, (list(ids),))
            values = _list_grades(result, ids)
        except Exception as error:
            raise JudgeError(f"the judge failed: {type(error).__name__}: {error}", "JUDGE_FAILED") from error
        problems = []
        for item_id, value in zip(ids, values, strict=True):
            try:
                self._grades[item_id] = _parse_grade(value, f"the judge's grade for {item_id!r}")
            except InvalidArgument as error:
                problems.append(str(error))
        if problems:
            raise JudgeError(problems[0], "INVALID_GRADE")


def _list_grades(result: Any, ids: list[Id]) -> list[Any]:
    """Return the judge's value for each id."""
    if is_keyed_by_ids(result, ids):
        return [result.get(item_id, _NO_GRADE) for item_id in ids]
    result = import_foreign_array(result, "its result")
    if getattr(result, "shape", None) == (len(ids), 1) and hasattr(result, "reshape"):
        result = result.reshape(-1)
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | set):
        raise TypeError(f"it must return one grade for each id, not {type(result).__name__} {result!r:.80}")
    if len(values := list(result)) != len(ids):
        raise ValueError(f"it returned {len(values)} grades for {len(ids)} ids")
    return values


def _parse_grade(value: Any, description: str) -> float | None:
    if value is _NO_GRADE:
        raise InvalidArgument(f"{description} is missing: return None to skip an item")
    if value is None:
        return None
    if not 0 <= (grade := parse_number(value, description)) <= 1:
        raise InvalidArgument(
            f"{description} must be from 0 to 1, not {grade}: divide a rating by its maximum, "
            "or apply a sigmoid to a logit"
        )
    return grade
