import ml_dtypes
import numpy as np
import pytest

from keras_fed.core import serializer


def test_an_array_of_a_type_that_numpy_lacks_comes_back():
    arrays = []
    encoded = serializer.encode(np.array([1.5, -2], ml_dtypes.bfloat16), arrays)
    assert encoded == {"$array": [0, "bfloat16"]} and arrays[0].dtype == np.uint16
    decoded = serializer.decode(encoded, arrays.__getitem__)
    assert decoded.dtype == ml_dtypes.bfloat16 and decoded.astype(float).tolist() == [1.5, -2]


@pytest.mark.parametrize("name", ["object", "finfo", "u1,u1", ["bfloat16"]])
def test_any_other_name_of_a_type_is_refused(name):
    with pytest.raises(TypeError):
        serializer.decode({"$array": [0, name]}, lambda _: np.zeros(2, np.uint16))
