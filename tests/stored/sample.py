"""The content of the stored fixtures. Each format keeps its directory, and a new one adds another:

python -m tests.stored.sample tests/stored/format-N
"""

import base64
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import relfeed
from tests.servers import Redis, Server

API_KEY = "a-key-for-the-fixtures"
ENVIRONMENT = {"RELFEED_API_KEYS": f"shop:{API_KEY}"}
VECTORS = (np.arange(160).reshape(40, 4) ** 2 % 61 - 30).astype(np.float32)
IDS = [f"ítem {row}" if row % 2 else row + 2**70 for row in range(40)]
METHOD = relfeed.Method("claprid", alpha=0.5, neighbours=3)
OWN_FEEDBACK = {IDS[1]: 0.0, IDS[3]: None, IDS[4]: 0.25, IDS[35]: 1.0, "example": 1.0}
SHARED_FEEDBACK = {12: 1.0, 25: 0.0}
EXAMPLE = VECTORS[:1].astype(float) + 1e-9
FIRST_ANSWERS = {"relevant": IDS[1:3], "skipped": IDS[3], "graded": {IDS[4]: 0.25}, "request_id": "first"}


def create_own_session(client, request_id=None):
    queries = {"query": VECTORS[:2], "negative_query": VECTORS[2]}
    return client.create_session(
        VECTORS[:30], IDS[:30], **queries, metric="euclidean", method=METHOD, request_id=request_id
    )


def write_format1_content(client):
    """Write one of everything that format 1 had, and return the session that has its own vectors."""
    own_session = create_own_session(client)
    own_session.submit_feedback(**FIRST_ANSWERS)
    own_session.submit_feedback(irrelevant=IDS[1], withdrawn=IDS[2])
    own_session.add_candidates(VECTORS[30:], IDS[30:], feedback={IDS[35]: 1})
    own_session.add_candidates(EXAMPLE, ["example"], examples_only=True, feedback={"example": 1})
    shared_session = client.create_session(client.create_collection("shelf", VECTORS), range(10, 20), query=0)
    shared_session.add_candidates(ids=range(20, 30), feedback=SHARED_FEEDBACK)
    return own_session


def write_format2_content(client):
    """Write one of everything that format 2 added, and return its session."""
    vectors = {"dense": VECTORS, "sparse": sparse.csr_array(np.maximum(VECTORS, 0))}
    collection = client.create_collection("catalog", vectors, IDS)
    method = relfeed.Method(selector="top", ranker="rocchio", goal="find")
    session = client.create_session(
        collection, IDS, scores=range(40), query={"sparse": vectors["sparse"][[2]]}, method=method
    )
    session.submit_feedback(relevant=session.select_informative(3, reviewer="first").ids, reviewer="first")
    session.submit_feedback(irrelevant=[IDS[39], IDS[5]], weight={IDS[5]: 0.5}, reviewer="second")
    collection.upsert_items({name: matrix[:2] for name, matrix in vectors.items()}, ids=[IDS[38], "new"])
    collection.remove_items(IDS[37])
    session.remove_candidates(IDS[6])
    return session


def list_redis_commands(redis):
    """Yield the commands that restore all keys but the caches."""
    for key in sorted(redis.keys()):
        if redis.type(key) == b"zset":
            yield from ([b"ZADD", key, b"0", member] for member in redis.zrange(key, 0, -1))
        elif b":cache" not in key:
            yield from ([b"HSET", key, *field] for field in redis.hgetall(key).items())


def fill_server(server, export_path):
    with server, relfeed.Client(server.address, api_key=API_KEY) as client:
        write_format1_content(client).export(export_path)
        write_format2_content(client)
        server.stop()


def write_fixture(output_directory, scratch_directory):
    output_directory.mkdir()
    fill_server(Server(scratch_directory / "a", env=ENVIRONMENT), output_directory / "exported")
    shutil.copy(scratch_directory / "a/data/relfeed.db", output_directory)
    with Redis(scratch_directory / "redis") as redis:
        fill_server(
            Server(scratch_directory / "b", "--redis-url", redis.url, env=ENVIRONMENT),
            scratch_directory / "exported",
        )
        commands = [
            [base64.b64encode(argument).decode() for argument in command]
            for command in list_redis_commands(redis.client)
        ]
    (output_directory / "redis.jsonl").write_text("".join(json.dumps(command) + "\n" for command in commands))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_fixture(Path(sys.argv[1]), Path(directory))
