"""Resolves method names, and runs every trial with every method."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import relfeed
from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.experiment import Experiment, Trial
from relfeed_service.tools.evaluate.measures import Measurements, measure_review, measure_rounds
from relfeed_service.tools.evaluate.protocols import Task
from relfeed_service.tools.evaluate.simulation import judge, peers, screening
from relfeed_service.tools.evaluate.simulation.feedback import simulate_feedback
from relfeed_service.tools.evaluate.simulation.remote import RemoteMethod, parse_method, upload_collection

type Peer = peers.FeedbackPeer | judge.JudgePeer | screening.ScreeningPeer

PEERS: dict[Task, Mapping[str, Peer]] = {
    "feedback": peers.FEEDBACK_PEERS,
    "judge": judge.JUDGE_PEERS,
    "screening": screening.SCREENING_PEERS,
}
# Every comparison includes its task's baselines. None stands for relfeed's ranker with random questions.
BASELINES: dict[Task, Mapping[str, Peer | None]] = {
    "feedback": {"no_feedback": peers.NO_FEEDBACK, "random_questions": None},
    "judge": {"no_feedback": judge.NO_JUDGE, "rerank_top": judge.RERANK_TOP},
    "screening": {"random_order": screening.RANDOM_ORDER},
}


def resolve_methods(experiment: Experiment, names: Sequence[str]) -> dict[str, Peer | relfeed.Method]:
    """Return the baselines, then the methods in `names`, then the applicable peers if they are included."""
    task = experiment.protocol.task
    methods: dict[str, Peer | relfeed.Method] = {}
    for name in names:
        if name in PEERS[task]:
            if requirement := _find_unmet_requirement(experiment, name):
                raise EvaluationError(
                    f"the peer {name} needs {requirement}, which {experiment.dataset.name} lacks"
                )
            methods[name] = PEERS[task][name]
        elif name not in BASELINES[task]:
            if any(name in table for table in (*PEERS.values(), *BASELINES.values())):
                raise EvaluationError(
                    f"{name} does not apply to this protocol, whose peers are {', '.join(PEERS[task])}"
                )
            methods[name] = parse_method(name)
    if experiment.protocol.include_peers:
        methods |= {
            name: peer for name, peer in PEERS[task].items() if not _find_unmet_requirement(experiment, name)
        }
    first_method = next((m for m in methods.values() if isinstance(m, relfeed.Method)), relfeed.Method())
    random_questions = replace(first_method, selector="random")
    return {name: peer or random_questions for name, peer in BASELINES[task].items()} | methods


def _find_unmet_requirement(experiment: Experiment, peer_name: str) -> str | None:
    peer = PEERS[experiment.protocol.task][peer_name]
    if isinstance(peer, peers.FeedbackPeer) and peer.is_fused and experiment.trials[0].engine_scores is None:
        return "engine scores"
    if peer_name == "asreview_tfidf":
        return "text or term counts" if experiment.dataset.tfidf is None else None
    return None if experiment.vectors.size else "embeddings"


def compare_methods(
    client: relfeed.Client,
    experiment: Experiment,
    methods: Mapping[str, Peer | relfeed.Method],
    concurrency: int,
) -> dict[str, Measurements]:
    """Upload the database if the task uses a collection, and run every trial with every method."""
    is_feedback = experiment.protocol.task == "feedback"
    with upload_collection(client, experiment) if is_feedback else nullcontext() as collection:
        runnable_methods = {
            name: RemoteMethod(client, method, collection) if isinstance(method, relfeed.Method) else method
            for name, method in methods.items()
        }
        return run_trials(experiment, runnable_methods, concurrency)


def run_trials(
    experiment: Experiment, methods: Mapping[str, Peer | RemoteMethod], concurrency: int
) -> dict[str, Measurements]:
    """Return each method's measurements, with the trial as a new first axis.

    Trials share no state, so `concurrency` changes no result.
    """
    jobs = list(product(experiment.trials, methods.values()))
    with threadpool_limits(1):
        executor = ThreadPoolExecutor(concurrency)
        try:
            pending = executor.map(lambda job: _run_trial(experiment, *job), jobs)
            # disable=None shows the progress bar on a terminal only.
            results = list(tqdm(pending, "Searching", len(jobs), leave=False, unit="search", disable=None))
        finally:
            executor.shutdown(cancel_futures=True)
    return {
        name: {
            key: np.array([result[key] for result in results[index :: len(methods)]])
            for key in results[index]
        }
        for index, name in enumerate(methods)
    }


def _run_trial(experiment: Experiment, trial: Trial, method: Peer | RemoteMethod) -> Measurements:
    match experiment.protocol.task, method:
        case "feedback", peers.FeedbackPeer() | RemoteMethod():
            return measure_rounds(experiment, trial, simulate_feedback(method.open_search, experiment, trial))
        case "judge", judge.JudgePeer() | RemoteMethod():
            return measure_rounds(
                experiment, trial, judge.simulate_judging(method.rerank_pool, experiment, trial)
            )
        case "screening", screening.ScreeningPeer() | RemoteMethod():
            return measure_review(
                experiment, trial, screening.simulate_review(method.open_review, experiment, trial)
            )
    raise TypeError(f"{type(method).__name__} does not support the {experiment.protocol.task} task")
