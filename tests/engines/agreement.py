"""Compares an engine with the local one."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests import reference, zoo
from tests.frameworks import BACKEND, tf
from tests.models import id_clients, pooled, sgd

variable = tf.Variable if BACKEND == "tensorflow" else keras.Variable


def agrees(engine, make, *, fit=None, options=dict, clients=None, validation=None, tolerance=2e-5, apart=()):
    """Returns the engine's federation.

    Args:
        make: Gives (model, clients). `clients` and `validation` stand for those with the engine.
        options: Gives the arguments of from_keras.
        apart: Names in the history that may differ.
    """
    results = []
    for own in "local", engine:
        keras.utils.set_random_seed(0)
        model, data = make()
        fed = kf.FederatedModel.from_keras(model, engine=own, **options())
        data = data if own == "local" else clients or data
        if not model.built or not all(layer.built for layer in model.layers):
            fed.build(data)
        start = results[0][0] if results else reference.weights(model)
        reference.set_weights(model, start)
        checked = {"validation_data": data if own == "local" else validation} if validation else {}
        history = fed.fit(data, **{"rounds": 2, "batch_size": 4, "verbose": 0, **checked, **(fit or {})}).history
        results.append((start, reference.weights(model), history))
    (_, expected, local), (_, weights, history) = results
    assert any((new != old).any() for new, old in zip(expected, start, strict=True))
    reference.assert_close(weights, expected, tolerance)
    assert not any(history.pop("val_num_failed", ()))
    assert list(history) == list(local)
    for name, values in history.items():
        if name in apart:
            continue
        assert np.ravel(values) == pytest.approx(np.ravel(local[name]), rel=5 * tolerance, abs=tolerance), name
    return fed


def of_zoo(name):
    def make():
        if name not in zoo.CASES:
            pytest.skip(f"Keras cannot train {name} on {BACKEND}")
        case = zoo.CASES[name]()
        case.model.compile(**{**case.model._compile_config.config, "optimizer": sgd(momentum=0.5)})
        return case.model, case.clients

    return make


class Scaled(keras.losses.Loss):
    def __init__(self):
        super().__init__()
        self.factors = variable(np.ones(2000, "float32"), trainable=False)

    def call(self, y, predicted):
        return self.factors[-1] * (y - predicted) ** 2


class Anneal(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.loss.factors.assign(self.model.loss.factors * (1 + epoch))


def annealed():
    """Its loss has a variable that is no weight, and it has been used."""
    model, clients = pooled(loss=Scaled()), id_clients((5, 9))
    model.predict(clients[0][0], verbose=0)
    return model, clients
