"""Changing 100 random items of a large collection, beside uploading it; and the effect of many such changes.

A change costs its call's latency plus the erasure in the background. That is the CPU time of the server and
Redis, and the machine's wait for the disk, from the response until the erasure ends, less their idle rate.
"""

import sys
import time
from contextlib import closing

import numpy as np
import psutil

from relfeed_service.server.config import ServerSettings
from relfeed_service.server.storage import open_stores
from relfeed_service.storage.record_index import RecordIndex
from tests.benchmarks.datasets import load_embeddings
from tests.benchmarks.harness import Deployment, Timings, create_parser, time_opening, time_rounds
from tests.benchmarks.targets import check_maximum, print_results

CHANGE_SIZE = 100
POLL_INTERVAL = 0.2
ERASURE_TIMEOUT = 600


class ErasureMonitor:
    def __init__(self, deployment):
        redis = deployment.redis
        settings = (
            ServerSettings(redis_url=redis.url)
            if redis
            else ServerSettings(data_dir=deployment.data_directory)
        )
        self._stores = open_stores(settings)
        self._pending_writes = RecordIndex(self._stores.store, "cleanup")
        self._processes = deployment.list_server_processes() + (
            [psutil.Process(redis.process.pid)] if redis else []
        )
        self._idle_rate = 0

    def close(self):
        for store in {self._stores.store, self._stores.cache_store}:
            store.close()

    def calibrate_idle_rate(self):
        self.wait_for_erasure()
        start_time = time.monotonic()
        self._idle_rate = self.wait_for_erasure(min_duration=4) / (time.monotonic() - start_time)

    def wait_for_erasure(self, min_duration=0):
        """Return the busy seconds above the idle rate until no write awaits cleanup."""
        start_time, initial_busy_seconds = time.monotonic(), self._get_busy_seconds()
        while any(self._pending_writes.iterate_members()) or time.monotonic() < start_time + min_duration:
            assert time.monotonic() < start_time + ERASURE_TIMEOUT, "the erasure did not finish"
            time.sleep(POLL_INTERVAL)
        time.sleep(0.5)  # the matrix files are erased after the store
        idle_seconds = self._idle_rate * (time.monotonic() - start_time)
        return self._get_busy_seconds() - initial_busy_seconds - idle_seconds

    def _get_busy_seconds(self):
        return psutil.cpu_times().iowait + sum(sum(process.cpu_times()[:2]) for process in self._processes)


def measure_collection(timings, name, deployment, collection, vectors, classes, session_count):
    """Time sessions on `collection`, and return the bytes in the store and in the matrix files."""
    for row in range(session_count):
        session = time_opening(timings, f"opening, {name}", deployment.clients[0], collection, vectors[row])
        time_rounds(timings, f"round, {name}", session, classes == classes[row])
        session.delete()
    matrix_files = [path for path in (deployment.servers[0].directory / "cache").rglob("*") if path.is_file()]
    return deployment.get_stored_bytes(), sum(path.stat().st_blocks * 512 for path in matrix_files)


def run_benchmark(store, vectors, classes, args):
    timings, rng = Timings(), np.random.default_rng(0)
    with Deployment(store) as deployment, closing(ErasureMonitor(deployment)) as monitor:
        with timings.measure("upload"):
            collection = deployment.clients[0].create_collection("catalog", vectors, progress=False)
        fresh_bytes = measure_collection(
            timings, "fresh", deployment, collection, vectors, classes, args.sessions
        )
        monitor.calibrate_idle_rate()

        def upsert_items(name, rows):
            """Each item keeps its class, and its vector moves slightly."""
            new_vectors = vectors[rows] + 0.1 * rng.permutation(vectors[rows])
            with timings.measure(name):
                collection.upsert_items(new_vectors, ids=rows)

        erasure_seconds = {"upsert": [], "remove": []}
        for _ in range(args.samples):
            rows = rng.choice(len(vectors), CHANGE_SIZE, replace=False)
            upsert_items("upsert", rows)
            erasure_seconds["upsert"].append(monitor.wait_for_erasure())
            rows = rng.choice(len(vectors), CHANGE_SIZE, replace=False)
            with timings.measure("remove"):
                collection.remove_items(rows)
            erasure_seconds["remove"].append(monitor.wait_for_erasure())
            upsert_items("upsert of new items", rows)
            monitor.wait_for_erasure()
        for _ in range(args.changes):
            upsert_items("upsert, consecutive", rng.choice(len(vectors), CHANGE_SIZE, replace=False))
        with timings.measure("erasure after the last of those"):
            monitor.wait_for_erasure()
        changed_bytes = measure_collection(
            timings, "changed", deployment, collection, vectors, classes, args.sessions
        )

    timings.print_table(f"Changes to {len(vectors):,} x {vectors.shape[1]} on {store}")
    checks, median = [], timings.get_median
    for name, samples in erasure_seconds.items():
        erasure_ms = max(1000 * np.mean(samples), 0)
        print(f"  {f'background erasure after one {name}, mean':54}{erasure_ms:10.2f}")
        percent = 100 * (median(name) + erasure_ms) / median("upload")
        checks.append(
            check_maximum(f"{name} of {CHANGE_SIZE} items with its erasure, in % of the upload", percent, 1)
        )
    ratios = {
        "stored bytes": changed_bytes[0] / fresh_bytes[0],
        "stored bytes and matrix files": sum(changed_bytes) / sum(fresh_bytes),
        "round": median("round, changed") / median("round, fresh"),
    }
    checks += [
        check_maximum(f"{name} after {args.changes:,} changes / fresh", ratio, 1.5)
        for name, ratio in ratios.items()
    ]
    return print_results(*checks)


def main():
    parser = create_parser(__doc__, stores=["sqlite"])
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--changes", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=3, help="of a single change's cost")
    parser.add_argument("--sessions", type=int, default=10, help="before and after the changes")
    args = parser.parse_args()
    vectors, classes = load_embeddings(args.items, args.data)
    return max([run_benchmark(store, vectors, classes, args) for store in args.stores])


if __name__ == "__main__":
    sys.exit(main())
