"""Models that read a table in a way that each test chooses, on any backend."""

import types

import keras
import numpy as np

import keras_fed as kf
from tests import reference
from tests.frameworks import BACKEND, tf
from tests.models import compiled, equals_keras, id_clients, sgd

if hasattr(keras, "ops"):
    ops = keras.ops
else:
    ops = types.SimpleNamespace(
        take=tf.gather, mean=tf.reduce_mean, sum=tf.reduce_sum, tanh=tf.tanh, square=tf.square,
        arange=tf.range, shape=tf.shape, argmax=tf.argmax, transpose=tf.transpose, matmul=tf.matmul, cast=tf.cast,
        einsum=tf.einsum, softplus=tf.nn.softplus, flip=lambda x, axis: tf.reverse(x, [axis]),
    )  # fmt: skip
TABLE, ROWS = (30, 4), 5000
NO_XLA = {"jit_compile": False} if BACKEND == "tensorflow" else {}


def take(table, ids):
    return ops.take(table, ids, axis=0)


class Own(keras.Model):
    """`read(table, ids)` gives (examples, ids, 4)."""

    def __init__(self, read, **settings):
        super().__init__()
        self.table = self.add_weight(name="table", shape=TABLE, initializer="uniform", **settings)
        self.read, self.head = read, keras.layers.Dense(1)

    def call(self, ids):
        return self.head(ops.mean(self.read(self.table, ids), 1))


def check_sparse(read):
    entry = equals_keras(Own(read), id_clients(), lambda: keras.optimizers.Adam(0.01), loss="mse", **NO_XLA)[TABLE]
    assert entry.sparse, entry.reason


def check_dense(read, reason):
    entry = equals_keras(Own(read), id_clients(), loss="mse", **NO_XLA)[TABLE]
    assert not entry.sparse and reason in entry.reason


class Sampled(keras.Model):
    """`loss_of(model, query, item)` draws the negatives."""

    def __init__(self, loss_of, has_bias=False):
        super().__init__()
        layers = keras.layers
        self.users, self.tower, self.items = layers.Embedding(10, 4), layers.Dense(4), layers.Embedding(ROWS, 4)
        if has_bias:
            self.bias = self.add_weight(name="bias", shape=(ROWS,), initializer="zeros")
        self.seeds = keras.random.SeedGenerator(3) if hasattr(keras, "random") else None
        self.loss_of = loss_of

    def call(self, pairs):
        query, positive = self.tower(self.users(pairs[:, 0])), self.items(pairs[:, 1])
        self.add_loss(ops.mean(self.loss_of(self, query, pairs[:, 1:])))
        return ops.sum(query * positive, 1, keepdims=True)


def against(model, query, negatives):
    """The drawn ids also count as numbers, so the step must draw those that were looked up."""
    scores = ops.einsum("bd,bkd->bk", query, model.items(negatives))
    return ops.softplus(scores) * ops.cast(negatives % 3, "float32")


def users(sizes=(9, 4, 6)):
    rng = np.random.default_rng(0)
    return [(np.c_[np.full(n, i), rng.integers(0, 30, n)], np.ones((n, 1), "float32")) for i, n in enumerate(sizes)]


def sampled(loss_of, rate=0.1, **settings):
    keras.utils.set_random_seed(0)
    model = Sampled(loss_of, **settings)
    model(np.zeros((1, 2), "int64"))
    return compiled(model, sgd(rate))


def check_draws_as_when_dense(loss_of, **settings):
    sparse, dense = (
        kf.FederatedModel.from_keras(sampled(loss_of, **settings), aggregation=how) for how in ("auto", "dense")
    )
    ours, theirs = (
        fed.fit(users(), rounds=2, local_epochs=2, batch_size=4, verbose=0).history for fed in (sparse, dense)
    )
    assert all(entry.sparse for entry in sparse.plan if entry.shape == (ROWS, 4))
    assert ours["download_bytes"][0] < theirs["download_bytes"][0] / 20
    reference.assert_close(reference.weights(sparse.model), reference.weights(dense.model))
    reference.assert_close(ours["loss"], theirs["loss"])
    reference.assert_close(*([fed.evaluate(users(), verbose=0)["loss"]] for fed in (sparse, dense)))
