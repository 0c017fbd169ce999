"""A run that was saved on this backend of Keras goes on under each of the others."""

import json
import shutil
import sys

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import CheckpointError
from keras_fed.saving.checkpoint import archive
from tests import processes, reference
from tests.frameworks import BACKEND
from tests.models import compiled, id_clients, keras3_only, pooled, sgd

pytestmark = keras3_only
CLIENTS = dict(zip("abc", id_clients(), strict=True))


def build(rows=30):
    """Has a weight of Keras's type "int", moving statistics, and a client optimizer with a schedule."""
    scale = keras.layers.Normalization()
    scale.adapt(np.arange(12, dtype="float32").reshape(3, 4) / 50)
    optimizer = sgd(keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5), momentum=0.5)
    return pooled(scale, keras.layers.BatchNormalization(), rows=rows, optimizer=optimizer, metrics=["mae"])


RUNS = {
    "adam": lambda: {"server_optimizer": keras.optimizers.AdamW(0.01, epsilon=0.01), "local_weights": "head"},
    "lazy": lambda: {"server_optimizer": kf.optimizers.LazyAdam(0.01), "algorithm": kf.algorithms.Scaffold(False)},
}


def script(name, folder, rounds):
    fed = kf.FederatedModel.from_keras(build(), **RUNS[name]())
    return further(fed, rounds, callbacks=[kf.callbacks.Checkpoint(folder)])


def further(fed, rounds=2, **arguments):
    history = fed.fit(CLIENTS, rounds=rounds, batch_size=4, verbose=0, **arguments)
    assert len(history.epoch) == 2
    weights = [weight[:30] if weight.ndim else weight for weight in reference.weights(fed.model)]
    return np.concatenate([history.history["loss"], *map(np.ravel, weights)]).tolist()


def go_on(folder):
    for name in RUNS:
        path = f"{folder}/{name}"
        loaded = kf.FederatedModel.load(path)
        assert loaded.model.jit_compile == build().jit_compile
        results = [further(loaded), further(kf.FederatedModel.load(path, model=build(40), grow=True))]
        print(json.dumps([*results, script(name, path, 4)]))
    assert ("tensorflow" in sys.modules) == (BACKEND == "tensorflow")


@pytest.mark.slow
@pytest.mark.parametrize("backend", sorted({"tensorflow", "jax", "torch"} - {BACKEND}))
def test_a_run_loads_grows_and_resumes_on_another_backend(tmp_path, backend):
    processes.python_for(backend)
    expected = []
    for name in RUNS:
        script(name, tmp_path / name, 2)
        expected.append(script(name, shutil.copytree(tmp_path / name, tmp_path / f"{name} here"), 4))
    lines = processes.run(go_on, tmp_path, backend=backend).splitlines()
    for line, here in zip(lines, expected, strict=True):
        reference.assert_close(json.loads(line), [here] * 3, 1e-4)


def test_optimizers_are_stored_under_their_public_names(tmp_path):
    inner = keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop())
    kf.FederatedModel.from_keras(pooled(optimizer=inner), server_optimizer="adam").save(tmp_path / "a.kfed")
    state = archive.read(tmp_path / "a.kfed")
    client = state["model"]["compile"]["optimizer"]["config"]["config"]["inner_optimizer"]
    for config, name in (client, "RMSprop"), (state["setup"]["server_optimizer"]["config"], "Adam"):
        assert (config["module"], config["class_name"], config["registered_name"]) == ("keras.optimizers", name, None)


def test_a_count_loads_from_an_integer_of_another_width_unless_it_would_overflow(tmp_path, monkeypatch):
    class Counting(keras.layers.Identity):
        def build(self, _):
            self.count = self.add_weight((), "zeros", "int32", trainable=False)

    def counting():
        return compiled(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Counting()]))

    kf.FederatedModel.from_keras(counting()).save(tmp_path / "a.kfed")
    state = archive.read(tmp_path / "a.kfed")
    monkeypatch.setattr(archive, "read", lambda _: state)
    state["model"]["weights"][2]["value"] = np.array(2**31 - 1)
    assert kf.FederatedModel.load(tmp_path / "a.kfed", model=counting()).model.get_weights()[2] == 2**31 - 1
    state["model"]["weights"][2]["value"] = np.array(2**31)
    with pytest.raises(CheckpointError, match=r"is int32 of shape \(\), but the stored .* is int64"):
        kf.FederatedModel.load(tmp_path / "a.kfed", model=counting())
