"""Compares an engine with the local one."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests import reference, zoo
from tests.models import sgd


def agrees(engine, make, *, fit=None, options=dict, tolerance=2e-5):
    """`make` gives (model, clients), and `options` the arguments of from_keras. Returns the engine's federation."""
    results = []
    for own in "local", engine:
        keras.utils.set_random_seed(0)
        model, clients = make()
        fed = kf.FederatedModel.from_keras(model, engine=own, **options())
        if not results:
            fed.build(clients)
            start = reference.weights(model)
        elif not model.built or not all(layer.built for layer in model.layers):
            fed.build(clients)
        reference.set_weights(model, start)
        history = fed.fit(clients, **{"rounds": 2, "batch_size": 4, "verbose": 0, **(fit or {})}).history
        results.append((reference.weights(model), history))
    (expected, local), (weights, history) = results
    assert any((new != old).any() for new, old in zip(expected, start, strict=True))
    reference.assert_close(weights, expected, tolerance)
    for (name, values), theirs in zip(history.items(), local.values(), strict=True):
        assert np.ravel(values) == pytest.approx(np.ravel(theirs), rel=5 * tolerance, abs=tolerance), name
    return fed


def of_zoo(name):
    def make():
        case = zoo.CASES[name]()
        case.model.compile(**{**case.model._compile_config.config, "optimizer": sgd(momentum=0.5)})
        return case.model, case.clients

    return make
