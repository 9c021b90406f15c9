"""`relfeed evaluate`"""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relfeed_service.cli import CommandError
from relfeed_service.cli.options import (
    PLOT_SUFFIXES,
    add_server_options,
    make_output_path_parser,
    make_range_parser,
    open_target,
)
from relfeed_service.tools.evaluate.protocols import MEASURE_TITLES, PROTOCOLS, TASK_MEASURES, Protocol

if TYPE_CHECKING:
    import relfeed
    from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions

_EXAMPLES = """examples:
  relfeed evaluate digits --peers
  relfeed evaluate mine.npz --methods auto,claprid:alpha=1e-3,lod+svm --plot mine.png
  relfeed evaluate vectors.npy --labels labels.txt --measures calibration,left,refined
  relfeed evaluate documents.parquet --query-vectors queries.parquet --qrels qrels.txt --run bm25.run
  relfeed evaluate queries.npz --protocol judge --budgets 10,20,40 --peers
  relfeed evaluate review.csv --protocol screening --plot recall.png
  relfeed evaluate circles --plot circles.png"""
_MAX_DEFAULT_WORKER_COUNT = 4  # one client process cannot saturate more
_TRIALS_PER_WORKER = 2

# For each flag that overrides the protocol: the field of `Protocol`, and the tasks to which it applies.
_ALL_TASKS, _SEARCH_TASKS = ("feedback", "judge", "screening"), ("feedback", "judge")
_PROTOCOL_FLAGS = {
    "--methods": ("methods", _ALL_TASKS),
    "--measures": ("measures", _ALL_TASKS),
    "--peers": ("include_peers", _ALL_TASKS),
    "--queries": ("query_count", _ALL_TASKS),
    "--batch": ("batch_size", _ALL_TASKS),
    "--seed": ("seed", _ALL_TASKS),
    "--wrong": ("error_rate", _ALL_TASKS),
    "--skip": ("skip_rate", ("feedback", "screening")),
    "--relevant-class": ("target_class", ("feedback", "screening")),
    "--pool": ("pool_size", _SEARCH_TASKS),
    "--at": ("cutoff", _SEARCH_TASKS),
    "--ndcg-at": ("ndcg_cutoff", _SEARCH_TASKS),
    "--off-manifold": ("is_off_manifold", _SEARCH_TASKS),
    "--hybrid": ("is_hybrid", _SEARCH_TASKS),
    "--rounds": ("round_count", ("feedback",)),
    "--budgets": ("budgets", ("judge",)),
    "--target-recall": ("target_recall", ("screening",)),
    "--confidence": ("confidence", ("screening",)),
    "--dense-only": ("is_dense_only", ("screening",)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s DATA [DATA ...] [options]"
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help=".npz, .npy, IDX, CSV, JSON Lines or Parquet; or digits, synthetic or circles",
    )
    _add_data_arguments(parser)
    _add_protocol_arguments(parser)
    add = parser.add_argument_group("the report").add_argument
    add(
        "--measures",
        type=_parse_measures,
        help=f"any of {','.join(TASK_MEASURES['feedback'])} (default {','.join(Protocol.measures)})",
    )
    add("--against", type=_parse_names, default=(), metavar="METHODS", help="add paired differences to these")
    add("--json", type=make_output_path_parser(), metavar="FILE", help="write all results")
    add("--plot", type=make_output_path_parser(*PLOT_SUFFIXES), metavar="FILE", help=".png, .svg or .pdf")
    add_server_options(parser, workers_help="the server's worker count (default: one a core, up to 4)")


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data").add_argument
    add(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a separate labels file: .npy, IDX, a table, or one a line",
    )
    add("--metric", choices=("cosine", "euclidean", "dot"), help="default: the file's, or else cosine")
    add("--label-column", metavar="COLUMN", help="by name, or by number from 1")
    add("--ignore", type=_parse_names, default=(), metavar="COLUMNS", help="columns that are not features")
    add("--keep", type=_parse_names, default=(), metavar="COLUMNS", help="the embedding, or id-like features")
    add("--decimal", choices=("point", "comma"), help="needed only where 1,234 or 1.234 is ambiguous")
    add("--text", type=_parse_names, default=(), metavar="COLUMNS", help="to screen (default title,abstract)")

    add = parser.add_argument_group("your own queries").add_argument
    add("--qrels", type=Path, metavar="FILE", help="TREC or BEIR judgments; DATA has the documents' vectors")
    add("--run", type=Path, metavar="FILE", help="a TREC run: the engine's results and scores")
    add("--query-vectors", type=Path, metavar="FILE", help="in any format of DATA")
    add("--ids", type=Path, metavar="FILE", help="the documents' ids, one a line, if DATA has none")
    add("--query-ids", type=Path, metavar="FILE", help="the same for --query-vectors")
    add("--scores", metavar="ARRAY", help="the .npz array with the engine's scores (default scores)")
    add("--min-grade", type=float, metavar="GRADE", help="lower grades are irrelevant (default: above 0)")


def _add_protocol_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the experiment (a protocol changes these defaults)")
    group.add_argument(
        "--protocol", choices=PROTOCOLS, default="standard", help="claprid and bmpm are the papers'"
    )

    def add_option(flag: str, parse: Any, metavar: str, help_text: str) -> None:
        field_name = _PROTOCOL_FLAGS[flag][0]
        default = getattr(Protocol, field_name)
        if default is not None:
            help_text += (
                f" (default {','.join(map(str, default)) if isinstance(default, tuple) else default})"
            )
        group.add_argument(flag, dest=field_name, type=parse, metavar=metavar, help=help_text)

    def add_switch(flag: str, help_text: str) -> None:
        group.add_argument(
            flag, dest=_PROTOCOL_FLAGS[flag][0], action="store_true", default=None, help=help_text
        )

    parse_count, parse_positive = make_range_parser(int, 0), make_range_parser(int, 1)
    parse_fraction = make_range_parser(float, 0, 1)
    add_option(
        "--methods", _parse_names, "METHODS", "presets, peers or SELECTOR+RANKER, with any :NAME=VALUE"
    )
    add_switch("--peers", "add every published method that applies")
    add_option("--queries", parse_count, "N", "the number of searches; 0 uses every query")
    add_option("--pool", parse_count, "N", "the first-stage results that a method receives; 0 is all")
    add_option("--batch", parse_positive, "N", "questions a round")
    add_option("--rounds", parse_count, "N", "rounds of questions")
    add_option("--seed", parse_count, "N", "determines the queries, and the wrong and skipped answers")
    add_option("--at", parse_positive, "N", "the cutoff of precision and hits")
    add_option("--ndcg-at", parse_positive, "N", "the cutoff of nDCG")
    add_option("--wrong", parse_fraction, "FRACTION", "the rate of wrong answers")
    add_option("--skip", parse_fraction, "FRACTION", "the rate of skipped questions")
    add_switch("--off-manifold", "shift the queries away from the items, as text is from images")
    add_switch("--hybrid", "add the standardized vector similarity to the engine's standardized scores")
    add_option("--budgets", _parse_budgets, "N,N", "judge: the numbers of calls")
    add_option("--relevant-class", str, "CLASS", "screening and bmpm: by default 1, or the smallest class")
    add_option("--target-recall", make_range_parser(float, 0.01, 1), "FRACTION", "screening: the target")
    add_option("--confidence", make_range_parser(float, 0.5, 0.9999), "FRACTION", "screening: of the stop")
    add_switch("--dense-only", "screening: give relfeed the embeddings without TF-IDF")


def run_command(args: argparse.Namespace) -> int:
    from joblib import cpu_count

    from relfeed_service.tools.evaluate.datasets import EvaluationError
    from relfeed_service.tools.evaluate.reports.text import escape_control_characters

    args.workers = args.workers or min(cpu_count(), _MAX_DEFAULT_WORKER_COUNT)
    inputs = (*args.data, args.labels, args.qrels, args.run, args.query_vectors, args.ids, args.query_ids)
    for path in filter(None, (args.json, args.plot)):
        if path.resolve() in [Path(source).resolve() for source in inputs if source]:
            raise CommandError(f"{path} is an input: write the results to another file")
    try:
        (_run_circles if args.data == ["circles"] else _run_comparison)(args)
    except EvaluationError as error:
        raise CommandError(escape_control_characters(str(error))) from None
    return 0


def _build_load_options(args: argparse.Namespace) -> LoadOptions:
    from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions

    is_screening = PROTOCOLS[args.protocol].task == "screening"
    if args.qrels is None and (args.run or args.query_vectors or args.ids or args.query_ids):
        raise CommandError("--run, --query-vectors, --ids and --query-ids require --qrels")
    if args.qrels is not None and (args.labels or not (args.run or args.query_vectors)):
        raise CommandError("--qrels requires --query-vectors, --run or both, and excludes --labels")
    if args.text and not is_screening:
        raise CommandError("--text requires --protocol screening")
    return LoadOptions(
        metric=args.metric,
        labels_path=args.labels,
        label_column=args.label_column,
        ignored_columns=args.ignore,
        kept_columns=args.keep,
        decimal_mark={"point": ".", "comma": ",", None: None}[args.decimal],
        ids_path=args.ids,
        query_vectors_path=args.query_vectors,
        query_ids_path=args.query_ids,
        qrels_path=args.qrels,
        run_path=args.run,
        scores_array=args.scores,
        min_relevant_grade=args.min_grade,
        is_screening=is_screening,
        text_columns=args.text,
    )


def _build_protocol(args: argparse.Namespace, has_judged_queries: bool) -> Protocol:
    protocol = PROTOCOLS[args.protocol]
    if has_judged_queries:
        protocol = replace(protocol, query_count=0)
        if args.protocol == "standard":
            protocol = replace(protocol, measures=("ndcg", "map", "found"))
    for flag, (field_name, tasks) in _PROTOCOL_FLAGS.items():
        if (value := getattr(args, field_name)) is not None:
            if protocol.task not in tasks or (flag == "--relevant-class" and protocol.start != "examples"):
                raise CommandError(f"{flag} does not apply to --protocol {args.protocol}")
            protocol = replace(protocol, **{field_name: value})
    if not set(protocol.measures) <= set(measures := TASK_MEASURES[protocol.task]):
        raise CommandError(f"the measures of --protocol {args.protocol} are {', '.join(measures)}")
    return protocol


def _run_comparison(args: argparse.Namespace) -> None:
    from relfeed_service.tools.evaluate.comparison import compare_methods, resolve_methods
    from relfeed_service.tools.evaluate.experiment import prepare_experiment
    from relfeed_service.tools.evaluate.loaders import load_dataset
    from relfeed_service.tools.evaluate.reports.summary import average_summaries, summarize_experiment
    from relfeed_service.tools.evaluate.reports.text import format_heading, format_tables

    # Every input is validated before the first trial runs.
    load_options = _build_load_options(args)
    datasets = {source: load_dataset(source, load_options) for source in args.data}
    protocol = _build_protocol(args, all(isinstance(data.relevance, list) for data in datasets.values()))
    names = [dataset.name for dataset in datasets.values()]
    experiments = {
        dataset.name if names.count(dataset.name) == 1 else source: prepare_experiment(dataset, protocol)
        for source, dataset in datasets.items()
    }
    method_names = [*protocol.methods, *args.against]
    methods = {name: resolve_methods(experiment, method_names) for name, experiment in experiments.items()}

    summaries = {}
    with _open_client(args) as client:
        for name, experiment in experiments.items():
            results = compare_methods(client, experiment, methods[name], _TRIALS_PER_WORKER * args.workers)
            summaries[name] = summary = summarize_experiment(experiment, results, args.against)
            _print_lines(format_heading(name, summary, protocol), format_tables(summary, protocol), [""])
    report: dict[str, Any] = {"protocol": protocol.to_json(), "datasets": summaries}
    if len(summaries) > 1:
        report["mean"] = average_summaries(list(summaries.values()))
        _print_lines(
            [f"Mean over the {len(summaries)} data sets"], format_tables(report["mean"], protocol), [""]
        )
    _write_json(args.json, report)
    if args.plot:
        from relfeed_service.tools.evaluate.reports.plots import plot_summaries

        plot_summaries(args.plot, summaries, protocol)
    scope = (
        "on the same runs" if protocol.task == "screening" else "after the last round on the same searches"
    )
    print(f"vs: the difference {scope}, +/- its 95% confidence interval.")


def _run_circles(args: argparse.Namespace) -> None:
    from relfeed_service.tools.evaluate import circles

    points = circles.generate_points(args.seed or 0)
    with _open_client(args) as client:
        selections = circles.select_points(client, points)
    _print_lines(circles.describe_selections(selections))
    _write_json(args.json, {"points": points.tolist(), "picks": selections})
    if args.plot:
        circles.plot_selections(args.plot, points, selections)


@contextmanager
def _open_client(args: argparse.Namespace) -> Iterator[relfeed.Client]:
    with ExitStack() as stack, open_target(args, stack).create_client() as client:
        yield client


def _print_lines(*groups: Iterable[str]) -> None:
    print("\n".join(chain(*groups)), flush=True)


def _write_json(path: Path | None, report: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(report, indent=1) + "\n")


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",")))


def _parse_measures(text: str) -> tuple[str, ...]:
    if unknown_names := [name for name in _parse_names(text) if name not in MEASURE_TITLES]:
        raise argparse.ArgumentTypeError(f"{unknown_names[0]!r} is not one of {', '.join(MEASURE_TITLES)}")
    return _parse_names(text)


def _parse_budgets(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(make_range_parser(int, 1)(name)) for name in _parse_names(text)}))
