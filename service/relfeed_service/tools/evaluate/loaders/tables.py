"""Tables before their columns have roles, and the formats that Arrow reads: Parquet and JSON Lines."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from relfeed_service.tools.evaluate.datasets import EvaluationError

LABEL_COLUMN_NAMES = ("label", "labels", "class", "class name", "category", "target")

_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON_BLOCK_BYTES = 1 << 24  # the maximum length of a line


def normalize_name(name: str) -> str:
    """Return a column name as lowercase words: `imageId` and `IMAGE_ID` become `image id`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().casefold()


@dataclass(frozen=True, eq=False)
class Column:
    number: int  # from 1
    name: str | None  # None if the table has no header
    cells: Any  # a pyarrow array; text is stripped, and missing text is ""

    def __str__(self) -> str:
        return f"column {self.name[:60]!r}" if self.name else f"column {self.number}"

    @cached_property
    def normalized_name(self) -> str:
        return normalize_name(self.name or "")

    @property
    def is_text(self) -> bool:
        return bool(self.cells.type == pa.large_string())


@dataclass(frozen=True, eq=False)
class Table:
    columns: list[Column]
    line_numbers: Sequence[int] | None = None  # the last line of each row, in a text file
    delimiter: str | None = None

    def describe_cell(self, column: Column, row: SupportsIndex) -> str:
        """Return the location and the value of a cell, for an error message."""
        row = index(row)
        location = f"row {row + 1}" if self.line_numbers is None else f"line {self.line_numbers[row]}"
        value = column.cells[row].as_py()
        return f"{location}, {column} " + ("is empty" if value in (None, "") else f"contains {value!r:.60}")

    def find_column(self, name: str) -> Column:
        """Return the column with this exact name, else with this normalized name, else with this number."""
        normalized = normalize_name(name)
        matches = (
            [column for column in self.columns if column.name == name]
            or [column for column in self.columns if normalized and column.normalized_name == normalized]
            or [column for column in self.columns if str(column.number) == name]
        )
        if len(matches) != 1:
            raise EvaluationError(
                f"{len(matches) or 'no'} columns are named {name!r}: specify a name from the header, "
                f"or a number from 1 to {len(self.columns)}"
            )
        return matches[0]


def remove_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_BY_SUFFIX else path


def open_binary(path: Path) -> BinaryIO:
    """Open `path` for reading, and decompress it if its suffix names a compression format."""
    compression = _COMPRESSION_BY_SUFFIX.get(path.suffix.lower())
    file = path.open("rb")
    return cast(BinaryIO, pa.input_stream(file, compression)) if compression else file


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, with their line endings."""
    with io.TextIOWrapper(open_binary(path), encoding="utf-8-sig", newline="") as file:
        try:
            return file.readlines()
        except UnicodeError:
            raise EvaluationError("the file is not UTF-8 text: save it as UTF-8") from None


def read_parquet(path: Path) -> Table:
    with open_binary(path) as file:
        return _convert_arrow_table(pyarrow.parquet.ParquetFile(file).read())


def read_json_lines(path: Path) -> Table:
    with open_binary(path) as file:
        try:
            arrow_table = pyarrow.json.read_json(file, pyarrow.json.ReadOptions(block_size=_JSON_BLOCK_BYTES))
        except pa.ArrowInvalid as error:
            raise EvaluationError(f"expected JSON Lines, with one object on each line: {error}") from None
    return _convert_arrow_table(arrow_table)


def _convert_arrow_table(arrow_table: Any) -> Table:
    if not arrow_table.num_rows:
        raise EvaluationError("the table has no rows")
    columns = []
    for number, (name, chunks) in enumerate(
        zip(arrow_table.column_names, arrow_table.columns, strict=True), 1
    ):
        cells = chunks.combine_chunks()
        if isinstance(cells, pa.ExtensionArray):
            cells = cells.storage
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if cells.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string())).fill_null("")
        columns.append(Column(number, name, cells))
    return Table(columns)
