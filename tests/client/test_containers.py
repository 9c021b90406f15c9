"""Each container that has one meaning gives the result of the plain form. Any other names its cause."""

import uuid
from decimal import Decimal

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import relfeed
from relfeed.sources import NumpySource
from tests.client.containers import IDS, VECTORS, ArrowOnly, parametrize_values
from tests.session_helpers import PRESETS, make_clustered_vectors, run_rounds

SCORES = np.random.default_rng(0).normal(size=len(VECTORS))


class DlpackOnly:
    def __init__(self, array):
        self.__dict__["array"] = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def make_columns(matrix):
    return {f"x{index}": column for index, column in enumerate(matrix.T)}


MATRIX_CONVERTERS = {
    "pandas lists": lambda matrix: pd.Series(matrix.tolist(), index=range(7, 7 + len(matrix))),
    "pandas arrays": lambda matrix: pd.Series(list(matrix)),
    "pandas arrow": lambda matrix: pd.Series(matrix.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
    "pandas nullable frame": lambda matrix: pd.DataFrame(matrix).astype("Float32"),
    "pandas frame of lists": lambda matrix: pd.DataFrame({"embedding": matrix.tolist()}),
    "polars lists": lambda matrix: pl.Series(matrix.tolist()),
    "polars arrays": pl.Series,
    "polars frame": lambda matrix: pl.DataFrame(make_columns(matrix)),
    "arrow lists": lambda matrix: pa.array(matrix.tolist()),
    "arrow fixed lists": lambda matrix: pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]),
    "arrow tensors": lambda matrix: pa.FixedShapeTensorArray.from_numpy_ndarray(matrix),
    "arrow chunks": lambda matrix: pa.chunked_array([matrix[:1].tolist(), matrix[1:].tolist()]),
    "arrow table": lambda matrix: pa.table(make_columns(matrix)),
    "arrow protocol column": lambda matrix: ArrowOnly(pa.chunked_array([matrix.tolist()])),
    "arrow protocol table": lambda matrix: ArrowOnly(pa.table(make_columns(matrix))),
    "dlpack protocol": DlpackOnly,
    "records": lambda matrix: np.rec.fromarrays(list(matrix.T)),
    "bfloat16": lambda matrix: matrix.astype(ml_dtypes.bfloat16),
    "torch bfloat16": lambda matrix: torch.tensor(matrix, dtype=torch.bfloat16),
    "torch gradients": lambda matrix: torch.tensor(matrix, requires_grad=True),
    "torch rows": lambda matrix: list(torch.tensor(matrix, dtype=torch.bfloat16, requires_grad=True)),
    "generator": lambda matrix: (row for row in matrix),
    "dict values": lambda matrix: dict(enumerate(matrix)).values(),
    "decimals": lambda matrix: [list(map(Decimal, row)) for row in matrix.tolist()],
    "masked": np.ma.masked_invalid,
}
SPARSE_CONVERTERS = {
    "csr": scipy.sparse.csr_array,
    "csc matrix": scipy.sparse.csc_matrix,
    "coo": scipy.sparse.coo_array,
    "dok": scipy.sparse.dok_array,
    "lil": scipy.sparse.lil_array,
    "rows": lambda matrix: list(scipy.sparse.csr_array(matrix)),
    "pandas rows": lambda matrix: pd.Series(list(scipy.sparse.csr_matrix(matrix))),
    "torch": lambda matrix: torch.tensor(matrix).to_sparse(),
    "relfeed": relfeed.SparseMatrix.from_dense,
}


def run_every_vector_argument(client, convert):
    """Return the results of all calls that take vectors, with each matrix passed through `convert`."""
    query, negative_query = convert(VECTORS[:2]), convert(VECTORS[2:4])
    session = client.create_session(convert(VECTORS[:30]), query=query, negative_query=negative_query)
    session.add_candidates(convert(VECTORS[30:]))
    collection = client.create_collection(uuid.uuid4().hex, {"text": convert(VECTORS[:30])})
    collection.upsert_items({"text": convert(VECTORS[30:])}, range(30, 40))
    return [
        session.step([4], [5], top=40).ranking.scores,
        session.score_vectors(convert(VECTORS[:5])).scores,
        session.refined_query(),
        client.rerank(convert(VECTORS), query=convert(VECTORS[:2])).scores,
        client.rerank(collection, query={"text": convert(VECTORS[:2])}).scores,
        NumpySource(convert(VECTORS)).nearest(VECTORS[:1], 10)[0],
    ]


@parametrize_values("convert", MATRIX_CONVERTERS)
def test_vector_arguments_in_dense_container_match_float32(memory_client, convert):
    expected = run_every_vector_argument(memory_client, np.asarray)
    np.testing.assert_equal(run_every_vector_argument(memory_client, convert), expected)


@parametrize_values("convert", SPARSE_CONVERTERS)
def test_vector_arguments_in_sparse_container_match_dense_form(memory_client, convert):
    expected = run_every_vector_argument(memory_client, np.asarray)
    for actual, values in zip(run_every_vector_argument(memory_client, convert), expected, strict=True):
        np.testing.assert_allclose(actual, values, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", PRESETS)
def test_every_method_on_sparse_matrix_matches_dense_form(memory_client, method):
    vectors = make_clustered_vectors()
    dense, sparse = (
        run_rounds(memory_client.create_session(matrix, query=matrix[0], method=method))
        for matrix in (vectors, scipy.sparse.csr_array(vectors))
    )
    assert [(q.ids, r.ids) for q, r in sparse] == [(q.ids, r.ids) for q, r in dense]


@pytest.mark.parametrize(
    "convert",
    [
        pd.Series,
        pl.Series,
        pa.array,
        DlpackOnly,
        tuple,
        scipy.sparse.coo_array,
        lambda x: torch.tensor(x).bfloat16(),
    ],
)
def test_query_as_one_vector_in_any_container_matches_array(memory_client, convert):
    expected = memory_client.rerank(VECTORS, query=VECTORS[0]).ids
    assert memory_client.rerank(VECTORS, query=convert(VECTORS[0])).ids == expected


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("convert_ids", [lambda column: column, np.asarray, lambda _: list(map(str, IDS))])
def test_vectors_table_with_id_column_names_the_column(memory_client, create_table, convert_ids):
    table = create_table({"key": IDS} | make_columns(VECTORS))
    session = memory_client.create_session(VECTORS)
    collection = memory_client.create_collection(uuid.uuid4().hex, VECTORS)
    for call in (
        memory_client.create_session,
        memory_client.rerank,
        session.add_candidates,
        collection.upsert_items,
        NumpySource,
        lambda vectors, ids: memory_client.create_collection("unused", {"text": vectors}, ids),
    ):
        with pytest.raises(relfeed.InvalidArgument, match="column 'key', which holds the ids"):
            call(table, convert_ids(table["key"]))


@pytest.mark.parametrize(
    ("extra_columns", "arguments", "cause"),
    [
        ({"bm25": SCORES}, {"scores": SCORES}, "column 'bm25', which holds the scores"),
        ({"doc_id": IDS}, {}, "column 'doc_id', which holds the ids"),
        ({"title": ["text"] * 40}, {}, "column 'title', row 0 must hold real numbers"),
        ({"embedding": VECTORS.tolist()}, {}, "vectors in the column 'embedding', beside"),
        ({"key": IDS}, {"ids": "key"}, "not a column's name"),
    ],
)
def test_vectors_table_with_other_columns_names_the_column(memory_client, extra_columns, arguments, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        memory_client.create_session(pd.DataFrame(make_columns(VECTORS) | extra_columns), **arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"query": ["doc-3", "doc-6"]}, "query_ids"),
        ({"query": np.array(["3", "6"])}, "query_ids"),
        ({"query": pd.Series(["doc-3"])}, "query_ids"),
        ({"query": {"doc-3", "doc-6"}}, "query_ids"),
        ({"query": [uuid.UUID(int=3)]}, "not UUID.*query_ids"),
        ({"query": [3, 6]}, "2 dimensions.*query_ids"),
        ({"query": uuid.UUID(int=3)}, "an id is a string or an integer, not UUID"),
        ({"query": 3.0}, "not float"),
        ({"query": b"doc-3"}, "not bytes"),
        ({"query": True}, "not bool"),
        ({"query_ids": [uuid.UUID(int=3)]}, "not UUID"),
        ({"negative_query": "doc-3"}, r"feedback=\{id: 0\}"),
        ({"negative_query": 3}, r"feedback=\{id: 0\}"),
    ],
)
def test_query_with_ids_names_the_remedy(memory_client, arguments, cause):
    for call in (memory_client.create_session, memory_client.rerank):
        with pytest.raises(relfeed.InvalidArgument, match=cause):
            call(VECTORS, **arguments)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1.0, 2.0], "row 2 has 2 values, but row 0 has 3"),
        ([], "row 2 has 0 values"),
        (None, "row 2: the value is missing"),
    ],
)
def test_vectors_with_invalid_row_name_the_row(memory_client, convert, row, cause):
    rows = convert([[1.0, 2.0, 3.0], [2.0, 3.0, 1.0], row, [3.0, 1.0, 2.0]])
    session = memory_client.create_session(np.eye(3))
    for call in (
        memory_client.create_session,
        session.score_vectors,
        lambda x: memory_client.rerank(np.eye(3), query=x),
    ):
        with pytest.raises(relfeed.InvalidArgument, match=cause):
            call(rows)


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ([[1], [1, 2], [3, 4]], "row 0 has 1 values, but row 1 has 2"),
        ([[1, 2], [3, None]], "row 1, column 1: the value is missing"),
        ([[1, 2], [3, pd.NA]], "row 1, column 1: the value is missing"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 4), "row 1, column 1: the value is missing"),
        (pd.Series([[1, 2], np.nan]), "row 1: the value is missing"),
        (pa.array([[1.0, 2.0], [3.0, None]]), "NaN.* 1|1.*NaN"),
        (pd.DataFrame({"x": [1, 2], "y": [3, None]}, dtype="Int64"), "NaN.* 1|1.*NaN"),
        ([[1, 2], [3, "4"]], "row 1, column 1 must hold real numbers, not str '4'"),
        (["[1, 2]", "[3, 4]"], "row 0 must hold real numbers"),
        ([[1, 2], [3, 10**400]], "row 1, column 1 exceeds"),
        (np.eye(2) * 1j, "not complex128"),
        (scipy.sparse.csr_array(np.eye(2) * 1j), "not complex128"),
        (relfeed.SparseMatrix([1], [-1], [0, 1], (1, 5)), "indices must be integers from 0 to 4"),
        (relfeed.SparseMatrix([1], [0], [1], (1, 5)), "row_offsets must be 2"),
        (relfeed.SparseMatrix([1, 2], [0], [0, 1], (1, 5)), "must each have 1"),
        (np.zeros((2, 2, 2)), r"shape is \(2, 2, 2\)"),
        ({"doc-1": [1, 2], "doc-2": [3, 4]}, "A mapping gives named vectors"),
        ({1: [1, 2], 2: [3, 4]}, "a mapping gives named vectors"),
        ({"text": np.eye(2), "image": np.eye(3)}, "equal row counts"),
        (pl.LazyFrame({"x": [1, 2]}), "call its collect method"),
        ({}, "one or more names"),
    ],
)
def test_vectors_with_invalid_value_name_the_cause(memory_client, vectors, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        memory_client.create_session(vectors)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pl.Series,
        pa.array,
        pd.Series,
        lambda scores: scores[None],
        lambda scores: torch.tensor(scores, requires_grad=True),
        lambda scores: dict(sorted(zip(map(str, IDS), scores, strict=True), reverse=True)),
        lambda scores: pd.Series(scores, index=list(map(str, IDS))).sort_values(),
    ],
)
def test_scores_in_any_container_give_their_order(memory_client, convert):
    ranking = memory_client.rerank(VECTORS, list(map(str, IDS)), scores=convert(SCORES))
    assert ranking.ids == [str(IDS[row]) for row in np.argsort(-SCORES)]


def test_scores_as_series_align_by_id_but_not_by_row_number(memory_client):
    ranking = memory_client.rerank(VECTORS, IDS, scores=pd.Series(SCORES, index=IDS).sort_values())
    assert ranking.ids == [IDS[row] for row in np.argsort(-SCORES)]
    sorted_scores = pd.Series(SCORES).sort_values(ascending=False)
    assert memory_client.rerank(VECTORS, scores=sorted_scores).ids == list(range(40))


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        (SCORES[:-1], f"39 scores for 40 items: the item {IDS[-1]} has none"),
        ([*SCORES, 1], "41 scores for 40 items"),
        ([np.nan, *SCORES[1:]], str(IDS[0])),
        ([*SCORES[:-1], None], "row 39: the value is missing"),
        ({IDS[0]: 1}, f"no score for the id {IDS[1]}"),
        (VECTORS, "one number for each item"),
    ],
)
def test_scores_that_are_invalid_name_the_item(memory_client, scores, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        memory_client.create_session(VECTORS, IDS, scores=scores)
