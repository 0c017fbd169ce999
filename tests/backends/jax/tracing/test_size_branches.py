"""Python code that branches on a size takes, for each batch, the branch that it takes under `model.fit`."""

import jax
import keras
import numpy as np
import pytest
from keras import ops

from keras_fed.backends.common.tracing import Untraceable
from keras_fed.backends.jax.tracing.size_branches import refusing_branches
from tests.models import compiled, equals_keras
from tests.tiers import quick

# Each takes the shape `(examples, 3)`, and has one answer for 1 example and the other for 4.
BRANCHES = {
    "equal": lambda shape: shape[0] == 1,
    "equal to a float": lambda shape: shape[0] == 1.0,
    "odd": lambda shape: bool(shape[0] % 2),
    "no others": lambda shape: not shape[0] - 1,
    "in a set": lambda shape: shape[0] in {0, 1},
    "in a dict": lambda shape: tuple(shape) in {(1, 3): "single"},
    "through NumPy": lambda shape: np.array_equal(shape, (1, 3)),
}
SAME_FOR_ALL = {
    "not empty": lambda shape: shape[0] or 1,
    "negative": lambda shape: bool(-2 * shape[0]),
    "itself": lambda shape: shape[0] == shape[0] + 0,
    "none": lambda shape: shape[0] == None,  # noqa: E711
}


@pytest.mark.parametrize("name", quick(BRANCHES, "odd"))
def test_a_branch_on_the_batch_size_gives_the_weights_of_keras(name):
    def centred(x):
        return x if BRANCHES[name](x.shape) else x - ops.mean(x, axis=0)

    layers = [keras.layers.Dense(3), keras.layers.Lambda(centred, output_shape=(3,)), keras.layers.Dense(1)]
    x = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
    equals_keras(compiled(keras.Sequential([keras.Input((3,)), *layers])), [(x, x[:, :1])], rounds=1)


@pytest.mark.parametrize("name", BRANCHES)
def test_an_answer_that_some_sizes_belie_is_refused(name):
    (size,) = jax.export.symbolic_shape("b")
    before = dict(vars(type(size)))
    with pytest.raises(Untraceable, match=r"size of the batch|is zero"), refusing_branches([size]):
        BRANCHES[name]((size, 3))
    assert vars(type(size)) == before


@pytest.mark.parametrize("name", SAME_FOR_ALL)
def test_an_answer_that_holds_for_all_sizes_is_given(name):
    (size,) = jax.export.symbolic_shape("b")
    with refusing_branches([size]):
        SAME_FOR_ALL[name]((size, 3))
