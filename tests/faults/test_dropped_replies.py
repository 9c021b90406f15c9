"""Each write is applied once, whichever reply from Redis or from the server is dropped."""

import itertools

import pytest

import relfeed
from tests.faults.proxy import Proxy
from tests.servers import Server

TENANT_PREFIX = b"default".hex().encode()  # in every Redis key of the tenant


@pytest.fixture(scope="module")
def server(tmp_path_factory, redis_proxy):
    quota = ("--tenant-quota", "18KiB")  # fits the vectors once, so a double charge fails
    with Server(tmp_path_factory.mktemp("server"), "--redis-url", redis_proxy.url, *quota) as running:
        yield running


def create_session(client, vectors, fault):
    with fault:
        session = client.create_session(vectors, feedback={0: 1.0})
    assert [(info.id, info.state.version) for info in client.list_sessions()] == [(session.id, 1)]
    assert session.feedback() == {0: 1.0}


def submit_feedback(client, vectors, fault):
    session = client.create_session(vectors)
    with fault:
        state = session.submit_feedback([1], [2])
    assert (state.version, session.info().state.version, session.feedback()) == (2, 2, {1: 1.0, 2: 0.0})


def add_candidates(client, vectors, fault):
    session = client.create_session(vectors[:150])
    with fault:
        assert session.add_candidates(vectors[150:], feedback={199: 1.0}) == 50
    assert (session.info().state.version, session.rank(None).total) == (2, 199)


def remove_candidates(client, vectors, fault):
    session = client.create_session(vectors, feedback={0: 1.0, 1: 0.0})
    with fault:
        assert session.remove_candidates([1, 2]) == 2
    assert (session.info().state.version, session.rank(None).total, session.feedback()) == (2, 197, {0: 1.0})


def upsert_items(client, vectors, fault):
    collection = client.create_collection("items", vectors[:150])
    with fault:
        assert collection.upsert_items(vectors[-20:], range(140, 160)) == 10
    assert (collection.version, collection.item_count) == (2, 160)


def remove_items(client, vectors, fault):
    collection = client.create_collection("items", vectors)
    with fault:
        assert collection.remove_items([1, 2]) == 2
    assert (collection.version, collection.item_count) == (2, 198)


def delete_session(client, vectors, fault):
    session = client.create_session(client.create_collection("items", vectors), feedback={0: 1.0})
    with fault:
        session.delete()
    assert client.list_sessions() == []


def create_collection(client, vectors, fault):
    with fault:
        collection = client.create_collection("items", vectors)
    assert client.create_session(collection).rank(None).total == 200


def create_session_on_collection(client, vectors, fault):
    collection = client.create_collection("items", vectors)
    with fault:
        session = client.create_session(collection)
    assert [info.id for info in client.list_sessions()] == [session.id]
    with pytest.raises(relfeed.FailedPrecondition):
        collection.delete()


def delete_collection(client, vectors, fault):
    collection = client.create_collection("items", vectors)
    with fault:
        collection.delete()
    assert client.list_collections() == []


WRITES = [
    create_session,
    submit_feedback,
    add_candidates,
    remove_candidates,
    upsert_items,
    remove_items,
    delete_session,
    create_collection,
    create_session_on_collection,
    delete_collection,
]


@pytest.fixture
def delete_all(private_redis):
    """A function that deletes every session and collection, and checks that what remains will expire."""

    def delete_everything(client):
        for info in client.list_sessions():
            client.session(info.id).delete()
        for collection in client.list_collections():
            collection.delete()
        assert [key for key in private_redis.client.keys("*}") if private_redis.client.ttl(key) == -1] == []

    private_redis.client.flushall()
    return delete_everything


@pytest.mark.parametrize("write", WRITES)
def test_write_with_dropped_redis_reply_is_applied_once(write, client, redis_proxy, vectors, delete_all):
    for skip in itertools.count():
        previous_count = redis_proxy.dropped_count
        write(client, vectors, redis_proxy.drop_reply(TENANT_PREFIX, skip))
        delete_all(client)
        if redis_proxy.dropped_count == previous_count:
            break
    assert skip > 0


@pytest.mark.parametrize("write", WRITES)
def test_write_with_dropped_response_is_applied_once(write, server, vectors, delete_all):
    with Proxy(server.port) as proxy, relfeed.Client(proxy.address) as client:
        write(client, vectors, proxy.drop_grpc_response())
        assert proxy.dropped_count
        delete_all(client)
