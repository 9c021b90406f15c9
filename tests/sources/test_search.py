import asyncio
import json
import threading

import numpy as np
import pytest
from qdrant_client import AsyncQdrantClient

import relfeed
from relfeed.sources import AsyncQdrantSource, AsyncSearch, Hits, NumpySource, Search, SourceError
from tests.client.helpers import observe_calls, run_python
from tests.sources.corpus import QUERIES, TOPICS, VECTORS, search_exactly, split_by_relevance

SOURCE = NumpySource(VECTORS)


class FaultySource:
    """Forwards to a real source, except for `failing_method` and `deleted_ids`."""

    failing_method, deleted_ids = None, ()

    def __getattr__(self, name):
        def call_method(*arguments):
            if name == self.failing_method:
                raise ConnectionError("the engine is down")
            result = getattr(SOURCE, name)(*arguments)
            return (
                {i: v for i, v in result.items() if i not in self.deleted_ids} if name == "fetch" else result
            )

        return call_method


@pytest.mark.parametrize("method", ["auto", "svm_active", "rocchio"])
def test_search_finds_topic_larger_than_initial_pool(client, method):
    search = Search.open(client, SOURCE, QUERIES[0], hits=20, method=method)
    for _ in range(3):
        search.submit_feedback(*split_by_relevance(search.select_informative().ids))
    assert (TOPICS[search.rank(200, include_labeled=True).ids] == 0).sum() > 150


def test_step_expands_pool_in_few_writes(client):
    search = Search.open(client, SOURCE, QUERIES[0], hits=50)
    step, sizes = search.step(), []
    before = step.state
    for _ in range(12):
        step = search.step(*split_by_relevance(step.questions.ids))
        sizes.append(step.state.item_count)
    additions = len({before.item_count, *sizes}) - 1
    assert 1 <= additions <= 5
    assert step.state.version == before.version + 12 + additions


def test_search_with_max_pool_refills_until_corpus_is_exhausted(client):
    search = Search.open(client, SOURCE, QUERIES[0], hits=50, max_pool=200, method="rocchio")
    for _ in range(40):
        if not (pool := search.rank(None).ids):
            break
        assert len(pool) <= 200
        search.submit_feedback(*split_by_relevance(pool))
    assert len(search.feedback()) == len(VECTORS)


def test_step_without_relevant_item_expands_pool(client):
    search = Search.open(client, SOURCE, QUERIES[0], hits=5)
    assert len(search.step(irrelevant=search.rank(5).ids).questions.ids) == 5


def test_open_with_id_or_several_vectors_uses_their_neighbors(client):
    by_id = Search.open(client, SOURCE, np.int64(7), hits=10)
    assert set(by_id.rank(None).ids) == set(search_exactly(VECTORS[7], 11, "cosine")) - {7}
    assert 7 not in by_id.step(by_id.rank(2).ids, top=2000).ranking.ids
    several = Search.open(client, SOURCE, QUERIES[:2], hits=10)
    assert set(several.rank(None).ids) == {i for q in QUERIES[:2] for i in search_exactly(q, 5, "cosine")}


def test_step_that_expands_pool_keeps_its_options(client):
    search = Search.open(client, SOURCE, QUERIES[0], hits=10)
    first, *others = search.rank(None).ids
    step = search.step(first, ask=0, top=2000, include_labeled=True, exclude=iter(others))
    assert step.state.item_count > 10
    assert (step.ranking.ids[0], step.questions.ids) == (first, [])
    assert not set(others) & set(step.ranking.ids)


@pytest.mark.parametrize("failing_method", ["nearest", "fetch"])
def test_grow_after_engine_failure_matches_uninterrupted_search(client, failing_method):
    faulty_source = FaultySource()
    search, reference = (
        Search.open(client, source, QUERIES[0], hits=20) for source in (faulty_source, SOURCE)
    )
    answers = split_by_relevance(search.select_informative().ids)
    faulty_source.failing_method = failing_method
    with pytest.raises(SourceError, match=r"All feedback is recorded.*the engine is down") as failure:
        search.step(*answers)
    assert isinstance(failure.value.__cause__, ConnectionError)
    assert (len(search.feedback()), search.rank().total) == (5, 15)
    faulty_source.failing_method = None
    assert search.grow() > 0
    assert search.rank().ids == reference.step(*answers).ranking.ids


def test_step_omits_items_deleted_from_engine(client):
    faulty_source = FaultySource()
    search = Search.open(client, faulty_source, QUERIES[0], hits=10)
    first = search.rank(None).ids
    faulty_source.deleted_ids = {*first, *range(600)}
    added = set(search.step(first, top=2000).ranking.ids)
    assert added
    assert not added & faulty_source.deleted_ids


def test_search_resumed_in_another_process_gives_same_ranking(client, server):
    search, reference = (Search.open(client, SOURCE, QUERIES[0], filter=TOPICS < 3) for _ in range(2))
    answers = split_by_relevance(search.select_informative().ids)
    code = """
import json, sys, relfeed
from relfeed.sources import NumpySource, Search
from tests.sources.corpus import TOPICS, VECTORS
search = Search(relfeed.Client(sys.argv[1]).session(sys.argv[2]), NumpySource(VECTORS), filter=TOPICS < 3)
print(search.step(*json.loads(sys.argv[3]), top=2000).ranking.ids)
"""
    remote_ids = json.loads(run_python(code, server.address, search.id, json.dumps(answers)))
    assert remote_ids == reference.step(*answers, top=2000).ranking.ids == search.rank(None).ids


def test_async_search_calls_blocking_source_in_thread(server):
    threads = set()

    class ThreadRecordingSource(NumpySource):
        def nearest(self, *arguments):
            threads.add(threading.current_thread())
            return super().nearest(*arguments)

    async def run_round():
        async with relfeed.AsyncClient(server.address) as client:
            opened = await AsyncSearch.open(client, ThreadRecordingSource(VECTORS), QUERIES[0], hits=10)
            resumed = AsyncSearch(client.session(opened.id), ThreadRecordingSource(VECTORS), filter=None)
            return await resumed.submit_feedback((await opened.rank(1)).ids)

    assert asyncio.run(run_round()).item_count > 10
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"query": "absent"}, "no item 'absent'"),
        ({"query": None}, "query must"),
        ({"query": []}, "query must"),
        ({"query": np.zeros(16)}, "not all zero"),
        ({"query": np.full(16, np.nan)}, "finite"),
        ({"hits": 0}, "hits must be from 1"),
        ({"hits": 50, "max_pool": 10}, "max_pool, which is 10"),
        ({"source": VECTORS}, "ndarray is not a source"),
        ({"source": AsyncQdrantSource(AsyncQdrantClient(":memory:"), "items")}, "use AsyncSearch"),
        ({"filter": []}, "no item passes the filter"),
    ],
)
def test_open_with_invalid_argument_names_the_cause(client, arguments, cause):
    with pytest.raises((relfeed.InvalidArgument, relfeed.NotFound), match=cause):
        Search.open(client, **{"source": SOURCE, "query": QUERIES[0]} | arguments)


def test_async_search_with_sync_client_raises(client):
    with pytest.raises(relfeed.InvalidArgument, match="AsyncSearch with AsyncClient"):
        AsyncSearch(client.session("0" * 32), SOURCE, filter=None)


def test_source_import_without_its_engine_names_the_extra():
    code = """
import sys
sys.modules.update(dict.fromkeys(["faiss", "qdrant_client", "psycopg"]))
import relfeed
assert "relfeed.sources" not in sys.modules
from relfeed import sources
for name in ("FaissSource", "QdrantSource", "AsyncPgvectorSource"):
    try:
        getattr(sources, name)
    except ModuleNotFoundError as error:
        print(str(error).split()[2])
"""
    assert run_python(code).split() == ["relfeed[faiss]:", "relfeed[qdrant]:", "relfeed[pgvector]:"]


class ReversedSource(NumpySource):
    """An engine whose order disagrees with the vectors."""

    def nearest(self, queries, count, filter):
        return [
            Hits(reversed(hits), range(0, -count, -1)) for hits in super().nearest(queries, count, filter)
        ]


class UnscoredSource(NumpySource):
    def nearest(self, queries, count, filter):
        return np.array(super().nearest(queries, count, filter))


def test_open_with_scored_source_ranks_in_engine_order(client):
    nearest_ids = search_exactly(QUERIES[0], 20, "cosine")
    for source, expected_ids in (
        (ReversedSource(VECTORS), nearest_ids[::-1]),
        (UnscoredSource(VECTORS), nearest_ids),
    ):
        search = Search.open(client, source, QUERIES[0], hits=20, method="rocchio")
        assert search.rank(None).ids == expected_ids
        assert search.submit_feedback(expected_ids[:2]).item_count > 20


def test_open_with_negative_query_changes_first_ranking(client):
    options = {"hits": 20, "method": "rocchio"}
    ids = Search.open(client, SOURCE, QUERIES[0], **options).rank().ids
    assert (
        Search.open(client, SOURCE, QUERIES[0], negative_query=VECTORS[ids[0]], **options).rank().ids != ids
    )


def test_step_downloads_no_labels_and_only_the_requested_ranking(client):
    search = Search.open(client, SOURCE, QUERIES[0], hits=600)
    search.submit_feedback(*split_by_relevance(search.rank(300).ids))
    responses = observe_calls(client)
    search.step(*split_by_relevance(search.select_informative().ids), top=7)
    assert "ListFeedback" not in dict(responses)
    assert max(len(response.ranking.scores) for _, response in responses if hasattr(response, "ranking")) == 7


def test_grow_fetches_no_known_or_removed_item(client):
    vectors = VECTORS.copy()
    search = Search.open(client, NumpySource(vectors), QUERIES[0], hits=10)
    first_ids = search.rank(None).ids
    vectors[first_ids] *= 2  # the server would reject a changed vector under a known id
    search.remove_candidates(first_ids[:3])
    pool = search.step(first_ids[3], top=2000).ranking.ids
    assert len(pool) > 10
    assert not set(first_ids[:3]) & set(pool)
