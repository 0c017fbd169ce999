"""XLA is a way to run a step, and changes nothing of its result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import DataError
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only, pooled

layers = keras.layers


def note(model, clients, capsys, **options):
    fed = kf.FederatedModel.from_keras(model, **options)
    fed.fit(clients, batch_size=4, **QUIET)
    fed.summary()
    return " ".join(capsys.readouterr().out.split())


def test_clients_of_many_blocks_and_several_capacities_equal_keras():
    rng = np.random.default_rng(0)
    clients = [(rng.integers(0, 5000, (n, 3)), rng.normal(size=n)) for n in (2, 150, 301)]
    equals_keras(pooled(rows=5000), clients, lambda: keras.optimizers.Adam(0.01), rounds=1, fit={"local_epochs": 2})


def test_summary_says_why_xla_is_not_used(capsys):
    assert "jit_compile is False" in note(pooled(), id_clients(), capsys, jit_compile=False)
    recurrent = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(30, 4), layers.LSTM(1)])
    assert "without XLA" in note(compiled(recurrent), id_clients(), capsys)


@keras3_only
def test_dropout_draws_the_same_numbers_under_xla(capsys):
    weights = {}
    for jit_compile in "auto", False:
        keras.utils.set_random_seed(0)
        model = pooled(layers.Dropout(0.5))
        assert ("with XLA" in note(model, id_clients(), capsys, jit_compile=jit_compile)) == bool(jit_compile)
        weights[jit_compile] = model.get_weights()
    for with_xla, without in zip(*weights.values(), strict=True):
        np.testing.assert_allclose(with_xla, without, atol=1e-6)


@pytest.mark.slow
def test_forcing_xla_leaves_out_a_step_whose_ops_are_not_listed(capsys):
    def through_python(h):
        return h + tf.stop_gradient(0 * tf.ensure_shape(tf.numpy_function(abs, [h], h.dtype), h.shape))

    model = pooled(layers.Lambda(through_python, output_shape=(4,)))
    equals_keras(model, id_clients(), jit_compile=True)
    assert "could not compile" in note(model, id_clients(), capsys, jit_compile=True)


@pytest.mark.slow
def test_a_label_out_of_range_raises_under_xla_too():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, activation="softmax")])
    fed = kf.FederatedModel.from_keras(model, loss="sparse_categorical_crossentropy")
    with pytest.raises(DataError, match=r"Client 'b'.*label value of 7"):
        fed.fit({"a": (np.ones((4, 2)), [0, 1, 2, 0]), "b": (np.ones((4, 2)), [0, 7, 2, 0])}, batch_size=4, verbose=0)
