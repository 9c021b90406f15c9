"""A PostgreSQL table or view with a pgvector column as a source."""

import asyncio
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import psycopg
from psycopg.rows import TupleRow, tuple_row
from psycopg.sql import SQL, Composable, Composed, Identifier, Literal

from relfeed._conversion import FloatArray, Id
from relfeed._operations import FunctionCall, Operation, make_async_method, make_sync_method
from relfeed._validation import parse_metric
from relfeed.errors import InvalidArgument
from relfeed.sources.protocol import Hits, normalize_uuid

type Connection = psycopg.Connection[Any]
type AsyncConnection = psycopg.AsyncConnection[Any]

_OPERATORS = {"cosine": SQL("<=>"), "euclidean": SQL("<->"), "dot": SQL("<#>")}
_OPERATOR_CLASS_METRICS = {"cosine_ops": "cosine", "l2_ops": "euclidean", "ip_ops": "dot"}
_ZERO_VECTOR_DISTANCE = 3.0  # pgvector's cosine distance to a zero vector is NaN; real ones are at most 2

# The vector indexes on the column, and all of those on the tables under a view or a partitioned table.
# Returns the operator class, the key's type, whether the key is an expression, and whether the key is known
# to be the column itself or a cast of it.
_LIST_INDEXES = SQL("""
    WITH RECURSIVE target AS (SELECT {table_name}::regclass::oid AS id),
    edge(parent, child) AS NOT MATERIALIZED (
        SELECT ev_class, refobjid FROM pg_rewrite
        JOIN pg_class ON pg_class.oid = ev_class AND relkind = 'v'
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        WHERE refclassid = 'pg_class'::regclass
        UNION ALL SELECT inhparent, inhrelid FROM pg_inherits
    ),
    relation AS (SELECT id FROM target UNION SELECT child FROM relation JOIN edge ON parent = id)
    SELECT DISTINCT opcname, key_type, indkey[0] = 0,
        indrelid = target.id AND pg_get_indexdef(indexrelid, 1, true)
            IN (quote_ident({vector_name}), '(' || quote_ident({vector_name}) || '::' || key_type || ')')
    FROM target, relation JOIN pg_index ON indrelid = relation.id AND indisvalid
    JOIN pg_opclass ON pg_opclass.oid = indclass[0]
    JOIN pg_am ON pg_am.oid = opcmethod AND amname <> 'btree'
    JOIN pg_type ON pg_type.oid = opcintype AND typname IN ('vector', 'halfvec', 'sparsevec', 'bit')
    JOIN pg_attribute key ON key.attrelid = indexrelid AND key.attnum = 1
    CROSS JOIN format_type(key.atttypid, key.atttypmod) key_type
    WHERE indrelid <> target.id OR EXISTS (
        SELECT FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE classid = 'pg_class'::regclass AND objid = indexrelid AND attname = {vector_name})
""")
_PREFER_INDEX_ORDER = SQL("SELECT set_config('enable_sort', 'off', true)")
_EXPLAIN_SCAN = SQL("EXPLAIN SELECT FROM {table} ORDER BY {key} {operator} '[1]' LIMIT 1")
# By default, an HNSW scan stops at 40 rows, and an IVFFlat scan after one list, before any filter.
# The vector literal loads the extension, which defines these settings.
_WIDEN_SCANS = SQL("""
    SELECT '[1]'::vector,
        set_config('hnsw.iterative_scan', 'strict_order', true),
        set_config('ivfflat.iterative_scan', 'relaxed_order', true),
        set_config('hnsw.ef_search',
            least(greatest({count}, current_setting('hnsw.ef_search')::int), 1000)::text, true)
""")
_SCAN = SQL("""(
    SELECT {query_index}, {id}, {distance} FROM {table}
    WHERE {vector} IS NOT NULL AND {id} IS NOT NULL AND ({filter}) ORDER BY 3 LIMIT {count}
)""")
_SELECT_SAMPLE_ID = SQL("SELECT {id} FROM {table} WHERE {id} IS NOT NULL LIMIT 1")
_SELECT_VECTORS = SQL("SELECT {id}, {vector}::real[] FROM {table} WHERE {vector} IS NOT NULL AND {filter}")


class _Ordering(NamedTuple):
    metric: str
    key: Composable  # the column, cast as in its index


class _BasePgvectorSource[C]:
    _connection_type: type
    _lock_type: type

    def __init__(
        self,
        connection: C,
        table: str,
        *,
        id_column: str = "id",
        vector_column: str = "embedding",
        schema: str | None = None,
        metric: str | None = None,
    ) -> None:
        """`connection` is a psycopg connection, or a factory of them such as `pool.connection`.

        Names are identifiers, never SQL. By default the metric is that of the column's index, and cosine if
        it has none.
        """
        self._connection_factory: Callable[[], Any]
        if isinstance(connection, self._connection_type):
            self._connection_factory, self._lock = lambda: nullcontext(connection), self._lock_type()
        elif callable(connection):
            self._connection_factory, self._lock = connection, nullcontext()
        else:
            raise InvalidArgument(
                f"{type(self).__name__} takes a psycopg.{self._connection_type.__name__} "
                f"or a pool's `connection` method, not {type(connection).__name__}"
            )
        self._names = {
            "table": _parse_identifier(schema, table) if schema else _parse_identifier(table),
            "id": _parse_identifier(id_column),
            "vector": _parse_identifier(vector_column),
        }
        self._id_column, self._vector_column = id_column, vector_column
        self._requested_metric = metric and parse_metric(metric)
        self._ordering: _Ordering | None = None
        self._sample_id: object = None

    def normalize_id(self, item_id: Id) -> Id:
        """A uuid column accepts several spellings of a UUID, but returns only the hyphenated one."""
        return (isinstance(self._sample_id, UUID) and normalize_uuid(item_id)) or item_id

    def _execute_statements(self, *statements: Composable) -> Any:
        """Return the last statement's rows. A rollback restores the caller's settings and transaction."""
        raise NotImplementedError

    def _get_metric(self) -> Operation[str]:
        return (yield from self._get_ordering()).metric

    def _get_ordering(self) -> Operation[_Ordering]:
        self._ordering = self._ordering or (yield from self._detect_ordering())
        return self._ordering

    def _detect_ordering(self) -> Operation[_Ordering]:
        table, column = self._names["table"], self._names["vector"]
        statement = _LIST_INDEXES.format(table_name=table.as_string(), vector_name=self._vector_column)
        indexes = yield FunctionCall(self._execute_statements, (statement,))
        keys_by_metric: dict[str, Composable] = {}
        for operator_class, key_type, is_expression, is_on_column in sorted(indexes, key=lambda row: row[2]):
            metric = _OPERATOR_CLASS_METRICS.get(operator_class.partition("_")[2])
            if metric is None or operator_class.startswith("sparsevec"):
                continue
            key = SQL("{}::{}").format(column, SQL(key_type)) if is_expression else column
            if is_on_column or (yield from self._is_index_used(key, metric)):
                keys_by_metric.setdefault(metric, key)
        if not self._requested_metric and indexes and len(keys_by_metric) != 1:
            names = " and ".join(sorted(keys_by_metric or {index[0] for index in indexes}))
            raise InvalidArgument(
                f"can't infer the metric of {self._vector_column!r} from indexes for {names}: "
                "choose one with metric="
            )
        metric = self._requested_metric or next(iter(keys_by_metric), "cosine")
        return _Ordering(metric, keys_by_metric.get(metric, column))

    def _is_index_used(self, key: Composable, metric: str) -> Operation[bool]:
        """Ask the planner, since only it can tell which table's column a view's column is."""
        statement = _EXPLAIN_SCAN.format(key=key, operator=_OPERATORS[metric], **self._names)
        plan = yield FunctionCall(self._execute_statements, (_PREFER_INDEX_ORDER, statement))
        return any(line.strip().startswith("Order By:") for (line,) in plan)

    def _find_nearest(self, queries: FloatArray, count: int, filter: Any = None) -> Operation[list[Hits]]:
        metric, key = yield from self._get_ordering()
        condition = _build_condition(filter)
        hit_lists = [Hits([], []) for _ in queries]
        # An index scan stops at hnsw.max_scan_tuples, so a short result is repeated as an exact scan. Adding
        # zero makes the distance an expression that no index serves.
        for template, scan_key in ((SQL("{} {} {}"), key), (SQL("({} {} {}) + 0"), self._names["vector"])):
            scans = []
            for index, query in enumerate(queries.astype(float).tolist()):
                if len(hit_lists[index]) < count:
                    hit_lists[index] = Hits([], [])
                    distance = template.format(scan_key, _OPERATORS[metric], str(query))
                    options = {
                        "query_index": index,
                        "distance": distance,
                        "filter": condition,
                        "count": count,
                    }
                    scans.append(_SCAN.format(**options, **self._names))
            if not scans:
                break
            statement = SQL("SELECT * FROM ({}) hits ORDER BY 1, 3").format(SQL(" UNION ALL ").join(scans))
            rows = yield FunctionCall(self._execute_statements, (_WIDEN_SCANS.format(count=count), statement))
            for index, value, distance_value in rows:
                hit_lists[index].append(_convert_id(value))
                hit_lists[index].scores.append(
                    -(_ZERO_VECTOR_DISTANCE if math.isnan(distance_value) else distance_value)
                )
        return hit_lists

    def _fetch_vectors(self, ids: list[Id]) -> Operation[dict[Id, FloatArray]]:
        if self._sample_id is None:
            rows = yield FunctionCall(self._execute_statements, (_SELECT_SAMPLE_ID.format(**self._names),))
            self._sample_id = rows[0][0] if rows else None
        keys = {item_id: self.normalize_id(item_id) for item_id in ids if self._can_column_hold(item_id)}
        condition = _build_condition({self._id_column: list(keys.values())})
        statement = _SELECT_VECTORS.format(filter=condition, **self._names)
        rows = yield FunctionCall(self._execute_statements, (statement,))
        vectors = {_convert_id(value): np.array(vector, np.float32) for value, vector in rows}
        if len(vectors) < len(rows):
            raise InvalidArgument("id_column must be unique, but several rows share an id", "REPEATED_ID")
        return {item_id: vectors[key] for item_id, key in keys.items() if key in vectors}

    def _can_column_hold(self, item_id: Id) -> bool:
        """An id of another type than the column's would make the whole statement fail."""
        if isinstance(self._sample_id, UUID):
            return normalize_uuid(item_id) is not None
        if isinstance(item_id, int):
            return isinstance(self._sample_id, int)
        return not isinstance(self._sample_id, int | None) and "\0" not in item_id


def _parse_identifier(*parts: str) -> Identifier:
    if not all(isinstance(part, str) and part and "\0" not in part for part in parts):
        raise InvalidArgument(f"{parts!r} is not the name of a table or column")
    return Identifier(*parts)


def _build_condition(filter: Any) -> Composable:
    if isinstance(filter, Composable):
        return filter
    if not isinstance(filter, Mapping | None):
        raise InvalidArgument(
            f"filter must map columns to values, or be built with psycopg.sql, not a {type(filter).__name__}"
        )
    tests = [_build_membership_test(_parse_identifier(name), value) for name, value in (filter or {}).items()]
    return SQL(" AND ").join([SQL("true"), *tests])


def _build_membership_test(column: Identifier, value: Any) -> Composed:
    is_collection = isinstance(value, list | tuple | set | frozenset | range | np.ndarray)
    values = list(value) if is_collection else [value]
    literals = [Literal(v.item() if isinstance(v, np.generic) else v) for v in values if v is not None]
    tests: list[Composable] = [SQL("{} IN ({})").format(column, SQL(", ").join(literals))] if literals else []
    if len(literals) < len(values):
        tests.append(SQL("{} IS NULL").format(column))
    return SQL("({})").format(SQL(" OR ").join(tests or [SQL("false")]))


def _convert_id(value: object) -> Id:
    return value if isinstance(value, int) else str(value)


class PgvectorSource(_BasePgvectorSource[Connection | Callable[[], AbstractContextManager[Connection]]]):
    """Integer ids stay integers; others, such as UUIDs, become strings. Requires pgvector 0.8 or later.

    A filter maps each column to a value or a list of values, or is a condition built with `psycopg.sql`.
    """

    _connection_type, _lock_type = psycopg.Connection, threading.Lock

    metric = make_sync_method(_BasePgvectorSource[Any]._get_metric)
    nearest = make_sync_method(_BasePgvectorSource[Any]._find_nearest)
    fetch = make_sync_method(_BasePgvectorSource[Any]._fetch_vectors)

    def _execute_statements(self, *statements: Composable) -> list[TupleRow]:
        with (
            self._lock,
            self._connection_factory() as connection,
            connection.transaction(force_rollback=True),
            connection.cursor(row_factory=tuple_row) as cursor,
        ):
            for statement in statements:
                cursor.execute(statement, prepare=False)
            return list(cursor.fetchall())


class AsyncPgvectorSource(
    _BasePgvectorSource[AsyncConnection | Callable[[], AbstractAsyncContextManager[AsyncConnection]]]
):
    """The same as `PgvectorSource`, over an `AsyncConnection`."""

    _connection_type, _lock_type = psycopg.AsyncConnection, asyncio.Lock

    metric = make_async_method(_BasePgvectorSource[Any]._get_metric)
    nearest = make_async_method(_BasePgvectorSource[Any]._find_nearest)
    fetch = make_async_method(_BasePgvectorSource[Any]._fetch_vectors)

    async def _execute_statements(self, *statements: Composable) -> list[TupleRow]:
        async with (
            self._lock,
            self._connection_factory() as connection,
            connection.transaction(force_rollback=True),
            connection.cursor(row_factory=tuple_row) as cursor,
        ):
            for statement in statements:
                await cursor.execute(statement, prepare=False)
            return list(await cursor.fetchall())
