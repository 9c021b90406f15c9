"""The command-line options that determine how files are read."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LoadOptions:
    """A column is specified by its name or by its number from 1. Several may be specified by a glob."""

    metric: str | None = None
    labels_path: Path | None = None
    label_column: str | None = None
    ignored_columns: tuple[str, ...] = ()
    kept_columns: tuple[str, ...] = ()
    decimal_mark: str | None = None

    ids_path: Path | None = None
    query_vectors_path: Path | None = None
    query_ids_path: Path | None = None
    qrels_path: Path | None = None
    run_path: Path | None = None
    scores_array: str | None = None
    min_relevant_grade: float | None = None

    is_screening: bool = False
    text_columns: tuple[str, ...] = ()
