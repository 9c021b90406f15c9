"""A simulated user who answers a method's questions, round by round."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import numpy as np

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray
from relfeed_service.tools.evaluate.experiment import Experiment, Trial


@dataclass(frozen=True, eq=False)
class Answers:
    judged_rows: IndexArray  # in the order of the questions
    is_positive: BoolArray  # the user's label for each judged row, which may be wrong
    skipped_rows: IndexArray

    @classmethod
    def from_questions(cls, trial: Trial, question_rows: IndexArray) -> Self:
        is_skipped = np.isin(question_rows, trial.skipped_rows)
        judged_rows = question_rows[~is_skipped]
        is_positive = trial.is_relevant[judged_rows] ^ np.isin(judged_rows, trial.mislabeled_rows)
        return cls(judged_rows, is_positive, question_rows[is_skipped])

    @property
    def positive_rows(self) -> IndexArray:
        return self.judged_rows[self.is_positive]

    @property
    def negative_rows(self) -> IndexArray:
        return self.judged_rows[~self.is_positive]

    @property
    def asked_rows(self) -> IndexArray:
        return np.concatenate([self.judged_rows, self.skipped_rows])


@dataclass(frozen=True, eq=False)
class Response:
    question_rows: IndexArray
    ranking: IndexArray  # the pool's unjudged rows, best first
    probabilities: FloatArray | None = None
    relevant_left: float | None = None
    refined_query: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class Round:
    answers: Answers  # cumulative
    response: Response

    @property
    def result_rows(self) -> IndexArray:
        """The user's result list: the confirmed items, then the ranking. Rejected items are omitted."""
        return np.concatenate([self.answers.positive_rows, self.response.ranking])


type StepFunction = Callable[[Answers, Answers, int], Response]
"""Takes the last round's answers, all answers so far, and the number of questions to return."""
type SearchOpener = Callable[[Experiment, Trial], AbstractContextManager[StepFunction]]


def simulate_feedback(open_search: SearchOpener, experiment: Experiment, trial: Trial) -> Iterator[Round]:
    """Yield the state before the first question, and after each round."""
    protocol = experiment.protocol
    asked_rows = question_rows = trial.example_rows
    with open_search(experiment, trial) as run_step:
        for round_index in range(protocol.round_count + 1):
            answers = Answers.from_questions(trial, asked_rows)
            question_count = protocol.batch_size if round_index < protocol.round_count else 0
            response = run_step(Answers.from_questions(trial, question_rows), answers, question_count)
            yield Round(answers, response)
            question_rows = response.question_rows
            asked_rows = np.concatenate([asked_rows, question_rows])
