"""The server's step on JAX is compiled once, and takes variables wherever they are."""

import jax
import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.backends.jax import accelerators, variables
from keras_fed.server.weights import lazy_moments, row_step
from tests import reference
from tests.models import QUIET, id_clients, lookup, pair, pooled, sgd

SERVERS = {
    "average": lambda: None,
    "adagrad": keras.optimizers.Adagrad,
    "adam": keras.optimizers.Adam,
    "lazy": kf.optimizers.LazyAdam,
}


@pytest.fixture(autouse=True)
def all_tables_are_large(monkeypatch):
    monkeypatch.setattr(lazy_moments, "_MIN_BYTES", 0)
    monkeypatch.setattr(row_step, "_MIN_BYTES", 0)


def test_the_number_of_rows_does_not_decide_what_is_compiled():
    traced = []

    class Counted(kf.optimizers.LazyAdam):
        def update_step(self, gradient, *others):
            traced.append(len(gradient))
            super().update_step(gradient, *others)

    fed = kf.FederatedModel.from_keras(lookup(10_000), server_optimizer=Counted(), jit_compile=False)
    clients = [pair(range(count), [1] * count) for count in (100, 120, 3, 97)]
    fed.fit(clients, rounds=4, client_sampler=lambda number, _: [number], batch_size=1, **QUIET)
    assert len(traced) == 1 and traced[0] < 1000


def trained(server, prepare=lambda model: None):
    keras.utils.set_random_seed(0)
    prepare(model := pooled(optimizer=sgd(weight_decay=0.1 if server == "average" else None)))
    fed = kf.FederatedModel.from_keras(model, server_optimizer=SERVERS[server](), jit_compile=False)
    fed.fit(id_clients(), rounds=2, client_sampler=lambda number, _: [number], **QUIET)
    with pytest.raises(ZeroDivisionError):
        fed.fit(id_clients(), callbacks=[kf.callbacks.MetricsTransform(lambda metrics: 1 / 0)], **QUIET)
    return fed


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_variables_that_numpy_cannot_reach_give_the_same_weights(server, monkeypatch):
    expected = reference.weights(trained(server).model)
    monkeypatch.setattr(variables, "in_host_memory", lambda tensor: isinstance(tensor, np.ndarray))
    reference.assert_close(reference.weights(trained(server).model), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["adagrad", "adam"])
def test_a_table_that_is_kept_in_host_memory_stays_there_with_its_slots(server, monkeypatch):
    def keep_on_host(model):
        model.weights[0].assign(jax.device_put(model.weights[0].numpy(), jax.devices("cpu")[0]))

    expected = reference.weights(trained(server).model)
    monkeypatch.setattr(accelerators, "is_kept_on_host", lambda value: getattr(value, "committed", False))
    fed = trained(server, keep_on_host)
    reference.assert_close(reference.weights(fed.model), expected, 1e-6)
    held = [*fed.model.weights, *fed._server.optimizer._built.slots()]
    assert all(variable.value.committed for variable in held if variable.shape == (30, 4))
