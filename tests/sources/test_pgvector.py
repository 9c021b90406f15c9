import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from psycopg import sql
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

import relfeed
from relfeed.sources import PgvectorSource, Search, SourceError
from tests.sources.corpus import (
    CATEGORIES,
    QUERIES,
    create_pgvector_table,
    search_exactly,
    split_by_relevance,
)

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)
ORIGIN = np.zeros((1, 2))


@pytest.mark.parametrize("index", ["hnsw", "ivfflat"])
def test_nearest_with_index_scan_returns_full_count(database, postgres_url, index):
    table = create_pgvector_table(database, "euclidean", index)
    with psycopg.connect(postgres_url, autocommit=True, options="-c enable_seqscan=off") as connection:
        source = PgvectorSource(connection, table)
        assert [len(set(hits)) for hits in source.nearest(QUERIES, 1100)] == [1100] * 3
        assert [len(set(hits)) for hits in source.nearest(QUERIES, 150, {"category": 3})] == [150] * 3
        connection.execute("SELECT pg_stat_force_next_flush()")
        scans = "SELECT max(idx_scan) FROM pg_stat_user_indexes WHERE relname = %s"
        assert connection.execute(scans, [table]).fetchone()[0] >= 6
        assert connection.execute("SHOW hnsw.ef_search").fetchone() == ("40",)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=TEXT, value=TEXT)
@example(name='a"; SELECT 1; --', value="' OR true --")
@example(name="100%s {}.%", value="%(x)s \\")
def test_source_with_sql_syntax_in_names_treats_it_as_text(database, name, value):
    schema, table, key, vector, tag = (f"{letter}{name}" for letter in "stkvg")
    with database.transaction(force_rollback=True):
        create = "CREATE SCHEMA {0}; CREATE TABLE {0}.{1} ({2} text, {3} vector(2), {4} text);"
        fill = "INSERT INTO {0}.{1} VALUES ({5}, '[1,2]', {5}), ({6}, '[3,4]', {6})"
        names = map(sql.Identifier, (schema, table, key, vector, tag))
        database.execute(sql.SQL(create + fill).format(*names, value, value + "2"))
        source = PgvectorSource(database, table, schema=schema, id_column=key, vector_column=vector)
        assert source.nearest(ORIGIN + 1, 5, {tag: value}) == [[value]]
        assert {item: v.tolist() for item, v in source.fetch([value, 5]).items()} == {value: [1, 2]}


def test_nearest_with_filter_returns_matching_rows(database):
    table = create_pgvector_table(database, "cosine", index=None)
    database.execute(f"INSERT INTO {table} VALUES (-1, NULL, array_fill(1, ARRAY[16])), (-2, 1, NULL)")
    source = PgvectorSource(database, table)

    def list_matches(filter):
        return set(source.nearest(QUERIES[:1], 2000, filter)[0])

    assert list_matches({}) == set(range(-1, 1200))
    assert list_matches({"category": np.array([1, 2])}) == set(
        np.flatnonzero((CATEGORIES == 1) | (CATEGORIES == 2))
    )
    assert list_matches({"category": [np.int64(1), None], "id": range(-2, 9)}) == {-1, 1, 8}
    assert list_matches({"category": []}) == set()
    assert list_matches(sql.SQL("id % 500 = {} OR id < 0").format(7)) == {-1, 7, 507, 1007}
    with pytest.raises(relfeed.InvalidArgument, match=r"psycopg\.sql, not a str"):
        list_matches("category = 1")


def test_source_with_uuid_halfvec_and_row_factory_returns_vectors(database, postgres_url):
    item = uuid.uuid4()
    database.execute("CREATE TABLE halves (id uuid, embedding halfvec(2))")
    database.execute("INSERT INTO halves VALUES (%s, '[0.5,2]')", [item])
    database.execute("CREATE INDEX ON halves USING hnsw (embedding halfvec_ip_ops)")
    with psycopg.connect(postgres_url, row_factory=dict_row) as connection:
        source = PgvectorSource(connection, "halves")
        assert (source.metric(), source.nearest(ORIGIN, 5)) == ("dot", [[str(item)]])
        assert source.fetch([str(item), "photo.jpg", 5])[str(item)].tolist() == [0.5, 2]
        assert list(source.fetch([item.hex])) == [item.hex]
        assert source.normalize_id(item.hex) == str(item)


def test_source_with_two_metrics_or_duplicate_id_raises(database):
    table = create_pgvector_table(database, "dot", "ivfflat")
    database.execute(f"CREATE INDEX ON {table} USING ivfflat (embedding vector_l2_ops)")
    with pytest.raises(relfeed.InvalidArgument, match="dot and euclidean: choose one with metric="):
        PgvectorSource(database, table).metric()
    assert PgvectorSource(database, table, metric="cosine").nearest(QUERIES[:1], 9) == [
        search_exactly(QUERIES[0], 9, "cosine")
    ]
    with pytest.raises(relfeed.InvalidArgument, match="id_column must be unique"):
        PgvectorSource(database, table, id_column="category").fetch([1])


def test_nearest_in_caller_transaction_keeps_its_state(database, postgres_url):
    table = create_pgvector_table(database, "cosine", index=None)
    with psycopg.connect(postgres_url) as connection:
        source = PgvectorSource(connection, table)
        source.nearest(QUERIES, 300)
        assert connection.info.transaction_status.name == "IDLE"
        connection.execute(f"DELETE FROM {table} WHERE id > 0")
        assert source.nearest(QUERIES[:1], 300) == [[0]]
        with pytest.raises(psycopg.errors.UndefinedColumn):
            source.nearest(QUERIES, 5, {"absent": 1})
        assert connection.execute("SHOW hnsw.iterative_scan").fetchone() == ("off",)
    assert database.execute(f"SELECT count(*) FROM {table}").fetchone() == (1,)


def test_nearest_from_threads_shares_pool_or_connection(database, postgres_url):
    table = create_pgvector_table(database, "cosine", index=None)
    with ConnectionPool(postgres_url, min_size=2) as pool, psycopg.connect(postgres_url) as connection:
        for source in (PgvectorSource(pool.connection, table), PgvectorSource(connection, table)):
            with ThreadPoolExecutor(4) as threads:
                results = list(threads.map(source.nearest, [QUERIES[:1]] * 16, [5] * 16))
            assert results == [[search_exactly(QUERIES[0], 5, "cosine")]] * 16


def test_step_after_connection_loss_records_feedback(client, database, postgres_url):
    table = create_pgvector_table(database, "cosine", index=None)
    with psycopg.connect(postgres_url) as connection:
        search = Search.open(client, PgvectorSource(connection, table), QUERIES[0], hits=20)
        database.execute("SELECT pg_terminate_backend(%s, 10000)", [connection.info.backend_pid])
        with pytest.raises(SourceError, match="All feedback is recorded"):
            search.step(*split_by_relevance(search.select_informative(5).ids))
    resumed = Search(client.session(search.id), PgvectorSource(database, table), filter=None)
    assert len(resumed.feedback()) == 5
    assert resumed.grow() > 100


def test_nearest_in_transaction_on_autocommit_connection_keeps_settings(database):
    source = PgvectorSource(database, create_pgvector_table(database, "cosine", index=None))
    with database.transaction():
        source.nearest(QUERIES, 300)
        with pytest.raises(psycopg.errors.UndefinedColumn):
            source.nearest(QUERIES, 5, {"absent": 1})
        settings = "SELECT current_setting('hnsw.iterative_scan'), current_setting('hnsw.ef_search')"
        assert database.execute(settings).fetchone() == ("off", "40")


def test_nearest_beyond_index_scan_limit_repeats_as_exact_scan(database, postgres_url):
    table = create_pgvector_table(database, "euclidean")
    is_distant = np.isin(np.arange(1200), search_exactly(QUERIES[0], 1200, "euclidean")[-100:])
    database.execute(
        f"UPDATE {table} SET category = -1 WHERE id = ANY(%s)", [np.flatnonzero(is_distant).tolist()]
    )
    options = "-c enable_sort=off -c hnsw.max_scan_tuples=50"
    with psycopg.connect(postgres_url, options=options) as connection:
        hit_lists = PgvectorSource(connection, table).nearest(QUERIES[:1], 30, {"category": -1})
    assert hit_lists == [search_exactly(QUERIES[0], 30, "euclidean", is_distant)]


@pytest.mark.parametrize("key", ["embedding vector_l2_ops", "(embedding::halfvec(16)) halfvec_l2_ops"])
@pytest.mark.parametrize("view_depth", [0, 1, 2])
def test_source_on_view_or_expression_index_uses_that_index(database, postgres_url, key, view_depth):
    relation = table = create_pgvector_table(database, "euclidean", index=None)
    database.execute(f"ALTER TABLE {table} ADD other vector(2)")
    database.execute(f"CREATE INDEX ON {table} USING hnsw (other vector_ip_ops)")
    database.execute(f"CREATE INDEX {table}_index ON {table} USING hnsw ({key})")
    column = "embedding"
    for _ in range(view_depth):
        database.execute(f"CREATE VIEW v{relation} AS SELECT id, {column} AS v{column} FROM {relation}")
        relation, column = f"v{relation}", f"v{column}"
    with psycopg.connect(postgres_url, autocommit=True, options="-c enable_seqscan=off") as connection:
        source = PgvectorSource(connection, relation, vector_column=column)
        assert source.metric() == "euclidean"
        assert source.nearest(QUERIES[:1], 5) == [search_exactly(QUERIES[0], 5, "euclidean")]
        connection.execute("SELECT pg_stat_force_next_flush()")
        scan_count = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = %s"
        assert connection.execute(scan_count, [f"{table}_index"]).fetchone() == (1,)


@pytest.mark.parametrize(
    ("index_definition", "expected_metric"),
    [
        ("(embedding vector_ip_ops) WHERE category = 1", "dot"),
        ("((embedding::halfvec(16)) halfvec_ip_ops) WHERE category = 1", "dot"),
        ("((binary_quantize(embedding)::bit(16)) bit_hamming_ops)", None),
        ("((subvector(embedding, 1, 3)::vector(3)) vector_l2_ops)", None),
        ("(embedding vector_l1_ops)", None),
    ],
)
def test_metric_with_unusual_index_is_inferred_or_required(database, index_definition, expected_metric):
    table = create_pgvector_table(database, "dot", index=None)
    database.execute(f"CREATE INDEX ON {table} USING hnsw {index_definition}")
    if expected_metric:
        assert PgvectorSource(database, table).metric() == expected_metric
    else:
        with pytest.raises(relfeed.InvalidArgument, match="choose one with metric="):
            PgvectorSource(database, table).metric()
    hit_lists = PgvectorSource(database, table, metric="cosine").nearest(QUERIES[:1], 5)
    assert hit_lists == [search_exactly(QUERIES[0], 5, "cosine")]


def test_open_on_table_with_zero_vector_ranks_it_last(client, database):
    database.execute("CREATE TABLE zeros (id int, embedding vector(2))")
    database.execute("INSERT INTO zeros VALUES (1, '[0,0]'), (2, '[-1,0]'), (3, '[1,1]')")
    assert Search.open(client, PgvectorSource(database, "zeros"), [1, 0]).rank().ids == [3, 2, 1]
