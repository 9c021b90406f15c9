"""A user's queries and judgments: from arrays in an .npz file, or from TREC qrels and run files."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from relfeed_service.methods.arrays import FloatArray
from relfeed_service.tools.evaluate.datasets import (
    EvaluationError,
    JudgedQuery,
    Qrels,
    ScoredRows,
    validate_vectors,
)
from relfeed_service.tools.evaluate.loaders.arrays import Array, NpzArchive
from relfeed_service.tools.evaluate.loaders.tables import read_lines

type ValuesByQuery = dict[str, dict[str, float]]
"""Maps a query id and an item id to a grade or a score."""

_QRELS_LAYOUT = "QUERY 0 DOCUMENT GRADE"
_RUN_LAYOUT = "QUERY Q0 DOCUMENT RANK SCORE TAG"
# For each field count, the indices of the query id, the item id and the value. Three fields are BEIR's qrels.
_QRELS_FIELDS = {4: (0, 2, 3), 3: (0, 1, 2)}
_RUN_FIELDS = {6: (0, 2, 4), 5: (0, 2, 4)}


@dataclass(frozen=True, eq=False)
class QueryData:
    """The parts of a query set, each keyed by query id."""

    row_by_item_id: Mapping[str, int]
    grades: ValuesByQuery
    vectors: Mapping[str, FloatArray] | None
    engine_results: Mapping[str, ScoredRows] | None


def index_ids(ids: Iterable[object], expected_count: int, noun: str) -> dict[str, int]:
    """Return the row of each id, after checking that there is one unique id for each of the `noun`."""
    row_by_id: dict[str, int] = {}
    for row, value in enumerate(ids):
        item_id = value.decode() if isinstance(value, bytes) else str(value)
        if row_by_id.setdefault(item_id, row) != row:
            raise EvaluationError(f"two of the {noun} have the id {item_id!r}")
    if len(row_by_id) != expected_count:
        raise EvaluationError(
            f"{expected_count:,} {noun} need one id each, but there are {len(row_by_id):,} ids"
        )
    return row_by_id


def read_trec_qrels(path: Path) -> ValuesByQuery:
    return _group_by_query(_parse_trec_lines(path, _QRELS_FIELDS, _QRELS_LAYOUT))


def read_trec_run(path: Path, row_by_item_id: Mapping[str, int]) -> dict[str, ScoredRows]:
    """Return each query's result. As in trec_eval, the scores determine the order, not the ranks."""
    results = {}
    for query_id, scores in _group_by_query(_parse_trec_lines(path, _RUN_FIELDS, _RUN_LAYOUT)).items():
        if unknown_id := next((item_id for item_id in scores if item_id not in row_by_item_id), None):
            raise EvaluationError(
                f"query {query_id!r} retrieves {unknown_id!r}, which has no vector; "
                f"the first item's id is {next(iter(row_by_item_id))!r}"
            )
        rows = np.array([row_by_item_id[item_id] for item_id in scores])
        order = np.argsort(rows)
        results[query_id] = ScoredRows(rows[order], np.array(list(scores.values()))[order])
    return results


def _parse_trec_lines(
    path: Path, indices_by_field_count: Mapping[int, tuple[int, int, int]], layout: str
) -> Iterator[tuple[str, str, float]]:
    field_count = None
    for line_number, line in enumerate(read_lines(path), 1):
        fields = line.split()
        if not fields or fields[0].startswith("#") or fields[0] == "query-id":
            continue
        field_count = field_count or len(fields)
        try:
            query_id, item_id, text = (fields[index] for index in indices_by_field_count[field_count])
            value = float(text)
        except KeyError, IndexError, ValueError:
            value = math.nan
        if len(fields) != field_count or not math.isfinite(value):
            raise EvaluationError(f"line {line_number} is {line.strip()[:80]!r}, but the format is {layout}")
        yield query_id, item_id, value


def _group_by_query(entries: Iterable[tuple[str, str, float]]) -> ValuesByQuery:
    values: ValuesByQuery = defaultdict(dict)
    for query_id, item_id, value in entries:
        if (first_value := values[query_id].setdefault(item_id, value)) != value:
            raise EvaluationError(
                f"query {query_id!r} has both {first_value:g} and {value:g} for {item_id!r}"
            )
    if not values:
        raise EvaluationError("there are no entries")
    return dict(values)


def read_npz_queries(archive: NpzArchive, item_count: int, scores_array: str | None) -> QueryData:
    """Read `queries`, `qrels` and the engine's scores. Ids are row numbers unless `qrels` has text."""
    vectors = validate_vectors(archive.read_array("queries"), "queries")
    qrels, shape = archive.read_array("qrels"), (len(vectors), item_count)
    has_text_ids = qrels.dtype.kind in "US"
    query_ids = index_ids(
        archive.read_array("query_ids") if has_text_ids else range(shape[0]), shape[0], "queries"
    )
    item_ids = index_ids(
        archive.read_array("ids") if has_text_ids else range(item_count), item_count, "items"
    )
    entries = qrels.astype(str) if has_text_ids else _validate_numeric_qrels(qrels, shape, archive)
    if entries.ndim != 2 or entries.shape[1] not in (2, 3):
        raise EvaluationError(f"qrels of shape {qrels.shape} must have the columns query, item[, grade]")
    format_id = str if has_text_ids else lambda row: str(int(row))
    grades = _group_by_query(
        (format_id(query), format_id(item), float(grade[0]) if grade else 1.0)
        for query, item, *grade in entries
    )
    engine_results = None
    if scores_name := scores_array or archive.find_name("scores"):
        engine_results = dict(zip(query_ids, _split_scores(archive, scores_name, shape), strict=True))
    return QueryData(item_ids, grades, dict(zip(query_ids, vectors, strict=True)), engine_results)


def _validate_numeric_qrels(qrels: Array, shape: tuple[int, int], archive: NpzArchive) -> Array:
    """Return rows of (query row, item row[, grade]), from those or from a matrix of grades of `shape`."""
    if not np.isfinite(qrels).all():
        raise EvaluationError("qrels contains NaN or infinity")
    if qrels.shape == shape:
        return np.column_stack([np.argwhere(qrels), qrels[qrels != 0]])
    if qrels.ndim != 2 or qrels.shape[1] not in (2, 3):
        return qrels
    is_invalid = ((qrels[:, :2] < 0) | (qrels[:, :2] >= shape) | (qrels[:, :2] % 1 != 0)).any(axis=1)
    if is_invalid.any():
        raise EvaluationError(
            f"qrels contains {qrels[is_invalid.argmax()].tolist()}, but it must contain row numbers from 0, "
            f"of {shape[0]:,} queries and {shape[1]:,} items"
        )
    ids = archive.read_optional_array("ids")
    if ids is None or ids.dtype.kind not in "iu" or np.array_equal(ids, np.arange(shape[1])):
        return qrels
    if np.isin(qrels[:, 1], ids).all():
        raise EvaluationError(
            "the integers in qrels may be row numbers or values of `ids`: "
            "for row numbers, omit `ids`; for ids, save qrels.astype(str) and add `query_ids`"
        )
    return qrels


def _split_scores(archive: NpzArchive, name: str, shape: tuple[int, int]) -> Iterator[ScoredRows]:
    """Yield each query's result. NaN and -inf mark the items that the engine did not retrieve."""
    scores = archive.read_array(name)
    if scores.shape != shape or scores.dtype.kind not in "fiu" or np.isposinf(scores).any():
        raise EvaluationError(
            f"array {name!r} must contain a score below +inf for each query and item, in the shape {shape}, "
            f"but it is {scores.dtype} of shape {scores.shape}"
        )
    for query_scores in scores:
        rows = np.flatnonzero(np.isfinite(query_scores))
        yield ScoredRows(rows, query_scores[rows].astype(np.float64))


def join_query_data(
    data: QueryData, dimension: int, min_grade: float | None
) -> tuple[list[JudgedQuery], list[str]]:
    """Return the queries that can be evaluated, and a remark on each kind of omission."""
    omitted_ids: dict[str, list[str]] = defaultdict(list)
    queries, unknown_item_count = [], 0
    for query_id, grades in sorted(data.grades.items(), key=lambda entry: (len(entry[0]), entry[0])):
        gains = {item: grade for item, grade in grades.items() if grade > 0 and grade >= (min_grade or 0)}
        known_ids = [item_id for item_id in gains if item_id in data.row_by_item_id]
        vector = None if data.vectors is None else data.vectors.get(query_id)
        result = None if data.engine_results is None else data.engine_results.get(query_id)
        if not gains:
            omitted_ids["no relevant item"].append(query_id)
        elif data.vectors is not None and vector is None:
            omitted_ids["no vector"].append(query_id)
        elif data.engine_results is not None and (result is None or not len(result.rows)):
            omitted_ids["no engine result"].append(query_id)
        else:
            if vector is not None and len(vector) != dimension:
                raise EvaluationError(
                    f"the queries have {len(vector)} dimensions, but the items have {dimension}"
                )
            rows = np.array([data.row_by_item_id[item_id] for item_id in known_ids], np.intp)
            known_gains = np.array([gains[item_id] for item_id in known_ids], float)
            qrels = Qrels(rows, known_gains, np.array(sorted(gains.values(), reverse=True)))
            queries.append(JudgedQuery(vector, qrels, result))
            unknown_item_count += len(gains) - len(known_ids)
    remarks = [f"queries omitted for {reason}: {_format_ids(ids)}" for reason, ids in omitted_ids.items()]
    if not queries:
        raise EvaluationError(f"no query can be evaluated; {'; '.join(remarks)}")
    if not any(len(query.qrels.rows) for query in queries):
        judged_id = next(chain.from_iterable(data.grades.values()))
        raise EvaluationError(
            f"no relevant item of the qrels has a vector: the qrels have ids such as {judged_id!r}, "
            f"and the items {next(iter(data.row_by_item_id))!r}"
        )
    if unknown_item_count:
        remarks.append(f"relevant items without a vector, counted as missed: {unknown_item_count:,}")
    return queries, remarks


def _format_ids(ids: Sequence[str]) -> str:
    return f"{len(ids):,} (such as {ids[0]!r})"
