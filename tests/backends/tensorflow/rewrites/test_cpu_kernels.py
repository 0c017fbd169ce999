"""Convolutions and pooling that TensorFlow's own CPU kernels refuse."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing import control_flow
from tests.models import compiled, equals_keras, sgd

layers = keras.layers


def test_grouped_convolutions_equal_keras():
    stack = [layers.Conv2D(4, 2, groups=2), layers.Conv2D(8, 2, groups=4, strides=2, padding="same")]
    stack += [layers.Reshape((4, 8)), layers.Conv1D(2, 2, groups=2, dilation_rate=2, padding="causal")]
    model = compiled(keras.Sequential([keras.Input((5, 5, 4)), *stack, layers.Flatten(), layers.Dense(1)]))
    rng = np.random.default_rng(0)
    clients = [(rng.normal(size=(4, 5, 5, 4)).astype("float32"), rng.normal(size=(4, 1)).astype("float32"))]
    equals_keras(model, clients, lambda: sgd(0.02), rounds=1)


def channels_last(function, x):
    rank = x.shape.rank
    return tf.transpose(function(tf.transpose(x, [0, *range(2, rank), 1])), [0, rank - 1, *range(1, rank - 1)])


def in_groups(function, x, kernel):
    return tf.concat([function(*parts) for parts in zip(tf.split(x, 2, -1), tf.split(kernel, 2, -1), strict=True)], -1)


def twice(function, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, function(h)), (0, x))[1]


# The shapes of an image and a kernel, an op on them, and the same in a form that every kernel takes.
CASES = {
    "channels first": (
        [(2, 3, 5, 6), (2, 3, 3, 4)],
        lambda x, k: tf.nn.conv2d(x, k, (2, 1), [(0, 0), (0, 0), (1, 0), (2, 1)], "NCHW"),
        lambda x, k: channels_last(lambda h: tf.nn.conv2d(h, k, (2, 1), [(0, 0), (1, 0), (2, 1), (0, 0)]), x),
    ),
    "dilated": (
        [(2, 7, 8, 2), (2, 3, 2, 3)],
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME", dilations=(3, 2)),
        lambda x, k: tf.nn.convolution(x, k, 1, "SAME", dilations=(3, 2)),
    ),
    "transposed": (
        [(2, 3, 2, 2), (2, 2, 4, 3)],
        lambda x, k: tf.nn.conv2d_transpose(x, k, (2, 4, 4, 4), 2, "SAME", "NCHW"),
        lambda x, k: channels_last(lambda h: tf.nn.conv2d_transpose(h, k, (2, 4, 4, 4), 2, "SAME"), x),
    ),
    "depthwise": (
        [(2, 3, 4, 5), (2, 2, 3, 2)],
        lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "VALID", "NCHW"),
        lambda x, k: channels_last(lambda h: tf.nn.depthwise_conv2d(h, k, [1] * 4, "VALID"), x),
    ),
    "3D in groups": (
        [(2, 4, 3, 4, 5), (2, 2, 2, 2, 6)],
        lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "SAME", "NCDHW"),
        lambda x, k: channels_last(lambda h: in_groups(lambda *p: tf.nn.conv3d(*p, [1] * 5, "SAME"), h, k), x),
    ),
    "pooling": (
        [(2, 3, 4, 6), ()],
        lambda x, k: tf.nn.avg_pool2d(tf.nn.max_pool2d(x * k, (2, 3), 1, "SAME", "NCHW"), 2, (2, 1), "VALID", "NCHW"),
        lambda x, k: channels_last(
            lambda h: tf.nn.avg_pool2d(tf.nn.max_pool2d(h * k, (2, 3), 1, "SAME"), 2, (2, 1), "VALID"), x
        ),
    ),
    "in a loop": (
        [(2, 3, 4, 4), (2, 2, 3, 3)],
        lambda x, k: twice(lambda h: tf.nn.conv2d(h, k, 1, "SAME", "NCHW"), x),
        lambda x, k: channels_last(lambda h: tf.nn.conv2d(tf.nn.conv2d(h, k, 1, "SAME"), k, 1, "SAME"), x),
    ),
}


def with_gradients(function, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        result = function(*inputs)
        loss = tf.reduce_sum(result**2)
    return [result, *tape.gradient(loss, inputs)]


@pytest.mark.parametrize("shapes, refused, accepted", CASES.values(), ids=CASES)
def test_an_op_and_its_gradients_run_inside_a_loop_and_keep_their_values(shapes, refused, accepted):
    inputs = [tf.random.normal(shape, stddev=0.3) for shape in shapes]
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        traced = tf.function(lambda *args: with_gradients(refused, *args), autograph=False)
        graph = control_flow.runnable_graph(traced.get_concrete_function(*inputs).graph)
        expected = with_gradients(accepted, *inputs)

        def body(i, _):
            return i + 1, graph.emit(dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)

        results = tf.function(lambda: tf.while_loop(lambda i, _: i < 1, body, (0, expected))[1], autograph=False)()
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
