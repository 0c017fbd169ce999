import collections

import numpy as np
import pytest

from keras_fed.plumbing import nests


@pytest.mark.parametrize(
    "nest, leaves",
    [
        (None, [None]),
        (["ab", (b"c", [1]), collections.deque([2])], ["ab", b"c", 1, 2]),
        (collections.OrderedDict(b=1, a={"d": 2, "c": 3}), [3, 2, 1]),
        ({"b": 1, "a": 2}.values(), [1, 2]),
    ],
)
def test_leaves_come_in_the_order_that_stored_descriptions_have(nest, leaves):
    assert nests.leaves(nest) == leaves


def test_an_array_is_one_leaf():
    assert len(nests.leaves([np.ones(3)])) == 1
