"""Formats a summary as text tables."""

from collections.abc import Iterator, Sequence

from relfeed_service.tools.evaluate.protocols import Protocol
from relfeed_service.tools.evaluate.reports.summary import PAIRED_MEASURES, Summary

_SAMPLED_ROUNDS = (0, 1, 2, 4, 10, 20, 40, 100, 200, 400, 1000)  # the columns of a long run
_MAX_COLUMN_COUNT = 11
_COUNT_KEYS = ("hits", "found", "mean_estimate", "mean_truth", "mean_absolute_error")


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a name from a file cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_heading(name: str, summary: Summary, protocol: Protocol) -> list[str]:
    shape = f"{summary['items']:,} items x {summary['dimensions']:,} features"
    run_count, pool = f"{summary['searches']:,}", f"pool of {summary['pool']:,}"
    relevance = f"{summary['classes']:,} classes" if summary["classes"] else "judged queries"
    if protocol.task == "screening":
        shape += f" and {summary['terms']:,} terms" * bool(summary["terms"])
        relevance = f"{summary['relevant']:,} relevant (class {summary['relevant_class']!r})"
        settings = [f"{run_count} runs", f"{protocol.batch_size} questions a round"]
        settings.append(f"stop at {100 * protocol.confidence:g}% confidence")
    else:
        unit = "judge calls" if protocol.task == "judge" else "questions"
        settings = [f"{run_count} searches", pool, f"{protocol.batch_size} {unit} a round"]
    settings += ["hybrid first stage"] * protocol.is_hybrid + [
        "relfeed without terms"
    ] * protocol.is_dense_only
    for rate, outcome in ((protocol.error_rate, "wrong"), (protocol.skip_rate, "skipped")):
        if rate:
            settings.append(f"{rate:.3g} of answers {outcome}")
    lines = [
        f"{name}: {shape}, {relevance}, {summary['metric']} metric",
        summary["columns"],
        ", ".join(settings),
    ]
    return [escape_control_characters(line) for line in lines if line]


def format_tables(summary: Summary, protocol: Protocol) -> Iterator[str]:
    for measure in protocol.measures:
        yield f"\n{protocol.format_measure_title(measure)}"
        results = {name: method[measure] for name, method in summary["methods"].items() if measure in method}
        if not results:
            yield "None of these methods provides it."
        elif protocol.task == "screening":
            yield from _align_columns(_build_screening_rows(measure, results))
        else:
            yield from _align_columns(_build_round_rows(measure, results, protocol))


def _build_round_rows(measure: str, results: Summary, protocol: Protocol) -> list[list[str]]:
    label_counts = protocol.label_counts
    last_round = len(label_counts) - 1
    rounds = list(range(last_round + 1))
    if len(rounds) > _MAX_COLUMN_COUNT:
        rounds = [*(index for index in _SAMPLED_ROUNDS if index < last_round), last_round]
    header = [
        "calls" if protocol.task == "judge" else "labels",
        *(str(label_counts[index]) for index in rounds),
    ]
    if measure not in PAIRED_MEASURES:
        return [header] + [
            [f"{name}: {key}", *(_format_number(key, values[index]) for index in rounds)]
            for name, result in results.items()
            for key, values in result.items()
            if key != "bins"
        ]
    return [header + _list_versus_headers(results)] + [
        [
            name,
            *(_format_number(measure, result["mean"][index]) for index in rounds),
            *(
                _format_difference(measure, d["mean"][-1], d["margin"][-1])
                for d in result.get("versus", {}).values()
            ),
        ]
        for name, result in results.items()
    ]


def _build_screening_rows(measure: str, results: Summary) -> list[list[str]]:
    keys = [key for key in ("mean", "minimum") if key in next(iter(results.values()))]
    return [["method", *keys, *_list_versus_headers(results)]] + [
        [
            name,
            *(_format_number(measure, result[key]) for key in keys),
            *(_format_difference(measure, d["mean"], d["margin"]) for d in result.get("versus", {}).values()),
        ]
        for name, result in results.items()
    ]


def _list_versus_headers(results: Summary) -> list[str]:
    return [f"vs {reference}" for reference in next(iter(results.values())).get("versus", ())]


def _format_difference(measure: str, mean: float, margin: float | None) -> str:
    if not mean and not margin:
        return "."
    return f"{_format_number(measure, mean, sign='+')} +/-{_format_number(measure, margin)}"


def _format_number(key: str, value: float | None, sign: str = "") -> str:
    return "?" if value is None else f"{value:{sign}.{2 if key in _COUNT_KEYS else 3}f}"


def _align_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    rows = [list(map(escape_control_characters, row)) for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
