"""Cohorts, failures, and what a round reports."""

import gc
import importlib

import keras
import numpy as np
import psutil
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ClientWarning, RoundError
from tests.frameworks import BACKEND, only_on, tf
from tests.models import (
    broken_dataset,
    column,
    compiled,
    first_weight,
    id_clients,
    lookup,
    pair,
    pooled,
    scalar,
    sgd,
    towards,
)


class Cohorts(kf.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def transform_metrics(self, metrics, context):
        self.seen.append(list(context.clients.index))


@pytest.mark.parametrize(
    "per_round, count",
    [
        pytest.param(None, 10, marks=pytest.mark.slow),
        (3, 3),
        (0.5, 5),
        pytest.param(1, 1, marks=pytest.mark.slow),
        pytest.param(1.0, 10, marks=pytest.mark.slow),
        pytest.param(0.01, 1, marks=pytest.mark.slow),
    ],
)
def test_cohort_is_a_count_a_fraction_or_everyone(per_round, count):
    cohorts = Cohorts()
    fed = kf.FederatedModel.from_keras(scalar())
    fed.fit([towards(1)] * 10, rounds=5, clients_per_round=per_round, callbacks=[cohorts], verbose=0)
    assert [len(set(ids)) for ids in cohorts.seen] == [count] * 5
    assert count == 10 or len({frozenset(ids) for ids in cohorts.seen}) > 1


def test_rounds_are_numbered_over_the_wrappers_life():
    fed, asked, clients = kf.FederatedModel.from_keras(scalar()), [], {"a": towards(1), "b": towards(2)}
    fed.fit(clients, verbose=0)
    history = fed.fit(
        clients,
        rounds=3,
        client_sampler=lambda index, ids: asked.append((index, list(ids))) or ["b"],
        validation_data=clients,
        validation_freq=2,
        verbose=0,
    )
    assert asked == [(index, ["a", "b"]) for index in (1, 2, 3)] and history.epoch == [1, 2, 3] and fed.round == 4
    assert history.history["val_loss"] == [0.5, 0.5] and first_weight(fed.model) == [2]


def test_history_counts_clients_examples_and_bytes():
    clients = [pair([1, 1, 2], [0, 0, 0]), pair([2], [0]), pair([], [])]
    history = kf.FederatedModel.from_keras(lookup()).fit(clients, verbose=0).history
    counts = {"num_clients": [2], "num_failed": [0], "num_examples": [4]}
    assert history == {"loss": [0.0], **counts, "download_bytes": [3 * 4], "upload_bytes": [3 * (4 + 4)]}
    dense = kf.FederatedModel.from_keras(lookup(), aggregation="dense").fit(clients, verbose=0).history
    assert dense["download_bytes"] == dense["upload_bytes"] == [2 * 10 * 4]


def test_an_empty_client_has_no_effect_and_only_empty_ones_are_an_error():
    fed = kf.FederatedModel.from_keras(scalar())
    fed.fit([towards(), towards(3)], verbose=0)
    with pytest.raises(kf.Error, match="2 had no examples"):
        fed.fit([towards(), towards()], verbose=0)
    assert first_weight(fed.model) == [3] and fed.round == 1


def asserting(**settings):
    def refuse(is_unlucky):
        if is_unlucky:
            raise RuntimeError("unlucky")

    def check(x):
        if BACKEND == "jax":
            importlib.import_module("jax").debug.callback(refuse, (x == 13).any())
        elif BACKEND == "torch" and not x.is_meta:
            refuse((x == 13).any())
        if BACKEND != "tensorflow":
            return x
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(x != 13), ["unlucky"])]):
            return tf.identity(x)

    return compiled(
        keras.Sequential([keras.Input((1,)), keras.layers.Lambda(check, output_shape=(1,)), scalar()]),
        sgd(0.5),
        **settings,
    )


@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "bad, cause",
    [
        (broken_dataset, "disk is gone"),
        (lambda: towards(1e30), "not finite"),
        (lambda: (column(13), column(0)), "unlucky"),
    ],
)
def test_a_failing_client_is_named_and_left_out(bad, cause, run_eagerly):
    fed = kf.FederatedModel.from_keras(asserting(run_eagerly=run_eagerly))
    with pytest.warns(ClientWarning, match=f"client 'a_bad_one'.*{cause}"):
        history = fed.fit({"a_bad_one": bad(), "b": towards(1), "c": towards(5, 5, 5)}, verbose=0).history
    assert first_weight(fed.model) == [4] and history["loss"] == [19]
    assert (history["num_clients"], history["num_failed"], history["num_examples"]) == ([2], [1], [4])


@pytest.mark.slow
def test_an_overflow_in_one_row_leaves_the_client_out_of_all_rows():
    fed = kf.FederatedModel.from_keras(lookup(), aggregation="row_mean")
    with pytest.warns(ClientWarning, match="client 1 "):
        fed.fit(
            [pair([1], [2]), pair([1, 3], [8, 1e30]), pair([4], [1])] + [pair([5], [0])] * 3, batch_size=1, verbose=0
        )
    assert first_weight(fed.model)[:5].tolist() == [0, 2, 0, 0, 1]


def test_too_few_clients_raise_with_the_first_cause():
    fed = kf.FederatedModel.from_keras(scalar())
    with pytest.raises(RoundError, match=r"needs 2 .* 1 finished.*'bad'") as caught:
        fed.fit({"bad": broken_dataset(), "good": towards(1)}, min_clients=2, verbose=0)
    assert "disk is gone" in str(caught.value.__cause__) and first_weight(fed.model) == [0] and fed.round == 0


def test_evaluate_drops_nobody():
    fed = kf.FederatedModel.from_keras(scalar())
    assert np.isinf(fed.evaluate([towards(1), towards(1e30)], verbose=0)["loss"])
    with pytest.raises(RoundError, match="client 1 "):
        fed.evaluate([towards(1), broken_dataset()], verbose=0)


def test_a_cohort_larger_than_what_is_loaded_at_a_time():
    fed = kf.FederatedModel.from_keras(lookup(), aggregation="row_mean")
    history = fed.fit([pair([i % 3], [i]) for i in range(600)], verbose=0).history
    assert first_weight(fed.model)[:3].tolist() == pytest.approx([298.5, 299.5, 300.5]) and history["num_clients"] == [
        600
    ]


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=only_on("tensorflow", "jax"))])
def test_traces_and_memory_level_off(sparse):
    rng, traces = np.random.default_rng(0), []
    spy = keras.layers.Lambda(lambda h: (traces.append(1), h)[1], output_shape=(4,))
    model, clients = pooled(spy), id_clients(rng.integers(1, 40, 30))
    if sparse:
        x = keras.Input((500,), sparse=True)
        model = compiled(keras.Model(x, keras.layers.Dense(1)(spy(keras.layers.Dense(4)(x)))), sgd(0.01))
        clients = [(scipy.sparse.random(len(y), 500, 0.02, random_state=i), y) for i, (_, y) in enumerate(clients)]
    fed = kf.FederatedModel.from_keras(model)

    def after(rounds):
        cohort = lambda _, ids: rng.choice(ids, rng.integers(1, 9), replace=False)  # noqa: E731
        fed.fit(clients, rounds=rounds, client_sampler=cohort, batch_size=8, verbose=0)
        gc.collect()
        return len(traces), psutil.Process().memory_info().rss

    (early_traces, early_memory), (traces_at_end, memory_at_end) = after(100), after(400)
    assert traces_at_end == early_traces or BACKEND == "torch"  # which runs a Lambda's Python in every step
    assert memory_at_end - early_memory < 15e6
