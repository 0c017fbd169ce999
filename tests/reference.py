"""Federated averaging in plain Keras: `set_weights`, `fit`, average. It shares no code with keras_fed."""

import keras
import numpy as np

from tests.frameworks import BACKEND, tf

flatten = tf.nest.flatten if BACKEND == "tensorflow" else keras.tree.flatten


def variables(model):
    return [weight for weight in model.weights if hasattr(weight, "assign")]


def weights(model):
    return [np.array(weight.numpy()) for weight in variables(model)]


def set_weights(model, values):
    for weight, value in zip(variables(model), values, strict=True):
        weight.assign(value)


def count(client):
    return int(flatten(client[1])[0].shape[0])


def local_changes(model, clients, optimizer, **fit):
    """Each client's change to each weight, under a fresh `optimizer()`. The model ends as it began."""
    return _trainer(model, optimizer, fit)(clients)


def _fit(model, x, y, weight=None, batch_size=32, **fit):
    """On TensorFlow, Keras is slow to start on arrays, so those that it would not convert go in as a dataset."""
    as_they_are = all(isinstance(a, np.ndarray) and a.dtype in ("f4", "i4", "i8") for a in flatten((x, y)))
    is_plain = weight is None and not isinstance(x, list) and not isinstance(y, list) and not fit["shuffle"]
    if BACKEND == "tensorflow" and as_they_are and is_plain:
        model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size), **fit)
    else:
        model.fit(x, y, sample_weight=weight, batch_size=batch_size, **fit)


def _trainer(model, optimizer, fit):
    model.compile(**{**model._compile_config.config, "jit_compile": BACKEND == "jax", "optimizer": optimizer()})
    model.optimizer.build(model.trainable_variables)
    scale = getattr(model.optimizer, "_loss_scale", None)  # Keras 2 keeps its state apart
    apart = [scale.current_loss_scale, scale.counter] if hasattr(scale, "counter") else []
    for variable in [getattr(model.optimizer, "dynamic_scale", None), *apart[:1]]:
        if variable is not None:
            variable.assign(2.0**12)  # from Keras's 2**15, small clients would skip most of their steps
    fresh = [(v, np.array(v.numpy())) for v in (*model.optimizer.variables, *apart)]

    def train(clients):
        start, changes = weights(model), []
        for client in clients:
            for variable, value in fresh:
                variable.assign(value)
            _fit(model, *client, **{"shuffle": False, "verbose": 0, **fit})
            changes.append([new.astype("float64") - old for new, old in zip(weights(model), start, strict=True)])
            set_weights(model, start)
        return changes

    return train


def fedavg(model, clients, optimizer, rounds=1, **fit):
    """Trains the model, which must be built, and returns its weights."""
    sizes, train = [count(client) for client in clients], _trainer(model, optimizer, fit)
    for _ in range(rounds):
        changes = train(clients)
        mean = [np.average(same, axis=0, weights=sizes) for same in zip(*changes, strict=True)]
        set_weights(model, [(old + change).astype(old.dtype) for old, change in zip(weights(model), mean, strict=True)])
    return weights(model)


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def assert_same_bits(actual, expected):
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]
