"""Offers one worker five times its capacity: it must keep serving, shed the rest, and recover at once."""

import argparse
import math
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.runner import run_load_test
from relfeed_service.tools.loadtest.workloads import SimulatedUser, Workload
from relfeed_service.tools.target import Target
from tests.benchmarks.targets import check_maximum, check_minimum, print_results
from tests.faults.deployment import get_worker_rss_mib, list_worker_processes, start_temporary_server

_USER_COUNT = 900  # more than a worker's queues hold, and no more than its cache does
_RECOVERED_ROUND_COUNT = 10


class Sample(NamedTuple):
    end_time: float
    latency: float  # infinite if the call failed
    rss_mib: float


def collect_samples(server, config, stopping):
    """Run one more user until `stopping` is set."""
    user, samples = SimulatedUser(Workload(config, Target(server.address))), []
    while not stopping.wait(0.02):
        start_time = time.monotonic()
        latency = math.inf if user.send_next_call() else time.monotonic() - start_time
        samples.append(Sample(time.monotonic(), latency, get_worker_rss_mib(server)))
    return samples


def compute_recovery_seconds(samples, overload_end_time):
    """Return the time to the first of ten consecutive rounds within five times the idle latency."""
    samples = [sample for sample in samples if sample.end_time > overload_end_time]
    idle_latency = statistics.median(sample.latency for sample in samples[-20:])
    for start in range(len(samples) - _RECOVERED_ROUND_COUNT):
        window = samples[start : start + _RECOVERED_ROUND_COUNT]
        if all(sample.latency <= 5 * idle_latency < math.inf for sample in window):
            return window[0].end_time - overload_end_time
    return math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "redis"], default="sqlite")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--items", type=int, default=250)
    parser.add_argument("--dimensions", type=int, default=384)
    parser.add_argument("--method", default="claprid", help="two cores can't send five times auto's rate")
    args = parser.parse_args()
    config = LoadTestConfig(
        "rounds", 16, 5, item_count=args.items, dimensions=args.dimensions, method=args.method
    )

    stopping, start_times = threading.Event(), []
    with (
        start_temporary_server(args.store, "--cache-size", "2GiB") as server,
        ThreadPoolExecutor(1) as executor,
    ):
        target, workers = Target(server.address), set(list_worker_processes(server))
        capacity = run_load_test(config, target).primary_statistics.throughput
        sampling = executor.submit(collect_samples, server, config, stopping)
        try:
            report = run_load_test(
                replace(config, user_count=_USER_COUNT, duration=args.seconds, rate=5 * capacity),
                target,
                lambda elapsed, _: start_times.append(time.monotonic() - elapsed),
            )
            time.sleep(2)
        finally:
            stopping.set()
        samples, start_time = sampling.result(), start_times[0]
        exited_workers = workers - set(list_worker_processes(server))

    def get_peak_mib(start_fraction, end_fraction):
        values = (
            sample.rss_mib
            for sample in samples
            if start_fraction <= (sample.end_time - start_time) / args.seconds <= end_fraction
        )
        return max(values, default=math.nan)

    print(f"capacity: {capacity:,.0f} rounds a second", report.format_table(), sep="\n")
    print(
        f"memory: {get_peak_mib(-math.inf, 0):.0f} MiB before, at most {get_peak_mib(0, 1):.0f} MiB during\n"
    )
    rounds = report.primary_statistics
    error_counts = dict(rounds.error_counts)
    sent_count = rounds.success_count + sum(error_counts.values())
    shed_count = error_counts.pop("OVERLOADED", 0)
    return print_results(
        check_minimum("calls sent, in capacities", sent_count / args.seconds / capacity, 4.95),
        check_minimum("calls shed, with a retry hint", shed_count, 1),
        check_maximum("calls that failed in any other way", sum(error_counts.values()), 0),
        check_maximum("workers that exited", len(exited_workers), 0),
        check_minimum("rounds served meanwhile, in capacities", rounds.throughput / capacity, 0.8),
        check_maximum(
            "peak memory, last third over first third", get_peak_mib(2 / 3, 1) / get_peak_mib(0, 1 / 3), 1.1
        ),
        check_maximum("seconds to recover", compute_recovery_seconds(samples, start_time + args.seconds), 1),
    )


if __name__ == "__main__":
    sys.exit(main())
