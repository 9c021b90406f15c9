"""Uploading, opening and rounds on large collections, beside a plain gRPC stream and an exact scan.

The sizes are a fiftieth, a fifth and all of --items. The server has two workers.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from tests.benchmarks.datasets import load_embeddings
from tests.benchmarks.harness import STORES, Deployment, Timings, create_parser, time_opening, time_rounds
from tests.benchmarks.targets import check_maximum, print_results

MESSAGE_BYTES = 1 << 20


def serve_plain_stream(pipe):
    """Send a port to `pipe`, and write each stream that arrives there to a synced file."""

    def write_stream(messages, _context):
        with tempfile.TemporaryFile() as file:
            file.writelines(messages)
            file.flush()
            os.fsync(file.fileno())
            return str(file.tell()).encode()

    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {"Write": grpc.stream_unary_rpc_method_handler(write_stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Plain", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    pipe.recv()
    server.stop(None)


def time_plain_stream(timings, name, vectors):
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=serve_plain_stream, args=[child_pipe], daemon=True)
    process.start()
    data = memoryview(vectors).cast("B")
    with grpc.insecure_channel(f"127.0.0.1:{parent_pipe.recv()}", [("grpc.enable_http_proxy", 0)]) as channel:
        write_stream = channel.stream_unary("/Plain/Write")
        write_stream(iter([b""]))  # connects
        with timings.measure(name):
            written = write_stream(
                bytes(data[i : i + MESSAGE_BYTES]) for i in range(0, len(data), MESSAGE_BYTES)
            )
    assert int(written) == len(data)
    parent_pipe.send(None)
    process.join()


def time_session(timings, name, client, source, query, is_relevant):
    session = time_opening(timings, f"opening, {name}", client, source, query)
    time_rounds(timings, f"round, {name}", session, is_relevant)
    return session


def run_benchmark(store, all_vectors, all_classes, session_count):
    timings, peak_memory, session_bytes = Timings(), 0, 0
    small, medium, large = sizes = [len(all_vectors) // divisor for divisor in (50, 5, 1)]
    with Deployment(store, "--workers", 2) as deployment:
        [client] = deployment.clients
        for size in sizes:
            vectors, classes = all_vectors[:size], all_classes[:size]
            for row in range(min(session_count, 3) if size < large else 0):
                name = f"own vectors, {size:,}"
                time_session(timings, name, client, vectors, vectors[row], classes == classes[row]).delete()
            time_plain_stream(timings, f"plain gRPC stream to a synced file, {size:,}", vectors)
            with timings.measure(f"upload, {size:,}"):
                collection = client.create_collection(str(size), vectors, progress=False)
            for row in range(session_count):
                name = f"collection, {size:,}"
                session = time_session(
                    timings, name, client, collection, vectors[row], classes == classes[row]
                )
                if size == large:  # PSS counts the pages that the workers share once
                    memory = sum(one.memory_full_info().pss for one in deployment.list_server_processes())
                    peak_memory = max(peak_memory, memory)
                if deployment.redis:
                    session_bytes = max(session_bytes, deployment.get_stored_bytes(f"*{session.id}}}"))
                with timings.measure(f"exact scan, {size:,}"):
                    np.argpartition(vectors @ vectors[row], -min(size, 1000))
                session.delete()
            collection.delete()
    timings.print_table(f"Large collections on {store}, {all_vectors.shape[1]} dimensions")

    def check_ratio(name, reference_name, maximum, percent=50):
        ratio = timings.get_percentile(name, percent) / timings.get_median(reference_name)
        return check_maximum(f"{name}, p{percent} / {reference_name}", ratio, maximum)

    checks = [
        check_ratio(f"upload, {large:,}", f"plain gRPC stream to a synced file, {large:,}", 3),
        check_ratio(f"opening, collection, {large:,}", f"exact scan, {large:,}", 2),
        check_ratio(f"round, collection, {large:,}", f"exact scan, {large:,}", 1.5, percent=95),
        check_ratio(f"round, collection, {large:,}", f"exact scan, {large:,}", 0.5),
        *(
            check_ratio(f"{work}, {source}, {medium:,}", f"{work}, {source}, {small:,}", maximum)
            for source in ("own vectors", "collection")
            for work, maximum in (("opening", 12), ("round", 3))
        ),
        check_maximum("server memory / size of the vectors", peak_memory / all_vectors.nbytes, 2),
    ]
    if store == "redis":
        assert session_bytes, "no Redis key matched the session's id"
        checks.append(check_maximum("kilobytes of a session's own record", session_bytes / 1000, 100))
    return print_results(*checks)


def main():
    parser = create_parser(__doc__, STORES)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--sessions", type=int, default=16, help="on each collection")
    args = parser.parse_args()
    vectors, classes = load_embeddings(args.items, args.data)
    return max([run_benchmark(store, vectors, classes, args.sessions) for store in args.stores])


if __name__ == "__main__":
    sys.exit(main())
