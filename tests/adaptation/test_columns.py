"""Moments that were taken from named columns go to those columns, or the data is refused."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import keras_fed as kf
from keras_fed.errors import DataError
from tests.frameworks import BACKEND

FRAME = pd.DataFrame({"a": [1.0, 3], "b": [300.0, 100], "c": [5.0, 7]})
AB, BA, Y = FRAME[["a", "b"]], FRAME[["b", "a"]], np.zeros((2, 2))
SCALED = [[-1, 1], [1, -1]]


def wrapped(model):
    return kf.FederatedModel.from_keras(model, loss="mse", jit_compile=False)


def adapted(x=AB, column=None):
    kf.adapt(scale := layers.Normalization(), [(x,)], column=column)
    return scale


class Nested(keras.Model):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def call(self, x):
        return self.scale(x["numbers"])


@pytest.mark.slow
def test_a_matrix_is_put_into_the_order_of_the_moments_even_after_saving(tmp_path):
    fed = wrapped(keras.Sequential([keras.Input((2,)), adapted(FRAME[["c", "b", "a"]], ["a", "b"])]))
    fed.save(tmp_path / "run.kfed")
    np.testing.assert_allclose(kf.FederatedModel.load(tmp_path / "run.kfed").predict(BA), SCALED)
    with pytest.raises(DataError, match=r"it lacks \['b'\], and it adds \['c'\]"):
        fed.evaluate([(FRAME[["a", "c"]], Y)], verbose=0)
    loss = wrapped(Nested(adapted())).evaluate([({"numbers": BA}, np.float32(SCALED))], verbose=0)["loss"]
    assert loss <= (1e-15 if BACKEND == "jax" else 0)  # XLA divides by a constant by multiplying


def test_the_moments_of_fed_adapt_keep_their_columns_in_another_run():
    model = keras.Sequential([keras.Input((2,)), layers.Rescaling(2.0), layers.Normalization()])
    wrapped(model).adapt([(AB, Y), (BA, Y)])
    np.testing.assert_allclose(wrapped(model).predict(BA), SCALED)


def test_a_model_that_gives_the_layer_other_columns_is_refused():
    a, b, whole = keras.Input((1,), name="a"), keras.Input((1,), name="b"), keras.Input((3,))
    with pytest.raises(DataError, match=r"moments of the columns \['a', 'b'\], but .* gets \['b', 'a'\]"):
        wrapped(keras.Model({"a": a, "b": b}, adapted()(layers.Concatenate()([b, a]))))
    fed = wrapped(keras.Model(whole, adapted()(whole[:, :2])))
    with pytest.raises(DataError, match=r"it gets \['c', 'a'\]"):
        fed.predict(FRAME[["c", "a", "b"]])
    np.testing.assert_allclose(fed.predict(FRAME), SCALED)


def test_moments_that_were_replaced_have_no_names():
    scale = adapted()
    scale.adapt(BA.to_numpy())
    np.testing.assert_allclose(wrapped(keras.Sequential([keras.Input((2,)), scale])).predict(BA), np.fliplr(SCALED))
