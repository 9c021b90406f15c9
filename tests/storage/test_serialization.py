import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from relfeed_service.domain.errors import ErrorReason, ServiceError
from relfeed_service.storage.serialization import FORMAT_VERSION, decode_value, encode_value

JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=8) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)
ARRAYS = hnp.arrays(
    st.sampled_from(["<f4", "<f8", "<i8", "?", "u1"]), hnp.array_shapes(min_dims=0, min_side=0)
)
VALUE = encode_value({"rounds": [[["a", 1.0]]]}, {"query": np.eye(3)})


def add_valid_header(text, raw=b""):
    """Prepend a valid header and checksum, so that the decoder has to parse the content."""
    return struct.pack("<4sIII", b"relf", 1, zlib.crc32(text + raw), len(text)) + text + raw


@given(st.dictionaries(st.text(max_size=4), JSON, max_size=3), st.dictionaries(st.text(), ARRAYS, max_size=3))
def test_decode_of_encoded_value_is_exact(fields, arrays):
    arrays = {name: array.T for name, array in arrays.items()}
    decoded_fields, decoded_arrays, _ = decode_value(encode_value(fields, arrays))
    assert decoded_fields == fields
    assert list(decoded_arrays) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(decoded_arrays[name], array, strict=True)


def test_decode_of_any_truncation_or_bit_flip_raises():
    prefixes = [VALUE[:length] for length in range(len(VALUE))]
    number = int.from_bytes(VALUE)
    flips = [(number ^ 1 << bit).to_bytes(len(VALUE)) for bit in range(8 * len(VALUE))]
    for value in prefixes + flips:
        with pytest.raises(ServiceError):
            decode_value(value)


def test_decode_of_later_format_raises_newer_format():
    with pytest.raises(ServiceError, match="upgrade") as raised:
        decode_value(VALUE[:4] + struct.pack("<I", FORMAT_VERSION + 1) + VALUE[8:])
    assert raised.value.reason is ErrorReason.NEWER_FORMAT


LAYOUT = st.tuples(
    st.sampled_from(["<f4", "O", "V0", "U9", "f4,f4", "nonsense", "(2,"]) | JSON,
    st.lists(st.integers(-2, 4) | st.integers(), max_size=3) | JSON,
    st.sampled_from("CFK") | JSON,
)


@settings(max_examples=300)
@given(JSON | st.tuples(JSON, st.dictionaries(st.text(max_size=2), LAYOUT | JSON)), st.binary(max_size=64))
def test_decode_of_any_layout_returns_plain_arrays_or_raises(content, raw):
    try:
        fields, arrays, _ = decode_value(add_valid_header(json.dumps(content).encode(), raw))
    except ServiceError as error:
        assert error.reason is ErrorReason.DAMAGED_DATA
    else:
        assert isinstance(fields, dict)
        assert all(not a.dtype.hasobject and a.nbytes <= len(raw) for a in arrays.values())
