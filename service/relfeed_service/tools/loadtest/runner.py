"""Starts the generator processes, and merges their counters into a report."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait

import numpy as np

from relfeed_service.tools.loadtest.config import LoadTestConfig
from relfeed_service.tools.loadtest.counters import CallCounters
from relfeed_service.tools.loadtest.report import LoadTestReport
from relfeed_service.tools.target import Target

type ProgressCallback = Callable[[float, CallCounters], None]
"""Receives the elapsed seconds, and the counts since its previous call."""

_GENERATOR_COMMAND = [sys.executable, "-P", "-m", "relfeed_service.tools.loadtest.generator"]
_START_DELAY = 0.1  # seconds for the users' threads to start


def run_load_test(
    config: LoadTestConfig, target: Target, on_progress: ProgressCallback = lambda elapsed, delta: None
) -> LoadTestReport:
    """Run the test against `target`. After Ctrl-C, return a report of the part that ran."""
    config = replace(config, process_count=min(config.process_count, config.user_count))
    _check_target(config, target)
    totals = CallCounters()
    with ExitStack() as stack:
        pipes = [_start_generator(stack, config, target, index) for index in range(config.process_count)]
        for pipe in pipes:
            _receive_counters(pipe)  # the first message says that the generator is ready
        start_time = time.monotonic() + _START_DELAY + config.user_count / 5000

        def get_elapsed_time() -> float:
            return min(max(time.monotonic() - start_time, 1e-3), config.duration)

        def record_delta(delta: CallCounters) -> None:
            totals.merge_from(delta)
            on_progress(get_elapsed_time(), delta)

        try:
            _broadcast_message(pipes, start_time)
            _collect_counters(pipes, record_delta)
        except KeyboardInterrupt:
            duration = get_elapsed_time()
            _broadcast_message(pipes, None)
            _collect_counters(pipes, totals.merge_from)
            return LoadTestReport(config, totals, duration, is_interrupted=True)
    return LoadTestReport(config, totals, config.duration)


def _check_target(config: LoadTestConfig, target: Target) -> None:
    """Open one session, so that a wrong address, key, method or dimension raises before the test starts."""
    if config.workload != "health":
        with target.create_client(timeout=config.timeout, patience=min(config.timeout, 3)) as client:
            vectors = np.ones((1, config.dimensions), np.float32)
            client.create_session(vectors, method=config.method, idle_timeout=config.idle_timeout).delete()


def _start_generator(stack: ExitStack, config: LoadTestConfig, target: Target, index: int) -> Connection:
    parent_pipe, child_pipe = Pipe()
    with child_pipe:
        process = subprocess.Popen(
            _GENERATOR_COMMAND,
            stdin=child_pipe.fileno(),
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that the terminal's Ctrl-C doesn't interrupt its cleanup
        )

    @stack.callback
    def stop_generator() -> None:
        parent_pipe.close()
        if process.wait():
            raise ChildProcessError(f"a load generator exited with status {process.returncode}")

    parent_pipe.send((config, target, index))
    return parent_pipe


def _broadcast_message(pipes: list[Connection], message: float | None) -> None:
    for pipe in pipes:
        with suppress(ConnectionError):
            pipe.send(message)


def _collect_counters(pipes: list[Connection], on_delta: Callable[[CallCounters], None]) -> None:
    """Pass each message to `on_delta` until every generator has closed its pipe."""
    open_pipes = list(pipes)
    while open_pipes:
        readable_pipes = wait(open_pipes)
        for pipe in [pipe for pipe in open_pipes if pipe in readable_pipes]:
            if delta := _receive_counters(pipe):
                on_delta(delta)
            else:
                open_pipes.remove(pipe)


def _receive_counters(pipe: Connection) -> CallCounters | None:
    """Return None at the end of the pipe, and raise an exception that the generator sent."""
    try:
        message: CallCounters | Exception = pipe.recv()
    except EOFError, ConnectionError:
        return None
    if isinstance(message, Exception):
        raise message
    return message
