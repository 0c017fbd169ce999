"""All randomness derives from the seed, the round and the client's id."""

import random
import time

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.client.trainer import ClientTrainer
from tests import reference
from tests.frameworks import BACKEND, tf
from tests.models import compiled, id_clients, lookup, pair, pooled


def noisy(h):
    """Draws from the global generators, which Keras refuses on JAX."""
    if BACKEND == "tensorflow":
        return h + tf.random.normal(tf.shape(h), stddev=0.01)
    return h + keras.random.normal(h.shape, stddev=0.01)


def trained(clients, calls=(3,), run_eagerly=False, **options):
    keras.utils.set_random_seed(0)
    noise = keras.layers.Lambda(noisy, output_shape=(4,))
    if BACKEND == "jax":
        noise = keras.layers.GaussianNoise(0.01)
    fed = kf.FederatedModel.from_keras(pooled(keras.layers.Dropout(0.5), noise, run_eagerly=run_eagerly), **options)
    keras.utils.set_random_seed(random.SystemRandom().randrange(10**6))
    for rounds in calls:
        fed.fit(clients, rounds=rounds, clients_per_round=5, batch_size=4, verbose=0)
    return fed.model.get_weights()


def test_same_seed_gives_the_same_bits_in_whatever_order_clients_finish_or_are_listed(monkeypatch):
    clients = dict(zip("abcdefg", id_clients((3, 8, 9, 5, 12, 4, 7)), strict=True))
    first = trained(clients)
    run = ClientTrainer.run

    def slow_on_one_replica(*arguments):
        time.sleep(0.05 * (arguments[-1] == 0))
        return run(*arguments)

    monkeypatch.setattr(ClientTrainer, "run", slow_on_one_replica)
    reference.assert_same_bits(trained(dict(reversed(clients.items())), calls=(1, 2)), first)
    assert (trained(clients, seed=1)[0] != first[0]).any()


@pytest.mark.slow
def test_an_eager_step_follows_the_seed_too():
    first = trained(id_clients((3, 8, 2, 2, 1)), (1,), True)
    reference.assert_same_bits(trained(id_clients((3, 8, 2, 2, 1)), (1,), True), first)


@pytest.mark.slow
def test_xla_gives_the_same_bits_every_time():
    def run():
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(pooled(keras.layers.Dense(300)))
        fed.fit(id_clients([40, 33, 64, 9] * 3), rounds=4, clients_per_round=0.75, batch_size=8, verbose=0)
        return fed.model.get_weights()

    reference.assert_same_bits(run(), run())


def test_dropout_differs_between_clients_and_between_rounds():
    ids = keras.Input((), dtype="int32")
    rows = keras.layers.Embedding(2, 64, embeddings_initializer="zeros")(ids)
    model = compiled(keras.Model(ids, keras.layers.Dropout(0.5)(rows)))
    fed, masks = kf.FederatedModel.from_keras(model), []
    for _ in range(2):
        model.set_weights([np.zeros((2, 64))])
        fed.fit([(np.array([i]), np.ones((1, 64))) for i in range(2)], verbose=0)
        masks += [row.tobytes() for row in model.get_weights()[0] != 0]
    assert len(set(masks)) == 4


@pytest.mark.parametrize("shuffle, outcomes", [(False, {3}), (True, {1, 2, 3})])
def test_shuffling_changes_from_round_to_round(shuffle, outcomes):
    """The row ends at the label of the last example."""
    fed, seen = kf.FederatedModel.from_keras(lookup()), set()
    for _ in range(12):
        fed.fit([pair([0, 0, 0], [1, 2, 3])], batch_size=1, shuffle=shuffle, verbose=0)
        seen.add(float(fed.model.get_weights()[0][0, 0]))
    assert seen == outcomes


def test_global_generators_and_the_models_optimizer_are_left_alone():
    model = pooled(optimizer=keras.optimizers.Adam())
    optimizer, before = model.optimizer, (random.getstate(), np.random.get_state()[1].tobytes())
    kf.FederatedModel.from_keras(model).fit(id_clients(), clients_per_round=2, verbose=0)
    assert (random.getstate(), np.random.get_state()[1].tobytes()) == before
    assert model.optimizer is optimizer and int(optimizer.iterations.numpy()) == 0 and len(optimizer.variables) <= 2
