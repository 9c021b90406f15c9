"""Assigns roles to a table's columns: features, labels, ids or text. An ambiguous table is rejected."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders import cells
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions
from relfeed_service.tools.evaluate.loaders.tables import LABEL_COLUMN_NAMES, Column, Table, normalize_name

# Patterns for normalized column names.
_ID_NAME = re.compile(r"((doc|document|query|item|passage|corpus) ?|[qp])?id|docno")
_METADATA_NAME = re.compile(
    rf"(.* )?({_ID_NAME.pattern}|ids|idx|index|uuid|key|row|no|nr|name|file|filename|path|url)"
    r"|index level \d+|unnamed 0.*"
)
_EMBEDDING_NAME = re.compile(r"(.* )?(emb|embed|embeddings?|vec|vectors?|features)( dim)?")
# Columns that are computed from the features.
_DERIVED_NAME = re.compile(r"(.* )?(cluster|t ?sne|umap|fold|split)[0-9]*( .*)?")
_DECISION_COLUMN_NAMES = ("label included", "final included", "included", "include", "relevant")
_TEXT_COLUMN_NAMES = ("title", "abstract", "text")

_DECORATED_NUMBER_PATTERN = r"^\PL*\pN\PL*(\s\pL{1,3})?$"  # 12%, $3, 4 kg, or a date
_SUMMARY_ROW_NAMES = ("total", "totals", "grand total", "sum", "mean", "average")
_MIN_ROW_COUNT_FOR_IDS = 10  # fewer values may all differ by chance
_MIN_NUMBERED_COLUMN_COUNT = 4
_MAX_LISTED_COLUMN_COUNT = 8


@dataclass(frozen=True)
class _Embedding:
    """A candidate for the item's vector: one column of vectors, or numbered columns such as x0, x1, ..."""

    columns: list[Column]
    pattern: str  # its argument for --keep
    has_embedding_name: bool


def select_columns(table: Table, patterns: Sequence[str], glob_scope: Sequence[Column]) -> list[Column]:
    """Return the columns that `patterns` specify. A glob matches only the columns in `glob_scope`."""
    selected = []
    for pattern in patterns:
        matches = [c for c in glob_scope if "*" in pattern and fnmatchcase(c.name or "", pattern)]
        selected += matches or [table.find_column(pattern)]
    return selected


def list_usable_columns(table: Table, options: LoadOptions) -> list[Column]:
    """Return the columns that are neither ignored nor empty."""
    ignored = set(select_columns(table, options.ignored_columns, table.columns))
    return [c for c in table.columns if c not in ignored and (not c.is_text or pc.max(c.cells).as_py())]


def format_columns(columns: Sequence[Column]) -> str:
    remainder = len(columns) - _MAX_LISTED_COLUMN_COUNT
    listed = ", ".join(map(str, columns[:_MAX_LISTED_COLUMN_COUNT]))
    return f"{listed} and {remainder:,} more" if remainder > 0 else listed


def find_label_column(table: Table, columns: Sequence[Column], options: LoadOptions) -> Column:
    if options.label_column is not None:
        return table.find_column(options.label_column)
    names = [column.normalized_name for column in columns]
    word_columns = list(filter(_has_repeated_words, columns))
    candidates = (
        [c for c in columns if options.is_screening and c.normalized_name in _DECISION_COLUMN_NAMES]
        or [c for c in columns if c.normalized_name in LABEL_COLUMN_NAMES]
        or [c for c in word_columns if pc.min(c.cells).as_py() and pc.count_distinct(c.cells).as_py() > 1]
        or word_columns
        or [c for c in columns if c.normalized_name == "y" and "x" not in names]
    )
    if len(candidates) != 1:
        problem = (
            f"{' or '.join(map(str, candidates[:5]))} may contain"
            if candidates
            else "no column name indicates"
        )
        raise EvaluationError(
            f"{problem} the labels: specify --label-column NAME, or a number from 1 to {len(table.columns)}"
        )
    return candidates[0]


def find_id_column(columns: Sequence[Column]) -> Column | None:
    """Return the column named like an id or, in a table without a header, a first column of text."""
    candidates = [
        column
        for column in columns
        if _ID_NAME.fullmatch(column.normalized_name)
        or (column.name is None and column.number == 1 and not _is_feature(column))
    ]
    return candidates[0] if len(candidates) == 1 else None


def find_text_columns(table: Table, columns: Sequence[Column], options: LoadOptions) -> list[Column]:
    if options.text_columns:
        return select_columns(table, options.text_columns, columns)
    names = _TEXT_COLUMN_NAMES if options.is_screening else ()
    return [
        column for name in names for column in columns if column.is_text and column.normalized_name == name
    ]


def reject_summary_row(table: Table, columns: Sequence[Column]) -> None:
    for column in columns:
        last_cell = column.cells[-1].as_py() if column.is_text else ""
        is_summary = normalize_name(last_cell) in _SUMMARY_ROW_NAMES and len(column.cells) > 1
        # In a vocabulary, "total" is an ordinary id.
        if (
            is_summary
            and column.normalized_name != "id"
            and pc.sum(pc.equal(column.cells, last_cell)).as_py() == 1
        ):
            raise EvaluationError(
                f"{table.describe_cell(column, len(column.cells) - 1)}: remove this summary row"
            )


def extract_features(
    table: Table, columns: Sequence[Column], options: LoadOptions, has_text: bool
) -> dict[Column, FloatArray]:
    """Return the feature columns among `columns`, with their values.

    If the items have text, numeric columns are metadata such as a year, so only an embedding is used.
    """
    numeric_columns = list(filter(_is_feature, columns))
    kept = set(select_columns(table, options.kept_columns, numeric_columns))
    embedding_columns = _choose_embedding(columns, numeric_columns, kept, has_text)
    if not (embedding_columns or has_text):
        _reject_derived_columns(numeric_columns, kept)
    selected = kept.union(embedding_columns or (() if has_text else numeric_columns))
    feature_columns = [column for column in columns if column in selected]
    if not feature_columns and not has_text:
        raise EvaluationError(
            "found no column of numbers or vectors to use as features. "
            "For titles and abstracts, use --protocol screening"
        )
    scalar_text_columns = [c for c in feature_columns if c.is_text and not cells.is_vector_column(c)]
    decimal_mark = options.decimal_mark or cells.detect_decimal_mark(table, scalar_text_columns)
    features = {column: cells.parse_features(table, column, decimal_mark) for column in feature_columns}
    if embedding_columns or len(features) == 1:
        return features
    return {c: values for c, values in features.items() if c in kept or not _is_row_number(c, values)}


def _choose_embedding(
    columns: Sequence[Column], numeric_columns: Sequence[Column], kept: Collection[Column], has_text: bool
) -> list[Column]:
    """Return the columns of the item's embedding, or none if the table has a column for each feature."""
    embeddings = _find_embeddings(numeric_columns)
    if requested := [e for e in embeddings if any(column in kept for column in e.columns)]:
        return [column for embedding in requested for column in embedding.columns if column in kept]
    named = [embedding for embedding in embeddings if embedding.has_embedding_name]
    for column in columns:
        is_named = _is_embedding_name(column.normalized_name)
        if not named and column not in numeric_columns and (is_named or _is_unreadable_vector(column)):
            content = "text" if column.is_text else column.cells.type
            raise EvaluationError(
                f"{column} may be the embedding, but it contains {content}: "
                f"save it as a flat list of numbers for each row, or exclude it with --ignore {column.number}"
            )
    if len(named) == 1:
        return named[0].columns
    if len(embeddings) > 1:
        patterns = [repr(embedding.pattern) for embedding in named or embeddings]
        raise EvaluationError(
            f"each of {', '.join(patterns)} may be the embedding: choose with --keep {patterns[0]}, "
            "or join all numeric columns with --keep '*'"
        )
    if not embeddings:
        return []
    embedding = embeddings[0]
    others = [c for c in numeric_columns if c not in embedding.columns and c not in kept]
    if len(embedding.columns) == 1:
        is_ambiguous = len(others) >= max(cells.estimate_vector_length(embedding.columns[0]), 1)
    else:
        is_ambiguous = not all(map(_has_consecutive_integers, others))
    if is_ambiguous and not has_text:
        raise EvaluationError(
            f"{embedding.pattern!r} may be an embedding, and {format_columns(others)} may be metadata: "
            f"use it alone with --keep {embedding.pattern!r}, or join all numeric columns with --keep '*'"
        )
    return embedding.columns


def _is_embedding_name(name: str) -> bool:
    return bool(_EMBEDDING_NAME.fullmatch(name)) and not _DERIVED_NAME.fullmatch(name)


def _reject_derived_columns(numeric_columns: Sequence[Column], kept: Collection[Column]) -> None:
    derived = [column for column in numeric_columns if _DERIVED_NAME.fullmatch(column.normalized_name)]
    if len(derived) < len(numeric_columns) and (unconfirmed := [c for c in derived if c not in kept]):
        numbers = ",".join(str(column.number) for column in unconfirmed)
        raise EvaluationError(
            f"{format_columns(unconfirmed)} may be metadata and not features: "
            f"specify --ignore {numbers} or --keep {numbers}"
        )


def _find_embeddings(numeric_columns: Sequence[Column]) -> list[_Embedding]:
    embeddings = []
    columns_by_prefix: dict[str, list[Column]] = defaultdict(list)
    for column in numeric_columns:
        if cells.is_vector_column(column):
            is_named = _is_embedding_name(column.normalized_name)
            embeddings.append(_Embedding([column], column.name or str(column.number), is_named))
        elif match := re.fullmatch(r"(.*?)[0-9][0-9_.x]*\]?", column.name or ""):
            columns_by_prefix[match[1]].append(column)
    for prefix, group in columns_by_prefix.items():
        is_named = _is_embedding_name(normalize_name(prefix))
        is_one_hot = all(pc.count_distinct(column.cells).as_py() <= 2 for column in group)
        if len(group) > 1 and (is_named or (len(group) >= _MIN_NUMBERED_COLUMN_COUNT and not is_one_hot)):
            embeddings.append(
                _Embedding(group, f"{prefix.removesuffix('[')}*" if prefix else "[0-9]*", is_named)
            )
    return embeddings


def _is_feature(column: Column) -> bool:
    """Return whether most cells are numeric. An invalid cell in such a column is then reported."""
    if column.normalized_name in LABEL_COLUMN_NAMES:
        return False
    if _METADATA_NAME.fullmatch(column.normalized_name) or (column.name in ("", "#") and column.number == 1):
        return _has_fractions(column)  # for example, a refractive index
    if cells.is_vector_column(column):
        return True
    if not column.is_text:
        return cells.is_number_type(column.cells.type)
    fraction = cells.estimate_match_fraction(column, f"{cells.NUMBER_PATTERN}|{_DECORATED_NUMBER_PATTERN}")
    return fraction > 0 and fraction + cells.estimate_match_fraction(column, cells.MISSING_PATTERN) > 0.5


def _is_unreadable_vector(column: Column) -> bool:
    """Return whether the column has binary or base64 data, or numbers nested deeper than a flat list."""

    def contains_vector(data_type: Any, is_in_list: bool) -> bool:
        if not data_type.num_fields:
            return "binary" in str(data_type) or (is_in_list and cells.is_number_type(data_type))
        is_in_list = is_in_list or not pa.types.is_struct(data_type)
        return any(contains_vector(data_type.field(i).type, is_in_list) for i in range(data_type.num_fields))

    if _METADATA_NAME.fullmatch(column.normalized_name):
        return False
    if column.is_text:
        return cells.estimate_match_fraction(column, r"^[A-Za-z0-9+/]{150,}=*$") > 0.5
    return contains_vector(column.cells.type, is_in_list=False)


def _has_repeated_words(column: Column) -> bool:
    return (
        column.is_text
        and cells.estimate_match_fraction(column, r"\pL") > 0.5
        and not _is_feature(column)
        and 2 * pc.count_distinct(column.cells).as_py() <= len(column.cells)
    )


def _has_fractions(column: Column) -> bool:
    if column.is_text:
        return cells.estimate_match_fraction(column, r"^[-+]?\d*[.,]\d*[1-9]\d*$") > 0.5
    return bool(pa.types.is_floating(column.cells.type) and (column.cells.drop_null().to_numpy() % 1).any())


def _has_consecutive_integers(column: Column) -> bool:
    values = set(map(cells.normalize_text, column.cells.to_pylist()))
    return any(values == set(map(str, range(start, start + len(column.cells)))) for start in (0, 1))


def _is_row_number(column: Column, values: FloatArray) -> bool:
    """Return whether the column numbers the rows. Other distinct integers may be ids or features."""
    if len(values) < _MIN_ROW_COUNT_FOR_IDS or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    if np.ptp(values) != len(values) - 1:
        raise EvaluationError(
            f"{column} contains distinct integers, which may be ids: "
            f"specify --ignore {column.number}, or --keep {column.number} if it is a feature"
        )
    return True
