"""Upserts and removals, and the sessions that follow them."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import relfeed
from tests.session_helpers import get_session_snapshot, make_clustered_vectors

VECTORS = make_clustered_vectors()
IDS = [f"item-{row}" for row in range(120)]


@pytest.fixture
def collection(any_client):
    return any_client.create_collection(os.urandom(4).hex(), VECTORS, IDS)


def get_scores_by_id(session):
    ranking = session.rank(None)
    return dict(zip(ranking.ids, ranking.scores, strict=True))


ID_LISTS = st.lists(st.integers(0, 59).map("item-{}".format), min_size=1, max_size=12, unique=True)
OPERATIONS = st.tuples(st.sampled_from(["upsert", "upsert", "remove", "label", "label", "restart"]), ID_LISTS)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["auto", "claprid", "svm", "rocchio"]), st.lists(OPERATIONS, min_size=3, max_size=12))
def test_session_after_random_changes_ranks_as_new_session(tmp_path_factory, method, operations):
    directory, rng = tmp_path_factory.mktemp("store"), np.random.default_rng(0)
    items, labels = dict(zip(IDS[20:100], VECTORS[20:100], strict=True)), {}
    with ExitStack() as stack:
        client = stack.enter_context(relfeed.Client(data_directory=directory))
        client.create_collection("catalog", list(items.values()), list(items))
        session_id = client.create_session("catalog", query=VECTORS[0], method=method).id
        for operation, ids in operations:
            if operation == "upsert":
                vectors = VECTORS[rng.integers(120, size=len(ids))] + rng.normal(0, 0.3, (len(ids), 8))
                vectors = vectors.astype(np.float32)
                assert client.collection("catalog").upsert_items(vectors, ids=ids) == len(
                    set(ids) - set(items)
                )
                items.update(zip(ids, vectors, strict=True))
            elif operation == "remove":
                assert client.collection("catalog").remove_items(ids) == len(set(ids) & set(items))
                items = {item_id: vector for item_id, vector in items.items() if item_id not in ids}
                labels = {item_id: grade for item_id, grade in labels.items() if item_id not in ids}
            elif operation == "label":
                grades = {item_id: float(rng.integers(2)) for item_id in ids if item_id in items}
                client.session(session_id).step(graded=grades)
                labels |= grades
            else:
                client.close()
                client = stack.enter_context(relfeed.Client(data_directory=directory))
        session, ids = client.session(session_id), sorted(items)
        new_session = client.create_session(
            [items[item_id] for item_id in ids], ids, query=VECTORS[0], method=method, feedback=labels
        )
        assert session.feedback() == labels
        assert {event.id for event in session.list_feedback_events()} == set(labels)
        assert [info.state.item_count for info in client.list_sessions()] == [len(items)] * 2
        assert get_scores_by_id(session) == pytest.approx(get_scores_by_id(new_session), rel=1e-2, abs=1e-2)


def test_upsert_adds_items_only_to_sessions_on_whole_collection(any_client, collection):
    whole_session, subset_session = (
        any_client.create_session(collection),
        any_client.create_session(collection, IDS[:5]),
    )
    versions = whole_session.info().state.version, subset_session.info().state.version
    assert collection.upsert_items(VECTORS[:2] + 1, ids=[IDS[0], "new"]) == 1
    assert set(whole_session.rank(None).ids) == {*IDS, "new"}
    assert set(subset_session.rank(None).ids) == set(IDS[:5])
    assert (whole_session.info().state.version, subset_session.info().state.version) > versions


def test_upsert_of_unchanged_vectors_keeps_version(collection):
    assert collection.upsert_items(VECTORS, ids=IDS) == 0
    assert collection.version == 1


def test_upsert_retry_after_later_change_is_not_applied_again(collection):
    assert collection.upsert_items(VECTORS[:1], ids=["new"], request_id="upsert") == 1
    assert collection.remove_items(["new", "unknown"], request_id="remove") == 1
    assert collection.upsert_items(VECTORS[:1], ids=["new"], request_id="upsert") == 1
    assert collection.remove_items(["unknown", "new"], request_id="remove") == 1
    assert collection.item_count == 120
    with pytest.raises(relfeed.AlreadyExists):
        collection.remove_items(IDS[0], request_id="remove")


@pytest.mark.parametrize("owner", ["collection", "session on collection", "session"])
def test_removed_item_leaves_all_results(any_client, collection, tmp_path, owner):
    source = {"vectors": VECTORS, "ids": IDS} if owner == "session" else {"vectors": collection}
    session = any_client.create_session(**source, query=IDS[0], feedback={IDS[4]: 1, IDS[8]: 1, IDS[1]: 0})
    remove_items = collection.remove_items if owner == "collection" else session.remove_candidates
    assert remove_items([IDS[0], IDS[4], IDS[119]]) == 3

    assert session.feedback() == {IDS[8]: 1, IDS[1]: 0}
    assert [event.id for event in session.list_feedback_events()] == [IDS[8], IDS[1]]
    assert (
        len(session.rank(None, include_labeled=True).ids)
        == len(session.select_informative(200).ids) + 2
        == 117
    )
    assert np.mean([IDS.index(item_id) % 4 == 0 for item_id in session.rank(10).ids]) >= 0.9
    assert session.rank(include=[IDS[119], IDS[5]], exclude=[IDS[4]]).ids == [IDS[5]]
    with pytest.raises(relfeed.InvalidArgument, match="never-added"):
        session.rank(include=["never-added"])
    with pytest.raises(relfeed.InvalidArgument, match=IDS[4]):
        session.submit_feedback(relevant=IDS[4])

    snapshot = get_session_snapshot(session)
    session.export(tmp_path / "export")
    assert IDS[119].encode() not in (tmp_path / "export").read_bytes()
    session.delete()
    assert get_session_snapshot(any_client.import_session(tmp_path / "export")) == snapshot


def test_item_added_again_after_removal_has_no_label(any_client, collection):
    session = any_client.create_session(collection, feedback={IDS[4]: 1, IDS[5]: 0})
    collection.remove_items(IDS[4])
    collection.upsert_items(VECTORS[4:5], ids=[IDS[4]])
    session.remove_candidates(IDS[5])
    assert session.add_candidates(ids=[IDS[5]]) == 1
    assert session.feedback() == {}
    assert session.rank(None).total == 120


def test_session_without_items_returns_empty_results_and_can_grow(any_client):
    session = any_client.create_session(VECTORS[:3], query=VECTORS[0])
    session.remove_candidates([0, 1, 2])
    step = session.step()
    assert (step.questions.ids, step.questions.exhausted, step.ranking.ids) == ([], True, [])
    session.add_candidates(VECTORS[:2])
    assert session.rank().ids == [3, 4]


def test_own_item_hides_later_collection_item_with_same_id(any_client, collection):
    session = any_client.create_session(collection)
    session.add_candidates(VECTORS[:1] + 1, ids=["own"], feedback={"own": 1})
    collection.upsert_items(VECTORS[1:2], ids=["own"])
    assert session.rank(None, include_labeled=True).ids.count("own") == 1
    assert session.feedback() == {"own": 1}


def test_import_after_collection_changed_drops_removed_items(any_client, collection, tmp_path):
    session = any_client.create_session(collection, IDS[:10], query=IDS[0], feedback={IDS[4]: 1, IDS[1]: 0})
    session.export(tmp_path / "export")
    session.delete()
    collection.remove_items([IDS[0], IDS[1]])
    imported = any_client.import_session(tmp_path / "export")
    assert (imported.feedback(), imported.info().state.item_count) == ({IDS[4]: 1}, 8)


def test_import_on_other_collection_requires_same_vectors(any_client, collection, tmp_path):
    session = any_client.create_session(collection, feedback={IDS[4]: 1})
    session.export(tmp_path / "export")
    session.delete()
    collection.delete()
    other_vectors = VECTORS.copy()
    other_vectors[77, 3] += 0.001
    other_collection = any_client.create_collection(collection.name, other_vectors, IDS)
    with pytest.raises(relfeed.InvalidArgument, match="other items or vectors"):
        any_client.import_session(tmp_path / "export")
    other_collection.delete()
    any_client.create_collection(collection.name, VECTORS[::-1], IDS[::-1])
    assert any_client.import_session(tmp_path / "export").feedback() == {IDS[4]: 1}


@pytest.mark.parametrize(
    ("vectors", "ids", "message"),
    [
        (np.ones((1, 9)), ["new"], "9 dimensions"),
        (VECTORS[:2], ["new", "new"], "repeated ids"),
        ([[np.nan] * 8], ["new"], "NaN"),
    ],
)
def test_invalid_upsert_changes_nothing(any_client, collection, vectors, ids, message):
    with pytest.raises(relfeed.InvalidArgument, match=message):
        collection.upsert_items(vectors, ids=ids)
    assert any_client.collection(collection.name).version == 1
