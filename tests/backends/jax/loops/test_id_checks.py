"""Ids that are known only while a step runs are checked there."""

import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax

import keras_fed as kf
from keras_fed.backends.common import stacks
from keras_fed.errors import DataError
from tests.models import compiled, equals_keras, sgd
from tests.tiers import quick, slow

READS = {
    "cond": lambda table, ids: lax.cond(ids.sum() < 9999, lambda: table[ids], lambda: jnp.zeros((ids.shape[0], 2))),
    "while": lambda table, ids: lax.stop_gradient(
        lax.fori_loop(0, 1 + (ids[0] > 2), lambda _, total: total + table[ids], jnp.zeros((ids.shape[0], 2)))
    ),
    "scan": lambda table, ids: lax.scan(lambda at, _: (at[::-1], table[at]), ids, length=2)[1].sum(0),
    "learned": lambda table, ids: keras.ops.take(table, ids + (table[0, 0] > 9).astype("int32"), axis=0),
}


class Reader(keras.layers.Layer):
    def __init__(self, read):
        super().__init__(name="reader")
        self.read = read

    def build(self, _):
        self.table = self.add_weight(shape=(7, 2))

    def call(self, ids):
        return self.read(jnp.asarray(self.table.value), ids)


def model_that(read):
    return compiled(keras.Sequential([keras.Input((), dtype="int32"), Reader(read), keras.layers.Dense(1)]))


def clients_with(last):
    return [(np.array(ids), np.ones(len(ids))) for ids in ([0, 6, 3], [5, -7, 1, 2, last], [4])]


@pytest.mark.parametrize("stacked", quick([False, True], False))
@pytest.mark.parametrize(("read", "wrong"), [("cond", 7), slow("while", -8), slow("scan", 50), slow("learned", 7)])
def test_an_id_out_of_range_is_named(read, wrong, stacked, monkeypatch):
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    model = model_that(READS[read])
    equals_keras(model, clients_with(6), sgd)
    fed = kf.FederatedModel.from_keras(model)
    for call in (fed.fit, fed.evaluate):
        with pytest.raises(DataError, match=f"Client 1: the model has id {wrong}, but layer 'reader' has 7 rows"):
            call(clients_with(wrong), batch_size=4, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: lax.cond(ids.max() < 7, lambda: table[ids], lambda: jnp.ones((ids.shape[0], 2))),
        lambda table, ids: lax.cond(ids[0] < 99, *[lambda: jnp.take(table, ids, 0, mode="clip")] * 2),
        lambda table, ids: lax.cond(ids[0] < 99, *[lambda: jnp.take(table, ids, 0, fill_value=0)] * 2),
    ],
    ids=["guarded", "clipped", "filled"],
)
def test_an_id_that_the_model_provides_for_is_no_error(read, stacked, monkeypatch):
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    equals_keras(model_that(read), clients_with(50), sgd)


@pytest.mark.parametrize("stacked", quick([False, True], True))
def test_labels_are_checked_but_not_those_that_the_loss_ignores(stacked, monkeypatch):
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(7, 3)])
    compiled(model, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1))

    def clients(last):
        return [(np.arange(len(labels)), np.array(labels)) for labels in ([0, 2, -1], [1, 1, 0, 2, last], [2])]

    equals_keras(model, clients(-1), sgd)
    fed = kf.FederatedModel.from_keras(model)
    for call, wrong in (fed.fit, 3), (fed.evaluate, -2):
        with pytest.raises(DataError, match=f"Client 1: .* the label {wrong}, but the model has 3 classes"):
            call(clients(wrong), batch_size=4, verbose=0)
