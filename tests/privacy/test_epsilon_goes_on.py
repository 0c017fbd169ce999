"""Epsilon belongs to the weights, whichever object or file they go on from."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError
from keras_fed.privacy import GaussianDP, ledger
from tests.models import compiled, first_weight, lookup, pair, scalar, towards
from tests.privacy.test_gaussian_dp import KEY, accounted

DATA = [towards(1)] * 3


def private(model, key=None, noise=2.0):
    return kf.FederatedModel.from_keras(model, privacy=GaussianDP(1.0, noise, 1e-5, key=key), jit_compile=False)


def spent(fed, clients=DATA, **fit):
    return fed.fit(clients, verbose=0, **fit).history["epsilon"][-1]


def after(rounds):
    return pytest.approx(accounted(2.0, (1.0, rounds)))


def new_process():
    ledger._OF_THIS_PROCESS.clear()


def test_it_follows_the_variables_and_copies_of_their_values_until_a_round_has_no_noise():
    model, copy = scalar(), scalar()
    plain = kf.FederatedModel.from_keras(model, jit_compile=False)
    plain.fit(DATA, verbose=0)  # what was learnt beforehand is not covered
    first = private(model)
    assert spent(first, rounds=2) == after(2)
    copy.set_weights(model.get_weights())
    assert spent(private(copy)) == after(3)
    longer = compiled(keras.Sequential([keras.Input((1,)), model.layers[0], keras.layers.Dense(1)]))
    assert spent(private(longer)) == after(3)
    assert spent(first) == after(4)
    plain.fit(DATA, verbose=0)
    assert spent(first) == np.inf


def test_a_save_is_loaded_with_the_rounds_that_came_after_it(tmp_path):
    path, alone = tmp_path / "run.kfed", tmp_path / "elsewhere" / "run.kfed"
    spent(fed := private(lookup()), clients := [pair([1], [1])])
    fed.save(path)
    spent(fed, clients, rounds=2)
    alone.parent.mkdir()
    shutil.copy(path, alone)
    assert spent(kf.FederatedModel.load(alone), clients) == after(4) and list(alone.parent.iterdir()) == [alone]
    new_process()
    assert spent(kf.FederatedModel.load(path, model=lookup(12), grow=True), clients) == after(5)
    new_process()
    assert spent(kf.FederatedModel.load(path), clients) == after(6)


@pytest.mark.slow
def test_a_released_ledger_counts_beside_rounds_with_other_noise(tmp_path):
    (tmp_path / "privacy.json").write_text(json.dumps({"version": 1, "released": [["old", 1.0, 1.0, 1]]}))
    assert spent(private(scalar()), callbacks=[kf.callbacks.Checkpoint(tmp_path)]) == after(4 + 1)
    changed = kf.callbacks.Checkpoint(tmp_path, accept_changes=True)
    assert spent(private(scalar(), noise=1.0), rounds=2, callbacks=[changed]) == after(4 + 1 + 4)


def test_a_key_gives_the_same_noise_again_only_for_the_same_sum(tmp_path):
    def noise(fed, label):
        before = first_weight(fed.model)
        fed.fit([pair([0], [label])], verbose=0)
        return (first_weight(fed.model) - before)[1:]

    (fed := private(lookup(), KEY)).save(tmp_path / "run.kfed")
    first = noise(fed, 0.5)
    assert (noise(kf.FederatedModel.load(tmp_path / "run.kfed"), 0.5) == first).all()
    new_process()
    assert (noise(kf.FederatedModel.load(tmp_path / "run.kfed"), 0.25) != first).all()
    fed.model.set_weights([np.zeros((10, 1))])
    assert (noise(private(fed.model, KEY), 0.5) != first).all()  # at round 0 again


@pytest.mark.parametrize("key", [42, 2**128, "my secret", b"0123456789", bytes(32), "ab" * 20])
def test_a_key_that_can_be_guessed_is_refused(key):
    with pytest.raises(ArgumentError, match="can be guessed"):
        GaussianDP(1.0, 1.0, 1e-5, key=key)


def test_a_checkpoint_has_neither_the_cohort_nor_its_traffic(tmp_path):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, trainable=False), keras.layers.Dense(1)])
    fed = private(compiled(model))
    fed.fit({f"patient-{i}": towards(1) for i in range(3)}, callbacks=[kf.callbacks.Checkpoint(tmp_path)], verbose=0)
    assert not any(b"patient" in path.read_bytes() for path in tmp_path.iterdir())
    with zipfile.ZipFile(tmp_path / "round-000001.kfed") as archive:
        assert json.loads(archive.read("keras_fed.json"))["traffic"]["upload_bytes"] == 0


@pytest.mark.slow
def test_weights_that_are_copied_into_a_trained_model_bring_their_rounds():
    one, other = private(scalar()), private(scalar())
    spent(one, rounds=3), spent(other)
    other.model.set_weights(one.model.get_weights())
    assert spent(other) == after(5)
