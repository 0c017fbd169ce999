"""What one call holds does not grow with a client's work or with the cohort."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.backends.common import stacks as stacking
from keras_fed.core.task import Batching
from keras_fed.data import lazy
from keras_fed.data.batches import batching
from keras_fed.engines import local
from keras_fed.errors import ArgumentError, DataError
from keras_fed.plumbing import parallel
from tests import reference
from tests.backends.tensorflow.nets import Net
from tests.models import QUIET, compiled, id_clients, pooled, scalar, sgd, towards

layers = keras.layers


def stacked(examples):
    return tuple(map(np.stack, zip(*examples, strict=True)))


@pytest.mark.parametrize("collate", [None, pytest.param(stacked, marks=pytest.mark.slow)])
def test_many_epochs_copy_no_more_data_than_a_few(collate, monkeypatch):
    monkeypatch.setattr("keras_fed.data.batches.client_batches.PIECE_BYTES", 2**20)
    model = compiled(keras.Sequential([keras.Input((250,)), layers.Dense(1)]), sgd(1e-4))
    fed, client = kf.FederatedModel.from_keras(model, jit_compile=False), (np.ones((500, 250), "f4"), np.ones(500))
    clients = kf.Clients([client], collate=collate)
    fed.fit(clients, local_epochs=3, verbose=0)
    tracemalloc.start()
    fed.fit(clients, local_epochs=60, verbose=0)  # 30 MB of batches
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


def test_large_clients_are_loaded_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(local, "_MAX_WINDOW_BYTES", 2**20)
    monkeypatch.setattr(lazy, "_AHEAD_BYTES", 2**20)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    model = compiled(keras.Sequential([keras.Input((250,)), layers.Dense(1)]), sgd(1e-4))
    clients = kf.Clients.from_function(range(120), lambda _: (np.ones((250, 250), "f4"), np.ones(250)))
    fed = kf.FederatedModel.from_keras(model, jit_compile=False)
    fed.fit(clients, clients_per_round=2, verbose=0)
    tracemalloc.start()
    history = fed.fit(clients, rounds=2, verbose=0).history  # 30 MB in each
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6 and history["num_clients"] == [120, 120]


@pytest.mark.parametrize("work", [{"local_epochs": 3}, pytest.param({"local_steps": 7}, marks=pytest.mark.slow)])
def test_a_sampler_and_collate_with_state_are_called_once_for_a_client_in_pieces(work, monkeypatch):
    def sampler(examples, batch_size, rng):
        return [state.integers(0, len(examples), size) for size in (2, 1, state.integers(1, 4))]

    def collate(chosen):
        words = tf.ragged.constant([[f"é{state.integers(9)}"] * state.integers(1, 4) for _ in chosen])
        counts = tf.sparse.from_dense(state.integers(0, 2, (len(chosen), 5)).astype("f4"))
        return (words, counts), np.array(chosen, "f4")

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.kernel = (self.add_weight(shape=(n, 1), initializer="ones") for n in (20, 5))

        def call(self, x):
            rows = tf.gather(self.table, tf.strings.to_hash_bucket_fast(x[0].values, 20))
            sums = tf.math.unsorted_segment_sum(rows, x[0].value_rowids(), x[0].nrows())
            return sums + tf.sparse.sparse_dense_matmul(x[1], self.kernel)

    found = []
    for piece_bytes in 2**24, 1:
        monkeypatch.setattr("keras_fed.data.batches.client_batches.PIECE_BYTES", piece_bytes)
        state, clients = np.random.default_rng(0), kf.Clients([[1, 2, 3], [4, 5]], collate=collate)
        fed = kf.FederatedModel.from_keras(model := compiled(Model(), sgd(0.02, momentum=0.5)))
        history = fed.fit(clients, sampler=sampler, verbose=0, **work).history
        found.append([*reference.weights(model), history["loss"], history["num_examples"], state.random()])
    reference.assert_close(*found, 1e-5)


def test_a_gap_is_a_data_error_for_a_client_in_pieces(monkeypatch):
    monkeypatch.setattr("keras_fed.data.batches.client_batches.PIECE_BYTES", 1)
    fed, labels = kf.FederatedModel.from_keras(scalar(), jit_compile=False), iter([1, 1, np.nan])
    for clients in [towards(1, np.nan)], kf.Clients([[0]], collate=lambda _: towards(next(labels))):
        with pytest.raises(DataError, match="Client 0: there is NaN or infinity in y"):
            fed.fit(clients, local_epochs=3, verbose=0)


def with_negatives():
    def scores(ids, table):
        return tf.gather(table, ids) * tf.gather(table, tf.random.uniform([3], 0, 30, tf.int32)) / 4

    return compiled(Net(scores), sgd(0.05, momentum=0.5), metrics=["mae"])


@pytest.mark.parametrize(
    "build, options, work",
    [
        (with_negatives, {"aggregation": "row_mean", "algorithm": kf.algorithms.FedNova()}, {"local_steps": 7}),
        pytest.param(
            lambda: pooled(layers.Dropout(0.3), optimizer=keras.mixed_precision.LossScaleOptimizer(sgd())),
            {"algorithm": kf.algorithms.FedProx(0.5)},
            {"local_epochs": lambda _, client: 1 + client},
            marks=pytest.mark.slow,
        ),
        (lambda: pooled(run_eagerly=True), {}, {"local_steps": 5}),
    ],
)
def test_a_client_in_pieces_gets_what_it_gets_in_one_call(build, options, work, monkeypatch):
    found = []
    for piece_bytes in 2**24, 1:
        monkeypatch.setattr("keras_fed.data.batches.client_batches.PIECE_BYTES", piece_bytes)
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(build(), jit_compile=False, **options)
        history = fed.fit(id_clients(), batch_size=4, verbose=0, **work).history
        found.append([*reference.weights(fed.model), history["loss"], history["download_bytes"]])
    reference.assert_close(*found, 1e-6)


def test_a_stack_is_as_deep_as_its_activations_allow(monkeypatch):
    depths, init = [], stacking.Stacks.__init__
    monkeypatch.setattr(stacking.Stacks, "__init__", lambda s, *a: (init(s, *a), depths.extend(s.depths))[0])
    monkeypatch.setattr(stacking, "_STACK_BYTES", 2**20)
    wide = [layers.RepeatVector(2000), layers.Activation("tanh"), layers.GlobalAveragePooling1D()]
    model = compiled(keras.Sequential([keras.Input((1,)), layers.Dense(1), *wide]))
    fed = kf.FederatedModel.from_keras(model, jit_compile=False)
    fed.fit([towards(1)] * 200, **QUIET)
    assert sum(depths) == 200 and max(depths) * 2 * 8000 < 2**20  # two tensors of the forward pass alone
    depths.clear()
    fed.fit([towards(*range(30))] * 200, **QUIET)
    assert not depths


def test_a_model_that_keeps_changing_is_not_compiled_by_xla_again_until_it_has_settled():
    model, used = scalar(), []
    fed = kf.FederatedModel.from_keras(model)
    for number in range(9):
        model.layers[0].setting = min(number, 3)
        fed.fit([towards(1)], batch_size=1, **QUIET)
        used.append(next(iter(fed._server.cache._programs)).loop.is_fast)
    assert used == [True] * 2 + [False] * 6 + [True]


@pytest.mark.parametrize("name", ["local_epochs", "local_steps"])
@pytest.mark.parametrize("amount", [10**12, lambda round_index, client: 10**12])
def test_an_absurd_amount_of_work_is_refused(name, amount):
    with pytest.raises(ArgumentError, match=rf"`{name}.*must be at most 1,000,000"):
        kf.FederatedModel.from_keras(scalar()).fit([towards(1)], **{name: amount}, **QUIET)


@pytest.mark.parametrize(
    "settings, message",
    [
        (Batching(steps=10**12), "at most 1,000,000"),
        (Batching(epochs=10**12), "at most 1,000,000"),
        (Batching(1, epochs=10**6), "2,000,000,000 steps"),
        (Batching(epochs=10**6, sampler=lambda info, size, rng: [range(len(info))]), "at most 8 GB"),
    ],
)
def test_a_client_refuses_absurd_work_whoever_asks(settings, message):
    examples = kf.FederatedModel.from_keras(scalar())._server.cache.adapter.matched("c", towards(*range(2000)))
    with pytest.raises(ArgumentError, match=message):
        batching.Batcher(settings).of_examples("c", examples, 0)


@pytest.mark.parametrize("needs_length", [False, True])
def test_the_plain_loop_traces_each_length_only_for_a_step_that_needs_it(needs_length):
    traced = []

    class Mean(keras.Model):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight(shape=(), initializer="zeros")

        def call(self, x):
            traced.append(tuple(x.shape))
            total = tf.reduce_sum(tf.reshape(x, [x.shape[0], -1]), 1, keepdims=True)
            return self.w * total / (float(x.shape[1]) if needs_length else tf.cast(tf.shape(x)[1], "float32"))

    fed = kf.FederatedModel.from_keras(model := compiled(Mean(), sgd(0.5)))
    fed.fit([(np.ones((2, n), "f4"), np.full((2, 1), n, "f4")) for n in range(2, 7)], **QUIET)
    assert model.w.numpy() == pytest.approx(4)  # one step goes to each client's label
    assert {shape[1] for shape in traced if shape[0]} == ({None, 2, 3, 4, 5, 6} if needs_length else {None, 2})
