"""Locates the table in delimited text: its delimiter, its header and its rows. `csv` does the tokenizing."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path

import pyarrow as pa

from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders.cells import (
    BRACKETED_VECTOR_PATTERN,
    MISSING_PATTERN,
    is_numeric_text,
)
from relfeed_service.tools.evaluate.loaders.tables import (
    LABEL_COLUMN_NAMES,
    Column,
    Table,
    normalize_name,
    read_lines,
)

_DELIMITERS = "\t;|, "  # in a tie, the one that is less likely to occur inside a cell comes first
_SAMPLE_ROW_COUNT, _CHUNK_ROW_COUNT = 60, 2000
_MAX_CELL_LENGTH = 1 << 24
_MIN_REGULAR_ROW_FRACTION = 0.8


@dataclass(frozen=True)
class _Row:
    line_number: int
    cells: list[str]  # stripped, without trailing empty cells
    field_count: int  # with them


def read_delimited(path: Path, label_column: str | None) -> Table:
    """Read a table of features. Title lines above it are skipped, and the header is optional."""
    lines = [line.replace("\N{MINUS SIGN}", "-") for line in read_lines(path)]
    delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(lines, candidate))
    rows = _parse_rows(lines, delimiter)
    sample = list(islice(rows, _SAMPLE_ROW_COUNT))
    if _is_word2vec_count_line(sample, delimiter):
        return _build_word2vec_table(sample[0], list(chain(sample[1:], rows)))
    header, start = _find_header(sample, label_column)
    return _build_table(header, chain(sample[start:], rows), delimiter)


def read_delimited_labels(path: Path, item_count: int, label_column: str | None) -> Table:
    """Read a file with a row for each item: one label, or metadata in several columns."""
    lines = read_lines(path)
    delimiter = next((candidate for candidate in _DELIMITERS if _has_columns(lines, candidate)), "\t")
    rows = list(_parse_rows(lines, delimiter))
    # A header is directly above the items' rows, and may follow a title.
    header_index = len(rows) - item_count - 1
    if header_index >= 0:
        header, *data_rows = table_rows = rows[header_index:]
        if _names_label_column(table_rows, label_column) or (header_index == 0 and _is_outlier_row(rows)):
            return _build_table(header, data_rows, delimiter)
    has_header = bool(rows) and _names_label_column(rows, label_column)
    return _build_table(rows[0] if has_header else None, rows[has_header:], delimiter)


def _parse_rows(lines: Sequence[str], delimiter: str, strict: bool = True) -> Iterator[_Row]:
    """Yield the rows that are not blank."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    quote = None if strict and _has_literal_quotes(lines, delimiter) else '"'
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quotechar=quote)
    try:
        for fields in reader:
            cells = list(map(str.strip, fields))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(reader.line_num, cells, len(cells if delimiter == " " else fields))
    except csv.Error as error:
        raise EvaluationError(f"line {reader.line_num}: {error}; check for an unclosed quote") from None


def _has_literal_quotes(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `"` is an ordinary character, as in word2vec text and TensorFlow projector metadata.

    That is so if some line is malformed as CSV, and every line after the first has the same field count.
    """
    if delimiter not in "\t ":
        return False
    try:
        for line in lines:
            if '"' in line:
                next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return len({line.rstrip(" \r\n").count(delimiter) for line in lines[1:] if line.strip()}) == 1
    return False


def _sample_rows(lines: Sequence[str], delimiter: str) -> list[_Row]:
    """Return the first rows. Each line is parsed separately if quotes are literal."""
    head = lines[: 100 * _SAMPLE_ROW_COUNT]
    if _has_literal_quotes(head[:_SAMPLE_ROW_COUNT], delimiter):
        head = [line.replace('"', "'") for line in head[:_SAMPLE_ROW_COUNT]]
    return list(islice(_parse_rows(head, delimiter, strict=False), _SAMPLE_ROW_COUNT))


def _select_regular_rows(rows: Sequence[_Row]) -> list[_Row]:
    """Return the rows that have the most common field count."""
    frequencies = Counter(row.field_count for row in rows)
    modal_count = max(frequencies, key=lambda count: (frequencies[count], count), default=0)
    return [row for row in rows if row.field_count == modal_count]


def _score_delimiter(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """Return the number of characters in numeric cells, and the number of rows that are split alike."""
    sample = _sample_rows(lines, delimiter)
    rows = _select_regular_rows(sample)
    cells = [cell for row in rows for cell in row.cells]
    if rows and rows[0].field_count == 1:
        # An unsplit line of numbers would match as one vector or as one number with separators.
        return sum(len(cell) for cell in cells if re.match(BRACKETED_VECTOR_PATTERN, cell)), 0
    numeric_cells = list(filter(is_numeric_text, cells))
    is_prose = 2 * len(rows) < len(sample) or (delimiter == " " and 2 * len(numeric_cells) < len(cells))
    return 0 if is_prose else sum(map(len, numeric_cells)), len(rows)


def _has_columns(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `delimiter` separates the columns of a labels file, and is not part of the labels."""
    sample = _sample_rows(lines, delimiter)
    rows = _select_regular_rows(sample)
    if not rows or rows[0].field_count == 1 or len(rows) < _MIN_REGULAR_ROW_FRACTION * len(sample):
        return False
    # Class names such as "sea lion" repeat; lines such as "17 cat" do not.
    return delimiter != " " or 2 * len(set(lines)) > len(lines)


def _is_outlier_row(rows: Sequence[_Row]) -> bool:
    """Return whether the first row has a value of its own in some column whose other values repeat."""
    for index, cell in enumerate(rows[0].cells):
        values = {row.cells[index] for row in rows[1:] if index < len(row.cells)}
        if cell not in values and 2 * len(values) <= len(rows):
            return True
    return False


def _build_table(header: _Row | None, rows: Iterable[_Row], delimiter: str) -> Table:
    column_count = len(header.cells) if header else 0
    chunks, line_numbers = [], []
    for batch in batched(rows, _CHUNK_ROW_COUNT, strict=False):
        column_count = column_count or max(len(row.cells) for row in batch[:_SAMPLE_ROW_COUNT])
        for row in batch:
            if len(row.cells) > column_count:
                reference = (
                    f"the header in line {header.line_number} has" if header else "the first rows have"
                )
                raise EvaluationError(
                    f"line {row.line_number} has {len(row.cells)} fields, but {reference} {column_count}: "
                    f"name every column, and quote any cell that contains {delimiter!r}"
                )
            line_numbers.append(row.line_number)
            row.cells.extend([""] * (column_count - len(row.cells)))
        transposed = zip(*(row.cells for row in batch), strict=True)
        chunks.append([pa.array(cells, pa.large_string()) for cells in transposed])
    if not chunks:
        raise EvaluationError("the file has a header but no rows" if header else "the file is empty")
    arrays = map(pa.concat_arrays, zip(*chunks, strict=True))
    names = header.cells if header else [None] * column_count
    columns = [Column(index + 1, names[index], cells) for index, cells in enumerate(arrays)]
    return Table(columns, line_numbers, delimiter)


def _is_word2vec_count_line(sample: Sequence[_Row], delimiter: str) -> bool:
    """Return whether the first line is "COUNT DIMENSION", above lines of a word and its components."""
    if delimiter != " " or len(sample) < 2 or len(sample[1].cells) < 3:
        return False
    return sample[0].cells[0].isdecimal() and sample[0].cells[1:] == [str(len(sample[1].cells) - 1)]


def _build_word2vec_table(count_line: _Row, rows: Sequence[_Row]) -> Table:
    word_count, dimension = map(int, count_line.cells)
    if len(rows) != word_count:
        raise EvaluationError(
            f"line {count_line.line_number} declares {word_count:,} vectors, but the file has {len(rows):,}"
        )
    names = ["id", *(f"embedding_{index}" for index in range(dimension))]
    return _build_table(_Row(count_line.line_number, names, len(names)), rows, " ")


def _find_header(sample: Sequence[_Row], label_column: str | None) -> tuple[_Row | None, int]:
    """Return the header, if there is one, and the index of the first data row."""
    numeric_indices = [
        {index for index, cell in enumerate(row.cells) if is_numeric_text(cell)} for row in sample
    ]
    lower_half = numeric_indices[len(sample) // 2 :]
    frequencies = Counter(chain.from_iterable(lower_half))
    numeric_columns = {index for index, count in frequencies.items() if 2 * count >= len(lower_half)}
    if not numeric_columns:
        # A table of text has a header: its first row of several cells.
        start = next((index for index, row in enumerate(sample) if sum(map(bool, row.cells)) > 1), 0)
        return (sample[start], start + 1) if sample else (None, 0)

    start = len(sample) - 1
    for index, row in enumerate(sample[:-1]):
        if len(row.cells) <= max(numeric_columns):
            continue
        if sum(map(bool, row.cells)) > 1 and (
            _names_label_column(sample[index:], label_column) or _numbers_columns(row, sample[index + 1])
        ):
            return row, index + 1
        if 2 * len(numeric_indices[index] & numeric_columns) >= len(numeric_columns):
            start = index
            break
    while start and _is_incomplete_data_row(sample[start - 1], numeric_columns):
        start -= 1
    has_header = start > 0 and len(sample[start - 1].cells) >= min(2, len(sample[start].cells))
    return sample[start - 1] if has_header else None, start


def _is_incomplete_data_row(row: _Row, numeric_columns: set[int]) -> bool:
    """Return whether `row` has the width of a data row, and only numbers or missing values as features."""
    cells = [cell for index, cell in enumerate(row.cells) if index in numeric_columns]
    is_wide_enough = len(row.cells) > 1 and row.field_count > max(numeric_columns)
    return is_wide_enough and all(is_numeric_text(cell) or re.match(MISSING_PATTERN, cell) for cell in cells)


def _names_label_column(rows: Sequence[_Row], label_column: str | None) -> bool:
    """Return whether the first row has the name of a label column, which does not recur below it."""
    names = (*LABEL_COLUMN_NAMES, normalize_name(label_column or "label"))
    return any(
        normalize_name(cell) in names
        and not is_numeric_text(cell)
        and not any(row.cells[index : index + 1] == [cell] for row in rows[1:])
        for index, cell in enumerate(rows[0].cells)
    )


def _numbers_columns(row: _Row, next_row: _Row) -> bool:
    """Return whether `row` numbers the columns from 0, as the default header of pandas does."""
    numbers = list(filter(is_numeric_text, row.cells))
    is_integer_table = all(map(str.isdigit, filter(is_numeric_text, next_row.cells)))
    return numbers == list(map(str, range(len(numbers)))) and len(numbers) >= (5 if is_integer_table else 2)
