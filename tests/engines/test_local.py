import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed import backends
from keras_fed.engines import local
from keras_fed.plumbing import parallel
from keras_fed.server.weights import table_memory
from tests.frameworks import only_on
from tests.models import equals_keras, id_clients, keras3_only, pooled, sgd


@only_on("tensorflow")
def test_the_path_for_accelerators_equals_keras(monkeypatch):
    """TensorFlow's default executor, one lane, and its own gather and scatter, here on a CPU."""
    monkeypatch.setattr(backends.active().devices, "has_accelerator", lambda: True)
    monkeypatch.setattr(backends.active().variables, "_in_host_memory", lambda _: False)
    equals_keras(pooled(), id_clients(), lambda: sgd(weight_decay=0.2))


@only_on("tensorflow")
@keras3_only
def test_tff_says_how_to_get_its_environment():
    for use in lambda: kf.FederatedModel.from_keras(pooled(), engine="tff"), kf.tff.sparse_mean_factory:
        with pytest.raises(kf.errors.MissingExtraError, match=r"Keras 2.14.*--no-deps -r requirements/tff.txt"):
            use()


def test_many_lanes_small_calls_and_blocks_equal_keras(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 6)
    monkeypatch.setattr(local, "WINDOW", 9)
    monkeypatch.setattr(local, "_CALL_BYTES", 300)
    monkeypatch.setattr(table_memory, "_BLOCK_BYTES", 16)
    clients = id_clients(np.arange(1, 15))
    equals_keras(pooled(keras.layers.BatchNormalization()), clients, lambda: sgd(0.01, momentum=0.5), rounds=1)
