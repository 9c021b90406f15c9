"""Rounds, opening and reranking, beside scikit-activeml's round in process.

A session has a new query and four rounds of five correct answers, stored durably. The peer runs after each
session, on the same vectors. A pool of 1,000 or 200 holds the query's nearest neighbours among all items.
"""

import asyncio
import json
import sys
import tempfile
import time
import warnings
from contextlib import closing
from http.client import HTTPConnection

import msgspec
import numpy as np
import qdrant_edge as qdrant
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import UncertaintySampling
from sklearn.linear_model import LogisticRegression

import relfeed
from tests.benchmarks.datasets import load_embeddings
from tests.benchmarks.harness import (
    STORES,
    Deployment,
    Search,
    Timings,
    answer_until,
    create_parser,
    select_nearest,
    simulate_answers,
    time_opening,
    time_rounds,
)
from tests.benchmarks.targets import check_maximum, check_minimum, print_results
from tests.session_helpers import PRESETS

SOLVERS = ["lbfgs", "liblinear"]
MIN_SPEEDUPS = {"sqlite": (2.5, 6), "redis": (2, 5)}  # on 1,000 items, and on all
MAX_PEER_ROUNDS = {"claprid": 1.5, "covted": 1.5, "svm_active": 1, "bmpm": 1}


def time_scikit_activeml(timings, size_name, search):
    """Fit on 20 labels, select 5 items by uncertainty, and score the pool."""
    pool, is_relevant = search.vectors, search.is_relevant
    labeled_rows = np.r_[np.flatnonzero(is_relevant)[:10], np.flatnonzero(~is_relevant)][:20]
    labels, strategy = np.full(len(pool), np.nan), UncertaintySampling(random_state=0)
    labels[labeled_rows] = is_relevant[labeled_rows]
    for solver in SOLVERS:
        classifier = SklearnClassifier(LogisticRegression(solver=solver), classes=[0, 1])
        for _ in range(4):
            with timings.measure(f"scikit-activeml, {solver}, {size_name}"):
                classifier.fit(pool[labeled_rows], labels[labeled_rows])
                strategy.query(pool, labels, classifier, fit_clf=False, batch_size=5)
                classifier.predict_proba(pool)


def time_qdrant(timings, pool):
    """Qdrant only ranks, by best_score on 20 examples."""
    config = qdrant.EdgeConfig(qdrant.EdgeVectorParams(pool.shape[1], qdrant.Distance.Cosine))
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(qdrant.EdgeShard.create(directory, config)) as shard,
    ):
        points = [qdrant.Point(row, vector) for row, vector in enumerate(pool.tolist())]
        shard.update(qdrant.UpdateOperation.upsert_points(points))
        query = qdrant.Query.RecommendBestScore(
            qdrant.RecommendQuery(pool[:10].tolist(), pool[10:20].tolist())
        )
        for _ in range(50):
            with timings.measure(f"Qdrant best_score, {len(pool):,}"):
                shard.query(qdrant.QueryRequest(20, query=query))


async def time_async_rounds(timings, address, searches):
    async with relfeed.AsyncClient(address) as client:
        for search in searches:
            session = await client.create_session(search.vectors, query=search.query)
            question_ids = (await session.select_informative(5)).ids
            for _ in range(4):
                answers = simulate_answers(question_ids, search.is_relevant)
                with timings.measure("round, auto, async, 1,000"):
                    question_ids = (await session.step(**answers)).questions.ids
            await session.delete()


def time_session(timings, client, name, search, method="auto"):
    session = time_opening(timings, f"opening, {name}", client, search.vectors, search.query, method=method)
    time_rounds(timings, f"round, {name}", session, search.is_relevant)
    return session


def time_other_replica(timings, session, replica_client, is_relevant):
    answers = simulate_answers(session.select_informative(5).ids, is_relevant)
    time.sleep(0.1)  # the model cache is written in the background
    with timings.measure("first round on another replica, 1,000"):
        replica_client.session(session.id).step(**answers)


def time_rerank(timings, client, connection, search):
    """Rerank the nearest 200 items, with labels on the first 5, 10 and 20."""
    vectors = search.vectors[:200]
    for label_count in (5, 10, 20):
        feedback = {row: float(search.is_relevant[row]) for row in range(label_count)}
        with timings.measure("rerank, gRPC, 200"):
            ranking = client.rerank(vectors, query=search.query, feedback=feedback)
        body = json.dumps(
            {"vectors": vectors.tolist(), "query": search.query.tolist(), "feedback": feedback}
        ).encode()
        with timings.measure("rerank, HTTP, 200"):
            connection.request("POST", "/v1/rerank", body, {"Content-Type": "application/json"})
            response = json.load(connection.getresponse())
        assert len(response["ids"]) == len(ranking.ids) == len(vectors)
        for name, parse in (("msgspec", msgspec.json.decode), ("json", json.loads)):
            with timings.measure(f"parsing that request with {name}"):
                parse(body)


def measure_storage_ratio(deployment, search):
    initial_bytes = deployment.get_stored_bytes()
    time_session(Timings(), deployment.clients[0], "", search)
    time.sleep(0.5)
    return (deployment.get_stored_bytes() - initial_bytes) / search.vectors.nbytes


def run_benchmark(store, vectors, classes, session_count):
    timings = Timings()
    searches = [select_nearest(vectors, classes, row, 1000) for row in range(session_count)]
    with (
        Deployment(store, "--http-port", 0, replica_count=2) as deployment,
        closing(HTTPConnection(deployment.servers[0].http_address)) as connection,
        relfeed.Client(":memory:") as in_process_client,
    ):
        client, replica_client = deployment.clients
        storage_ratio = measure_storage_ratio(deployment, searches[0])
        for index, search in enumerate(searches):
            session = time_session(timings, client, "auto, 1,000", search)
            time_other_replica(timings, session, replica_client, search.is_relevant)
            session.delete()
            time_session(timings, in_process_client, "auto, in process, 1,000", search).delete()
            time_rerank(timings, client, connection, search)
            for method in PRESETS[1:] if index % 3 == 0 else ():
                time_session(timings, client, f"{method}, 1,000", search, method).delete()
            time_scikit_activeml(timings, "1,000", search)
        asyncio.run(time_async_rounds(timings, deployment.servers[0].address, searches[::2]))
        for row in range(session_count):
            search = Search(vectors[row], vectors, classes == classes[row])
            session = time_session(timings, client, "auto, all", search)
            time_rounds(timings, "round after 20 labels, auto, all", session, search.is_relevant)
            if row % 8 == 0:
                answer_until(session, search.is_relevant, 1000, batch_size=120)
                time_rounds(timings, "round after 1,000 labels, auto, all", session, search.is_relevant, 8)
            session.delete()
            time_scikit_activeml(timings, "all", search)
    for pool in (searches[0].vectors, vectors):
        time_qdrant(timings, pool)
    timings.print_table(f"Rounds on {store}; all is {len(vectors):,} x {vectors.shape[1]}")
    return check_targets(timings, store, storage_ratio)


def check_targets(timings, store, storage_ratio):
    median = timings.get_median
    peers = {
        size: min(median(f"scikit-activeml, {solver}, {size}") for solver in SOLVERS)
        for size in ("1,000", "all")
    }
    checks = []

    def check_in_peer_rounds(name, maximum, size="1,000", percent=50):
        ratio = timings.get_percentile(name, percent) / peers[size]
        checks.append(check_maximum(f"{name}: p{percent} in the peer's rounds", ratio, maximum))

    def check_speedup(name, minimum, size="1,000"):
        checks.append(check_minimum(f"{name}: times the peer's speed", peers[size] / median(name), minimum))

    def check_ratio(name, reference_name, maximum):
        checks.append(
            check_maximum(f"{name} / {reference_name}", median(name) / median(reference_name), maximum)
        )

    for size, minimum in zip(peers, MIN_SPEEDUPS[store], strict=True):
        check_speedup(f"round, auto, {size}", minimum, size)
        check_in_peer_rounds(f"round, auto, {size}", 1, size, percent=95)
    check_in_peer_rounds("round after 20 labels, auto, all", 1, "all", percent=95)
    check_speedup("round, auto, in process, 1,000", 4)
    check_in_peer_rounds("opening, auto, 1,000", 6)
    check_in_peer_rounds("rerank, gRPC, 200", 2)
    http_ratio = (median("rerank, HTTP, 200") - median("parsing that request with msgspec")) / median(
        "rerank, gRPC, 200"
    )
    checks.append(check_maximum("rerank, HTTP less parsing with msgspec / rerank, gRPC", http_ratio, 1.5))
    for method, maximum in MAX_PEER_ROUNDS.items():
        check_in_peer_rounds(f"round, {method}, 1,000", maximum)
    check_in_peer_rounds("first round on another replica, 1,000", 6)
    check_ratio("first round on another replica, 1,000", "opening, auto, 1,000", 0.5)
    check_ratio("round after 1,000 labels, auto, all", "round after 20 labels, auto, all", 5)
    checks.append(check_maximum("stored bytes, caches included / float32 vectors", storage_ratio, 3))
    return print_results(*checks)


def main():
    parser = create_parser(__doc__, STORES)
    parser.add_argument("--sessions", type=int, default=25)
    parser.add_argument("--items", type=int, default=10_000, help="in the large pool; at least 1,100")
    args = parser.parse_args()
    # scikit-learn deprecates liblinear, but it is often the peer's faster solver.
    warnings.filterwarnings("ignore", "The solver 'liblinear' was deprecated", FutureWarning)
    vectors, classes = load_embeddings(args.items, args.data)
    return max([run_benchmark(store, vectors, classes, args.sessions) for store in args.stores])


if __name__ == "__main__":
    sys.exit(main())
