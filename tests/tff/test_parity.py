"""The local engine against TFF's own algorithms, on the same weights and batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import keras_fed as kf
from tests import reference
from tests.models import QUIET, id_clients

pytestmark = pytest.mark.usefixtures("executor")
theirs = tff.learning.optimizers
SERVERS = {
    "sgd": (lambda: keras.optimizers.SGD(0.7), theirs.build_sgdm(0.7)),
    "momentum": (lambda: keras.optimizers.SGD(0.5, 0.9), theirs.build_sgdm(0.5, 0.9)),
    "adam": (lambda: keras.optimizers.Adam(0.02, epsilon=1e-3), theirs.build_adam(0.02, epsilon=1e-3)),
    "adagrad": (lambda: keras.optimizers.Adagrad(0.3), theirs.build_adagrad(0.3)),
    "yogi": (lambda: kf.optimizers.Yogi(0.02), theirs.build_yogi(0.02)),
}


def dense():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1, "sigmoid")])


def table():
    layers = [keras.layers.Embedding(30, 4), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *layers])


def metrics():
    return [keras.metrics.MeanAbsoluteError("mae"), keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="p")]


class Pair:
    """One model and its clients of 3, 8 and 9 examples in batches of 4, for both libraries."""

    def __init__(self, build):
        self.build, self.model = build, build()
        self.clients = [(x if build is table else np.float32(x / 9), np.float32(y > 0)) for x, y in id_clients()]

    def datasets(self):
        return [tf.data.Dataset.from_tensor_slices(client).batch(4) for client in self.clients]

    def model_fn(self):
        spec = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in self.clients[0])
        return tff.learning.models.from_keras_model(
            self.build(), keras.losses.MeanSquaredError(), spec, metrics=metrics()
        )

    def start(self, process):
        return process.set_model_weights(process.initialize(), tff.learning.models.ModelWeights.from_model(self.model))

    def wrap(self, **options):
        return kf.FederatedModel.from_keras(self.model, loss="mse", metrics=metrics(), **options)

    def compare(self, process, same_metrics=True, **options):
        state, fed, start = self.start(process), self.wrap(**options), self.model.get_weights()
        for _ in range(3):
            output = process.next(state, self.datasets())
            state, history = output.state, fed.fit(self.clients, batch_size=4, **QUIET).history
            reference.assert_close(self.model.get_weights(), state.global_model_weights.trainable, 1e-5)
            if same_metrics:
                same({name: values[0] for name, values in history.items()}, output.metrics["client_work"]["train"])
        assert all(np.abs(new - old).max() > 1e-3 for new, old in zip(self.model.get_weights(), start, strict=True))
        return history


def same(ours, theirs):
    names = ["loss", "mae", "auc", "p", "num_examples"]
    reference.assert_close([ours[name] for name in names], [theirs[name] for name in names], 1e-5)


@pytest.mark.parametrize(
    "build, momentum, server",
    [(table, 0.8 * (i % 2), name) for i, name in enumerate(SERVERS)] + [(dense, 0.8, "sgd"), (dense, 0, "yogi")],
)
def test_fed_avg(build, momentum, server):
    pair, (ours, other) = Pair(build), SERVERS[server]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        pair.model_fn, theirs.build_sgdm(0.5, momentum or None), other
    )
    pair.compare(process, client_optimizer=keras.optimizers.SGD(0.5, momentum), server_optimizer=ours())


@pytest.mark.parametrize("build", [dense, table])
def test_fed_sgd_and_fed_eval(build):
    pair = Pair(build)
    process = tff.learning.algorithms.build_fed_sgd(pair.model_fn, theirs.build_sgdm(0.9))
    pair.compare(process, client_optimizer=keras.optimizers.SGD(0.9), algorithm=kf.algorithms.FedSGD())
    process = tff.learning.algorithms.build_fed_eval(pair.model_fn)
    results = process.next(pair.start(process), pair.datasets()).metrics["client_work"]["eval"]["current_round_metrics"]
    same(pair.wrap().evaluate(pair.clients, batch_size=4, verbose=0), results)


def test_a_client_that_returns_nan():
    """TFF too leaves it out of the weights. It keeps it in the metrics, so those are compared without it."""
    pair = Pair(table)
    pair.clients[2][1][8] = 3e38  # alone in its batch, so that the gradient overflows
    pair.model_fn = lambda: tff.learning.models.from_keras_model(
        table(), keras.losses.MeanSquaredError(), (tf.TensorSpec((None, 3), tf.int32), tf.TensorSpec((None, 1)))
    )
    process = tff.learning.algorithms.build_weighted_fed_avg(pair.model_fn, theirs.build_sgdm(0.5))
    with pytest.warns(kf.errors.ClientWarning, match="client 2"):
        pair.compare(process, same_metrics=False, client_optimizer=keras.optimizers.SGD(0.5))
        others = process.next(pair.start(process), pair.datasets()[:2]).metrics["client_work"]["train"]
        history = pair.wrap().fit(pair.clients, batch_size=4, **QUIET).history
    assert history["num_failed"] == [1] and history["loss"] == pytest.approx([others["loss"]], abs=1e-5)
