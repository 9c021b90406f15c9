"""Any replica, on any store, gives the same answers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

import relfeed
from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.servers import Server, wait_until
from tests.session_helpers import PRESETS, get_session_snapshot, make_clustered_vectors, run_rounds


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, redis_cluster):
    with ExitStack() as stack:
        servers = [Server(tmp_path_factory.mktemp("replica"), "--redis-url", redis_cluster.url) for _ in "ab"]
        yield [stack.enter_context(relfeed.Client(stack.enter_context(one).address)) for one in servers]


@pytest.mark.parametrize("method", PRESETS)
@pytest.mark.parametrize("size", [300, 6000])
def test_stores_and_replicas_return_same_results(client, replicas, method, size):
    vectors = make_clustered_vectors(size, 32, class_count=12)
    embedded, shared = (c.create_session(vectors, query=0, method=method) for c in (client, replicas[0]))
    assert run_rounds(embedded, 4) == run_rounds(shared, 4)
    for session in (embedded, shared):
        session.submit_feedback(graded={next(iter(session.feedback())): 0.5, 5: 1})
    assert (
        get_session_snapshot(replicas[1].session(shared.id))
        == get_session_snapshot(shared)
        == get_session_snapshot(embedded)
    )


def test_replica_reads_writes_of_another(replicas):
    one = replicas[0].create_session(make_clustered_vectors(), query=0)
    other = replicas[1].session(one.id)
    other.rank()
    one.add_candidates(make_clustered_vectors(10, seed=1), ids=list("abcdefghij"))
    assert other.step(relevant=["a"]).ranking == one.rank()
    one.delete()
    with pytest.raises(relfeed.NotFound):
        other.submit_feedback(relevant=["b"])


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_step_on_stale_copy_uses_all_labels(tmp_path, redis_server, store):
    flags = ["--redis-url", redis_server.url] if store == "redis" else ["--data-dir", tmp_path / "data"]
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(tmp_path / name, *flags)) for name in "ab"]
        clients = [stack.enter_context(relfeed.Client(one.address)) for one in servers]
        session_id = clients[0].create_session(make_clustered_vectors(), query=0).id
        for round_index in range(1, 7):
            session = clients[round_index % 2].session(session_id)
            step = session.step(relevant=[round_index], irrelevant=[10 + round_index])
            assert (step.questions, step.ranking) == (session.select_informative(5), session.rank(20))
            assert step.state.label_count == 2 * round_index


def test_concurrent_duplicate_writes_commit_once(replicas):
    session_id = replicas[0].create_session(make_clustered_vectors(), method="rocchio").id

    def submit_label(number):  # each answer is sent through both replicas
        replicas[number % 2].session(session_id).step([number // 2], request_id=f"answer {number // 2}")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(submit_label, range(120)))
    session = replicas[0].session(session_id)
    assert session.feedback() == dict.fromkeys(range(60), 1)
    assert session.info().state.version == 61


def test_create_retry_returns_same_session(server):
    request = pb.CreateSessionRequest(request_id="sixteen or more characters")
    _conversion.pack_matrix(make_clustered_vectors(), _conversion.FLOAT32, request.candidates.vectors)
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(4) as threads:
        create = FeedbackServiceStub(channel).CreateSession
        assert len(set(threads.map(lambda _: create(iter([request])).session.id, range(8)))) == 1
        request.settings.metric = pb.METRIC_DOT
        with pytest.raises(grpc.RpcError, match="used for another write"):
            create(iter([request]))


def test_import_on_other_store_gives_same_results(client, replicas, tmp_path):
    session = client.create_session(
        make_clustered_vectors(3000, 400),
        query=0,
        metric="euclidean",
        method=relfeed.Method("claprid", neighbours=7),
    )
    run_rounds(session)
    session.export(saved := tmp_path / "export")
    moved = replicas[0].import_session(saved)
    assert (moved.id, moved.info().method) == (session.id, session.info().method)
    assert get_session_snapshot(moved) == get_session_snapshot(session)
    with pytest.raises(relfeed.AlreadyExists):
        replicas[1].import_session(saved)
    saved.write_bytes(saved.read_bytes()[:-10])
    with pytest.raises(relfeed.InvalidArgument, match="truncated"):
        replicas[1].import_session(saved)


@pytest.mark.parametrize("cache_state", ["intact", "deleted", "corrupt"])
def test_model_cache_in_any_state_gives_same_results(server_on_redis, redis_server, tmp_path, cache_state):
    redis = redis_server.client
    with relfeed.Client(server_on_redis.address) as client:
        session = client.create_session(make_clustered_vectors(), query=0, method="claprid", feedback={4: 1})
        before = get_session_snapshot(session)
    (key,) = wait_until(lambda: redis.keys(f"*{session.id}:cache*"))
    wait_until(lambda: {b"blob:laplacian", b"blob:laprls"} <= set(redis.hkeys(key)))
    assert 0 < redis.ttl(key) <= 900
    if cache_state == "deleted":
        redis.delete(key)
    elif cache_state == "corrupt":
        redis.hset(key, "blob:laprls", redis.hget(key, "blob:laprls")[:-1] + b"?")
    with Server(tmp_path, "--redis-url", redis_server.url) as fresh, relfeed.Client(fresh.address) as client:
        assert get_session_snapshot(client.session(session.id)) == before
        client.session(session.id).delete()
    wait_until(lambda: not redis.keys(f"*{session.id}*"))


def test_corrupt_vectors_raise_data_loss_and_keep_labels(server_on_redis, redis_server, tmp_path):
    redis = redis_server.client
    with relfeed.Client(server_on_redis.address) as client:
        session_id = client.create_session(make_clustered_vectors(), feedback={4: 1}).id
    (key,) = redis.keys(f"*{session_id}}}")
    (field,) = [field for field in redis.hkeys(key) if b"/vectors/" in field]
    redis.hset(key, field, redis.hget(key, field)[:-16] + bytes(16))
    with Server(tmp_path, "--redis-url", redis_server.url) as fresh, relfeed.Client(fresh.address) as client:
        session = client.session(session_id)
        with pytest.raises(relfeed.DataLoss, match="checksum"):
            session.rank()
        assert session.feedback() == {4: 1}
        session.delete()
