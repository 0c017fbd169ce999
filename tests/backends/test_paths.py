"""Every way to run a step gives the outcome of plain Keras. PATH_SEEDS="0 100" tries more random models."""

import os

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.backends.common import stacks as stacking
from keras_fed.errors import ClientWarning, DataError
from tests import reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, first_weight, scalar, sgd, towards

layers, optimizers = keras.layers, keras.optimizers
PATHS = {
    "compiled": {"jit_compile": False},
    "xla": {"jit_compile": True},
    "stacked": {},
    "pieces": {},
    "dense": {"aggregation": "dense"},
    "plain": {},
}
# PyTorch has neither XLA nor stacks. Without XLA, JAX is too slow for these models, and has a test of its own.
LACKING = {"torch": ("xla", "stacked"), "jax": ("compiled",)}.get(BACKEND, ())
PATHS = {name: options for name, options in PATHS.items() if name not in LACKING}
ops = tf if BACKEND == "tensorflow" else keras.ops


def on_path(path, model, monkeypatch):
    monkeypatch.setattr(stacking, "is_worthwhile", lambda *_: path == "stacked")
    monkeypatch.setattr("keras_fed.data.batches.client_batches.PIECE_BYTES", 1 if path == "pieces" else 2**24)
    model.run_eagerly = path == "plain"
    return kf.FederatedModel.from_keras(model, **PATHS[path])


def described(fed):
    return next(iter(fed._server.cache._programs)).last_loop.describe()


# Each takes four features for each example, and the example's three ids from 0 to 3.
TF_OPS = {
    "squeeze": lambda h, i: h / (1 + tf.reduce_max(tf.abs(tf.squeeze(h[:, :1])))),
    "squeeze an axis": lambda h, i: tf.squeeze(h[:, None] * 2, 1),
    "centre": lambda h, i: h - 0.5 * tf.reduce_mean(h, 0),
    "pairs": lambda h, i: tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h,
    "einsum": lambda h, i: tf.einsum("...a,...b->...a", h, tf.sigmoid(h)),
    "transpose": lambda h, i: tf.reshape(tf.transpose(tf.reshape(h, [-1, 2, 2]), [0, 2, 1]), [-1, 4]),
    "cumsum": lambda h, i: tf.cumsum(h, 0, reverse=True) / 4,
    "reverse": lambda h, i: h + tf.reverse(h, [0, -1]),
    "split": lambda h, i: tf.concat(tf.split(h, [1, 3], -1)[::-1], -1),
    "unstack": lambda h, i: tf.stack(tf.unstack(h, axis=1)[::-1], -1),
    "shift": lambda h, i: h + tf.pad(h[1:], [[0, 1], [0, 0]]),
    "tile": lambda h, i: h * tf.tile(h[:, 1:3], [1, 2]),
    "where": lambda h, i: tf.where(i[:, :1] % 2 == 0, h, -2 * h),
    "clip": lambda h, i: tf.clip_by_value(h, -0.3, 0.4) + tf.nn.leaky_relu(h, 0.4),
    "one hot": lambda h, i: h * tf.one_hot(i[:, 0] - 1, 4, 2.0, 0.5),
    "argmax": lambda h, i: h + tf.one_hot(tf.argmax(i, 1), 4),
    "divide": lambda h, i: h * tf.cast(-7 // (i[:, :1] + 1) + i[:, 1:2] % -3, "float32") / 8,
    "round": lambda h, i: h * tf.round(tf.cast(i[:, :1], "float32") / 2 + 1),
    "gather": lambda h, i: h + tf.gather(h, i[:, :1], batch_dims=1),
    "gather columns": lambda h, i: tf.gather(h, [3, 0, 0, 2], axis=1),
    "slice by an id": lambda h, i: h + h[:, i[0, 0]][:, None],
    "segments": lambda h, i: h + tf.reduce_max(tf.math.unsorted_segment_sum(h, i[:, 0] - 1, 3), 0),
    "norm": lambda h, i: h * tf.math.rsqrt(1 + tf.nn.l2_loss(h)),
    "size": lambda h, i: h * tf.cast(tf.size(h) + tf.range(tf.shape(h)[0])[:, None], "float32") / 16,
}
KERAS_OPS = {
    "squeeze": lambda h, i: h / (1 + ops.max(ops.abs(ops.squeeze(h[:, :1])))),
    "squeeze an axis": lambda h, i: ops.squeeze(h[:, None] * 2, 1),
    "centre": lambda h, i: h - 0.5 * ops.mean(h, 0),
    "pairs": lambda h, i: ops.softmax(h @ ops.transpose(h)) @ h,
    "einsum": lambda h, i: ops.einsum("ba,bc->ba", h, ops.sigmoid(h)),
    "transpose": lambda h, i: ops.reshape(ops.transpose(ops.reshape(h, [-1, 2, 2]), [0, 2, 1]), [-1, 4]),
    "cumsum": lambda h, i: ops.flip(ops.cumsum(ops.flip(h, 0), 0), 0) / 4,
    "reverse": lambda h, i: h + ops.flip(h, [0, 1]),
    "split": lambda h, i: ops.concatenate(ops.split(h, [1], -1)[::-1], -1),
    "unstack": lambda h, i: ops.stack(ops.unstack(h, axis=1)[::-1], -1),
    "shift": lambda h, i: h + ops.pad(h[1:], [[0, 1], [0, 0]]),
    "tile": lambda h, i: h * ops.tile(h[:, 1:3], [1, 2]),
    "where": lambda h, i: ops.where(i[:, :1] % 2 == 0, h, -2 * h),
    "clip": lambda h, i: ops.clip(h, -0.3, 0.4) + ops.leaky_relu(h, 0.4),
    "one hot": lambda h, i: h * (0.5 + 1.5 * ops.one_hot(i[:, 0] - 1, 4)),
    "argmax": lambda h, i: h + ops.one_hot(ops.argmax(i, 1), 4),
    "divide": lambda h, i: h * ops.cast(-7 // (i[:, :1] + 1) + i[:, 1:2] % -3, "float32") / 8,
    "round": lambda h, i: h * ops.round(ops.cast(i[:, :1], "float32") / 2 + 1),
    "gather": lambda h, i: h + ops.take_along_axis(h, i[:, :1], 1),
    "gather columns": lambda h, i: ops.take(h, np.array([3, 0, 0, 2]), axis=1),
    "slice by an id": lambda h, i: h + ops.take(h, i[0, :1], axis=1),
    "segments": lambda h, i: h + ops.max(ops.segment_sum(h, i[:, 0] - 1, 3), 0),
    "norm": lambda h, i: h * ops.rsqrt(1 + ops.sum(h * h) / 2),
    "size": lambda h, i: h * ops.cast(ops.size(h) + ops.arange(ops.shape(h)[0])[:, None], "float32") / 16,
}
OPS = TF_OPS if BACKEND == "tensorflow" else KERAS_OPS
LAYERS = [
    lambda: layers.Dense(4, "tanh", kernel_regularizer="l2"),
    lambda: layers.Dense(4, "elu", activity_regularizer="l2"),
    lambda: layers.BatchNormalization(epsilon=0.1),
    lambda: layers.LayerNormalization(epsilon=0.1),
]
OPTIMIZERS = [
    lambda: sgd(0.05),
    lambda: sgd(0.03, momentum=0.5, weight_decay=0.1),
    lambda: sgd(0.05, clipvalue=0.05),
    lambda: optimizers.Adagrad(0.05),
    lambda: optimizers.Adam(0.01, epsilon=1e-2),
]


def random_model(rng):
    ids, numbers = keras.Input((3,), dtype="int32"), keras.Input((4,))
    table = layers.Embedding(9, 4, embeddings_regularizer="l2" if rng.random() < 0.15 else None)
    h, names = layers.Add()([layers.GlobalAveragePooling1D()(table(ids)), numbers]), rng.choice(list(OPS), 3)
    for name in names:
        h = layers.Lambda(lambda pair, op=OPS[name]: ops.reshape(op(*pair), [-1, 4]), output_shape=(4,))([h, ids])
        h = rng.choice(LAYERS)()(h) if rng.random() < 0.4 else h
    losses = keras.losses.Huber(), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    kind = rng.integers(2)
    return compiled(keras.Model((ids, numbers), layers.Dense(1 + 2 * int(kind))(h)), loss=losses[kind]), names


SEEDS = range(*map(int, os.environ.get("PATH_SEEDS", "0 2").split()))
SLOW = () if "PATH_SEEDS" in os.environ else pytest.mark.slow


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=SLOW if seed else ()) for seed in SEEDS])
def test_a_random_model_gets_the_weights_of_plain_keras_on_every_path(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    (model, names), optimizer = random_model(rng), rng.choice(OPTIMIZERS)
    clients = [
        ((rng.integers(0, 4, (n, 3), "int32"), rng.random((n, 4), "float32")), rng.integers(0, 3, (n, 1), "int32"))
        for n in (1, 3, 3, 4, 6, 6)
    ]
    start = reference.weights(model)
    expected = reference.fedavg(model, clients, optimizer, batch_size=4, epochs=2)
    losses = []
    for path in PATHS:
        reference.set_weights(model, start)
        fed = on_path(path, compiled(model, optimizer(), model.loss), monkeypatch)
        losses += fed.fit(clients, batch_size=4, local_epochs=2, **QUIET).history["loss"]
        print(path, names, "" if path == "plain" else described(fed))
        reference.assert_close(reference.weights(model), expected)
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)


@only_on("tensorflow", "jax")
def test_squeeze_without_an_axis_does_not_take_examples_for_clients(monkeypatch):
    """Labels are scaled by their batch's largest, and one step goes to their mean."""
    largest = tf.reduce_max if BACKEND == "tensorflow" else ops.max
    model = scalar(loss=lambda y, p: ops.square(ops.reshape(ops.squeeze(y) / largest(ops.squeeze(y)), [-1]) - p[:, 0]))
    on_path("stacked", model, monkeypatch).fit([towards(1, 2), towards(1, 2), towards(1, 2, 3, 4)], **QUIET)
    assert first_weight(model) == pytest.approx([(0.75 + 0.625) / 2])


def risky(h, i):
    """Column 0 of `i` must be below 2, and so on, as in `REJECTED`."""
    picked = tf.gather(h, i[:, :1], batch_dims=1) + tf.reduce_sum(tf.math.unsorted_segment_sum(h, i[:, 1], 2))
    whole = 6 // i[:, 2:3] + 6 % i[:, 3:4] + 2 ** i[:, 4:5]
    entropy = tf.stop_gradient(tf.nn.sparse_softmax_cross_entropy_with_logits(i[:, 5], h))[:, None]
    return picked + tf.cast(whole, "float32") + tf.cast(entropy > 0, "float32")


REJECTED = [(0, 2), (0, -1), (1, 2), (2, 0), (3, 0), (4, -1), (5, 2)]


@only_on("tensorflow")  # whose kernels reject these values, where XLA would not
@pytest.mark.parametrize(
    "path, function, rejected, how",
    [
        ("xla", risky, REJECTED, "with XLA"),
        ("stacked", risky, REJECTED, "together"),
        pytest.param("xla", lambda h, i: h[:, i[0, 0]][:, None], [(0, 2)], "StridedSlice", marks=pytest.mark.slow),
    ],
)
def test_what_keras_rejects_is_a_data_error_on_a_fast_path(path, function, rejected, how, monkeypatch):
    x, ids = keras.Input((2,)), keras.Input((6,), dtype="int32")
    output = layers.Lambda(lambda pair: function(*pair), output_shape=(1,))([layers.Dense(2)(x), ids])
    fed = on_path(path, compiled(keras.Model((x, ids), output), sgd(0.001)), monkeypatch)

    def client(column=0, value=1):
        return (np.ones((2, 2)), np.where(np.arange(6) == column, value, np.ones((2, 6), int))), np.ones(2)

    for bad in rejected:
        with pytest.raises(DataError, match="Client 1: the model cannot take"):
            fed.fit([client(), client(*bad), *[client()] * 4], batch_size=2, **QUIET)
    fed.fit([client()] * 2, batch_size=2, **QUIET)
    assert how in described(fed)


@only_on("tensorflow", "jax")
def test_a_client_that_diverges_under_xla_is_left_out_and_the_others_count(monkeypatch):
    fed = on_path("xla", scalar(), monkeypatch)
    with pytest.warns(ClientWarning, match="left out client 1 "):
        fed.fit([towards(2), towards(3e38), towards(4)], batch_size=1, **QUIET)
    assert first_weight(fed.model) == [3] and "with XLA" in described(fed)
