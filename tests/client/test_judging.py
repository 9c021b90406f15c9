import asyncio

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relfeed
from relfeed._judging import DEFAULT_JUDGE_WEIGHT
from tests.client.helpers import observe_calls, open_client
from tests.servers import Server
from tests.session_helpers import list_session_ids, make_clustered_vectors

VECTORS = make_clustered_vectors(40)
SEARCH = {"query": VECTORS[0], "scores": np.random.default_rng(0).normal(size=40)}


def grade_items(ids):
    return [float(item_id % 4 == 0) for item_id in ids]


class RecordingJudge:
    """Calls `fail` in place of grading once it has graded `failure_threshold` ids."""

    def __init__(self, failure_threshold=np.inf, fail=None):
        self.batches, self._failure_threshold, self._fail = [], failure_threshold, fail

    @property
    def ids(self):
        return [item_id for batch in self.batches for item_id in batch]

    def __call__(self, ids):
        if len(self.ids) >= self._failure_threshold:
            return self._fail(ids)
        self.batches.append(ids)
        return grade_items(ids)


def raise_error(error):
    raise error


@settings(max_examples=15)
@given(budget=st.integers(0, 50), batch_size=st.integers(1, 12), weight=st.sampled_from([None, 1, {5: 0.3}]))
def test_rerank_judges_distinct_ids_within_budget(memory_client, budget, batch_size, weight):
    judge = RecordingJudge()
    ranking = memory_client.rerank(
        VECTORS,
        **SEARCH,
        feedback={5: 1, 6: None},
        weight=weight,
        judge=judge,
        budget=budget,
        batch_size=batch_size,
    )
    assert len(judge.ids) == len(set(judge.ids) - {5, 6}) == min(budget, 38)
    assert all(0 < len(batch) <= batch_size for batch in judge.batches)
    assert ranking.grades == dict(zip(judge.ids, grade_items(judge.ids), strict=True))
    assert sorted(ranking.ids) == list(range(40))


def test_rerank_with_judge_improves_ranking_and_stores_nothing(any_client):
    earlier_ids = list_session_ids(any_client)
    ranking = any_client.rerank(VECTORS, **SEARCH, judge=grade_items, budget=15, limit=10)
    first_stage = any_client.rerank(VECTORS, **SEARCH, limit=10)
    assert sum(grade_items(first_stage.ids)) < 6 < 9 <= sum(grade_items(ranking.ids))
    assert list_session_ids(any_client) <= earlier_ids


@pytest.mark.parametrize(("weight", "expected_weight"), [(None, DEFAULT_JUDGE_WEIGHT), (1, 1), (0.4, 0.4)])
def test_rerank_with_judge_equals_rerank_with_its_grades(memory_client, weight, expected_weight):
    ranking = memory_client.rerank(VECTORS, **SEARCH, judge=grade_items, budget=10, weight=weight)
    expected = memory_client.rerank(VECTORS, **SEARCH, feedback=ranking.grades, weight=expected_weight)
    assert (ranking.ids, ranking.scores) == (expected.ids, expected.scores)


@pytest.mark.parametrize(
    "judge",
    [
        lambda ids: np.array(grade_items(ids), np.float32),
        lambda ids: np.array(grade_items(ids), bool),
        lambda ids: torch.tensor(grade_items(ids), requires_grad=True)[:, None],
        lambda ids: iter(grade_items(ids)),
        lambda ids: {item_id: item_id % 4 == 0 for item_id in range(40)},
        lambda ids: pd.Series(grade_items(ids), index=ids).sort_index(),
        lambda ids: (grade_items(ids), ids.clear())[0],
    ],
)
def test_rerank_with_grades_in_any_container_matches_list(memory_client, judge):
    expected = memory_client.rerank(VECTORS, **SEARCH, judge=grade_items, budget=10)
    assert memory_client.rerank(VECTORS, **SEARCH, judge=judge, budget=10) == expected


def test_rerank_with_abstaining_judge_keeps_first_stage_order(memory_client):
    ranking = memory_client.rerank(VECTORS, **SEARCH, judge=lambda ids: [None] * len(ids), budget=12)
    assert list(ranking.grades.values()) == [None] * 12
    assert ranking.ids == np.argsort(-SEARCH["scores"]).tolist()


@pytest.mark.parametrize("cause", [ConnectionError("rate limit"), StopIteration("rate limit")])
def test_rerank_after_judge_error_resumes_to_same_result(any_client, cause):
    options = SEARCH | {"budget": 20, "batch_size": 5}
    failing_judge, resumed_judge = RecordingJudge(10, lambda ids: raise_error(cause)), RecordingJudge()
    with pytest.raises(relfeed.JudgeError, match="the judge failed") as failure:
        any_client.rerank(VECTORS, **options, judge=failing_judge)
    assert cause in (failure.value.__cause__, failure.value.__cause__.__cause__)
    assert list(failure.value.grades) == failing_judge.ids
    ranking = any_client.rerank(VECTORS, **options, judge=resumed_judge, grades=failure.value.grades)
    assert len(resumed_judge.ids) == 10
    assert ranking == any_client.rerank(VECTORS, **options, judge=grade_items)


@pytest.mark.parametrize(
    ("result", "cause", "valid_count"),
    [
        ([1, 0, 3, 0, 1], "from 0 to 1, not 3", 4),
        ([np.nan, -0.1, 0, 0, 1], "not nan", 3),
        (["yes", 0, 0, 0, 1], "must be a number, not str 'yes'", 4),
        ({}, "is missing", 0),
        ([1, 0], "2 grades for 5 ids", 0),
        (None, "one grade for each id, not NoneType", 0),
        (0.5, "one grade for each id, not float", 0),
    ],
)
def test_rerank_with_invalid_grades_raises_with_the_valid_ones(memory_client, result, cause, valid_count):
    with pytest.raises(relfeed.JudgeError, match=cause) as failure:
        memory_client.rerank(VECTORS, judge=RecordingJudge(5, lambda ids: result), budget=20, batch_size=5)
    assert len(failure.value.grades) == 5 + valid_count


def test_rerank_on_keyboard_interrupt_attaches_grades(memory_client):
    judge = RecordingJudge(1, lambda ids: raise_error(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt) as failure:
        memory_client.rerank(VECTORS, judge=judge, budget=20)
    assert list(failure.value.grades) == judge.ids


@pytest.mark.parametrize("is_async", [False, True])
def test_rerank_on_server_failure_attaches_grades(tmp_path, is_async):
    with Server(tmp_path) as server, open_client(is_async, server.address, patience=0.1) as client:
        judge = RecordingJudge(5, lambda ids: server.kill() or grade_items(ids))
        with pytest.raises(relfeed.Unavailable, match=r"grades=error\.grades") as failure:
            client.rerank(VECTORS, judge=judge, budget=20, batch_size=5)
    assert len(failure.value.grades) == 10


def test_rerank_with_async_judge_requires_async_client(server, client):
    async def grade_later(ids):
        await asyncio.sleep(0)
        return grade_items(ids)

    expected = client.rerank(VECTORS, judge=grade_items, budget=10)
    for judge in (grade_later, lambda ids: grade_later(ids)):
        with open_client(True, server.address) as async_client:
            assert async_client.rerank(VECTORS, judge=judge, budget=10) == expected
        with pytest.raises(relfeed.JudgeError, match="requires AsyncClient"):
            client.rerank(VECTORS, judge=judge, budget=10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"budget": None}, "judge requires budget"),
        ({"judge": None}, "require a judge"),
        ({"judge": [1, 0]}, "judge must be a function"),
        ({"budget": -1}, "budget must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"weight": 0}, "weight must be"),
        ({"weight": {3: 1.5}}, "weight must be"),
    ],
)
def test_rerank_with_invalid_judge_argument_sends_nothing(client, arguments, cause):
    responses = observe_calls(client)
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        client.rerank(VECTORS, **{"judge": grade_items, "budget": 5} | arguments)
    assert not responses
