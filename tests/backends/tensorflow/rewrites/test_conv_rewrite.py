"""The forms of convolution and pooling that XLA runs give what TensorFlow's kernels give."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_fed.backends.tensorflow.rewrites import conv_rewrite
from tests.backends.tensorflow.loops.test_xla import note
from tests.models import compiled, equals_keras

layers = keras.layers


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


@pytest.mark.parametrize(
    "padding, kernel, pool", [pytest.param("valid", 3, 2, marks=pytest.mark.slow), ("same", (2, 3), (3, 2))]
)
def test_restated_convolutions_and_pooling_equal_keras(padding, kernel, pool, capsys):
    """The images have flat areas, so that tiles have several maxima."""
    stack = [layers.Conv2D(3, kernel, padding=padding), layers.MaxPooling2D(pool)]
    stack += [layers.Conv2D(2, 2, padding=padding, activation="relu"), layers.Flatten(), layers.Dense(1)]
    model = compiled(keras.Sequential([keras.Input((11, 9, 2)), *stack]))
    rng = np.random.default_rng(0)
    clients = [((rng.random((n, 11, 9, 2)) > 0.93).astype("float32"), rng.normal(size=n)) for n in (8, 5)]
    equals_keras(model, clients)
    assert "compiled with XLA" in note(model, clients, capsys)
