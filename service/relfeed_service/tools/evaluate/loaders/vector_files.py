"""Reads a file of vectors in any supported format, with the labels, ids and text that it contains."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.datasets import EvaluationError, validate_vectors
from relfeed_service.tools.evaluate.loaders import arrays, cells, columns, delimited, tables
from relfeed_service.tools.evaluate.loaders.arrays import Array, NpzArchive
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from relfeed_service.tools.evaluate.loaders.tables import Table

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".vec")
_ARROW_READERS = {
    ".parquet": tables.read_parquet,
    ".pq": tables.read_parquet,
    ".jsonl": tables.read_json_lines,
    ".ndjson": tables.read_json_lines,
    ".json": tables.read_json_lines,
}


@dataclass(frozen=True, eq=False)
class VectorFile:
    vectors: FloatArray  # has no columns if the file has only text
    labels: Array | None = None
    ids: list[object] | None = None
    term_counts: sparse.csr_array | None = None
    metric: str | None = None
    remarks: list[str] = field(default_factory=list)  # how the file was interpreted


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Convert the errors of reading a file to an `EvaluationError` that starts with `prefix`."""
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException) as error:
        raise EvaluationError(f"{prefix}: {error}") from None


def get_format_suffix(path: Path) -> str:
    return tables.remove_compression_suffix(path).suffix.lower()


def read_vector_file(path: Path, options: LoadOptions, needs_labels: bool) -> VectorFile:
    """Read `path`. If `needs_labels`, it must contain labels; otherwise they are not read."""
    suffix = get_format_suffix(path)
    if suffix == ".npz":
        return _read_npz(path, options, needs_labels)
    if suffix in _DELIMITED_SUFFIXES:
        return _interpret_table(delimited.read_delimited(path, options.label_column), options, needs_labels)
    if suffix in _ARROW_READERS:
        return _interpret_table(_ARROW_READERS[suffix](path), options, needs_labels)
    if not arrays.is_array_file(path):
        raise EvaluationError(
            "unsupported file type: expected .npz, .npy, .csv, .tsv, .txt, .vec, .jsonl, .parquet or IDX "
            "(*-ubyte), optionally compressed as .gz, .bz2 or .zst"
        )
    vectors = validate_vectors(arrays.read_array_file(path), "features")
    if not needs_labels:
        return VectorFile(vectors)
    if "-images-idx3" not in path.name:
        raise EvaluationError("the file contains no labels: specify --labels FILE, or --qrels FILE")
    labels_path = path.with_name(path.name.replace("-images-idx3", "-labels-idx1"))
    with prefix_errors(labels_path):
        return VectorFile(vectors, arrays.read_array_file(labels_path))


def read_labels_file(path: Path, items: VectorFile, options: LoadOptions) -> tuple[Array, str]:
    """Return a label for each of `items`, and a remark that names the column.

    The rows are matched by id if both files have the same ids, and otherwise by position.
    """
    if arrays.is_array_file(path):
        return arrays.read_array_file(path), "labels from --labels"
    if reader := _ARROW_READERS.get(get_format_suffix(path)):
        table = reader(path)
    else:
        table = delimited.read_delimited_labels(path, len(items.vectors), options.label_column)
    candidates = columns.list_usable_columns(table, LoadOptions())
    if len(candidates) == 1:
        return np.array(cells.parse_labels(table, candidates[0])), "labels from --labels"
    if table.columns[0].name is None and options.label_column is None:
        raise EvaluationError(
            f"the file has {len(table.columns)} columns and no known header: specify --label-column with a "
            f"number from 1 to {len(table.columns)}, or quote the labels if they contain {table.delimiter!r}"
        )
    label_column = columns.find_label_column(table, candidates, options)
    labels = np.array(cells.parse_labels(table, label_column))
    id_column = columns.find_id_column([column for column in candidates if column is not label_column])
    if id_column is not None and items.ids is not None:
        row_by_id = {str(item_id): row for row, item_id in enumerate(id_column.cells.to_pylist())}
        item_ids = list(map(str, items.ids))
        if len(row_by_id) == len(labels) and row_by_id.keys() >= set(item_ids):
            labels = labels[[row_by_id[item_id] for item_id in item_ids]]
    return labels, f"labels from {label_column} of --labels"


def read_ids_file(path: Path) -> list[object]:
    """Read a .npy array of ids, or text with one id on each line."""
    if arrays.is_array_file(path):
        return list(arrays.read_array_file(path).ravel().tolist())
    return [line.strip() for line in tables.read_lines(path) if line.strip()]


def _read_npz(path: Path, options: LoadOptions, needs_labels: bool) -> VectorFile:
    with NpzArchive(path) as archive:
        term_counts = archive.read_term_counts() if options.is_screening else None
        if term_counts is not None and not archive.find_name(*arrays.FEATURE_ARRAY_NAMES):
            vectors = np.zeros((term_counts.shape[0], 0))
        else:
            vectors = validate_vectors(archive.read_array(*arrays.FEATURE_ARRAY_NAMES), "features")
        if term_counts is not None and term_counts.shape[0] != len(vectors):
            raise EvaluationError(
                f"the term counts have {term_counts.shape[0]:,} rows, and the features {len(vectors):,}"
            )
        # Ids matter only when another file refers to them, so that an unreadable array is otherwise ignored.
        ids = archive.read_optional_array("ids", "query_ids") if options.qrels_path else None
        metric = archive.read_optional_array("metric")
        return VectorFile(
            vectors,
            archive.read_labels() if needs_labels else None,
            None if ids is None else ids.ravel().tolist(),
            term_counts,
            None if metric is None else str(metric.astype(str).item()),
        )


def _interpret_table(table: Table, options: LoadOptions, needs_labels: bool) -> VectorFile:
    usable = columns.list_usable_columns(table, options)
    label_column = columns.find_label_column(table, usable, options) if needs_labels else None
    columns.reject_summary_row(table, usable)
    text_columns = columns.find_text_columns(table, usable, options)
    others = [column for column in usable if column is not label_column and column not in text_columns]
    features = columns.extract_features(table, others, options, has_text=bool(text_columns))
    id_column = columns.find_id_column([column for column in others if column not in features])

    labels, remarks = None, []
    if label_column is not None:
        labels = cells.parse_labels(table, label_column)
        if label_column.name is None and cells.is_first_value_sole_singleton(labels):
            raise EvaluationError(
                f"{table.describe_cell(label_column, 0)}, and no other row does. If that row is a header, "
                "name this column with --label-column; otherwise add a header"
            )
        remarks.append(f"labels from {label_column}")
    if text_columns:
        remarks.append(f"text from {columns.format_columns(text_columns)}")
    if unused := [c for c in table.columns if c not in features and c not in (label_column, *text_columns)]:
        remarks.append(f"left out: {columns.format_columns(unused)}")
    return VectorFile(
        validate_vectors(np.column_stack(list(features.values())), "features")
        if features
        else np.zeros((len(table.columns[0].cells), 0)),
        None if labels is None else np.array(labels),
        None if id_column is None else id_column.cells.to_pylist(),
        _count_terms([column.cells.to_pylist() for column in text_columns]) if text_columns else None,
        remarks=remarks,
    )


def _count_terms(text_columns: Sequence[Sequence[object]]) -> sparse.csr_array:
    """Count the unigrams and bigrams of each row's text, with the settings of ASReview's default model."""
    texts = [
        cells.normalize_text(" ".join(str(cell or "") for cell in row))
        for row in zip(*text_columns, strict=True)
    ]
    return sparse.csr_array(
        CountVectorizer(ngram_range=(1, 2), max_df=0.95, dtype=np.float64).fit_transform(texts)
    )
