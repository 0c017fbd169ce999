"""Where weights lie on PyTorch."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ModelError
from keras_fed.saving.checkpoint import archive
from tests.models import compiled, equals_keras, sgd

DATA = [(np.array([1, 2]), np.array([5.0, 3]))]


def with_table_on(device):
    with keras.device(device):
        table = keras.layers.Embedding(10, 1)
        table.build()
    return compiled(keras.Sequential([keras.Input((), dtype="int32"), table]))


def test_a_weight_that_can_get_no_gradient_is_refused_and_the_fix_works():
    with pytest.raises(ModelError, match=r"embeddings' can get no gradient.*keras.device\(\"cpu\"\)"):
        kf.FederatedModel.from_keras(with_table_on("cpu:0")).fit(DATA, verbose=0)
    equals_keras(with_table_on("cpu"), DATA, sgd)


def test_a_checkpoint_is_written_from_the_tables_own_memory(tmp_path, monkeypatch):
    model, shared = with_table_on("cpu"), []
    table = model.weights[0].value.detach().numpy()
    monkeypatch.setattr(
        archive,
        "write",
        lambda _, state, **__: shared.append(np.shares_memory(state["model"]["weights"][0]["value"], table)),
    )
    kf.FederatedModel.from_keras(model).save(tmp_path / "run.kfed")
    assert shared == [True]
