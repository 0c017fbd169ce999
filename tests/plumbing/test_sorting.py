import numpy as np
import pytest

from keras_fed.plumbing import sorting


@pytest.mark.parametrize("count", [0, 1, 1000, 2**17 + 1])
@pytest.mark.parametrize("largest", [np.int8(3), np.int32(2**16), np.int32(2**31 - 1), 2**32, 2**63 - 1])
def test_the_order_is_that_of_a_stable_sort(count, largest):
    rng, dtype = np.random.default_rng(0), np.asarray(largest).dtype
    keys = rng.choice(np.append(rng.integers(0, largest, 200, dtype), largest), count)
    ordered, order = sorting.sort_with_order(keys)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(ordered, np.sort(keys))
    for ours, theirs in zip(sorting.unique(keys), np.unique(keys, return_inverse=True), strict=True):
        np.testing.assert_array_equal(ours, theirs)
