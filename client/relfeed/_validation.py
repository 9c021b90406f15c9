"""Parses the ids, grades and scalars that callers pass, or raises InvalidArgument that names the cause."""

import numbers
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from relfeed._conversion import Id
from relfeed._interchange import get_table_columns, import_foreign_array, unwrap_scalar
from relfeed.errors import InvalidArgument

type Ids = Id | np.integer[Any] | Iterable[Id | np.integer[Any]]
"""One id, or any collection of them."""
type Grades = Mapping[Any, float | None]
"""A grade from 0 to 1 for each id, or None for a skip."""
type Weight = float | Mapping[Any, float]
"""One weight for all labels, or one for each id."""

MAX_COUNT = 2**32 - 1
METRICS = ("cosine", "euclidean", "dot")

_MAX_DURATION_SECONDS = 1e10
_ID_COLUMN_PATTERN = re.compile(r"(?i:(.*[_ .-])?ids?)|.*[a-z]I[dD]s?")
_GRADE_COLUMN_PATTERN = re.compile(r"(?i)(.*_)?(grade|relevance|rating|score|judge?ment)s?|is_.*")
_IDS_HINT = "Pass only the ids; to give each id a grade, use graded={id: grade}"


def parse_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{field} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{field}: {value[:80]!r} is not valid Unicode") from None
    return str.__str__(value)


def parse_count(value: object, field: str) -> int:
    if not isinstance(value, int | numbers.Integral) or value < 0:
        raise InvalidArgument(f"{field} must be a non-negative integer, not {value!r}")
    return min(int(value), MAX_COUNT)


def parse_number(value: object, field: str) -> float:
    number = unwrap_scalar(value)
    if not isinstance(number, float | int | numbers.Real | Decimal):
        raise InvalidArgument(f"{field} must be a number, not {type(value).__name__} {value!r:.80}")
    try:
        return float(number)
    except OverflowError:
        raise InvalidArgument(f"{field} exceeds the range of float64") from None


def parse_duration(value: float | timedelta, field: str) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else parse_number(value, field)
    if not 0 < seconds < _MAX_DURATION_SECONDS:
        raise InvalidArgument(f"{field} must be a positive number of seconds, not {value}")
    return timedelta(seconds=seconds)


def parse_metric(metric: str) -> str:
    if parse_text(metric, "metric") not in METRICS:
        raise InvalidArgument(f"unknown metric {metric!r}: choose from {', '.join(METRICS)}")
    return metric


def parse_id(value: object, field: str) -> Id:
    item_id = unwrap_scalar(value)
    if isinstance(item_id, str):
        return parse_text(item_id, field)
    if isinstance(item_id, numbers.Integral) and not isinstance(item_id, bool):
        return operator.index(item_id)
    message = f"{field}: an id is a string or an integer, not {type(item_id).__name__} {item_id!r:.80}"
    if isinstance(item_id, bool):
        message += f". This looks like a mask. {_IDS_HINT}"
    elif isinstance(item_id, float | tuple | list | dict):
        message += f". {_IDS_HINT}"
    raise InvalidArgument(message)


def parse_id_list(ids: Ids, field: str) -> list[Id]:
    """Return the ids in their order. Mappings and tables are rejected: iterating them yields only keys."""
    values: Any = ids
    if type(values) is not list:
        values = import_foreign_array(values, field)
        if isinstance(values, Mapping) or get_table_columns(values) is not None:
            kind = "mapping" if isinstance(values, Mapping) else "table"
            raise InvalidArgument(f"{field} takes ids, not a {kind} ({type(ids).__name__}). {_IDS_HINT}")
        for method_name in ("tolist", "to_pylist", "to_list"):
            if hasattr(values, method_name):
                values = getattr(values, method_name)()
                break
        is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes | bytearray)
        values = list(values) if is_collection else [values]
    id_types = set(map(type, values))
    if id_types <= {int} or (id_types == {str} and all(map(str.isascii, values))):
        return list(values)
    return [parse_id(value, field) for value in values]


def parse_ids(ids: Ids, field: str) -> list[Id]:
    """Return the ids of a selection of items. Integers that are really a mask or grades are rejected."""
    id_list = parse_id_list(ids, field)
    is_binary = bool(id_list) and all(item_id in (0, 1) for item_id in id_list)
    if (is_binary and len(id_list) > 2) or _is_grade_series(ids, id_list, is_binary):
        raise InvalidArgument(
            f"{field} takes ids, but this {type(ids).__name__} looks like a mask or grades: "
            f"{id_list[:8]}. {_IDS_HINT}. If these are ids, pass set(ids)"
        )
    return id_list


def _is_grade_series(series: Any, values: list[Id], is_binary: bool) -> bool:
    """Return whether `series` is a pandas Series of integer grades, and not a column of ids."""
    if not hasattr(series, "iloc") or is_id_column_name(series.name) or str in map(type, values):
        return False
    if (labels := list(series.index)) == values:
        return False
    if is_id_column_name(series.index.name) or _GRADE_COLUMN_PATTERN.fullmatch(str(series.name)):
        return True
    has_unexplained_duplicates = series.name is None and len(set(values)) < len(values)
    return (is_binary or has_unexplained_duplicates) and labels != list(range(len(labels)))


def is_id_column_name(name: object) -> bool:
    return bool(_ID_COLUMN_PATTERN.fullmatch(str(name)))


def is_keyed_by_ids(values: Any, ids: Sequence[Id]) -> bool:
    """Return whether `values` is a mapping, or a pandas Series whose index holds `ids` in any order.

    An index of row numbers, shuffled or not, counts only if it is named like an id.
    """
    if not hasattr(values, "iloc"):
        return isinstance(values, Mapping)
    labels = set(values.index)
    return labels == set(ids) and (labels != set(range(len(ids))) or is_id_column_name(values.index.name))


def parse_row_ids(ids: Ids, row_count: int) -> list[Id]:
    """Return one id for each of `row_count` vectors."""
    if isinstance(ids, set | frozenset):
        raise InvalidArgument("ids must be in the order of the vectors, and a set has no order")
    id_list = parse_id_list(ids, "ids")
    if len(id_list) != row_count:
        hint = ". Pass the ids themselves, not a column's name" if isinstance(ids, str) else ""
        raise InvalidArgument(f"there are {len(id_list)} ids for {row_count} vectors{hint}")
    return id_list


def parse_grades(grades: Grades, field: str) -> dict[Id, float | None]:
    return {
        item_id: None if grade is None else parse_number(grade, f"{field}[{item_id!r}]")
        for item_id, grade in parse_id_mapping(grades, field, "grade from 0 to 1, or to None to skip").items()
    }


def parse_weight(weight: Weight) -> float | dict[Id, float]:
    if not hasattr(weight, "items"):
        return parse_number(weight, "weight, unless it is {id: weight},")
    return {
        item_id: parse_number(value, f"weight[{item_id!r}]")
        for item_id, value in parse_id_mapping(weight, "weight", "weight").items()
    }


def parse_id_mapping(mapping: Any, field: str, value_description: str) -> dict[Id, Any]:
    """Return a mapping or a pandas Series as a dict."""
    if not hasattr(mapping, "items") or get_table_columns(mapping) is not None:
        raise InvalidArgument(
            f"{field} must map each id to a {value_description}, but it is a {type(mapping).__name__}: "
            "pass dict(zip(ids, values))"
        )
    values: dict[Id, Any] = {}
    for key, value in mapping.items():
        item_id = parse_id(key, field)
        if item_id in values and values[item_id] != value:
            raise InvalidArgument(f"{field} has two values for the id {item_id!r}", "REPEATED_ID")
        values[item_id] = value
    return values
