"""Named and sparse vectors, first-stage scores and weights are stored, exported and erased like the rest."""

import os

import numpy as np
import pytest
from scipy import sparse

import relfeed
from tests.session_helpers import get_session_snapshot, make_clustered_vectors

DENSE = make_clustered_vectors(3000)
SPARSE = sparse.random_array((3000, 1_000_000), density=2e-5, rng=0, dtype=np.float32, format="csr")
SCORES = np.random.default_rng(0).normal(size=3000)


def take_items(rows):
    return {"embedding": DENSE[rows], "tfidf": SPARSE[rows]}


def test_named_vectors_scores_and_weights_survive_restart_and_export(tmp_path):
    with relfeed.Client(data_directory=tmp_path / "data") as client:
        session = client.create_session(
            take_items(slice(2500)), query={"tfidf": SPARSE[:1]}, scores=SCORES[:2500]
        )
        session.add_candidates(take_items(slice(2500, 2900)), scores=SCORES[2500:2900])
        session.add_candidates(take_items(slice(2900, None)))
        session.remove_candidates(range(7, 3000, 100))
        session.submit_feedback(relevant=[4, 8], irrelevant=[1], weight={8: 0.3})
    with (
        relfeed.Client(data_directory=tmp_path / "data") as client,
        relfeed.Client(":memory:") as other_client,
    ):
        session = client.session(session.id)
        assert session.info().named_dimensions == {"embedding": 8, "tfidf": 1_000_000}
        session.export(tmp_path / "export")
        imported = other_client.import_session(tmp_path / "export")
        assert imported.rank(None).scores == pytest.approx(session.rank(None).scores, abs=1e-3)
        assert imported.list_feedback_events() == session.list_feedback_events()
    assert (tmp_path / "export").stat().st_size < 1 << 20


def test_collection_with_named_vectors_can_be_changed(any_client):
    collection = any_client.create_collection(os.urandom(4).hex(), take_items(slice(100)))
    session = any_client.create_session(collection, query={"embedding": DENSE[0]}, feedback={4: 1})
    collection.upsert_items(take_items(slice(100, 110)), ids=range(95, 105))
    assert session.rank(None).total == 104
    assert len(session.score_vectors(take_items(slice(200, 203))).scores) == 3
    with pytest.raises(relfeed.InvalidArgument, match="the items have vectors named 'embedding', 'tfidf'"):
        collection.upsert_items(DENSE[:1], ids=["new"])
    with pytest.raises(relfeed.InvalidArgument, match="vectors named 'image'"):
        any_client.create_session(collection, query={"image": DENSE[0]})


def test_dense_and_sparse_uploads_are_interchangeable(any_client):
    expected = get_session_snapshot(any_client.create_session(DENSE[:60], query=DENSE[0]))
    session = any_client.create_session(DENSE[:30], query=sparse.csr_array(DENSE[:1]))
    session.add_candidates(sparse.csr_array(DENSE[20:60]), ids=range(20, 60))
    assert get_session_snapshot(session) == expected


def test_scores_on_collection_follow_item_order_or_ids(any_client, tmp_path):
    collection = any_client.create_collection(os.urandom(4).hex(), DENSE[:50])
    collection.upsert_items(DENSE[60:62], ids=[3, 50])
    expected_ids = np.argsort(-SCORES[:51]).tolist()
    session = any_client.create_session(collection, scores=SCORES[:51])
    assert session.rank(None).ids == expected_ids
    assert any_client.create_session(collection, ids=[9, 2, 5], scores=[1, 3, 2]).rank().ids == [2, 5, 9]
    with pytest.raises(relfeed.InvalidArgument, match="50 scores for"):
        any_client.create_session(collection, scores=SCORES[:50])

    session.export(tmp_path / "export")
    session.delete()
    imported = any_client.import_session(tmp_path / "export")
    collection.upsert_items(DENSE[70:71], ids=["later"])
    assert imported.rank(None).ids == [*expected_ids, "later"]


def test_rerank_on_collection_equals_session_and_stores_nothing(any_client):
    collection = any_client.create_collection(os.urandom(4).hex(), DENSE[:80])
    options = {"ids": range(40), "query": DENSE[0], "feedback": {4: 1, 1: 0}}
    session_ids = {info.id for info in any_client.list_sessions()}
    ranking = any_client.rerank(collection, **options)
    assert {info.id for info in any_client.list_sessions()} <= session_ids
    assert (
        ranking.ids == any_client.create_session(collection, **options).rank(None, include_labeled=True).ids
    )
