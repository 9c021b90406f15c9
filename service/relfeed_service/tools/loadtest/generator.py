"""One generator process, with a thread for each simulated user.

Standard input is a duplex pipe to the runner. The runner sends the configuration and, once every generator
has replied with empty counters, the start time. Any further message, or closing the pipe, stops the test.
"""

import itertools
import math
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection

import relfeed
from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.counters import OK, CallCounters, CallKey, get_latency_bucket
from relfeed_service.tools.loadtest.workloads import SimulatedUser, Workload
from relfeed_service.tools.target import Target

_REPORT_INTERVAL = 0.25
_MIN_RETRY_DELAY = 0.05
_SETUP_CONCURRENCY = 2  # setup and cleanup must not overload the server


class LoadGenerator:
    def __init__(self, pipe: Connection, config: LoadTestConfig, target: Target, process_index: int) -> None:
        self._pipe, self._config = pipe, config
        self._workload = Workload(config, target)
        user_indices = range(process_index, config.user_count, config.process_count)
        self._users = [SimulatedUser(self._workload) for _ in user_indices]
        self._completed_calls: deque[CallKey] = deque()
        self._schedule_indices = itertools.count(process_index, config.process_count)
        self._stop_event = threading.Event()
        self._start_time, self._end_time = 0.0, math.inf

    def run_test(self) -> None:
        try:
            if self._config.workload == "rounds":
                with ThreadPoolExecutor(_SETUP_CONCURRENCY) as executor:
                    futures = [executor.submit(self._prepare_user, user) for user in self._users]
                    self._wait_for_users(futures, should_report=False)
            self._pipe.send(CallCounters())
            if not self._stop_event.is_set() and (start_time := self._pipe.recv()):
                self._generate_load(start_time)
        except relfeed.RelfeedError as error:
            self._pipe.send(error)
        finally:
            self._delete_sessions()

    def _prepare_user(self, user: SimulatedUser) -> None:
        """Send the calls that precede the user's first round."""
        deadline = time.monotonic() + self._config.timeout
        while user.next_rpc != self._config.primary_rpc and not self._stop_event.is_set():
            if error := user.send_next_call():
                delay = _get_retry_delay(error)
                if error.retry_after is None or time.monotonic() + delay > deadline:
                    self._stop_event.set()
                    raise error
                self._stop_event.wait(delay)

    def _generate_load(self, start_time: float) -> None:
        config, initial_cpu_time = self._config, time.process_time()
        self._start_time, self._end_time = start_time, start_time + config.duration
        with ThreadPoolExecutor(len(self._users)) as executor:
            futures = [executor.submit(self._simulate_user, user) for user in self._users]
            self._wait_for_users(futures, should_report=True)
        scheduled_count = (self._end_time - start_time) * (config.rate or 0)
        backlog = (scheduled_count - next(self._schedule_indices)) / config.process_count
        unsent_count = max(math.ceil(backlog - 1e-6), 0)
        self._pipe.send(
            CallCounters(unsent_count=unsent_count, cpu_seconds=time.process_time() - initial_cpu_time)
        )

    def _simulate_user(self, user: SimulatedUser) -> None:
        """In an open loop, a free user takes the next scheduled time, even if that time has passed."""
        config, due_time = self._config, self._start_time
        while (now := time.monotonic()) < self._end_time:
            if config.rate:
                due_time = self._start_time + next(self._schedule_indices) / config.rate
            if due_time >= self._end_time or (due_time > now and self._stop_event.wait(due_time - now)):
                return
            rpc, call_start = user.next_rpc, due_time if config.rate else time.monotonic()
            error = user.send_next_call()
            call_end = time.monotonic()
            progress = min((call_end - self._start_time) / config.duration, 1)
            outcome = (error.reason or "UNKNOWN") if error else OK
            bucket = get_latency_bucket(call_end - call_start)
            self._completed_calls.append(CallKey(int(progress * config.interval_count), rpc, outcome, bucket))
            due_time = call_end + max(config.think_time, _get_retry_delay(error) if error else 0)

    def _wait_for_users(self, futures: list[Future[None]], should_report: bool) -> None:
        try:
            pending = set(futures)
            while pending:
                pending = wait(pending, _REPORT_INTERVAL).not_done
                if self._pipe.poll():
                    self._stop_users()
                if should_report:
                    calls = Counter(
                        self._completed_calls.popleft() for _ in range(len(self._completed_calls))
                    )
                    self._pipe.send(CallCounters(calls))
        except BaseException:
            self._stop_users()
            raise
        for future in futures:
            future.result()

    def _stop_users(self) -> None:
        self._end_time = min(self._end_time, time.monotonic())
        self._stop_event.set()

    def _delete_sessions(self) -> None:
        """Stop at the first failure, so that an unreachable server costs only one timeout."""
        session_ids = self._workload.open_session_ids
        with suppress(relfeed.RelfeedError), ThreadPoolExecutor(_SETUP_CONCURRENCY) as executor:
            list(executor.map(self._workload.delete_with_retries, list(session_ids)))
        self._pipe.send(CallCounters(undeleted_session_count=len(session_ids)))


def _get_retry_delay(error: relfeed.RelfeedError) -> float:
    return max(error.retry_after or 0, _MIN_RETRY_DELAY)


def main() -> None:
    with Connection(sys.stdin.fileno()) as pipe, suppress(EOFError, ConnectionError):
        LoadGenerator(pipe, *pipe.recv()).run_test()


if __name__ == "__main__":
    main()
