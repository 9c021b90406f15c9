import os

import grpc
import numpy as np
import pytest

import relfeed
from relfeed import _conversion
from relfeed.v1 import relfeed_pb2 as pb
from relfeed.v1.relfeed_pb2_grpc import FeedbackServiceStub
from tests.servers import Server, wait_until
from tests.session_helpers import (
    PRESETS,
    get_session_snapshot,
    list_session_ids,
    make_clustered_vectors,
    run_rounds,
)

VECTORS = make_clustered_vectors()


@pytest.fixture
def collection_name():
    return "collection }{ ü/" + os.urandom(4).hex()


@pytest.fixture
def collection(any_client, collection_name):
    return any_client.create_collection(collection_name, VECTORS)


def test_collection_lifecycle_is_visible_in_get_and_list(any_client, collection, collection_name):
    fetched = any_client.collection(collection_name)
    assert (fetched.name, fetched.item_count, fetched.dimensions) == (collection_name, 120, 8)
    assert collection_name in [listed.name for listed in any_client.list_collections()]
    with pytest.raises(relfeed.AlreadyExists):
        any_client.create_collection(collection_name, VECTORS)
    collection.delete()
    assert collection_name not in [listed.name for listed in any_client.list_collections()]
    with pytest.raises(relfeed.NotFound, match="no collection"):
        any_client.create_session(collection_name)
    assert (
        any_client.create_session(any_client.create_collection(collection_name, VECTORS[:7])).rank(None).total
        == 7
    )


def test_session_on_collection_equals_session_on_its_vectors(any_client, collection):
    assert run_rounds(any_client.create_session(collection, query=VECTORS[0])) == run_rounds(
        any_client.create_session(VECTORS, query=VECTORS[0])
    )
    subset = list(range(0, 120, 2))
    assert run_rounds(
        any_client.create_session(collection, ids=subset[::-1], query=VECTORS[1])
    ) == run_rounds(any_client.create_session(VECTORS[subset], ids=subset, query=VECTORS[1]))


def test_query_item_outside_member_ids_is_accepted(any_client, collection):
    assert sorted(any_client.create_session(collection, ids=[1, 2, 8], query=4).rank().ids) == [1, 2, 8]
    with pytest.raises(relfeed.InvalidArgument, match="collection has no items with the ids 500"):
        any_client.create_session(collection, ids=[1, 500])


def test_add_candidates_on_collection_accepts_ids_and_vectors(any_client, collection):
    session = any_client.create_session(
        collection, ids=range(50, 60), query=VECTORS[0], feedback={52: 1, 53: 0}
    )
    assert session.add_candidates(ids=range(55)) == 50
    assert session.add_candidates(np.vstack([VECTORS[100], -VECTORS[0]]), ids=[100, "own"]) == 2
    assert set(session.rank(None, include_labeled=True).ids) == {*range(60), 100, "own"}
    assert session.feedback() == {52: 1, 53: 0}


def test_delete_of_collection_in_use_raises_failed_precondition(any_client, collection):
    active_session, expiring_session = (
        any_client.create_session(collection),
        any_client.create_session(collection, idle_timeout=0.1),
    )
    wait_until(lambda: expiring_session.id not in list_session_ids(any_client))
    with pytest.raises(relfeed.FailedPrecondition, match="in use by 1 session"):
        collection.delete()
    assert active_session.rank(None).total == 120
    active_session.delete()
    collection.delete()


def test_import_on_same_collection_gives_same_results(any_client, collection, tmp_path):
    session = any_client.create_session(collection, ids=range(30), query=100, feedback={4: 1, 1: 0})
    session.add_candidates(VECTORS[:1] * 2 + 1, ids=["example"], examples_only=True, feedback={"example": 1})
    before = get_session_snapshot(session)
    session.export(tmp_path / "export")
    session.delete()
    assert get_session_snapshot(any_client.import_session(tmp_path / "export")) == before


def test_create_collection_reports_progress(client, collection_name, capsys):
    progress_calls = []
    client.create_collection(
        collection_name,
        make_clustered_vectors(3000, 256),
        progress=lambda *counts: progress_calls.append(counts),
    ).delete()
    assert len(progress_calls) == 3
    assert progress_calls == sorted(progress_calls)
    assert progress_calls[-1] == (3000, 3000)
    client.create_collection(collection_name, VECTORS, progress=True)
    assert "120/120" in capsys.readouterr().err


@pytest.mark.parametrize("failure", ["truncated", "cancelled", "not finite"])
def test_failed_upload_leaves_no_keys_or_files(redis_server, tmp_path, failure):
    def generate_messages():
        for number in range(20):  # enough to spill to a file
            message, vectors = (
                pb.CreateCollectionRequest(name="broken", more=True),
                make_clustered_vectors(1024, 256),
            )
            vectors[0, 0] = np.nan if number == 19 and failure == "not finite" else 1
            _conversion.pack_matrix(vectors, _conversion.FLOAT32, message.items.vectors)
            yield message
        if failure == "cancelled":
            raise RuntimeError("the caller fails")

    with (
        Server(tmp_path, "--redis-url", redis_server.url) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        before = set(redis_server.client.keys())
        with pytest.raises(grpc.RpcError):
            FeedbackServiceStub(channel).CreateCollection(generate_messages())
        wait_until(lambda: not list((tmp_path / "cache").iterdir()))
        assert set(redis_server.client.keys()) <= before


@pytest.fixture(scope="module")
def large_collection(server):
    """Too large for a model of the whole: 100 classes of 200."""
    with relfeed.Client(server.address) as client:
        yield client.create_collection("large", make_clustered_vectors(20_000, 24, class_count=100))


@pytest.mark.parametrize("method", PRESETS)
def test_method_on_large_collection_ranks_all_items(client, large_collection, method):
    session = client.create_session(large_collection, query=7, method=method)
    last = run_rounds(session, 3, is_relevant=lambda row: row % 100 == 7)[-1][1]
    assert np.mean(np.array(last.ids) % 100 == 7) >= 0.9
    full_ranking = session.rank(None)
    assert sorted([*full_ranking.ids, *session.feedback(), 7]) == list(range(20_000))
    assert full_ranking.scores == sorted(full_ranking.scores, reverse=True)
    assert session.rank(100, offset=15_000).ids == full_ranking.ids[15_000:15_100]


@pytest.mark.parametrize("method", PRESETS)
def test_relevant_items_far_from_query_raise_their_class(client, large_collection, method):
    session = client.create_session(large_collection, query=7, method=method)
    far_class = session.rank(1, offset=19_000).ids[0] % 100
    session.submit_feedback(relevant=range(far_class, 1000, 100), irrelevant=range(107, 1000, 100))
    assert np.mean(np.array(session.rank(50).ids) % 100 == far_class) >= 0.8
