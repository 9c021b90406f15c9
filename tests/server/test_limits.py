"""Limits, quotas and a full store."""

import itertools
import os
import subprocess
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import relfeed
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.servers import Redis, Server, wait_until
from tests.session_helpers import list_session_ids, make_clustered_vectors

VECTORS = make_clustered_vectors()


def make_constant_matrix(row_count, column_count):
    """Return a matrix of any size that takes no memory."""
    return np.broadcast_to(np.float32(1), (row_count, column_count))


OVERSIZED_CALLS = {
    "--max-dimensions": lambda client: client.create_session(make_constant_matrix(100_000, 8193)),
    "--max-items": lambda client: client.create_session(make_constant_matrix(1_000_001, 512)),
    "--max-bytes": lambda client: client.create_collection("large", make_constant_matrix(1_000_000, 2048)),
    "--max-id-bytes": lambda client: client.create_session(
        make_constant_matrix(200_000, 2048), ids=["é" * 513] * 200_000
    ),
    "--max-queries": lambda client: client.create_session(
        make_constant_matrix(500_000, 2048), query=make_constant_matrix(257, 2048)
    ),
    "--max-questions": lambda client: client.create_session(
        make_constant_matrix(500_000, 2)
    ).select_informative(1001),
    "--max-labels": lambda client: client.create_session(make_constant_matrix(200_000, 2)).step(
        range(100_001)
    ),
}


@pytest.fixture
def limited_client(memory_limited_server):
    with relfeed.Client(memory_limited_server.address, timeout=600) as client:
        yield client


@pytest.mark.parametrize("flag", OVERSIZED_CALLS)
def test_input_over_a_limit_is_rejected_before_it_takes_memory(limited_client, flag):
    with pytest.raises(relfeed.InvalidArgument, match=flag) as caught:
        OVERSIZED_CALLS[flag](limited_client)
    assert caught.value.reason == "LIMIT_EXCEEDED"
    assert len(limited_client.create_session(VECTORS).rank().ids) == 20


def test_oversized_upload_is_rejected_at_its_start(limited_client):
    sent_counts, vectors = [0], make_constant_matrix(1_000_000, 2048)
    with pytest.raises(relfeed.InvalidArgument):
        limited_client.create_collection(
            "large", vectors, progress=lambda count, _: sent_counts.append(count)
        )
    assert max(sent_counts) < 10_000


def test_stream_without_item_count_is_rejected_at_the_limit(memory_limited_server):
    items = pb.Items(vectors=pb.Matrix(rows=100_000, columns=2, data=bytes(800_000)))
    requests = itertools.repeat(pb.CreateSessionRequest(candidates=items, more=True), 10_000)
    with (
        grpc.insecure_channel(memory_limited_server.address) as channel,
        pytest.raises(grpc.RpcError, match="1,100,000 items"),
    ):
        FeedbackServiceStub(channel).CreateSession(requests)


def test_message_over_64_mib_is_rejected(limited_client):
    with pytest.raises(relfeed.InvalidArgument, match="too large"):
        limited_client.create_session(VECTORS).rank(exclude=["x" * 1000] * 70_000)


@pytest.mark.parametrize("method", ["auto", "claprid", "svm_active", "bmpm"])
def test_many_labels_and_maximum_questions_fit_in_limited_memory(limited_client, method):
    session = limited_client.create_session(make_clustered_vectors(50_000, 16), query=0, method=method)
    step = session.step(range(4, 10_001, 4), [row for row in range(10_001) if row % 4], ask=1000)
    assert len(set(step.questions.ids)) == 1000
    assert step.state.label_count == 10_000
    session.delete()


def test_limits_count_the_existing_content_of_a_session(tmp_path):
    flags = ["--max-items", 130, "--max-labels", 3, "--max-log-bytes", "3KiB"]
    with Server(tmp_path, *flags) as server, relfeed.Client(server.address) as client:
        session = client.create_session(VECTORS, feedback={1: 1, 2: 0, 3: None})
        with pytest.raises(relfeed.InvalidArgument, match="131 items"):
            session.add_candidates(VECTORS[:11] + 1)
        with pytest.raises(relfeed.InvalidArgument, match="4 labels"):
            session.submit_feedback(relevant=[4])
        session.submit_feedback(relevant=[4], withdrawn=[3])
        with pytest.raises(relfeed.InvalidArgument, match="--max-log-bytes"):
            for number in range(1000):
                session.submit_feedback(relevant=[4], reviewer=f"reviewer-{number}")
        assert session.feedback() == {1: 1, 2: 0, 4: 1}


def test_quota_limits_uploads_of_one_tenant_but_not_its_feedback(tmp_path):
    keys, vectors = ["a" * 16, "b" * 16], make_clustered_vectors(1000, 100)
    with (
        Server(tmp_path, "--tenant-quota", "1MB", env={"RELFEED_API_KEYS": ",".join(keys)}) as server,
        relfeed.Client(server.address, api_key=keys[0]) as client,
        relfeed.Client(server.address, api_key=keys[1]) as other_client,
    ):
        collection, session = client.create_collection("items", vectors), client.create_session(vectors)
        for upload_vectors in (client.create_session, session.add_candidates):
            with pytest.raises(relfeed.ResourceExhausted, match="quota of 1,000,000"):
                upload_vectors(vectors)
        assert session.submit_feedback(relevant=[1]).item_count == 1000
        other_client.create_session(vectors)
        collection.delete()
        expiring_session = client.create_session(vectors, idle_timeout=0.1)
        wait_until(lambda: expiring_session.id not in list_session_ids(client))
        client.create_session(vectors)


def test_full_redis_rejects_new_sessions_before_feedback(tmp_path):
    with (
        Redis(tmp_path / "redis", "--maxmemory", "16mb") as redis,
        Server(tmp_path, "--redis-url", redis.url) as server,
        relfeed.Client(server.address) as client,
    ):
        sessions = []
        with pytest.raises(relfeed.ResourceExhausted) as caught:
            for _ in range(100):
                sessions.append(client.create_session(make_clustered_vectors(500, 256)))
        assert caught.value.reason == "STORE_FULL" and caught.value.retry_after
        assert len(client.list_sessions()) == len(sessions) > 5
        for session in sessions:
            assert len(session.step(relevant=[1]).ranking.ids) == 20

        redis.client.config_set("maxmemory", "1mb")
        with pytest.raises(relfeed.ResourceExhausted, match="Redis is full"):
            sessions[0].submit_feedback(relevant=[2], irrelevant=[3])
        assert sessions[0].feedback() == {1: 1}
        sessions.pop().delete()
        assert len(client.list_sessions()) == len(sessions)


def test_idle_timeout_setting_caps_every_session(tmp_path):
    with Server(tmp_path, "--idle-timeout", "0.3s") as server, relfeed.Client(server.address) as client:
        session = client.create_session(VECTORS, feedback={1: 1}, idle_timeout=1000)
        wait_until(lambda: not client.list_sessions())
        with pytest.raises(relfeed.NotFound):
            session.info()


@contextmanager
def make_read_only(directory):
    """Root ignores permission bits, but not the immutable attribute."""
    command, set_mode, clear_mode = ("chattr", "+i", "-i") if os.geteuid() == 0 else ("chmod", "a-w", "u+w")
    subprocess.run([command, set_mode, directory], check=True)
    try:
        yield
    finally:
        subprocess.run([command, clear_mode, directory], check=True)


def test_large_upload_into_read_only_cache_directory_names_the_setting(tmp_path):
    with Server(tmp_path) as server, relfeed.Client(server.address, patience=0) as client:
        with make_read_only(tmp_path / "cache"), pytest.raises(relfeed.Unavailable, match="--cache-dir"):
            client.create_collection("large", make_constant_matrix(20_000, 512))
        assert client.list_collections() == []
