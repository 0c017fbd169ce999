import signal

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import ArgumentError, ClientWarning, DataError, ModelError
from keras_fed.plumbing import parallel
from keras_fed.tff._internals import local_context
from tests import processes
from tests.engines.agreement import agrees, of_zoo
from tests.engines.conformance import SCENARIOS, conforms
from tests.models import QUIET, compiled, id_clients, pooled, scalar, sgd, towards


def test_a_round_is_one_computation_that_selects_and_aggregates_rows(monkeypatch):
    context, calls = local_context(parallel.cores()), []
    invoke = context.invoke
    monkeypatch.setattr(context, "invoke", lambda *args: calls.append(args) or invoke(*args))
    rmse = kf.callbacks.MetricsTransform(lambda m: {**m, "rmse": m["loss"] ** 0.5})
    fit = {"local_epochs": 2, "callbacks": [rmse, keras.callbacks.LearningRateScheduler(lambda i: 0.2 / (i + 1))]}

    def make():
        return pooled(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), rows=10**5), id_clients()

    agrees("tff", make, fit=fit, options=lambda: {"server_optimizer": kf.optimizers.LazyAdam(0.01, epsilon=1e-3)})
    assert len(calls) == 2
    computation, (_, ((ids, rows),), _) = calls[0]
    text = computation.to_building_block().compact_representation()
    assert (
        "federated_select(" in text
        and "federated_aggregate(" in text
        and "float32[?,4]" in str(computation.type_signature.result)
    )
    assert set(ids) == set(np.concatenate([x.ravel() for x, _ in id_clients()])) and rows.shape == (len(ids), 4)


@pytest.mark.parametrize("name", ["sparse_dense", "subclassed", "embeddings_regularizer", "text_vectorization"])
def test_models_give_the_local_engines_weights(name):
    agrees("tff", of_zoo(name))


def test_a_vocabulary_inside_the_step_and_evaluation():
    def make():
        lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        model = compiled(
            keras.Sequential([keras.Input((1,), dtype="string"), lookup, keras.layers.Dense(1)]), metrics=["mae"]
        )
        return model, [(np.array([["a"], ["b"], ["ü"]]), np.arange(3.0)), (np.array([["b"]]), np.ones(1))]

    fed = agrees("tff", make, fit={"validation_data": make()[1]})
    assert fed.evaluate_clients(make()[1])["num_examples"].tolist() == [3, 1]


@pytest.mark.parametrize("rule", ["row_mean", kf.aggregation.Clipped("median", 0.05)], ids=["row_mean", "clipped"])
def test_rules_and_a_client_that_returns_nan(rule):
    def make():
        clients = id_clients((3, 8, 9, 4))
        clients[1][1][0] = 3e38  # the gradient overflows
        return pooled(), clients

    with pytest.warns(ClientWarning, match="client 1 .FloatingPointError"):
        agrees("tff", make, options=lambda: {"aggregation": rule, "algorithm": kf.algorithms.FedProx(0.3)})


def test_data_that_does_not_fit_names_its_client():
    model = compiled(
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), loss="sparse_categorical_crossentropy"
    )
    with pytest.raises(DataError, match=r"Client 1: the model cannot take its data.*valid range"):
        kf.FederatedModel.from_keras(model, engine="tff").fit([towards(1), towards(5)], **QUIET)


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(ArgumentError, match="`local_weights`"):
        kf.FederatedModel.from_keras(pooled(), engine="tff", local_weights="table")
    python = keras.layers.Lambda(lambda x: tf.reshape(tf.numpy_function(np.abs, [x], tf.float32), [-1, 1]))
    with_python = compiled(keras.Sequential([keras.Input((1,)), python, keras.layers.Dense(1)]))
    for model, message in (scalar(sgd(), run_eagerly=True), "run_eagerly is on"), (with_python, r"runs Python.*PyFunc"):
        fed = kf.FederatedModel.from_keras(model, engine="tff")
        with pytest.raises(ModelError, match=message):
            fed.fit([towards(1)], **QUIET)
        assert fed.round == 0


def as_a_background_job():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    kf.FederatedModel.from_keras(scalar(), engine="tff").fit([towards(1)], **QUIET)
    print("executor", *(child.pid for child in psutil.Process().children()))


def test_a_background_job_ends_and_takes_its_executor_along():
    executor = int(processes.run(as_a_background_job, timeout=200).split()[-1])
    assert not psutil.pid_exists(executor)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_conformance_suite(name):
    scenario = SCENARIOS[name]
    if scenario.refused_by_tff is None:
        conforms("tff", name)
        return
    with pytest.raises(kf.errors.ArgumentError, match=f'engine="tff" cannot .*{scenario.refused_by_tff}'):
        kf.FederatedModel.from_keras(scenario.make()[0], engine="tff", **scenario.options())
