"""Clients that take their steps together, and tables that share one array, get what each would get alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.backends.common import stacks as stacking
from keras_fed.backends.tensorflow.loops import stacked_loop
from keras_fed.errors import ClientWarning, DataError
from tests import reference
from tests.models import QUIET, compiled, equals_keras, id_clients, lookup, pair, pooled, sgd

layers, optimizers = keras.layers, keras.optimizers
SIZES = (3, 9, 3, 2, 9, 3, 4)
TOGETHER = "take them together"


@pytest.fixture
def always_stack(monkeypatch):
    monkeypatch.setattr(stacking, "is_worthwhile", lambda *_: True)


@pytest.fixture
def stacks(always_stack, monkeypatch):
    """The number of clients in each call of the stacked loop."""
    calls, run = [], stacked_loop.StackedLoop.run

    def counting(self, batches, *rest):
        calls.append(len(batches.group))
        return run(self, batches, *rest)

    monkeypatch.setattr(stacked_loop.StackedLoop, "run", counting)
    return calls


def summary(fed, capsys):
    fed.summary()
    return " ".join(capsys.readouterr().out.split())


def three_tables(*middle):
    """Two tables are alike, and one of those is read twice."""
    ids, first = keras.Input((3,), dtype="int32"), layers.Embedding(30, 4)
    read = [first(ids[:, 0]), first(ids[:, 1]), layers.Embedding(25, 4)(ids[:, 2]), layers.Embedding(20, 1)(ids[:, 0])]
    x = layers.Concatenate()(read)
    for layer in middle:
        x = layer(x)
    return compiled(keras.Model(ids, layers.Dense(1)(x)))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.Adagrad(0.1),
        pytest.param(lambda: optimizers.AdamW(0.01, weight_decay=0.5, epsilon=1e-3), marks=pytest.mark.slow),
        pytest.param(lambda: sgd(clipnorm=0.1), marks=pytest.mark.slow),
    ],
)
def test_bundled_tables_equal_keras(optimizer):
    plan = equals_keras(three_tables(), id_clients(), optimizer, rounds=1)
    assert plan[(30, 4)].sparse and plan[(25, 4)].sparse


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [lambda: sgd(0.01, momentum=0.5), lambda: optimizers.AdamW(0.01, weight_decay=0.5, epsilon=1e-2)]
)
def test_stacks_with_batch_norm_and_two_epochs_equal_keras(optimizer, stacks):
    model = three_tables(layers.BatchNormalization(epsilon=0.1), layers.Dense(3, activation="tanh"))
    equals_keras(model, id_clients(SIZES), optimizer, rounds=1, fit={"local_epochs": 2})
    assert sum(stacks) == len(SIZES)


def test_dropout_local_weights_and_each_clients_metrics_are_those_of_single_clients(monkeypatch):
    clients = [(x, (y > 0).astype("float32")) for x, y in id_clients(SIZES)]

    class Keep(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            per_client.append(context.clients.sort_index().to_numpy())
            return metrics

    results = []
    for stacked in False, True:
        monkeypatch.setattr(stacking, "is_worthwhile", lambda *_, stacked=stacked: stacked)
        keras.utils.set_random_seed(0)
        model, per_client = pooled(layers.Dropout(0.3), layers.Dense(2, name="mine")), []
        model.compile(sgd(), "mse", metrics=[keras.metrics.AUC(from_logits=True, name="auc")])
        fed = kf.FederatedModel.from_keras(model, local_weights=[model.get_layer("mine")], seed=1, jit_compile=False)
        fed.fit(clients, rounds=2, batch_size=4, validation_data=clients, callbacks=[Keep()], verbose=0)
        assert {type(p.last_loop) is stacked_loop.StackedLoop for p in fed._server.cache._programs} == {stacked}
        results.append((reference.weights(model), per_client))
    reference.assert_close(results[0][0], results[1][0], 1e-6)
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), results[0][1], results[1][1])


def test_a_client_that_diverges_leaves_its_stack_unharmed(stacks):
    model = lookup()
    with pytest.warns(ClientWarning, match="left out client 1 "):
        kf.FederatedModel.from_keras(model).fit([pair([2], [4]), pair([2], [3e38]), pair([3], [6])], **QUIET)
    assert model.get_weights()[0].ravel().tolist() == [0, 0, 2, 3, 0, 0, 0, 0, 0, 0] and stacks


@pytest.mark.slow
def test_a_bad_label_is_blamed_on_its_client(stacks):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, activation="softmax")])
    clients = {name: (np.ones((2, 2)), [0, 7 if name == "e" else 1]) for name in "abcdefgh"}
    with pytest.raises(DataError, match=r"Client 'e'.*label value of 7"):
        kf.FederatedModel.from_keras(model, loss="sparse_categorical_crossentropy").fit(clients, verbose=0)
    assert max(stacks) > 1


def test_many_small_clients_are_stacked_by_default_with_the_same_bits_each_time(capsys):
    """Each client moves its own row to its label, so the mean moves it by a 200th of that."""
    clients = [pair([i], [200 * i]) for i in range(200)]
    fed = kf.FederatedModel.from_keras(model := lookup(200))
    fed.fit(clients, **QUIET)
    np.testing.assert_allclose(first := model.get_weights()[0].ravel(), np.arange(200), rtol=1e-6)
    assert TOGETHER in summary(fed, capsys)
    model.set_weights([np.zeros((200, 1))])
    fed.fit(clients, **QUIET)
    reference.assert_same_bits([model.get_weights()[0].ravel()], [first])


def test_a_step_that_would_mix_clients_is_not_stacked(stacks):
    equals_keras(pooled(), id_clients(SIZES), lambda: sgd(global_clipnorm=0.1), rounds=1)
    assert not stacks
