"""Small models and data that many tests share."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests import reference
from tests.frameworks import tf

keras3_only = pytest.mark.skipif(keras.__version__.startswith("2"), reason="Keras 2 lacks this feature")
QUIET = {"verbose": 0, "shuffle": False}


def sgd(rate=0.1, **settings):
    return keras.optimizers.SGD(rate, **settings)


def compiled(model, optimizer=None, loss="mse", **settings):
    model.compile(optimizer=optimizer or sgd(), loss=loss, **settings)
    return model


def lookup(rows=10, **settings):
    """Predicts the row of its id, from zero. One step of SGD(0.5) on one example moves that row to its label."""
    ids = keras.Input((), dtype="int32", name="id")
    table = keras.layers.Embedding(rows, 1, embeddings_initializer="zeros", name="table")
    return compiled(keras.Model(ids, table(ids)), sgd(0.5), **settings)


def scalar(optimizer=None, **settings):
    """Predicts `w * x`, from w = 0."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return compiled(keras.Sequential([keras.Input((1,)), layer]), optimizer or sgd(0.5), **settings)


def identity(**settings):
    """Predicts its input, and does not learn."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return compiled(keras.Sequential([keras.Input((1,)), layer]), sgd(0.0), **settings)


def pooled(*middle, rows=30, length=3, optimizer=None, table=None, **settings):
    table = table or keras.layers.Embedding(rows, 4, name="table")
    layers = [keras.Input((length,), dtype="int32", name="ids"), table, keras.layers.GlobalAveragePooling1D()]
    return compiled(keras.Sequential([*layers, *middle, keras.layers.Dense(1, name="head")]), optimizer, **settings)


def id_clients(sizes=(3, 8, 9), length=3):
    """Neighbours share some ids, ids repeat within batches, and rows from 20 on are never read."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(4 * (i % 4), 4 * (i % 4) + 7, (n, length)).astype("int32") for i, n in enumerate(sizes)]
    return [(x, rng.normal(size=(len(x), 1)).astype("float32")) for x in ids]


def column(*values):
    return np.array(values, "float32").reshape(-1, 1)


def pair(ids, labels):
    return np.array(ids, "int32"), column(*labels)


def towards(*labels):
    """Data that pulls the `scalar` model to these labels."""
    return np.ones((len(labels), 1), "float32"), column(*labels)


def first_weight(model):
    return reference.weights(model)[0].ravel()


def broken_dataset():
    def batches():
        raise OSError("the disk is gone")
        yield

    return tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((None, 1)),) * 2)


def equals_keras(model, clients, optimizer=sgd, *, rounds=2, tolerance=2e-5, fit=None, **options):
    """Asserts that `fit` gives the weights of FedAvg in plain Keras, and returns the plan by shape."""
    fit = {"batch_size": 4, **(fit or {})}
    fed = kf.FederatedModel.from_keras(model, client_optimizer=optimizer(), **options)
    fed.build(clients)
    start = reference.weights(model)
    fed.fit(clients, rounds=rounds, **fit, **QUIET)
    ours, plan = reference.weights(model), {entry.shape: entry for entry in fed.plan}
    assert any((after != before).any() for after, before in zip(ours, start, strict=True))
    reference.set_weights(model, start)
    fit["epochs"] = fit.pop("local_epochs", 1)
    reference.assert_close(ours, reference.fedavg(model, clients, optimizer, rounds, **fit), tolerance)
    return plan
