"""Runs writers while injecting faults and dropping replies, and then checks the store against the model."""

import itertools
import random
from dataclasses import dataclass

import relfeed
from tests.faults.model import ObservedState, find_collection_violations, find_session_violations
from tests.faults.scenarios import SCENARIOS
from tests.faults.writers import Writers
from tests.servers import wait_until


@dataclass
class TrialResult:
    fault_count: int
    dropped_reply_count: int
    acknowledged_count: int
    failed_call_count: int
    violations: list


def run_trial(directory, scenario_name, seed, writes_between_faults, fault_count=None, flags=()):
    """Inject the scenario's faults in turn, by default each once, with writes between them."""
    with SCENARIOS[scenario_name](directory, random.Random(seed), *flags) as scenario:
        scenario.start_servers()
        faults = scenario.list_faults()
        faults = list(itertools.islice(itertools.cycle(faults), fault_count or len(faults)))
        with Writers(scenario.addresses, seed) as writers:
            writers.start_threads()
            for run_step in [*faults, writers.stop_threads]:
                scenario.set_reply_loss(True)
                target = writers.get_acknowledged_count() + writes_between_faults
                wait_until(lambda target=target: writers.get_acknowledged_count() >= target, 300)
                run_step()
        scenario.restart_everything()
        with relfeed.Client(scenario.replicas[-1].address, patience=60) as client:
            violations = list(_find_violations(client, writers, directory / "export"))
    dropped_reply_count = sum(proxy.dropped_count for proxy in scenario.lossy_proxies)
    return TrialResult(
        len(faults),
        dropped_reply_count,
        writers.get_acknowledged_count(),
        writers.failed_call_count,
        violations,
    )


def _find_violations(client, writers, export_path):
    listed_ids = {session.id for session in client.list_sessions()}
    for unexpected_id in listed_ids - {history.session_id for history in writers.session_histories}:
        yield "invented", f"the session {unexpected_id} was deleted, or never created"
    for history in writers.session_histories:
        if history.session_id in listed_ids:
            observed = ObservedState.from_session(client.session(history.session_id), export_path)
            yield from find_session_violations(history, observed)
        else:
            yield "lost", f"the session {history.session_id} is not listed"
    history = writers.collection_history
    yield from find_collection_violations(history, ObservedState.from_collection(client, history.name))
