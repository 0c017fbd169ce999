"""Exports that Keras writes, and what is refused on a backend that cannot do it."""

import importlib
import importlib.util
import os
import sys

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, MissingExtraError, ModelError
from tests.frameworks import BACKEND, only_on
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled
from tests.saving import runs


def personal():
    fed = kf.FederatedModel.from_keras(lookup(3), local_weights="table")
    fed.fit({"ann": pair([1], [5]), "bo": pair([2], [7])}, **QUIET)
    return fed


def test_a_keras_file_has_the_local_weights_of_the_named_client(tmp_path):
    fed = personal()
    with pytest.raises(ArgumentError, match=r"no client has trained.*client=id"):
        fed.export(tmp_path / "m.keras", "keras")
    fed.export(tmp_path / "m.keras", "keras", client="bo")
    assert first_weight(keras.models.load_model(tmp_path / "m.keras")).tolist() == [0, 0, 7]
    assert not first_weight(fed.model).any() and os.listdir(tmp_path) == ["m.keras"]


@only_on("tensorflow")
def test_one_clients_keras_file_is_refused_if_a_vocabulary_may_name_others(tmp_path):
    ids = keras.layers.IntegerLookup(vocabulary=[7, 8], name="users")(user := keras.Input((), dtype="int64"))
    model = compiled(keras.Model(user, keras.layers.Embedding(3, 1, name="own")(ids)))
    fed = kf.FederatedModel.from_keras(model, local_weights="own")
    fed.set_local_weights(7, [np.ones((3, 1))])
    with pytest.raises(ModelError, match=r"might name other clients.*'users'"):
        fed.export(tmp_path / "m.keras", "keras", client=7)


def test_arguments_that_would_have_no_effect_are_refused(tmp_path):
    fed = kf.FederatedModel.from_keras(lookup())
    for name, arguments, message in [
        ("m.zip", {"format": "keras"}, r"must end in \.keras"),
        ("m.keras", {"format": "keras", "batch_size": 4}, "Leave `batch_size` out"),
        ("m.keras", {"format": "kears"}, "Did you mean 'keras'"),
        ("m.keras", {}, 'is a folder.*Pass format="keras"'),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fed.export(tmp_path / name, **arguments)
    assert os.listdir(tmp_path) == []


def run_pt2(path, x):
    torch = importlib.import_module("torch")
    return torch.export.load(path).module()(keras.tree.map_structure(torch.as_tensor, x)).detach().numpy()


@only_on("torch")
def test_a_pytorch_program_has_local_weights_and_takes_batches_of_any_size(tmp_path):
    personal().export(tmp_path / "m.pt2", "torch", client="ann")
    assert run_pt2(tmp_path / "m.pt2", np.int32([0, 1, 2])).ravel().tolist() == [0, 5, 0]
    assert run_pt2(tmp_path / "m.pt2", np.int32([1])).ravel().tolist() == [5]


@pytest.mark.slow
@only_on("torch")
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_subclassed_model_is_exported_for_the_form_of_its_data_and_without_dropout(tmp_path, batch_size):
    fed, clients, fit = runs.subclassed_with_local_weights()
    fed.fit(clients, rounds=2, verbose=0, **fit)
    fed.export(tmp_path / "m.pt2", "torch", client="a", batch_size=batch_size)
    x = {"user": np.zeros(3, "int64"), "item": np.int32([1, 2, 5])}
    np.testing.assert_allclose(run_pt2(tmp_path / "m.pt2", x), fed.predict(x, client="a"), atol=1e-6)


@pytest.mark.slow
@only_on("jax")
def test_keras_writes_a_saved_model_from_jax(tmp_path):
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("Keras needs TensorFlow beside JAX for this")
    personal().export(tmp_path, client="bo")
    served = importlib.import_module("tensorflow").saved_model.load(str(tmp_path))
    assert served.serve([0, 1, 2]).numpy().ravel().tolist() == [0, 0, 7]


@only_on("jax", "torch")
def test_what_needs_tensorflow_is_refused_by_name_without_importing_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # so that it counts as missing, and importing it fails
    fed = kf.FederatedModel.from_keras(pooled())
    with pytest.raises(MissingExtraError, match=r'Keras needs .*tensorflow for format="tf_saved_model"'):
        fed.export(tmp_path / "served")
    refused = {
        "`quantize`" if BACKEND == "torch" else 'format="litert"': lambda: fed.export(
            tmp_path / "m.tflite", "litert", quantize="int8"
        ),
        'engine="tff"': lambda: kf.FederatedModel.from_keras(pooled(), engine="tff"),
        "kf.tff.sparse_mean": lambda: kf.tff.sparse_mean,
        "`browser_origins`": lambda: kf.engines.TaskStore(tokens="none", browser_origins=["https://app.example"]),
    }
    for name, call in refused.items():
        with pytest.raises(ModelError, match=f"{name}.* needs the TensorFlow backend.*KERAS_BACKEND=tensorflow"):
            call()
    assert os.listdir(tmp_path) == []


def test_a_frozen_base_is_downloaded_once_and_never_uploaded(tmp_path):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(5), keras.layers.BatchNormalization()]).save(
        tmp_path / "b.keras"
    )
    base = keras.models.load_model(tmp_path / "b.keras")
    base.trainable = False
    fed = kf.FederatedModel.from_keras(compiled(keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(1)])))
    fed.fit(id_clients()[:1], **QUIET)
    fed.save(tmp_path / "a.kfed")
    history = kf.FederatedModel.load(tmp_path / "a.kfed").fit(id_clients()[:2], rounds=2, **QUIET).history
    assert history["download_bytes"] == [4 * (2 * 6 + 40), 4 * 2 * 6] and history["upload_bytes"] == [4 * 2 * 6] * 2
