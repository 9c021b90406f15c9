"""The median latency of every feature through gRPC, HTTP and the in-process client, sync and async.

Every transport has a durable SQLite store. The HTTP times include encoding and decoding JSON at the client.
"""

import asyncio
import inspect
import io
from contextlib import closing
from http.client import HTTPConnection

import aiohttp
import msgspec
import numpy as np

import relfeed
from tests.benchmarks.datasets import load_embeddings
from tests.benchmarks.harness import Deployment, Timings, create_parser, select_nearest, simulate_answers

JSON_ENCODER = msgspec.json.Encoder(enc_hook=np.ndarray.tolist)
RERANK_SIZE, CHANGE_SIZE = 200, 100


async def resolve_result(result):
    return await result if inspect.isawaitable(result) else result


def make_labels(search):
    return {row: float(search.is_relevant[row]) for row in range(10)}


async def time_sdk(timings, client, search, export_path):
    async def time_call(name, function, /, *arguments, **options):
        with timings.measure(name):
            return await resolve_result(function(*arguments, **options))

    query, vectors, is_relevant = search
    new_vectors, new_ids = vectors[:CHANGE_SIZE], list(range(len(vectors), len(vectors) + CHANGE_SIZE))
    session = await time_call("create_session", client.create_session, vectors, query=query)
    questions = await time_call("first select_informative", session.select_informative, 5)
    for _ in range(4):
        questions = (
            await time_call("step", session.step, **simulate_answers(questions.ids, is_relevant))
        ).questions
    await time_call(
        "submit_feedback", session.submit_feedback, **simulate_answers(questions.ids, is_relevant)
    )
    await time_call("select_informative, leased", session.select_informative, 5, reviewer="reviewer-1")
    await time_call("rank, 20", session.rank, 20)
    await time_call("rank, all", session.rank, None)
    await time_call("refined_query", session.refined_query)
    await time_call("score_vectors", session.score_vectors, new_vectors)
    await time_call("check_recall", session.check_recall)
    await time_call("feedback", session.feedback)
    await time_call("list_feedback_events", session.list_feedback_events)
    await time_call("list_sessions", client.list_sessions)
    await time_call("add_candidates", session.add_candidates, new_vectors, new_ids)
    await time_call("rank after adding", session.rank, 20)
    await time_call("remove_candidates", session.remove_candidates, new_ids)
    await time_call("export", session.export, export_path)
    await time_call("delete", session.delete)
    await resolve_result((await time_call("import_session", client.import_session, export_path)).delete())
    await time_call("rerank", client.rerank, vectors[:RERANK_SIZE], query=query, feedback=make_labels(search))
    collection = await time_call(
        "create_collection", client.create_collection, "items", vectors, progress=False
    )
    session = await time_call("create_session on it", client.create_session, collection, query=query)
    await time_call("upsert_items", collection.upsert_items, new_vectors, new_ids)
    await time_call("remove_items", collection.remove_items, new_ids)
    await resolve_result(session.delete())
    await time_call("delete collection", collection.delete)


async def time_http(timings, send_request, search):
    async def time_call(name, route, /, body=None, **fields):
        method, path = route.split()
        with timings.measure(name):
            content_type = "application/octet-stream" if body else "application/json"
            data = body or (JSON_ENCODER.encode(fields) if method == "POST" else None)
            status, content = await resolve_result(
                send_request(method, f"/v1{path}", data, {"Content-Type": content_type})
            )
            assert status == 200, content
            return content if name == "export" else msgspec.json.decode(content)

    query, vectors, is_relevant = search
    new_vectors, new_ids = vectors[:CHANGE_SIZE], list(range(len(vectors), len(vectors) + CHANGE_SIZE))
    session = (
        "/sessions/"
        + (await time_call("create_session", "POST /sessions", vectors=vectors, query=query))["id"]
    )
    questions = await time_call("first select_informative", f"POST {session}/questions", count=5)
    for _ in range(4):
        answers = simulate_answers(questions["ids"], is_relevant)
        questions = (await time_call("step", f"POST {session}/feedback", **answers, select={}, rank={}))[
            "questions"
        ]
    await time_call(
        "submit_feedback", f"POST {session}/feedback", **simulate_answers(questions["ids"], is_relevant)
    )
    await time_call("select_informative, leased", f"POST {session}/questions", reviewer="reviewer-1")
    await time_call("rank, 20", f"POST {session}/rank", limit=20)
    await time_call("rank, all", f"POST {session}/rank", limit=None)
    await time_call("refined_query", f"POST {session}/rank", limit=0, include_refined_query=True)
    await time_call("score_vectors", f"POST {session}/score", vectors=new_vectors)
    await time_call("check_recall", f"GET {session}/recall")
    await time_call("feedback", f"GET {session}/feedback")
    await time_call("list_feedback_events", f"GET {session}/events")
    await time_call("list_sessions", "GET /sessions")
    await time_call("add_candidates", f"POST {session}/candidates", vectors=new_vectors, ids=new_ids)
    await time_call("rank after adding", f"POST {session}/rank", limit=20)
    await time_call("remove_candidates", f"POST {session}/candidates/remove", ids=new_ids)
    export = await time_call("export", f"GET {session}/export")
    await time_call("delete", f"DELETE {session}")
    await time_call("import_session", "POST /sessions/import", export)
    await time_call("cleanup", f"DELETE {session}")
    await time_call(
        "rerank", "POST /rerank", vectors=vectors[:RERANK_SIZE], query=query, feedback=make_labels(search)
    )
    await time_call("create_collection", "POST /collections", name="items", vectors=vectors)
    session_id = (await time_call("create_session on it", "POST /sessions", collection="items", query=query))[
        "id"
    ]
    await time_call("upsert_items", "POST /collections/items/items", vectors=new_vectors, ids=new_ids)
    await time_call("remove_items", "POST /collections/items/items/remove", ids=new_ids)
    await time_call("cleanup", f"DELETE /sessions/{session_id}")
    await time_call("delete collection", "DELETE /collections/items")


async def measure_transports(server, directory, searches):
    """Return the timings of each transport. They take turns, so that they share any drift of the machine."""
    with (
        relfeed.Client(server.address) as grpc_client,
        relfeed.Client(data_directory=directory / "sync") as local_client,
        closing(HTTPConnection(server.http_address)) as connection,
    ):
        async with (
            relfeed.AsyncClient(server.address) as async_grpc_client,
            relfeed.AsyncClient(data_directory=directory / "async") as async_local_client,
            aiohttp.ClientSession(f"http://{server.http_address}") as http_session,
        ):

            def send_request(method, path, data, headers):
                connection.request(method, path, data, headers)
                response = connection.getresponse()
                return response.status, response.read()

            async def send_async_request(method, path, data, headers):
                async with http_session.request(
                    method, path, data=data and io.BytesIO(data), headers=headers
                ) as response:
                    return response.status, await response.read()

            clients = {
                "gRPC": grpc_client,
                "gRPC async": async_grpc_client,
                "in process": local_client,
                "in process async": async_local_client,
            }
            senders = {"HTTP": send_request, "HTTP async": send_async_request}
            timings = {name: Timings() for name in clients | senders}
            for search in searches:
                for name, client in clients.items():
                    await time_sdk(timings[name], client, search, directory / "export")
                for name, sender in senders.items():
                    await time_http(timings[name], sender, search)
    return timings


def main():
    parser = create_parser(__doc__)
    parser.add_argument(
        "--items", nargs="+", type=int, default=[1000, 6000], help="pool sizes that fit an HTTP body"
    )
    parser.add_argument("--sessions", nargs="+", type=int, default=[7, 2], help="for each pool size")
    args = parser.parse_args()
    vectors, classes = load_embeddings(max(*args.items, 9999) + 1, args.data)
    for item_count, session_count in zip(args.items, args.sessions, strict=True):
        searches = [select_nearest(vectors, classes, row, item_count) for row in range(session_count)]
        with Deployment("sqlite", "--http-port", 0) as deployment:
            timings = asyncio.run(measure_transports(deployment.servers[0], deployment.directory, searches))
        print(
            f"\n{f'Median ms, {item_count:,} x {vectors.shape[1]}':30}"
            + "".join(f"{name:>17}" for name in timings)
        )
        for feature in timings["gRPC"].names:
            print(
                f"  {feature:28}" + "".join(f"{one.get_median(feature):17.2f}" for one in timings.values()),
                flush=True,
            )


if __name__ == "__main__":
    main()
