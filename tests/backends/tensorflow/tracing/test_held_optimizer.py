"""A layer that holds the user's optimizer, or a variable of it, sees the client's."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from tests.models import QUIET, sgd, towards


class Ramp(keras.Model):
    """Its loss under "mae" with a far label has the gradient `-read(self)`."""

    def __init__(self, read):
        super().__init__()
        self.read, self.w = read, self.add_weight(name="w", shape=(), initializer="zeros")
        self.built = True

    def call(self, x):
        return x * self.w * tf.cast(self.read(self), "float32")


def trained(optimizer, read, eager=False, rounds=1, **attributes):
    """Two clients take three steps each."""
    model = Ramp(read)
    for name, value in attributes.items():
        setattr(model, name, value)
    model.compile(optimizer, "mae", run_eagerly=eager)
    kf.FederatedModel.from_keras(model).fit([towards(99, 99, 99)] * 2, rounds=rounds, batch_size=1, **QUIET)
    assert int(optimizer.iterations.numpy()) == 0
    return float(model.w.numpy())


paths = pytest.mark.parametrize("eager", [False, True])


@paths
def test_a_held_step_count_is_the_clients(eager):
    optimizer = sgd(0.5)
    assert trained(optimizer, lambda _: optimizer.iterations + 1, eager) == 0.5 * (1 + 2 + 3)


@pytest.mark.slow
def test_a_step_count_in_an_attribute_is_the_one_in_model_optimizer():
    optimizer = sgd(0.5)
    found = trained(optimizer, lambda m: m.count + m.optimizer.iterations, rounds=2, count=optimizer.iterations)
    assert found == 2 * 0.5 * (0 + 2 + 4)


@paths
def test_a_held_schedule_counts_rounds(eager):
    optimizer = sgd(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    assert trained(optimizer, lambda _: optimizer.learning_rate, eager, rounds=2) == 3 * 1.0**2 + 3 * 0.5**2


def test_ids_that_follow_the_step_count_are_not_taken_for_known():
    optimizer = sgd(1.0)

    class Walk(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(name="table", shape=(4, 1), initializer="zeros")

        def call(self, x):
            return x * tf.gather(self.table, [tf.convert_to_tensor(optimizer.iterations)])

    model = Walk()
    model.compile(optimizer, "mae")
    kf.FederatedModel.from_keras(model).fit([towards(9, 9, 9)], batch_size=1, **QUIET)
    np.testing.assert_array_equal(model.table.numpy().ravel(), [1, 1, 1, 0])
