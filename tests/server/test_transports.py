"""The contract that gRPC, HTTP and the in-process client share.

Each scenario checks its own results, and returns values that must be equal on all three transports.
"""

import uuid

import numpy as np
import pytest
from scipy import sparse

import relfeed
from tests.server.http_client import HttpClient
from tests.session_helpers import PRESETS, make_clustered_vectors

VECTORS = make_clustered_vectors(60)
IDS = [f"item-{row}" for row in range(60)]
SCORES = np.random.default_rng(0).random(60)
SPARSE = sparse.csr_array(np.maximum(make_clustered_vectors(60, 40, seed=1) - 1, 0))


@pytest.fixture(scope="module")
def clients(http_server):
    with relfeed.Client(http_server.address) as grpc_client, relfeed.Client(":memory:") as local_client:
        yield {"grpc": grpc_client, "http": HttpClient(http_server.http_address), "in process": local_client}


def require_equal_results(clients, scenario, *arguments):
    results = {transport: scenario(client, *arguments) for transport, client in clients.items()}
    assert results["http"] == results["grpc"]
    assert results["in process"] == results["grpc"]


def describe_ranking(ranking):
    """This process's BLAS may use other threads than a worker's, so the last digits may differ."""
    return ranking.ids, Approximate(ranking.scores), Approximate(ranking.probabilities or [])


class Approximate(list):
    def __eq__(self, other):
        return len(self) == len(other) and np.allclose(self, other, rtol=1e-5, atol=1e-7)


def get_error(function, *arguments, **keywords):
    with pytest.raises(relfeed.RelfeedError) as caught:
        function(*arguments, **keywords)
    return caught.value


def run_feedback_rounds(client, method, metric):
    session = client.create_session(VECTORS, query=VECTORS[0], method=method, metric=metric)
    step, history = session.step(), []
    for _ in range(3):
        ids = step.questions.ids
        step = session.step([row for row in ids if row % 4 == 0], [row for row in ids if row % 4])
        history += [ids, describe_ranking(step.ranking)]
    assert step.state.label_count == len(session.feedback()) == 15
    return history, Approximate(session.refined_query())


@pytest.mark.parametrize(
    ("method", "metric"),
    [
        *((preset, "cosine") for preset in PRESETS),
        (relfeed.Method(goal="find"), "dot"),
        (relfeed.Method(selector="random", ranker="laprls", seed=3, alpha=0.5), "euclidean"),
    ],
)
def test_feedback_rounds_on_every_transport_are_equal(clients, method, metric):
    require_equal_results(clients, run_feedback_rounds, method, metric)


RERANK_ARGUMENTS = {
    "scores only": {"vectors": VECTORS, "ids": IDS, "scores": SCORES},
    "feedback": {"vectors": VECTORS, "ids": IDS, "query": VECTORS[0], "feedback": {"item-1": 1, "item-2": 0}},
    "clicks": {"vectors": VECTORS, "ids": IDS, "scores": SCORES, "feedback": {"item-1": 1}, "weight": 0.3},
    "weights by id": {"vectors": VECTORS, "feedback": {1: 1, 2: 0.25, 3: None}, "weight": {1: 0.5}},
    "integer ids": {"vectors": VECTORS, "ids": [*range(-30, 30)], "query_ids": [4], "feedback": {-7: 1}},
    "mixed ids": {"vectors": VECTORS[:3], "ids": ["7", 7, 8], "feedback": {"7": 0, 8: 1}},
    "several queries": {"vectors": VECTORS, "query": VECTORS[:2], "negative_query": VECTORS[2], "limit": 7},
    "float64": {"vectors": 1e9 + VECTORS.astype(float), "metric": "euclidean", "feedback": {0: 1, 1: 0}},
    "sparse": {"vectors": SPARSE, "query": SPARSE[[0]], "feedback": {4: 1, 1: 0}},
    "named": {
        "vectors": {"embedding": VECTORS, "tfidf": SPARSE},
        "query": {"embedding": VECTORS[0]},
        "feedback": {4: 1, 1: 0},
    },
}


@pytest.mark.parametrize("case", RERANK_ARGUMENTS)
def test_rerank_on_every_transport_is_equal(clients, case):
    def rerank_items(client):
        ranking = client.rerank(**RERANK_ARGUMENTS[case])
        assert ranking.ids and ranking.scores == sorted(ranking.scores, reverse=True)
        return describe_ranking(ranking)

    require_equal_results(clients, rerank_items)


def change_session(client):
    session = client.create_session(VECTORS[:50], IDS[:50], scores=SCORES[:50], idle_timeout=600)
    assert session.rank(None).ids == [IDS[row] for row in np.argsort(-SCORES[:50])]
    assert session.add_candidates(VECTORS[45:], IDS[45:], scores=SCORES[45:]) == 10
    assert session.add_candidates(-VECTORS[:1], ["example"], examples_only=True, feedback={"example": 0}) == 1
    for _ in range(2):
        state = session.submit_feedback(
            relevant=["item-0"], skipped=["item-2"], graded={"item-4": 0.75}, reviewer="a", request_id="once"
        )
    session.submit_feedback(irrelevant=["item-1", "item-3"], withdrawn=["item-2"], weight=0.5)
    assert session.remove_candidates(["item-3", "missing"]) == 1
    assert session.feedback() == {"example": 0, "item-0": 1, "item-4": 0.75, "item-1": 0}
    leases = [session.select_informative(4, reviewer=name).ids for name in ("a", "b")]
    assert len({*leases[0], *leases[1]}) == 8
    page = session.rank(5, offset=2, include=IDS[:30], exclude=IDS[5:9], include_labeled=True)
    recall = session.check_recall(target=0.8, confidence=0.9)
    results = (
        state.version,
        leases,
        describe_ranking(page),
        page.total,
        Approximate(session.score_vectors(VECTORS[:3]).scores),
        (recall.reached, recall.p_value, recall.recall_lower_bound),
        [
            (event.id, event.grade, event.weight, event.reviewer or None)
            for event in session.list_feedback_events()
        ],
        (session.info().state.item_count, session.info().dimensions, session.info().metric),
    )
    assert session.id in [info.id for info in client.list_sessions()]
    session.delete()
    assert session.id not in [info.id for info in client.list_sessions()]
    return results


def test_session_calls_on_every_transport_are_equal(clients):
    require_equal_results(clients, change_session)


def change_collection(client, name):
    collection = client.create_collection(name, VECTORS[:50], IDS[:50])
    assert (collection.name, collection.item_count) == (name, 50)
    session = client.create_session(name, query_ids=["item-0"], feedback={"item-4": 1, "item-1": 0})
    assert collection.upsert_items(VECTORS[::-1][:15], IDS[45:]) == 10
    assert collection.remove_items(["item-8", "missing"]) == 1
    assert client.collection(name).item_count == 59
    assert name in [listed.name for listed in client.list_collections()]
    rankings = [session.rank(None), client.rerank(name, IDS[10:20], feedback={"item-12": 1})]
    assert get_error(collection.delete).reason == "COLLECTION_IN_USE"
    assert get_error(client.create_collection, name, VECTORS).reason == "COLLECTION_EXISTS"
    session.delete()
    collection.delete()
    assert get_error(client.collection, name).reason == "COLLECTION_NOT_FOUND"
    return list(map(describe_ranking, rankings))


@pytest.mark.parametrize("name", ["products", "a/items {é} 100%25+?#"])
def test_collection_calls_on_every_transport_are_equal(clients, name):
    require_equal_results(clients, change_collection, name)


def test_export_from_each_transport_imports_on_the_next(clients, tmp_path):
    vectors = {"embedding": make_clustered_vectors(60, 8000), "tfidf": SPARSE}  # more than one message
    session = clients["grpc"].create_session(vectors, IDS, feedback={"item-0": 1, "item-1": 0})
    expected = session.id, session.feedback(), describe_ranking(session.rank(None))
    for transport in ("http", "in process", "http", "grpc"):
        session.export(tmp_path / "export")
        session.delete()
        session = clients[transport].import_session(tmp_path / "export")
        assert (session.id, session.feedback(), describe_ranking(session.rank(None))) == expected


def test_retry_on_another_transport_returns_the_same_session(clients):
    request_id = str(uuid.uuid4())
    sessions = [clients[name].create_session(VECTORS, request_id=request_id) for name in ("grpc", "http")]
    assert sessions[0].id == sessions[1].id


FAILING_CALLS = {
    "SESSION_NOT_FOUND": lambda client: client.session("0" * 32).rank(),
    "COLLECTION_NOT_FOUND": lambda client: client.create_session("missing"),
    "UNKNOWN_ID": lambda client: client.rerank(VECTORS, IDS, feedback={"missing": 1}),
    "REPEATED_ID": lambda client: client.rerank(VECTORS[:2], ["a", "a"]),
    "INVALID_VECTOR": lambda client: client.rerank(VECTORS, query=[0.5, 1.5]),
    "INVALID_FIELD": lambda client: client.rerank(VECTORS, method="missing"),
    "LIMIT_EXCEEDED": lambda client: client.create_session(VECTORS).select_informative(1001),
}


@pytest.mark.parametrize("reason", FAILING_CALLS)
def test_errors_on_every_transport_are_equal(clients, reason):
    def describe_error(client):
        error = get_error(FAILING_CALLS[reason], client)
        assert error.reason == reason
        return type(error), str(error), error.retry_after

    require_equal_results(clients, describe_error)
