"""Rounds a second on 100 live sessions of 1,000 x 384, beside the same server's health checks."""

import argparse
import os
import sys

from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.runner import run_load_test
from relfeed_service.tools.target import Target
from tests.benchmarks.targets import check_maximum, check_minimum, print_results
from tests.faults.deployment import start_temporary_server


def run_benchmark(store, workers, seconds):
    def run_workload(workload, user_count, seconds, rate=None):
        report = run_load_test(LoadTestConfig(workload, user_count, seconds, rate), Target(server.address))
        print(f"{store}, {report.format_table()}\n", flush=True)
        if report.is_interrupted:
            raise KeyboardInterrupt
        return report

    with start_temporary_server(store, "--workers", workers) as server:
        health_check_rate = max(
            run_workload("health", user_count, seconds / 2).primary_statistics.throughput
            for user_count in (16, 100)
        )
        closed_loop = run_workload("rounds", 100, seconds)
        open_loop = run_workload("rounds", 100, seconds, 0.7 * closed_loop.primary_statistics.throughput)
    latency = open_loop.primary_statistics.latency_ms
    return [
        check_minimum(
            f"{store}: rounds a second (a tenth of the health checks)",
            closed_loop.primary_statistics.throughput,
            health_check_rate / 10,
        ),
        check_maximum(f"{store}: p99 over p50, at 70% of that", latency["p99"] / latency["p50"], 5),
        check_maximum(
            f"{store}: percent of rounds that failed",
            max(closed_loop.error_percent, open_loop.error_percent),
            0,
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "redis"], default=["sqlite", "redis"])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=8, help="of each run of rounds")
    args = parser.parse_args()
    return print_results(
        *(check for store in args.stores for check in run_benchmark(store, args.workers, args.seconds))
    )


if __name__ == "__main__":
    sys.exit(main())
