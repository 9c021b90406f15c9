"""The contract of every source, on the real engines."""

import asyncio
from functools import partial

import numpy as np
import psycopg
import pytest
from qdrant_client import AsyncQdrantClient, QdrantClient, models

import relfeed
from relfeed import sources
from relfeed.sources import AsyncSearch, Search, SourceError
from tests.sources import corpus
from tests.sources.corpus import (
    CATEGORIES,
    QUERIES,
    VECTORS,
    normalize_rows,
    search_exactly,
    split_by_relevance,
)

IN_CATEGORY = CATEGORIES == 3
QDRANT_FILTER = {"must": [{"key": "category", "match": {"value": 3}}]}


def create_numpy_source(metric, request):
    return sources.NumpySource(VECTORS, metric=metric), IN_CATEGORY


def create_faiss_source(factory, metric, request):
    index = corpus.create_faiss_index(
        factory, metric, np.arange(len(VECTORS)) if "IDMap" in factory else None
    )
    if "IVF" in factory:
        index.nprobe = 6
    return sources.FaissSource(index, metric="cosine" if metric == "cosine" else None), np.flatnonzero(
        IN_CATEGORY
    )


def create_qdrant_source(metric, request):
    qdrant = QdrantClient(":memory:")
    qdrant.create_collection("items", models.VectorParams(size=16, distance=corpus.DISTANCES[metric]))
    qdrant.upsert("items", corpus.create_qdrant_points())
    return sources.QdrantSource(qdrant, "items"), models.Filter(**QDRANT_FILTER)


def create_pgvector_source(metric, request):
    database = request.getfixturevalue("database")
    return sources.PgvectorSource(database, corpus.create_pgvector_table(database, metric)), {"category": 3}


ENGINES = {
    "numpy": create_numpy_source,
    "qdrant": create_qdrant_source,
    "pgvector": create_pgvector_source,
} | {
    f"faiss {factory}": partial(create_faiss_source, factory)
    for factory in ("Flat", "IVF8,Flat", "HNSW32", "IDMap,Flat")
}
every_engine = pytest.mark.parametrize("engine", ENGINES)


@every_engine
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "dot"])
def test_source_matches_exact_search(engine, metric, request):
    source, filter = ENGINES[engine](metric, request)
    assert source.metric() == metric
    for query_filter, allowed in ((None, None), (filter, IN_CATEGORY)):
        for query, hits in zip(QUERIES, source.nearest(QUERIES, 60, query_filter), strict=True):
            expected = search_exactly(query, 60, metric, allowed)
            assert len(set(hits)) == 60
            assert hits[:5] == expected[:5]
            assert len(set(hits) & set(expected)) >= 54
            assert allowed is None or allowed[hits].all()
            assert hits.scores == sorted(hits.scores, reverse=True)
            assert np.corrcoef(hits.scores, corpus.score_exactly(query, metric)[hits])[0, 1] > 0.9999
    fetched = source.fetch([700, 5, 99_999, 31, "31", "photo.jpg", -1, 2**70])
    assert set(fetched) == {5, 31, 700}
    transform = normalize_rows if metric == "cosine" else np.asarray
    for item, vector in fetched.items():
        np.testing.assert_allclose(transform(np.array(vector)), transform(VECTORS[item]), atol=1e-6)


@every_engine
def test_step_expands_pool_within_filter(engine, client, request):
    source, filter = ENGINES[engine]("euclidean", request)
    search = Search.open(client, source, QUERIES[0], filter=filter, hits=10)
    assert search.info().metric == "euclidean"
    assert search.rank(None).ids == search_exactly(QUERIES[0], 10, "euclidean", IN_CATEGORY)
    step = search.step(*split_by_relevance(search.select_informative(5).ids))
    pool = search.rank(None, include_labeled=True).ids
    assert IN_CATEGORY[pool].all()
    assert set(np.flatnonzero(IN_CATEGORY & (corpus.TOPICS == 0))) <= set(pool)
    assert step.state.item_count == len(pool)
    assert step.ranking.ids == search.rank(20).ids
    assert step.questions.ids == search.select_informative(5).ids


@every_engine
def test_feedback_on_external_example_expands_pool(engine, client, request):
    search = Search.open(client, ENGINES[engine]("cosine", request)[0], QUERIES[0], hits=10)
    search.add_candidates(QUERIES[:1] + 0.1, ["photo.jpg"], examples_only=True)
    assert search.submit_feedback(relevant=["photo.jpg"]).item_count > 11


@every_engine
def test_open_with_wrong_dimensions_raises(engine, client, request):
    source, _ = ENGINES[engine]("euclidean", request)
    with pytest.raises(
        (relfeed.InvalidArgument, SourceError), match=r"(?s)(?=.*16)(?=.*No session was opened)"
    ):
        Search.open(client, source, np.ones(5))


@pytest.mark.parametrize("engine", ["numpy", "qdrant", "pgvector"])
def test_async_search_matches_sync_search(engine, client, server, request):
    source, filter = ENGINES[engine]("cosine", request)
    search = Search.open(client, source, 0, filter=filter, hits=20)
    expected = search.step(*split_by_relevance(search.select_informative().ids))

    async def run_round(source):
        async with relfeed.AsyncClient(server.address) as client:
            search = await AsyncSearch.open(client, source, 0, filter=filter, hits=20)
            step = await search.step(*split_by_relevance((await search.select_informative()).ids))
            return step.questions, step.ranking

    async def run_on_numpy():
        return [await run_round(source)]

    async def run_on_qdrant():
        qdrant = AsyncQdrantClient(":memory:")
        await qdrant.create_collection("items", models.VectorParams(size=16, distance="Cosine"))
        await qdrant.upsert("items", corpus.create_qdrant_points())
        return [await run_round(sources.AsyncQdrantSource(qdrant, "items"))]

    async def run_on_pgvector():
        table = corpus.create_pgvector_table(request.getfixturevalue("database"), "cosine")
        async with await psycopg.AsyncConnection.connect(
            request.getfixturevalue("postgres_url")
        ) as connection:
            shared = sources.AsyncPgvectorSource(connection, table)
            return await asyncio.gather(run_round(shared), run_round(shared))

    run = {"numpy": run_on_numpy, "qdrant": run_on_qdrant, "pgvector": run_on_pgvector}[engine]
    for questions, ranking in asyncio.run(run()):
        assert (questions.ids, ranking.ids) == (expected.questions.ids, expected.ranking.ids)
        assert ranking.total > 20
