"""The CSV files of a search: its labels and its matches."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from relfeed_service.tools.explore.feedback_loop import Labels, Matches

GRADES_BY_LABEL = {"relevant": 1.0, "irrelevant": 0.0, "skipped": None}
LABELS_BY_GRADE = {grade: label for label, grade in GRADES_BY_LABEL.items()}


def format_labels(query_name: str, labels: Labels) -> bytes:
    rows = [(str(name), LABELS_BY_GRADE[grade]) for name, grade in labels.items()]
    return _format_csv(["file", "label"], [(query_name, "query"), *rows])


def read_labels(path: Path) -> tuple[str, Labels]:
    """Return the query's name and the labels. Raise ValueError unless `format_labels` wrote the file."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            _, (query_name, _), *rows = csv.reader(file)
        labels: Labels = {name.removeprefix("./"): GRADES_BY_LABEL[label] for name, label in rows}
    except (csv.Error, KeyError) as error:
        raise ValueError(f"{path} is not a label file") from error
    return query_name.removeprefix("./"), labels


def format_matches(query_name: str | None, matches: Matches) -> bytes:
    """`query_name` is None if the query is not one of the directory's files."""
    probabilities = {name: f"{value:.3f}" for name, value in matches.probabilities.items()}
    status = "ranked" if matches.likely_count is None else "likely"
    rows = [(query_name, "query", "1")] if query_name else []
    rows += [(str(name), "confirmed", "1") for name in matches.confirmed_ids]
    rows += [(str(name), status, probabilities.get(name, "")) for name in matches.ranking.ids]
    return _format_csv(["file", "status", "probability"], rows)


def _format_csv(header: list[str], rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(header)
    # "./" leaves the path equivalent, and stops a spreadsheet from evaluating it as a formula.
    writer.writerows([name if name[:1].isalnum() else f"./{name}", *cells] for name, *cells in rows)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to detect UTF-8
