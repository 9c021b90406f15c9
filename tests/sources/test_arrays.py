import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relfeed
from relfeed.sources import NumpySource
from tests.sources.corpus import QUERIES, VECTORS, search_exactly


@given(st.sampled_from([1e-20, 1.0, 1e20]), st.sampled_from([0, 1e7]), st.integers(1, 40))
def test_nearest_under_euclidean_is_invariant_to_scale_and_origin(scale, origin, count):
    source = NumpySource((VECTORS.astype(float) + origin) * scale, metric="euclidean")
    assert source.nearest((QUERIES + origin) * scale, count) == [
        search_exactly(q, count, "euclidean") for q in QUERIES
    ]


def test_nearest_on_read_only_memory_map_finds_rows(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3000, 300), np.uint8)
    np.save(tmp_path / "pixels.npy", pixels)
    source = NumpySource(np.load(tmp_path / "pixels.npy", mmap_mode="r"), metric="euclidean")
    assert source.nearest(pixels[[5, 2999]], 1) == [[5], [2999]]


def test_nearest_with_ids_and_filters_ranks_zero_vector_last():
    source = NumpySource([[0, 0], [1, 0], [-1, 0]], ["zero", 2**70, "é"])
    query = np.array([[1.0, 0]])
    assert source.nearest(query, 9) == [[2**70, "é", "zero"]]
    assert source.nearest(query, 9, {"é", "absent"}) == source.nearest(query, 9, "é") == [["é"]]
    assert source.nearest(query, 9, []) == [[]]
    with pytest.raises(relfeed.InvalidArgument, match="needs 3 values"):
        source.nearest(query, 9, [True])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": ["a", "a"]}, "'a' is repeated"),
        ({"ids": ["a"]}, "1 ids for 2"),
        ({"ids": {"a", "b"}}, "no order"),
        ({"metric": "l1"}, "unknown metric"),
        ({"vectors": [[1], [np.nan]], "ids": ["a", "b"]}, "'b' is not finite"),
    ],
)
def test_constructor_with_invalid_argument_names_the_cause(arguments, cause):
    with pytest.raises(relfeed.InvalidArgument, match=cause):
        NumpySource(**{"vectors": [[1], [2]]} | arguments)
