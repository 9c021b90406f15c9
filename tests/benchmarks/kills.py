"""Injects kills, pauses, partitions, full stores and failovers under load, and checks the store's content."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.benchmarks.targets import check_maximum, check_minimum, print_results
from tests.faults.model import VIOLATION_KINDS
from tests.faults.scenarios import SCENARIOS
from tests.faults.trial import run_trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--faults", type=int, default=30, help="in each scenario")
    parser.add_argument("--writes-between", type=int, default=810)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--redis-min-replicas", help="for the servers; with 0, failovers lose writes")
    args = parser.parse_args()
    flags = ("--redis-min-replicas", args.redis_min_replicas) if args.redis_min_replicas else ()

    results = {}
    for name in args.scenarios:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.monotonic()
            result = run_trial(Path(directory), name, args.seed, args.writes_between, args.faults, flags)
        results[name] = result
        print(
            f"{name:18}{result.fault_count} faults, {result.dropped_reply_count:,} dropped replies, "
            f"{result.acknowledged_count:,} acknowledged writes, {result.failed_call_count:,} failed calls, "
            f"{len(result.violations)} violations, {time.monotonic() - start_time:.0f} s",
            *(f"  {kind}: {description}" for kind, description in result.violations[:10]),
            sep="\n",
            flush=True,
        )
    violation_counts = Counter(kind for result in results.values() for kind, _ in result.violations)
    return print_results(
        *(check_minimum(f"{name}: faults", result.fault_count, 30) for name, result in results.items()),
        *(
            check_minimum(f"{name}: writes", result.acknowledged_count, 25_000)
            for name, result in results.items()
        ),
        *(check_maximum(kind, violation_counts[kind], 0) for kind in VIOLATION_KINDS),
    )


if __name__ == "__main__":
    sys.exit(main())
