import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from keras_fed.client import named_arrays, packing
from keras_fed.core.rows import Rows

DTYPES = st.sampled_from(["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])


@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=40)), st.sets(st.integers(0, 2**40)))
def test_a_message_comes_back_bit_for_bit(array, rows):
    table = Rows(np.array(sorted(rows), np.int64), np.zeros((len(rows), 2), "float32"))
    sent = named_arrays.flatten({3: array, "scale_of_rows": array, ("part", 7): table})
    back = packing.unpack(packing.pack(sent), {}, 10**7)
    assert [(n, a.dtype, a.shape, a.tobytes()) for n, a in back.items()] == [
        (n, a.dtype, a.shape, a.tobytes()) for n, a in sent.items()
    ]
    assert list(named_arrays.unflatten(back)) == [3, "scale_of_rows", ("part", 7)]


def test_rows_that_the_other_side_knows_take_no_bytes():
    known = {"0.rows": np.arange(0, 9000, 7)}
    packed = packing.pack(known, known)
    assert packed.content == b"" and packing.unpack(packed, known, 0) == known


def test_a_small_message_cannot_unpack_into_a_large_one():
    parts, content = packing.pack({"0": np.zeros(10**6, "int8")})
    with pytest.raises(named_arrays.InvalidUpdate, match="too large"):
        packing.unpack(packing.Packed(parts, content), {}, 10**5)
    with pytest.raises(named_arrays.InvalidUpdate, match="an array of 10 bytes has 11"):
        packing.unpack(packing.Packed([["0", "int8", [10], "deflate", len(content)]], content), {}, 10**5)
