"""Converts a column's cells to numbers, vectors or class labels. An invalid cell is reported by location."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relfeed_service.methods.arrays import BoolArray, FloatArray
from relfeed_service.tools.evaluate.datasets import EvaluationError
from relfeed_service.tools.evaluate.loaders.tables import Column, Table

# These patterns are valid both for `re` and for Arrow's RE2.
_EXPONENT = r"([eE][-+]?[0-9]+)?"
_GROUPED_DIGITS = r"[-+]?[1-9][0-9]{0,2}(%s[0-9]{3})+"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_BY_MARK = {
    mark: rf"^(({_GROUPED_DIGITS % f'[{other}]'}|[-+]?[0-9]+)([{mark}][0-9]*)?|[-+]?[{mark}][0-9]+)"
    rf"{_EXPONENT}$"
    for mark, other in _OTHER_MARK.items()
}
_COMPONENT = rf"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}"
_COMPONENT_SEPARATOR = r"(\s*[,;|]\s*|\s+)"
NUMBER_PATTERN = "|".join(_NUMBER_BY_MARK.values())
MISSING_PATTERN = r"(?i)^(|na|n/a|nan|null|none|-|\?|#.*|[-+]?inf(inity)?)$"
# As Python, NumPy, PyTorch, JSON or Postgres print a vector.
BRACKETED_VECTOR_PATTERN = r"(?s)^((array|tensor)\(\[|[\[{])[^:]*[0-9].*[\]})]$"
_SEQUENCE_PATTERN = rf"^\(?\s*{_COMPONENT}({_COMPONENT_SEPARATOR}{_COMPONENT})+\s*\)?$"
# Excludes dates and telephone numbers, which are also sequences of numbers.
_VECTOR_EVIDENCE_PATTERN = r"\.[0-9]|^\(.*, .*\)$|([0-9]+[^0-9]+){7}"
_FORMATTED_NUMBER_PATTERN = rf"^\(?({_GROUPED_DIGITS % '[ ,.]'}([.,][0-9]+)?|[0-9]+[.,][0-9]+)\)?$"

_MISSING_LABELS = ("", "NaN", "nan", "NAN", "NULL", "null", "None", "NA", "<NA>", "N/A", "n/a", "#N/A")
_SAMPLE_SIZE = 200


def is_vector_text(cell: str) -> bool:
    """Return whether `cell` is a vector such as `[0.1, 0.2]`, `(0.1, 0.2)` or `0.1 0.2`."""
    return bool(
        re.match(BRACKETED_VECTOR_PATTERN, cell)
        or (
            re.match(_SEQUENCE_PATTERN, cell)
            and re.search(_VECTOR_EVIDENCE_PATTERN, cell)
            and not re.match(_FORMATTED_NUMBER_PATTERN, cell)
        )
    )


def is_numeric_text(cell: str) -> bool:
    return bool(re.match(NUMBER_PATTERN, cell)) or is_vector_text(cell)


def match_cells(cells: Any, pattern: str) -> BoolArray:
    return np.asarray(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False))


def estimate_match_fraction(column: Column, pattern: str) -> float:
    """Return the fraction of a text column's first cells that match `pattern`."""
    return float(match_cells(column.cells[:_SAMPLE_SIZE], pattern).mean())


def is_number_type(data_type: Any) -> bool:
    return any(test(data_type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def is_vector_column(column: Column) -> bool:
    if column.is_text:
        sample = list(filter(None, column.cells[:10].to_pylist()))
        return 2 * sum(map(is_vector_text, sample)) > len(sample)
    is_list = hasattr(column.cells, "value_lengths")
    return is_list and (
        is_number_type(column.cells.type.value_type) or column.cells.type.value_type == pa.bool_()
    )


def estimate_vector_length(column: Column) -> int:
    """Return the number of components in the first cell of a vector column."""
    cell = column.cells[0].as_py()
    return len(re.findall(_COMPONENT, cell) if column.is_text else cell or ())


def detect_decimal_mark(table: Table, columns: Sequence[Column]) -> str:
    """Return the mark that some cell uses in a way that cannot be a thousands separator."""
    certain_cells: dict[str, str] = {}
    possible_cells: dict[str, str] = {}
    for column in columns:
        for mark, other in _OTHER_MARK.items():
            is_last_mark = match_cells(column.cells, rf"[{mark}][^{other}]*$")
            if not is_last_mark.any():
                continue
            possible_cells.setdefault(mark, table.describe_cell(column, is_last_mark.argmax()))
            if mark not in certain_cells:
                is_certain = is_last_mark & ~match_cells(column.cells, f"^{_GROUPED_DIGITS % f'[{mark}]'}$")
                if is_certain.any():
                    certain_cells[mark] = table.describe_cell(column, is_certain.argmax())
    if len(certain_cells) == 2:
        raise EvaluationError(
            f"decimal points and decimal commas are mixed: {certain_cells['.']}, but {certain_cells[',']}"
        )
    ambiguous_cells = [cell for mark, cell in possible_cells.items() if mark == "," or table.delimiter == ";"]
    if ambiguous_cells and (not certain_cells or len(possible_cells) == 2):
        raise EvaluationError(
            f"{ambiguous_cells[-1]}, which may have a decimal mark or a thousands separator: "
            "specify --decimal point or --decimal comma"
        )
    return next(iter(certain_cells), ".")


def parse_features(table: Table, column: Column, decimal_mark: str) -> FloatArray:
    """Return a matrix with one column for a scalar column, or several for a vector column."""
    if is_vector_column(column):
        numbers = _flatten_vectors(table, column)
    elif column.is_text:
        numbers = _parse_numbers(table, column, decimal_mark)
    elif is_number_type(column.cells.type) or pa.types.is_boolean(column.cells.type):
        numbers = column.cells
    else:
        raise EvaluationError(f"{column} has the type {column.cells.type}, but a feature must be a number")
    if not pa.types.is_floating(numbers.type):
        numbers = numbers.cast(pa.float64(), safe=False)
    matrix: FloatArray = numbers.to_numpy(zero_copy_only=False).reshape(len(column.cells), -1)
    if not (is_finite := np.isfinite(matrix).all(axis=1)).all():
        raise EvaluationError(
            f"{table.describe_cell(column, is_finite.argmin())}, but a feature must be a finite number"
        )
    return matrix


def _parse_numbers(table: Table, column: Column, decimal_mark: str) -> Any:
    if not (is_valid := match_cells(column.cells, _NUMBER_BY_MARK[decimal_mark])).all():
        raise EvaluationError(
            f"{table.describe_cell(column, is_valid.argmin())}, but a feature must be a plain number: "
            f"correct it, or exclude the column with --ignore {column.number}"
        )
    ungrouped = pc.replace_substring(column.cells, _OTHER_MARK[decimal_mark], "")
    return pc.utf8_ltrim(pc.replace_substring(ungrouped, decimal_mark, "."), "+")


def _flatten_vectors(table: Table, column: Column) -> Any:
    """Return the components of all vectors, after checking that the vectors have one length."""
    vectors = _split_vector_text(table, column) if column.is_text else column.cells
    lengths = vectors.value_lengths().fill_null(0).to_numpy()
    modal_length = int(np.bincount(lengths)[1:].argmax()) + 1 if lengths.any() else 1
    if (is_irregular := lengths != modal_length).any():
        raise EvaluationError(
            f"{table.describe_cell(column, is_irregular.argmax())}, "
            f"but the other vectors have {modal_length} numbers"
        )
    return vectors.flatten()


def _split_vector_text(table: Table, column: Column) -> Any:
    text = pc.replace_substring_regex(column.cells, r"np\.\w+\(([^()]*)\)|^\w+\(|, *dtype=[\w.]+", r"\1")
    vectors = pc.split_pattern_regex(pc.utf8_trim(text, "[]{}() \r\n"), _COMPONENT_SEPARATOR)
    if not (is_valid := match_cells(vectors.flatten(), f"^{_COMPONENT}$")).all():
        row = pc.list_parent_indices(vectors)[int(is_valid.argmin())].as_py()
        raise EvaluationError(
            f"{table.describe_cell(column, row)}, which is not a complete vector of numbers"
        )
    return vectors


def parse_labels(table: Table, column: Column) -> list[str]:
    """Return a class label for each row. Near-identical spellings, which split a class, are rejected."""
    if pa.types.is_nested(column.cells.type):
        raise EvaluationError(f"{column} has the type {column.cells.type}, but an item needs one label")
    labels = list(map(normalize_text, column.cells.to_pylist()))
    first_row_by_key: dict[str, int] = {}
    for row, label in enumerate(labels):
        if label in _MISSING_LABELS:
            raise EvaluationError(
                f"{table.describe_cell(column, row)}, which is a missing label: label or remove the item"
                + (", or rename the class" if label else "")
            )
        if re.search(r"[\x00-\x1f]", label):
            raise EvaluationError(
                f"{table.describe_cell(column, row)}, with a line break or a control character"
            )
        # Single letters are case-sensitive, because they are distinct classes in character recognition.
        first_row = first_row_by_key.setdefault(
            label.casefold().rstrip(".,;") if len(label) > 1 else label, row
        )
        if labels[first_row] != label:
            raise EvaluationError(
                f"{table.describe_cell(column, row)}, and {table.describe_cell(column, first_row)}: "
                "use one spelling for one class, or clearly different names for two"
            )
    return labels


def normalize_text(value: object) -> str:
    """Return text in NFKC form, with runs of spaces collapsed and `1.0` written as `1`."""
    text = re.sub(" +", " ", unicodedata.normalize("NFKC", "" if value is None else str(value)))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def is_first_value_sole_singleton(values: Sequence[str]) -> bool:
    """Return whether the first value occurs once and every other value repeats, as below a header."""
    return [value for value, count in Counter(values).items() if count == 1] == list(values[:1])
