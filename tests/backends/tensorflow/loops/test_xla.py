"""XLA is a way to run a step, and changes nothing of its result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.backends.common import bundled_tables
from keras_fed.backends.tensorflow.rewrites import conv_rewrite
from keras_fed.errors import DataError
from tests.models import QUIET, compiled, equals_keras, id_clients, keras3_only, pooled

layers = keras.layers


def note(model, clients, capsys, **options):
    fed = kf.FederatedModel.from_keras(model, **options)
    fed.fit(clients, batch_size=4, **QUIET)
    fed.summary()
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(
    "width, size, filters", [(12, 5, 6), (12, 5, 16), (12, 5, 30), (13, 3, 16), (8, 2, 100), (5, 1, 2)]
)
def test_a_convolution_by_runs_of_any_length_has_tensorflows_value_and_gradients(padding, width, size, filters):
    x, kernel = tf.random.normal((2, 7, width, 3)), tf.random.normal((3, size, 3, filters))
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = tf.nn.conv2d(x, kernel, 1, padding)
    upstream, window = (
        tf.random.normal(y.shape),
        conv_rewrite._Window((7, width), kernel.shape, [1, 1], padding == "SAME"),
    )
    ours = [
        conv_rewrite._convolution(window, x, kernel),
        conv_rewrite._image_gradient(window, None, kernel, upstream),
        conv_rewrite._kernel_gradient(window, x, None, upstream),
    ]
    for found, expected in zip(ours, [y, *tape.gradient(y, [x, kernel], upstream)], strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 2)])
def test_the_gradient_of_pooling_equals_tensorflows_exactly_also_where_maxima_tie_or_it_is_infinite(size):
    x = tf.round(tf.random.normal((2, 7, 9, 3)))
    with tf.GradientTape() as tape:
        tape.watch(x)
        pooled = tf.nn.max_pool2d(x, size, size, "VALID")
    upstream = tf.where(pooled == 2, np.inf, tf.random.normal(pooled.shape))
    ours = tf.function(lambda *given: conv_rewrite._max_pool_gradient(size, *given), jit_compile=True)
    np.testing.assert_array_equal(ours(x, pooled, upstream), tape.gradient(pooled, x, upstream))


@pytest.mark.parametrize("padding, kernel, pool", [("valid", 3, 2), ("same", (2, 3), (3, 2))])
def test_restated_convolutions_and_pooling_equal_keras(padding, kernel, pool, capsys):
    """The images have flat areas, so that tiles have several maxima."""
    stack = [layers.Conv2D(3, kernel, padding=padding), layers.MaxPooling2D(pool)]
    stack += [layers.Conv2D(2, 2, padding=padding, activation="relu"), layers.Flatten(), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((11, 9, 2)), *stack]))
    rng = np.random.default_rng(0)
    clients = [((rng.random((n, 11, 9, 2)) > 0.93).astype("float32"), rng.normal(size=n)) for n in (8, 5)]
    equals_keras(model, clients)
    assert "compiled with XLA" in note(model, clients, capsys)


def test_clients_of_many_blocks_and_several_capacities_equal_keras():
    rng = np.random.default_rng(0)
    clients = [(rng.integers(0, 5000, (n, 3)), rng.normal(size=n)) for n in (2, 150, 301)]
    equals_keras(pooled(rows=5000), clients, lambda: keras.optimizers.Adam(0.01), rounds=1, fit={"local_epochs": 2})


def test_compilations_are_bounded_whatever_the_sizes():
    table = type("Table", (), {"rows": 10**6})()
    (room,) = bundled_tables.capacities({table: np.arange(1, 10**6, 7)}, {table: 2.0}, {table: [table]})
    assert (room >= np.arange(1, 10**6, 7)).all() and len(set(room)) == 8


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


def test_forcing_xla_leaves_out_a_step_whose_ops_are_not_listed(capsys):
    def through_python(h):
        return h + tf.stop_gradient(0 * tf.ensure_shape(tf.numpy_function(abs, [h], h.dtype), h.shape))

    model = pooled(layers.Lambda(through_python, output_shape=(4,)))
    equals_keras(model, id_clients(), jit_compile=True)
    assert "could not compile" in note(model, id_clients(), capsys, jit_compile=True)


def test_a_label_out_of_range_raises_under_xla_too():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, activation="softmax")])
    fed = kf.FederatedModel.from_keras(model, loss="sparse_categorical_crossentropy")
    with pytest.raises(DataError, match=r"Client 'b'.*label value of 7"):
        fed.fit({"a": (np.ones((4, 2)), [0, 1, 2, 0]), "b": (np.ones((4, 2)), [0, 7, 2, 0])}, batch_size=4, verbose=0)
