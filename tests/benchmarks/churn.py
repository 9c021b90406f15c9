"""Opens, uses and abandons sessions without pause: a worker's memory must level off at its cache budget."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

import relfeed
from tests.benchmarks.targets import check_maximum, check_minimum, print_results
from tests.faults.deployment import get_worker_rss_mib, start_temporary_server

_METHODS = ["auto", "claprid", "auto", "covted", "auto", "svm_active", "auto", "bmpm"]
_USER_COUNT = 4


def run_search(client, vectors, method, rng):
    item_count, column_count = rng.integers(200, len(vectors)), rng.choice([64, 384])
    ids = [f"item-{row}" for row in range(item_count)] if rng.random() < 0.5 else None
    pool = vectors[:item_count, :column_count]
    session = client.create_session(pool, ids, query=pool[0], method=method, idle_timeout=30)
    question_ids = session.select_informative(5).ids
    for _ in range(3):
        question_ids = session.step(question_ids[:2], question_ids[2:]).questions.ids
    return session


def run_searches(client, vectors, seed, end_time):
    """Return the session count. A third are deleted; the rest expire in the store, unknown to the worker."""
    rng, session_count = np.random.default_rng(seed), 0
    while time.monotonic() < end_time:
        session = run_search(client, vectors, str(rng.choice(_METHODS)), rng)
        session_count += 1
        if session_count % 3 == 0:
            session.delete()
    return session_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "redis"], default="sqlite")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--budget", type=int, default=1024, help="in MiB; by default the server's own")
    args = parser.parse_args()

    rng, samples = np.random.default_rng(0), []
    vectors = rng.standard_normal((2000, 384), np.float32)
    with (
        start_temporary_server(args.store, "--cache-size", f"{args.budget}MiB") as server,
        relfeed.Client(server.address) as client,
        ThreadPoolExecutor(_USER_COUNT) as executor,
    ):
        for method in set(_METHODS):  # so that the libraries are loaded
            run_search(client, vectors[:201], method, rng).delete()
        idle_mib, end_time = get_worker_rss_mib(server), time.monotonic() + args.seconds
        users = [
            executor.submit(run_searches, client, vectors, seed, end_time) for seed in range(_USER_COUNT)
        ]
        while wait(users, 0.25).not_done:
            samples.append(get_worker_rss_mib(server) - idle_mib)
        session_count = sum(user.result() for user in users)

    print(f"{session_count:,} sessions; peak MiB above the idle {idle_mib:.0f}, in each tenth of the run:")
    print(*(f"{tenth.max():.0f}" for tenth in np.array_split(samples, 10)), "\n")
    *_, third, last = (np.median(quarter) for quarter in np.array_split(samples, 4))
    return print_results(
        check_minimum("memory in the last quarter, in budgets", last / args.budget, 0.75),
        check_maximum("memory in the last quarter, in budgets", last / args.budget, 1.25),
        check_maximum("peak memory, with the calls in flight, in budgets", max(samples) / args.budget, 1.25),
        check_maximum("memory in the last quarter, over the third", last / third, 1.03),
    )


if __name__ == "__main__":
    sys.exit(main())
