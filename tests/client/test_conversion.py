import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from relfeed import InvalidArgument, _conversion
from relfeed.v1 import relfeed_pb2 as pb

SIZES = st.integers(0, 4) | st.integers(0, 2**32 - 1)


@given(st.lists(st.integers()) | st.lists(st.text()) | st.lists(st.integers() | st.text()))
def test_pack_ids_round_trips(ids):
    _conversion.pack_ids(ids, message := pb.Ids())
    assert _conversion.unpack_ids(pb.Ids.FromString(message.SerializeToString())) == ids


@given(hnp.arrays(st.sampled_from(["<f4", ">f4", "<f8"]), hnp.array_shapes(min_dims=2, max_dims=2)))
def test_pack_matrix_dense_round_trips(matrix):
    _conversion.pack_matrix(matrix.T, _conversion.FLOAT64, message := pb.Matrix())
    np.testing.assert_array_equal(_conversion.unpack_matrix(message, "vectors"), matrix.T)


@given(
    hnp.arrays(float, hnp.array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([0, 0, 1.5, -2])),
    st.integers(0, 3),
)
def test_pack_matrix_sparse_row_slice_round_trips(matrix, start):
    rows = slice(min(start, len(matrix)), len(matrix))
    _conversion.pack_matrix(
        _conversion.SparseMatrix.from_dense(matrix)[rows], _conversion.FLOAT32, message := pb.Matrix()
    )
    np.testing.assert_array_equal(_conversion.unpack_matrix(message, "vectors").to_dense(), matrix[rows])


@settings(max_examples=400)
@given(SIZES, SIZES, st.lists(st.floats(), max_size=6), st.binary(max_size=32), st.integers(0, 3))
def test_unpack_matrix_arbitrary_message_returns_its_values_or_raises(
    row_count, column_count, values, data, dtype
):
    message = pb.Matrix(rows=row_count, columns=column_count, values=values, data=data, dtype=dtype)
    try:
        matrix = _conversion.unpack_matrix(message, "vectors")
    except InvalidArgument as error:
        assert str(error).startswith("vectors: ")
    else:
        assert matrix.size == row_count * column_count
        assert matrix.tobytes() == (data or np.array(values).tobytes())


@pytest.mark.parametrize(
    "message",
    [
        pb.Ids(strings=["a"], integers=[1]),
        pb.Ids(mixed=[pb.Id()]),
        pb.Ids(mixed=[pb.Id(integer="1_0")]),
        pb.Ids(mixed=[pb.Id(integer="9" * 5000)]),
    ],
)
def test_unpack_ids_malformed_message_raises(message):
    with pytest.raises(InvalidArgument, match="relevant"):
        _conversion.unpack_ids(message, "relevant")


def test_choose_dtype_selects_float64_only_if_float32_loses_information():
    typical = np.random.default_rng(0).normal(size=(50, 4))
    assert (
        _conversion.choose_dtype(typical)
        == _conversion.choose_dtype(np.arange(8).reshape(4, 2))
        == _conversion.FLOAT32
    )
    for extreme in (typical + 1e9, typical * 1e200, typical * 1e-200):
        assert _conversion.choose_dtype(extreme) == _conversion.FLOAT64
