"""What the speed benchmarks share: options, timers, servers and a simulated user."""

import argparse
import sqlite3
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import relfeed
from tests.servers import Redis, Server

STORES = ["sqlite", "redis"]


def create_parser(description, stores=()):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="an .npz file with `features` and `labels`, in place of WordNet")
    if stores:
        parser.add_argument("--stores", nargs="+", choices=STORES, default=stores)
    return parser


class Timings:
    """Wall-clock samples in milliseconds, by name."""

    def __init__(self):
        self._samples = defaultdict(list)

    @property
    def names(self):
        return list(self._samples)

    @contextmanager
    def measure(self, name):
        start_time = time.perf_counter()
        yield
        self._samples[name].append(1000 * (time.perf_counter() - start_time))

    def get_median(self, name):
        return self.get_percentile(name, 50)

    def get_percentile(self, name, percent):
        return float(np.percentile(self._samples[name], percent))

    def print_table(self, title):
        print(f"\n{title:56}{'median':>10}{'p95':>10}  ms")
        for name, samples in self._samples.items():
            median, p95 = np.percentile(samples, [50, 95])
            print(f"  {name:54}{median:10.2f}{p95:10.2f}  n={len(samples)}")


class Search(NamedTuple):
    query: np.ndarray
    vectors: np.ndarray
    is_relevant: np.ndarray


def select_nearest(vectors, classes, query_row, item_count):
    """Return a search over the `item_count` nearest neighbours of `query_row`."""
    rows = np.argsort(-(vectors @ vectors[query_row]))[1 : item_count + 1]
    return Search(vectors[query_row], vectors[rows], classes[rows] == classes[query_row])


def simulate_answers(question_ids, is_relevant):
    return {
        "relevant": [item_id for item_id in question_ids if is_relevant[item_id]],
        "irrelevant": [item_id for item_id in question_ids if not is_relevant[item_id]],
    }


def time_opening(timings, name, client, source, query, **options):
    """Time a new session up to its first questions, and return it."""
    with timings.measure(name):
        session = client.create_session(source, query=query, **options)
        session.select_informative(5)
    return session


def time_rounds(timings, name, session, is_relevant, round_count=4, question_count=5):
    question_ids = session.select_informative(question_count).ids
    for _ in range(round_count):
        answers = simulate_answers(question_ids, is_relevant)
        with timings.measure(name):
            question_ids = session.step(**answers, ask=question_count, top=20).questions.ids


def answer_until(session, is_relevant, label_count, batch_size):
    """Answer the session's own questions until it has `label_count` labels."""
    while (missing_count := label_count - session.info().state.label_count) > 0:
        question_ids = session.select_informative(min(batch_size, missing_count)).ids
        assert question_ids, f"the session has fewer than {label_count} items"
        session.submit_feedback(**simulate_answers(question_ids, is_relevant))


class Deployment(ExitStack):
    """Replicas on one durable store in a temporary directory, each with a client."""

    def __init__(self, store, *flags, replica_count=1):
        super().__init__()
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.data_directory = self.directory / "data"
            self.redis = stack.enter_context(Redis(self.directory / "redis")) if store == "redis" else None
            flags += ("--redis-url", self.redis.url) if self.redis else ("--data-dir", self.data_directory)
            self.servers = [
                stack.enter_context(Server(self.directory / f"replica-{index}", *flags))
                for index in range(replica_count)
            ]
            self.clients = [
                stack.enter_context(relfeed.Client(one.address, timeout=600)) for one in self.servers
            ]
            self.push(stack.pop_all())

    def list_server_processes(self):
        supervisors = [psutil.Process(server.process.pid) for server in self.servers]
        return [process for supervisor in supervisors for process in (supervisor, *supervisor.children())]

    def get_stored_bytes(self, redis_pattern="*"):
        """Return the bytes that the store uses, caches included."""
        if self.redis:
            keys = self.redis.client.scan_iter(redis_pattern)
            return sum(self.redis.client.memory_usage(key, samples=0) or 0 for key in keys)
        return sum(map(_get_used_bytes, self.data_directory.glob("*.db")))


def _get_used_bytes(database_path):
    with closing(sqlite3.connect(database_path)) as database:
        page_count, free_count, page_size = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return (page_count - free_count) * page_size
