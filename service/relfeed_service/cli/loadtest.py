"""`relfeed loadtest`"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack

from relfeed_service.cli import CommandError
from relfeed_service.cli.options import (
    PLOT_SUFFIXES,
    add_server_options,
    make_output_path_parser,
    make_range_parser,
    open_target,
)
from relfeed_service.server.config import parse_duration, parse_positive_int
from relfeed_service.tools.loadtest.config import PRIMARY_RPCS, LoadTestConfig
from relfeed_service.tools.loadtest.counters import OK, CallCounters
from relfeed_service.tools.loadtest.report import LoadTestReport, Thresholds
from relfeed_service.tools.target import Target

_EXIT_THRESHOLD_MISSED, _EXIT_INTERRUPTED = 3, 130
_SECONDS_PER_DAY = 86_400
_MAX_MATRIX_SIZE = 1 << 28  # each generator holds one session's float32 vectors: 1 GiB

# Flag, parser, minimum, maximum, default, metavar and help.
type _NumericOption = tuple[str, Callable[[str], float], float, float, float | None, str, str]

_LOAD_OPTIONS: list[_NumericOption] = [
    ("--users", parse_positive_int, 1, 10_000, LoadTestConfig.user_count, "N", "concurrent users"),
    ("--duration", parse_duration, 0.1, _SECONDS_PER_DAY, LoadTestConfig.duration, "TIME", "such as 5m"),
    ("--rate", float, 0.01, 1e6, None, "RATE", "calls a second, in an open loop (default: a closed loop)"),
    ("--think", parse_duration, 0, _SECONDS_PER_DAY, 0.0, "TIME", "delay between calls in a closed loop"),
    ("--processes", parse_positive_int, 1, 64, LoadTestConfig.process_count, "N", "generator processes"),
    ("--timeout", parse_duration, 0.001, 600, LoadTestConfig.timeout, "TIME", "timeout of each call"),
    ("--items", parse_positive_int, 10, math.inf, LoadTestConfig.item_count, "N", "items in a session"),
    ("--dimensions", parse_positive_int, 1, math.inf, LoadTestConfig.dimensions, "N", "of each vector"),
    ("--rounds", parse_positive_int, 1, math.inf, LoadTestConfig.round_count, "N", "rounds in a session"),
]
_THRESHOLD_OPTIONS: list[_NumericOption] = [
    ("--max-errors", float, 0, 100, Thresholds.max_error_percent, "PERCENT", "of all calls"),
    ("--max-p50", float, 0, math.inf, None, "MS", "median latency of a round or health check"),
    ("--max-p99", float, 0, math.inf, None, "MS", "99th percentile of that latency"),
    ("--min-rate", float, 0, math.inf, None, "RATE", "rounds or health checks a second"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The API key comes from RELFEED_API_KEY. "
        f"The exit code is {_EXIT_THRESHOLD_MISSED} if a threshold is missed, and 1 if the test cannot run."
    )
    add_server_options(parser, workers_help="workers of the private server (default: one per core)")
    load_group, results_group = parser.add_argument_group("load"), parser.add_argument_group("results")
    load_group.add_argument(
        "--workload",
        choices=PRIMARY_RPCS,
        default=LoadTestConfig.workload,
        help="complete sessions (default), rounds on sessions that stay open, or health checks",
    )
    load_group.add_argument("--method", default=LoadTestConfig.method, help="a preset (default auto)")
    results_group.add_argument(
        "--json", type=make_output_path_parser(), metavar="FILE", help="save the report; - is standard output"
    )
    results_group.add_argument(
        "--plot", type=make_output_path_parser(*PLOT_SUFFIXES), metavar="FILE", help="a .png, .svg or .pdf"
    )
    for group, options in ((load_group, _LOAD_OPTIONS), (results_group, _THRESHOLD_OPTIONS)):
        for flag, parse, minimum, maximum, default, metavar, help_text in options:
            group.add_argument(
                flag,
                type=make_range_parser(parse, minimum, maximum),
                default=default,
                metavar=metavar,
                help=f"{help_text} (default {default:g})" if default else help_text,
            )


def run_command(args: argparse.Namespace) -> int:
    config = _parse_config(args)
    if args.plot:  # a missing library must fail before the test, not after it
        from relfeed_service.tools.loadtest.plot import save_plot

    with ExitStack() as stack:
        report = _run_with_progress_bar(config, open_target(args, stack))
    violations = Thresholds(args.max_errors, args.max_p50, args.max_p99, args.min_rate).list_violations(
        report
    )
    is_json_on_stdout = str(args.json) == "-"
    print(report.format_table(), file=sys.stderr if is_json_on_stdout else sys.stdout)
    for violation in violations:
        print(f"Missed: {violation}", file=sys.stderr)
    json_text = json.dumps(report.to_json(violations), indent=1)
    if is_json_on_stdout:
        print(json_text)
    elif args.json:
        args.json.write_text(json_text + "\n")
    if args.plot:
        save_plot(report, args.plot)
    if report.is_interrupted:
        return _EXIT_INTERRUPTED
    return _EXIT_THRESHOLD_MISSED if violations else 0


def _parse_config(args: argparse.Namespace) -> LoadTestConfig:
    if args.rate and args.think:
        raise CommandError("--think is for a closed loop and --rate for an open one: choose one")
    if args.items * args.dimensions > _MAX_MATRIX_SIZE:
        raise CommandError(f"--items times --dimensions must be at most {_MAX_MATRIX_SIZE:,}")
    if args.target is not None and args.workers:
        raise CommandError("--workers applies to the private server, so it cannot be combined with --target")
    return LoadTestConfig(
        workload=args.workload,
        user_count=args.users,
        duration=args.duration,
        rate=args.rate,
        think_time=args.think,
        process_count=args.processes,
        timeout=args.timeout,
        item_count=args.items,
        dimensions=args.dimensions,
        method=args.method,
        round_count=args.rounds,
    )


def _run_with_progress_bar(config: LoadTestConfig, target: Target) -> LoadTestReport:
    import threading

    from tqdm import tqdm

    from relfeed_service.tools.loadtest.runner import run_load_test

    tqdm.set_lock(threading.RLock())  # the default lock starts a resource tracker process
    counts, bar_format = {"ok": 0, "failed": 0}, "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with tqdm(
        desc="Setting up", total=config.duration, bar_format=bar_format, leave=False, disable=None
    ) as bar:

        def update_bar(elapsed: float, delta: CallCounters) -> None:
            for key, count in delta.calls.items():
                counts["ok" if key.outcome == OK else "failed"] += count
            bar.n = elapsed
            bar.set_description_str("Running" if elapsed < config.duration else "Cleaning up", refresh=False)
            bar.set_postfix_str(", ".join(f"{count:,} {name}" for name, count in counts.items()))

        return run_load_test(config, target, update_bar)
