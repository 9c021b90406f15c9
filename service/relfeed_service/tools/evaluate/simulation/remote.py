"""relfeed's own methods, which run on the server through the SDK."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import relfeed
from relfeed_service.methods.arrays import IndexArray
from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.experiment import Experiment, Trial
from relfeed_service.tools.evaluate.simulation.feedback import Answers, Response, StepFunction
from relfeed_service.tools.evaluate.simulation.judge import Judge
from relfeed_service.tools.evaluate.simulation.screening import ScreeningStep, get_tfidf_vectors

_IDLE_TIMEOUT_SECONDS = 3600  # expires the sessions of a run that was killed
_PARAMETER_NAMES = [f.name for f in fields(relfeed.Method) if f.name not in ("preset", "selector", "ranker")]


def parse_method(text: str) -> relfeed.Method:
    """Parse `claprid`, `top+svm` or `claprid:alpha=1e-3:kernel=linear`. The server validates the values."""
    name, *assignments = text.split(":")
    arguments: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if key not in _PARAMETER_NAMES or not value:
            raise EvaluationError(
                f"method {text!r}: {assignment!r} is not NAME=VALUE with one of {', '.join(_PARAMETER_NAMES)}"
            )
        arguments[key] = value
        with suppress(ValueError):
            arguments[key] = float(value)
        with suppress(ValueError):
            arguments[key] = json.loads(value.lower())
    selector, separator, ranker = name.partition("+")
    if not selector or (separator and not ranker):
        raise EvaluationError(f"method {text!r}: expected a preset, or SELECTOR+RANKER")
    arguments |= {"selector": selector, "ranker": ranker} if separator else {"preset": name}
    return relfeed.Method(**arguments)


@contextmanager
def upload_collection(client: relfeed.Client, experiment: Experiment) -> Iterator[relfeed.Collection]:
    """Upload the database as a collection, which is deleted on exit."""
    collection = client.create_collection(f"evaluate-{uuid.uuid4()}", experiment.vectors, progress=False)
    try:
        yield collection
    finally:
        collection.delete()


@dataclass(frozen=True)
class RemoteMethod:
    client: relfeed.Client
    method: relfeed.Method
    collection: relfeed.Collection | None = None  # the uploaded database, which `open_search` needs

    @contextmanager
    def open_search(self, experiment: Experiment, trial: Trial) -> Iterator[StepFunction]:
        is_whole_database = len(trial.pool) == trial.item_count and trial.engine_scores is None
        ids = None if is_whole_database else trial.pool
        with self._open_session(experiment, trial, self.collection, ids) as session:

            def run_step(answers: Answers, _: Answers, question_count: int) -> Response:
                step = _submit_answers(session, answers, question_count, ranking_limit=len(trial.pool))
                needs_refined_query = "refined" in experiment.protocol.measures
                refined_query = np.asarray(session.refined_query()) if needs_refined_query else None
                return _convert_ranking(step.ranking, step.questions.ids, refined_query)

            yield run_step

    @contextmanager
    def open_review(self, experiment: Experiment, trial: Trial) -> Iterator[ScreeningStep]:
        protocol = experiment.protocol
        vectors = {"embedding": experiment.vectors} if experiment.vectors.size else {}
        if experiment.dataset.tfidf is not None and not (protocol.is_dense_only and vectors):
            vectors["tfidf"] = get_tfidf_vectors(experiment)
        with self._open_session(experiment, trial, vectors, None) as session:

            def run_step(answers: Answers, _: Answers) -> tuple[IndexArray, bool]:
                step = _submit_answers(session, answers, protocol.batch_size, ranking_limit=0)
                recall = session.check_recall(target=protocol.target_recall, confidence=protocol.confidence)
                return np.array(step.questions.ids, np.intp), recall.reached

            yield run_step

    def rerank_pool(self, experiment: Experiment, trial: Trial, judge: Judge, budget: int) -> Response:
        ranking = self.client.rerank(
            experiment.get_pool_vectors(trial),
            ids=trial.pool,
            judge=lambda ids: judge(np.array(ids)),
            budget=budget,
            batch_size=experiment.protocol.batch_size,
            **self._get_search_arguments(experiment, trial),
        )
        return _convert_ranking(ranking, [], None)

    @contextmanager
    def _open_session(
        self, experiment: Experiment, trial: Trial, items: Any, ids: IndexArray | None
    ) -> Iterator[relfeed.Session]:
        arguments = self._get_search_arguments(experiment, trial)
        session = self.client.create_session(items, ids, idle_timeout=_IDLE_TIMEOUT_SECONDS, **arguments)
        try:
            yield session
        finally:
            session.delete()

    def _get_search_arguments(self, experiment: Experiment, trial: Trial) -> dict[str, Any]:
        # With one seed for all trials, random questions would have the same positions in every pool.
        method = replace(self.method, seed=trial.index) if self.method.seed is None else self.method
        metric = experiment.dataset.metric
        return {"query": trial.query, "scores": trial.engine_scores, "metric": metric, "method": method}


def _submit_answers(
    session: relfeed.Session, answers: Answers, question_count: int, ranking_limit: int
) -> relfeed.Step:
    return session.step(
        answers.positive_rows,
        answers.negative_rows,
        answers.skipped_rows,
        ask=question_count,
        top=ranking_limit,
    )


def _convert_ranking(ranking: relfeed.Ranking, question_ids: list[Any], refined_query: Any) -> Response:
    return Response(
        np.array(question_ids, np.intp),
        np.array(ranking.ids, np.intp),
        None if ranking.probabilities is None else np.array(ranking.probabilities),
        ranking.relevant_left,
        refined_query,
    )
