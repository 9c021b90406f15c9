"""A simulated reviewer who labels until every relevant item is seen and the stopping test passes."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.stats import hypergeom

from relfeed_service.methods.arrays import BoolArray, FloatArray, IndexArray
from relfeed_service.tools.evaluate.experiment import Experiment, Trial
from relfeed_service.tools.evaluate.similarity import argsort_descending, exclude_rows
from relfeed_service.tools.evaluate.simulation.feedback import Answers
from relfeed_service.tools.evaluate.simulation.peers import fit_balanced_svm, fit_embedding_svm

type ScreeningStep = Callable[[Answers, Answers], tuple[IndexArray, bool]]
"""Takes the last batch's answers and all answers; returns the next batch, and whether the test passes."""
type ReviewOpener = Callable[[Experiment, Trial], AbstractContextManager[ScreeningStep]]
type Scorer = Callable[[Answers], FloatArray]


@dataclass(frozen=True, eq=False)
class Review:
    screened_rows: IndexArray  # in order, starting with the examples
    stop_count: int  # how many were screened when the test first passed; all items if it never did


def simulate_review(open_review: ReviewOpener, experiment: Experiment, trial: Trial) -> Review:
    screened_rows = batch = trial.example_rows
    stop_count = None
    with open_review(experiment, trial) as run_step:
        while len(batch):
            new_answers, answers = (Answers.from_questions(trial, rows) for rows in (batch, screened_rows))
            batch, is_reached = run_step(new_answers, answers)
            if is_reached and stop_count is None:
                stop_count = len(screened_rows)
            if stop_count is not None and np.isin(trial.qrels.rows, screened_rows).all():
                break
            screened_rows = np.concatenate([screened_rows, batch])
    return Review(screened_rows, stop_count or trial.item_count)


def compute_recall_p_value(
    is_positive: BoolArray, found_count: int, unlabeled_count: int, skipped_count: int, target: float
) -> float:
    """Return the p-value of "recall is below `target`" (Callaghan and Mueller-Hansen 2020).

    `is_positive` has the labels of the method's own questions, in order. Each suffix of it is a sample
    from the items that were unlabeled at its start. As in CheckRecall, a skipped item counts as missed.
    """
    missed_count = math.floor(found_count / target + 1) - found_count - skipped_count
    if not 0 < missed_count <= unlabeled_count:
        return float(missed_count <= 0)
    # A suffix that follows a negative has a larger p-value than the one that includes it.
    starts = np.flatnonzero(np.concatenate([[True], is_positive[:-1]]))[: len(is_positive)]
    sample_sizes, hit_counts = len(is_positive) - starts, np.cumsum(is_positive[::-1])[::-1][starts]
    p_values = hypergeom.cdf(
        hit_counts, unlabeled_count + sample_sizes, hit_counts + missed_count, sample_sizes
    )
    return float(p_values.min(initial=1))


@dataclass(frozen=True)
class ScreeningPeer:
    """A peer that asks about its top items, and stops by the same test as CheckRecall."""

    create_scorer: Callable[[Experiment, Trial], Scorer]

    @contextmanager
    def open_review(self, experiment: Experiment, trial: Trial) -> Iterator[ScreeningStep]:
        protocol, compute_scores = experiment.protocol, self.create_scorer(experiment, trial)

        def run_step(_: Answers, answers: Answers) -> tuple[IndexArray, bool]:
            candidates = exclude_rows(argsort_descending(compute_scores(answers)), answers.asked_rows)
            p_value = compute_recall_p_value(
                answers.is_positive[len(trial.example_rows) :],
                len(answers.positive_rows),
                len(candidates),
                len(answers.skipped_rows),
                protocol.target_recall,
            )
            return candidates[: protocol.batch_size], p_value < 1 - protocol.confidence

        yield run_step


def get_tfidf_vectors(experiment: Experiment) -> sparse.csr_array:
    assert experiment.dataset.tfidf is not None
    return experiment.dataset.tfidf[experiment.dataset_rows]


def _create_random_scorer(experiment: Experiment, trial: Trial) -> Scorer:
    scores = np.random.default_rng([experiment.protocol.seed, 3, trial.index]).random(trial.item_count)
    return lambda _: scores


def _create_tfidf_scorer(experiment: Experiment, _: Trial) -> Scorer:
    """Return ASReview's default configuration (ELAS u4)."""
    tfidf = get_tfidf_vectors(experiment)
    return lambda answers: (
        tfidf
        @ fit_balanced_svm(tfidf[answers.judged_rows], answers.is_positive, penalty=0.11, class_ratio=9.8)
    )


def _create_embedding_scorer(experiment: Experiment, _: Trial) -> Scorer:
    vectors = experiment.vectors
    return lambda answers: vectors @ fit_embedding_svm(vectors[answers.judged_rows], answers.is_positive)


RANDOM_ORDER = ScreeningPeer(_create_random_scorer)
SCREENING_PEERS = {
    "asreview_tfidf": ScreeningPeer(_create_tfidf_scorer),
    "asreview_svm": ScreeningPeer(_create_embedding_scorer),
}
