"""Ids and grades in any column give the result of a list. Any other container names its cause."""

import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import relfeed
from tests.client.containers import IDS, VECTORS, ArrowOnly, parametrize_values

ID_CONVERTERS = {
    "pandas": lambda ids: pd.Series(ids, index=range(5, 5 + len(ids))),
    "pandas index": pd.Index,
    "pandas categories": lambda ids: pd.Series(ids, dtype="category"),
    "polars": pl.Series,
    "arrow": pa.array,
    "arrow chunks": lambda ids: pa.chunked_array([ids]),
    "arrow dictionary": lambda ids: pa.array(ids).dictionary_encode(),
    "arrow scalars": lambda ids: list(pa.array(ids)),
    "arrow protocol": lambda ids: ArrowOnly(pa.chunked_array([ids])),
    "dict keys": lambda ids: dict.fromkeys(ids).keys(),
    "generator": iter,
}
NOT_IDS = {
    "dict": {3: 1, 4: 0},
    "series of grades": pd.Series([1, 0, 1], index=[3, 4, 6]),
    "series of one grade": pd.Series([1], index=[3]),
    "series of fractions": pd.Series([0.5, 1.0], index=[3, 4]),
    "series of ratings": pd.DataFrame({"item_id": [3, 4], "stars": [5, 2]}).set_index("item_id")["stars"],
    "series of graded relevance": pd.Series([2, 3], index=[3, 4], name="relevance"),
    "series of repeated grades": pd.Series([2, 0, 2], index=[3, 4, 6]),
    "pairs": [(3, 1), (4, 0)],
    "dict items": {3: 1, 4: 0}.items(),
    "records": [{"id": 3, "grade": 1}],
    "pandas frame": pd.DataFrame([[3, 1], [4, 0]]),
    "polars frame": pl.DataFrame({"id": [3, 4]}),
    "arrow table": pa.table({"id": [3, 4]}),
    "2-D array": np.array([[3, 1], [4, 0]]),
    "mask": np.arange(40) < 3,
    "integer mask": (np.arange(40) < 3).astype(int),
    "zero mask": [0] * 40,
    "polars mask": pl.Series(np.arange(40) < 3),
    "torch mask": torch.arange(40) < 3,
}


@parametrize_values("convert", ID_CONVERTERS)
@pytest.mark.parametrize("ids", [IDS, list(map(str, IDS))], ids=["integers", "strings"])
def test_id_arguments_in_any_column_match_list(memory_client, convert, ids):
    session = memory_client.create_session(VECTORS, convert(ids), query_ids=convert(ids[:2]))
    step = session.step(convert(ids[2:4]), include=convert(ids[:9]), exclude=convert(ids[4:6]))
    assert session.feedback() == dict.fromkeys(ids[2:4], 1)
    assert sorted(step.ranking.ids) == ids[6:9]
    assert session.remove_candidates(convert(ids[-2:])) == 2


@pytest.mark.parametrize(
    "ids",
    [
        torch.tensor([0, 1]),
        list(torch.tensor([0, 1])),
        pd.Series([0, 1]),
        pd.Series([0, 1], index=[7, 9], name="doc_id"),
        [0, 1],
    ],
)
def test_submit_feedback_with_ids_zero_and_one_accepts_them(memory_client, ids):
    session = memory_client.create_session(VECTORS)
    session.submit_feedback(ids)
    assert session.feedback() == {0: 1, 1: 1}


@parametrize_values("value", NOT_IDS)
def test_id_arguments_with_grades_table_or_mask_name_graded(any_client, value):
    session = any_client.create_session(VECTORS)
    collection = any_client.create_collection(uuid.uuid4().hex, VECTORS)
    arguments = [
        (session.step, name) for name in ("relevant", "irrelevant", "skipped", "withdrawn", "exclude")
    ]
    arguments += [(session.submit_feedback, "relevant"), (session.rank, "include")]
    arguments += [(session.select_informative, name) for name in ("include", "exclude", "test_ids")]
    arguments += [(session.remove_candidates, "ids"), (collection.remove_items, "ids")]
    for name in ("ids", "query_ids"):
        arguments += [(lambda **options: any_client.create_session(collection.name, **options), name)]
    for call, name in arguments:
        with pytest.raises(relfeed.InvalidArgument, match=f"^{name}.*graded="):
            call(**{name: value})
    assert session.info().state.version == any_client.collection(collection.name).version == 1


def test_graded_as_series_uses_its_index(memory_client):
    session = memory_client.create_session(VECTORS)
    session.submit_feedback(graded=pd.Series([1, 0], index=[3, 4]), weight=pd.Series([0.5], index=[4]))
    assert [(e.id, e.grade, e.weight) for e in session.list_feedback_events()] == [(3, 1, 1), (4, 0, 0.5)]
    for graded, cause in [
        (pd.Series([1, 0], index=[3, 3]), "two values for the id 3"),
        (pd.DataFrame({0: [1], 1: [0]}), "must map each id"),
        ([1, 0], "must map each id"),
        ({3: "1"}, r"graded\[3\] must be a number"),
    ]:
        with pytest.raises(relfeed.InvalidArgument, match=cause):
            session.submit_feedback(graded=graded)


@pytest.mark.parametrize(("ids", "mismatched_id"), [(IDS, "103"), (list(map(str, IDS)), 103)])
def test_id_of_the_other_type_names_the_mismatch(memory_client, ids, mismatched_id):
    session = memory_client.create_session(VECTORS, ids)
    for call in (
        lambda: session.submit_feedback([mismatched_id]),
        lambda: session.rank(include=[mismatched_id]),
        lambda: memory_client.create_session(VECTORS, ids, query=mismatched_id),
        lambda: memory_client.rerank(VECTORS, ids, feedback={mismatched_id: 1}),
    ):
        with pytest.raises(relfeed.InvalidArgument, match=r"(?=.*integer)(?=.*string)") as failure:
            call()
        assert failure.value.reason == "UNKNOWN_ID"
