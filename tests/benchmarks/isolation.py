"""Times rounds on one session while another of its tenant has four long calls, queued or cancelled."""

import argparse
import statistics
import sys
import time

import grpc
import numpy as np

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.benchmarks.targets import check_maximum, print_results
from tests.faults.deployment import start_temporary_server
from tests.session_helpers import make_clustered_vectors

_ROUND_COUNT = 20
_START_SECONDS = 0.2  # for the long calls to reach the server


def measure_mean_round(session):
    """Return the mean seconds of a round, and leave the session without labels."""
    question_ids, durations = session.select_informative(5).ids, []
    for _ in range(_ROUND_COUNT):
        start_time = time.perf_counter()
        question_ids = session.step(question_ids[:2], question_ids[2:]).questions.ids
        durations.append(time.perf_counter() - start_time)
    session.submit_feedback(withdrawn=list(session.feedback()))
    return statistics.mean(durations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "redis"], default="sqlite")
    parser.add_argument(
        "--methods", nargs="+", default=["auto", "claprid", "covted"], help="of the long calls"
    )
    args = parser.parse_args()
    vectors = make_clustered_vectors(1000, 384)
    large_vectors = np.random.default_rng(0).standard_normal((50_000, 32), np.float32)
    checks = []
    with (
        start_temporary_server(args.store) as server,
        relfeed.Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        session = client.create_session(vectors, query=0)
        select_questions = FeedbackServiceStub(channel).SelectInformative.future
        for method in args.methods:
            large_session = client.create_session(large_vectors, query=0, method=method)
            idle_seconds = measure_mean_round(session)
            # The counts differ, so that no call can reuse an earlier result.
            calls = [
                select_questions(
                    pb.SelectInformativeRequest(session_id=large_session.id, select={"count": count})
                )
                for count in range(997, 1001)
            ]
            time.sleep(_START_SECONDS)
            slowdown = measure_mean_round(session) / idle_seconds
            if sum(call.cancel() for call in calls):
                checks.append(
                    check_maximum(f"a round beside queued {method} calls, in idle rounds", slowdown, 5)
                )
                slowdown = measure_mean_round(session) / idle_seconds
                checks.append(
                    check_maximum(f"a round after cancelled {method} calls, in idle rounds", slowdown, 5)
                )
            else:
                print(f"the {method} calls ended before the rounds did, so they are not measured")
    return print_results(*checks)


if __name__ == "__main__":
    sys.exit(main())
