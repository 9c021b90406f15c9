"""check_recall agrees with the published test, and claims nothing outside its assumption."""

import numpy as np
import pytest
from buscarpy import calculate_h0

import relfeed

ITEM_COUNT = 600
FIND = relfeed.Method(goal="find")
IS_RELEVANT = np.arange(ITEM_COUNT) % 15 == 0
VECTORS = np.random.default_rng(0).normal(size=(ITEM_COUNT, 8)).astype(np.float32)
VECTORS[IS_RELEVANT, 0] += 6
QUERY = np.eye(8)[0]
IRRELEVANT_IDS = np.flatnonzero(~IS_RELEVANT)


@pytest.fixture(scope="module")
def local_client():
    with relfeed.Client(":memory:") as client:
        yield client


@pytest.fixture
def session(local_client):
    return local_client.create_session(VECTORS, query=QUERY, method=FIND)


def answer_questions(session, count, is_relevant=IS_RELEVANT, reviewer=None, **options):
    ids = session.select_informative(count, reviewer=reviewer, **options).ids
    session.submit_feedback(graded={i: is_relevant[i] for i in ids}, reviewer=reviewer)
    return ids


def screen_until_reached(session, batch_size=20, is_relevant=IS_RELEVANT):
    ids = []
    while not session.check_recall().reached:
        ids += answer_questions(session, batch_size, is_relevant)
    return ids


@pytest.mark.parametrize(("target", "reviewer"), [(0.95, None), (0.8, "reviewer-1")])
def test_p_value_equals_buscarpy(session, target, reviewer):
    ids = []
    while len(ids) < 520:
        ids += answer_questions(session, 40, reviewer=reviewer)
        result = session.check_recall(target)
        assert result.p_value == pytest.approx(
            calculate_h0(IS_RELEVANT[ids].astype(int), ITEM_COUNT, target), abs=1e-9
        )
        assert (result.sample_size, result.relevant_count) == (len(ids), IS_RELEVANT[ids].sum())
    assert result.reached


def test_lower_bound_is_largest_target_that_is_reached(session):
    for _ in range(4):
        answer_questions(session, 80)
        bound = session.check_recall().recall_lower_bound
        assert session.check_recall(bound - 1e-9).reached
        assert not session.check_recall(bound + 1e-9).reached


def test_answers_one_at_a_time_all_count(session):
    for item_id in session.select_informative(30).ids[::-1]:
        session.submit_feedback(graded={item_id: IS_RELEVANT[item_id]})
    assert session.check_recall().sample_size == 30


def test_answers_through_another_worker_count(tmp_path):
    with relfeed.Client(data_directory=tmp_path) as first, relfeed.Client(data_directory=tmp_path) as second:
        session = first.create_session(VECTORS, query=QUERY, method=FIND)
        ids = session.select_informative(10).ids
        second.session(session.id).submit_feedback(graded={i: IS_RELEVANT[i] for i in ids})
        assert session.check_recall().sample_size == 10


@pytest.mark.parametrize("source", ["initial", "submitted", "filtered", "selective"])
def test_caller_chosen_labels_never_reach_target(local_client, source):
    """Half of the relevant items stay unlabeled, while nearly all irrelevant ones are labeled."""
    labels = dict.fromkeys(range(0, 300, 15), 1)
    negatives = dict.fromkeys(IRRELEVANT_IDS[:-30].tolist(), 0)
    feedback = labels | negatives if source == "initial" else labels
    session = local_client.create_session(VECTORS, query=QUERY, method=FIND, feedback=feedback)
    if source == "filtered":
        answer_questions(session, 530, include=IRRELEVANT_IDS)
    elif source != "initial":
        if source == "selective":
            session.select_informative(580)
        session.submit_feedback(graded=negatives)
    result = session.check_recall()
    assert (result.reached, result.sample_size) == (False, 0)
    assert result.recall_lower_bound <= 0.5
    assert "not part of the sample" in result.note


def test_later_caller_chosen_negatives_do_not_lower_p_value(session):
    ids = answer_questions(session, 150)
    p_value = session.check_recall().p_value
    unlabeled_ids = session.rank(None).ids
    session.submit_feedback(irrelevant=[i for i in unlabeled_ids[20:] if not IS_RELEVANT[i] and i not in ids])
    assert session.check_recall().p_value == pytest.approx(p_value)


@pytest.mark.parametrize("answer", [{"skipped": [1, 2, 3]}, {"irrelevant": [1, 2, 3], "weight": 0.9}])
def test_unresolved_items_count_as_missed(session, answer):
    screen_until_reached(session)
    session.submit_feedback(**answer)
    result = session.check_recall()
    assert (result.reached, result.unresolved_count) == (False, 3)
    assert result.recall_lower_bound <= 40 / 43


def test_overtaken_lease_counts_as_missed(session):
    leased_ids = session.select_informative(10, reviewer="absent").ids
    while answer_questions(session, 200, reviewer="present"):
        pass
    assert IS_RELEVANT[leased_ids].all()
    assert not session.check_recall().reached


def test_corrected_label_keeps_its_position(session):
    ids = answer_questions(session, 200)
    session.submit_feedback(relevant=ids[100])
    labels = IS_RELEVANT[ids].astype(int)
    labels[100] = 1
    assert session.check_recall().p_value == pytest.approx(calculate_h0(labels, ITEM_COUNT))


def test_rank_goal_reaches_target_only_when_all_is_labeled(local_client):
    session = local_client.create_session(VECTORS, query=QUERY)
    answer_questions(session, 590)
    result = session.check_recall()
    assert (result.reached, result.p_value) == (False, 1)
    assert 'goal="find"' in result.note
    answer_questions(session, 10)
    assert session.check_recall(1.0).reached


@pytest.mark.parametrize("owner", ["session", "collection"])
def test_pool_growth_discards_earlier_sample(local_client, owner):
    collection = local_client.create_collection(owner, VECTORS)
    session = local_client.create_session(collection, query=QUERY, method=FIND)
    screen_until_reached(session)
    add_items = session.add_candidates if owner == "session" else collection.upsert_items
    add_items(VECTORS[IS_RELEVANT][:5] + 0.1, ids=list("abcde"))
    result = session.check_recall()
    assert (result.reached, result.sample_size) == (False, 0)


def test_result_survives_export(local_client, session, tmp_path):
    screen_until_reached(session)
    result = session.check_recall()
    session.export(tmp_path / "export")
    session.delete()
    assert local_client.import_session(tmp_path / "export").check_recall().p_value == result.p_value


def test_random_ranking_stops_short_in_at_most_five_percent_of_runs(local_client):
    recalls = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        is_relevant = rng.permutation(400) < 100
        method = relfeed.Method(selector="random", ranker="rocchio", goal="find", seed=seed)
        session = local_client.create_session(rng.normal(size=(400, 2)), method=method)
        recalls.append(is_relevant[screen_until_reached(session, 25, is_relevant)].sum() / 100)
    assert np.mean(np.array(recalls) < 0.95) <= 0.05


@pytest.mark.parametrize(
    "options", [{"target": 0}, {"target": 1.5}, {"confidence": 1}, {"confidence": float("nan")}]
)
def test_option_out_of_range_is_named(session, options):
    with pytest.raises(relfeed.InvalidArgument, match=next(iter(options))):
        session.check_recall(**options)
