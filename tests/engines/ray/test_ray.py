"""Real Ray, in processes whose network has nothing but loopback."""

import gc
import os
import pathlib
import signal
import threading

import keras
import numpy as np
import psutil
import pytest

import keras_fed as kf
from keras_fed.engines.ray import cluster, runner, shipping
from keras_fed.errors import ClientWarning, DataError, EngineError
from tests import processes, reference, zoo
from tests.engines.agreement import Anneal, agrees, annealed, of_zoo
from tests.frameworks import BACKEND, tf
from tests.models import (
    QUIET,
    broken_dataset,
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
from tests.saving import runs


def confined(scenario, folder):
    return processes.run(scenario, folder, prefix=processes.require(processes.LOOPBACK_ONLY), timeout=500)


def on_one_machine(folder):
    os.environ["KERAS_BACKEND"] = "numpy"  # as on a cluster whose own setting is not the driver's
    engine = kf.engines.Ray(workers=2, num_cpus=0.5)
    for name in ["sparse_dense"] * (BACKEND != "torch") + ["subclassed", "custom_train_step"]:
        agrees(engine, of_zoo(name))
    everything_at_once(engine)
    agrees(engine, annealed, options=lambda: {"aggregation": runs.Momentum(0.5)}, fit={"callbacks": [Anneal()]})
    failures(engine)
    nothing_listens_beyond_loopback()
    with pytest.raises(EngineError, match=r"room for 0 actors with \{'CPU': 1.0, 'TPU9': 1.0\}"):
        kf.FederatedModel.from_keras(scalar(), engine=kf.engines.Ray(resources={"TPU9": 1})).fit([towards(1)])
    engine.close()
    fed = kf.FederatedModel.from_keras(scalar(), engine="ray")
    fed.fit([towards(1), towards(3)], **QUIET)
    print("result", first_weight(fed.model))


def everything_at_once(engine):
    def make():
        clients = id_clients((3, 8, 9, 4))
        if BACKEND == "tensorflow":
            clients[1] = tf.data.Dataset.from_tensor_slices(clients[1]).batch(4)
        return pooled(
            keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), optimizer=sgd(runs.schedule())
        ), clients

    class Worst(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            return {**metrics, "worst": context.clients["loss"].max()}

    options = {
        "aggregation": kf.aggregation.Clipped("heat_corrected", 0.3),
        "algorithm": kf.algorithms.FedProx(0.1),
        "local_weights": "head",
    }
    fit = {"clients_per_round": 3, "rounds": 3, "callbacks": [Worst()], "validation_data": make()[1]}
    fed = agrees(engine, make, options=lambda: options, fit=fit)
    fed.model.layers[0].trainable = False  # which the actors must learn of
    before = reference.weights(fed.model)[0]
    again = dict(enumerate(make()[1]))  # a dataset that is made anew cannot be recognised in a list
    fed.fit(again, **QUIET)
    assert (reference.weights(fed.model)[0] == before).all() and fed.reconstruct(again, verbose=0)["num_examples"] == 24


def failures(engine):
    def load(client):
        if client == 0:
            raise OSError("the disk is gone")
        return towards(4 if client == 1 else 1e30)

    fed = kf.FederatedModel.from_keras(scalar(), engine=engine)
    clients = (
        [broken_dataset(), load(1), load(2)] if BACKEND == "tensorflow" else kf.Clients.from_function(range(3), load)
    )
    with pytest.warns(ClientWarning, match=r"(?s)client 0 .*the disk is gone.*client 2 .*not finite"):
        fed.fit(clients, **QUIET)
    assert first_weight(fed.model) == [4]
    fed = kf.FederatedModel.from_keras(lookup(), engine=engine)
    with pytest.raises(DataError, match=r"Client 1: .* has id 77"):
        fed.fit([pair([1], [1]), pair([77], [1])], **QUIET)
    dataset = tf.data.Dataset.range(1) if BACKEND == "tensorflow" else threading.Lock()
    with pytest.raises(DataError, match="cannot be sent to Ray's actors"):
        fed.fit(kf.Clients.from_function([0], lambda _: dataset), **QUIET)
    live = [pair([1], [2])]
    lazy = kf.Clients.from_function([0], lambda client: live[client])
    for label in 2, 5:  # each call gets the function as it is then
        live[0] = pair([1], [label])
        fed.fit(lazy, **QUIET)
        assert first_weight(fed.model)[1] == label


def nothing_listens_beyond_loopback():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [own for process in family if process.is_running() for own in process.net_connections()]
    assert sockets and {end.ip for own in sockets for end in (own.laddr, own.raddr) if end} <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }
    assert not [process for process in family if "dashboard.py" in " ".join(process.cmdline())]


@pytest.mark.slow
def test_on_one_machine(tmp_path):
    assert "result [2.]" in confined(on_one_machine, tmp_path)


def on_two_nodes(folder):
    import ray.cluster_utils

    with cluster.confined():
        nodes = ray.cluster_utils.Cluster()
        try:
            for _ in range(2):
                nodes.add_node(
                    num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=2**27
                )
            lazy_clients_and_a_killed_actor(pathlib.Path(folder), kf.engines.Ray(nodes.address))
        finally:
            ray.shutdown()
            nodes.shutdown()


def lazy_clients_and_a_killed_actor(folder, engine):
    sizes, driver = [40, 10, 10, 10, 10], os.getpid()

    def load(client):
        if os.getpid() != driver:
            import ray

            if client == 0 and (folder / "kill").exists():
                (folder / "kill").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            with open(folder / "loads", "a") as log:
                print(
                    client,
                    os.getpid(),
                    ray.get_runtime_context().get_node_id(),
                    sum(type(own).__name__ in ("Program", "ReplicatedFunction") for own in gc.get_objects()),
                    file=log,
                )
        loaded.append(client)
        return id_clients(sizes)[client]

    class Watch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if self.model is not models[0]:
                (folder / "loads").write_text("")
                if epoch == 3:
                    (folder / "kill").touch()

        def on_epoch_end(self, epoch, logs=None):
            if self.model is not models[0]:
                logs_of_rounds.append(
                    {int(line[0]): line.split()[1:] for line in (folder / "loads").read_text().splitlines()}
                )

    def make():
        loaded.clear()
        models.append(pooled(rows=500_000))
        return models[-1], kf.Clients.from_function(range(5), load)

    loaded, models, logs_of_rounds, asked, rows = [], [], [], [], runner.Answers.rows
    runner.Answers.rows = lambda self, position, ids: asked.append(len(ids)) or rows(self, position, ids)
    fed = agrees(engine, make, options=lambda: {"local_weights": "head"}, fit={"rounds": 5, "callbacks": [Watch()]})
    assert loaded == [] and max(asked) <= 20 and len(fed._server.runner._shipment.model) < 200_000
    _, second, third, fourth, _ = logs_of_rounds
    assert second == third and len({tuple(second[client]) for client in range(1, 5)}) == 1  # by size, and no new trace
    assert second[0][1] != second[1][1] and fourth[0][0] != third[0][0] and fourth[1] == third[1]
    print("done")


@pytest.mark.slow
def test_on_two_nodes(tmp_path):
    assert "done" in confined(on_two_nodes, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *(["text_vectorization", "category_encoding"] if BACKEND == "tensorflow" else ["subclassed"]),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("nested", "mask_zero_lstm", "mixed_float16")),
    ],
)
def test_a_copy_of_a_model_predicts_the_same_once_it_has_the_weights(name):
    case = zoo.CASES[name]()
    x = case.clients[0][0]
    kf.FederatedModel.from_keras(case.model).predict(x)  # which leaves a traced function on the model
    copy = shipping.loads(shipping.dumps(case.model))
    assert not any(weight.any() for weight in reference.weights(copy))
    reference.set_weights(copy, reference.weights(case.model))
    np.testing.assert_array_equal(*(kf.FederatedModel.from_keras(model).predict(x) for model in (copy, case.model)))


def test_a_deep_model_is_copied_without_deep_recursion():
    x = start = keras.Input((1,))
    for _ in range(300):
        x = keras.layers.ReLU()(x)
    assert shipping.loads(shipping.dumps(compiled(keras.Model(start, x))))(np.ones((1, 1))) == 1
