"""Only the user's code sends a step to the plain loop, and a large table does not travel whole for it."""

import keras
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.backends.common import dense_tables, sparsity
from keras_fed.backends.tensorflow.rewrites import recurrent_layers
from keras_fed.errors import ModelError
from tests import reference
from tests.models import QUIET, compiled, id_clients, pooled, sgd

layers = keras.layers


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(dense_tables, "LARGE", 400)
    monkeypatch.setattr(dense_tables, "SIZEABLE", 400)


def through(function, **settings):
    model = pooled(layers.Lambda(lambda h: h, output_shape=(4,)), **settings)
    model.layers[2].function = function  # Keras 2 would trace it as it builds the model
    return model


def test_a_step_that_needs_its_batch_size_stays_sparse_and_equals_keras():
    def optimizer():
        return sgd(momentum=0.9, weight_decay=0.1)

    model = through(lambda h: tf.stack([h[i] * (i + 1) for i in range(h.shape[0])]), optimizer=optimizer())
    clients, start = id_clients((2, 5)), reference.weights(model)
    fed = kf.FederatedModel.from_keras(model)
    fed.fit(clients, rounds=2, batch_size=3, local_epochs=2, **QUIET)
    assert fed.plan[0].sparse
    reference.set_weights(same := through(lambda h: h * tf.cumsum(tf.ones_like(h))), start)
    reference.assert_close(
        reference.weights(model), reference.fedavg(same, clients, optimizer, 2, batch_size=3, epochs=2)
    )


class Nested(keras.Sequential):
    def train_step(self, data):
        return tf.function(super().train_step)(data)


@pytest.mark.parametrize(
    "build, cause",
    [
        (lambda: pooled(run_eagerly=True), "Turn run_eagerly off"),
        (lambda: through(lambda h: h + 0 * h.numpy(), run_eagerly=True), "Turn run_eagerly off"),
        (lambda: compiled(Nested([keras.Input((3,), dtype="int32"), *pooled().layers])), "nested tf.function"),
    ],
)
def test_the_plain_loop_takes_a_large_table_only_if_asked(build, cause):
    with pytest.raises(ModelError, match=rf'table/embeddings.*{cause}.*aggregation="dense"'):
        kf.FederatedModel.from_keras(build()).fit(id_clients(), **QUIET)
    fed = kf.FederatedModel.from_keras(build(), aggregation="dense")
    assert fed.fit(id_clients([2]), **QUIET).history["num_clients"] == [1]


def test_a_fault_that_is_not_the_models_surfaces(monkeypatch):
    def exhausted(h):
        if h.shape[0] is None and tf.inside_function():
            raise MemoryError
        return h

    with pytest.raises(MemoryError):
        kf.FederatedModel.from_keras(through(exhausted)).fit(id_clients(), **QUIET)

    if keras.__version__.startswith("3"):
        monkeypatch.setattr(recurrent_layers, "_FORMS", {layers.GRU: (layers.GRUCell,)})  # fails while it is traced
        recurrent = compiled(keras.Sequential([keras.Input((3,)), layers.Reshape((3, 1)), layers.GRU(1)]))
        with pytest.raises(IndexError):
            kf.FederatedModel.from_keras(recurrent).fit(id_clients(), **QUIET)

    monkeypatch.setattr(sparsity, "find_tables", None)
    with pytest.raises(TypeError, match="not callable"):
        kf.FederatedModel.from_keras(pooled()).fit(id_clients(), **QUIET)
