"""What a script that is run again finds of its logs, its vocabularies and its older checkpoints."""

import os

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.callbacks import Checkpoint
from keras_fed.errors import ArgumentError, CheckpointError
from tests.frameworks import tf
from tests.models import QUIET, compiled, first_weight, keras3_only, scalar, sgd, towards

CLIENTS = [towards(1)]


def halving(optimizer=None):
    """The loss is 1 in the first round, and a quarter of the last in each other."""
    return kf.FederatedModel.from_keras(scalar(optimizer or sgd(0.25)), jit_compile=False)


def logger(folder, **settings):
    return keras.callbacks.CSVLogger(str(folder / "log.csv"), **settings)


@pytest.mark.parametrize("stop", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_resumed_log_is_that_of_a_run_that_never_stopped(tmp_path, stop):
    def run(folder, rounds):
        late = kf.callbacks.MetricsTransform(lambda m: m | ({"late; or not": "a\nb"} if m["loss"] < 0.01 else {}))
        callbacks = [logger(folder, separator=";"), Checkpoint(folder / "run"), late]
        folder.mkdir(exist_ok=True)
        halving().fit(CLIENTS, rounds=rounds, validation_data=CLIENTS, validation_freq=2, callbacks=callbacks, **QUIET)
        assert not callbacks[0].append
        return (folder / "log.csv").read_bytes()

    run(tmp_path, stop)
    with open(tmp_path / "log.csv", "a") as stream:
        stream.write("0")  # as a kill leaves it
    assert run(tmp_path, 6) == run(tmp_path / "whole", 6)
    log = pd.read_csv(tmp_path / "log.csv", sep=";")
    assert log["val_loss"].dropna().tolist() == [4.0**-2, 4.0**-4, 4.0**-6]
    assert log["late; or not"].fillna("").tolist() == ["", "", "", "", "a\nb", "a\nb"]


def test_appending_goes_by_the_names_in_the_header_and_keeps_other_runs(tmp_path):
    (tmp_path / "log.csv").write_text("epoch,other,loss\n7,5,9\n")
    for rounds in 1, 2:
        halving().fit(CLIENTS, rounds=rounds, callbacks=[logger(tmp_path, append=True), Checkpoint(tmp_path)], **QUIET)
    log = pd.read_csv(tmp_path / "log.csv").fillna(-1)
    assert log[["epoch", "other", "loss", "num_clients"]].values.tolist() == [
        [7, 5, 9, -1],
        [0, -1, 1, 1],
        [1, -1, 0.25, 1],
    ]
    with pytest.raises(ArgumentError, match="the `separator` that the file has"):
        halving().fit(CLIENTS, callbacks=[logger(tmp_path, append=True, separator="\t")], **QUIET)


@pytest.mark.slow
def test_model_checkpoint_keeps_its_count_of_rounds(tmp_path):
    for rounds in 2, 4:
        path = str(tmp_path / "{epoch}.weights.h5")
        save = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
        halving().fit(CLIENTS, rounds=rounds, callbacks=[save, Checkpoint(tmp_path / "run")], **QUIET)
    assert sorted(os.listdir(tmp_path)) == ["3.weights.h5", "run"]


@pytest.mark.slow
def test_the_damaged_end_of_an_earlier_fit_is_passed_over_only_on_request(tmp_path):
    def script(**settings):
        fed = halving()
        for rounds in 2, 2:
            fed.fit(CLIENTS, rounds=rounds, callbacks=[Checkpoint(tmp_path, **settings)], **QUIET)
        return fed.round, first_weight(fed.model)[0]

    script()
    os.truncate(tmp_path / "round-000002.kfed", 999)
    with pytest.raises(CheckpointError, match=r"after round 2 has no whole checkpoint.*truncated.*of round 4"):
        script()
    assert script(accept_changes=True) == (4, 15 / 16)


@keras3_only
def test_swapping_in_averages_is_refused_by_name():
    with pytest.raises(kf.errors.ArgumentError, match="SwapEMAWeights swaps in the averages of the model's optimizer"):
        halving(sgd(0.25)).fit(CLIENTS, callbacks=[keras.callbacks.SwapEMAWeights()], **QUIET)


def train_row(folder, rounds, layer, x):
    """Moves the row that `layer` gives `x` to 7, and returns the table."""
    table = keras.layers.Embedding(5, 1, embeddings_initializer="zeros")
    inputs = keras.Input((), dtype="string" if isinstance(x, str) else "float32")
    model = compiled(keras.Model(inputs, table(layer(inputs))), sgd(0.5))
    clients = [(np.array([x]), np.array([7.0]))]
    checkpoint = Checkpoint(folder, accept_changes=True)  # the data differs
    kf.FederatedModel.from_keras(model).fit(clients, rounds=rounds, callbacks=[checkpoint], **QUIET)
    return table.get_weights()[0].ravel().tolist()


def words(*vocabulary):
    return tf.keras.layers.StringLookup(vocabulary=list(vocabulary))


def bins(*boundaries):
    return keras.layers.Discretization(list(boundaries))


def test_a_vocabulary_that_extends_the_stored_one_stays(tmp_path):
    train_row(tmp_path, 1, words("a", "b"), "b")
    assert train_row(tmp_path, 2, words("a", "b", "new"), "new") == [0, 0, 7, 7, 0]


@pytest.mark.parametrize(
    "make, before, now, x, message",
    [
        (words, "ab", "bac", "b", "the word 'b' at position 1, where the checkpoint has 'a'"),
        pytest.param(
            words, "ab", "a", "b", "2 entries in its vocabulary, where the checkpoint has 3", marks=pytest.mark.slow
        ),
        pytest.param(
            bins,
            (0.0, 1.0),
            (0.0, 3.0),
            2.0,
            "the bin boundary 3.0 at position 1, where the checkpoint has 1.0",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_any_other_difference_is_refused_since_it_would_move_ids(tmp_path, make, before, now, x, message):
    train_row(tmp_path, 1, make(*before), x)
    with pytest.raises(CheckpointError, match=message):
        train_row(tmp_path, 2, make(*now), x)


@pytest.mark.slow
def test_adapting_again_on_the_same_data_is_no_difference(tmp_path):
    for rounds in 1, 2:
        text = tf.keras.layers.TextVectorization(output_mode="tf_idf")
        text.adapt(["a b c", "b c", "c d"])
        buckets = keras.layers.Discretization(num_bins=3, output_mode="one_hot")
        buckets.adapt(np.linspace(0, 1, 11))
        inputs = {"text": keras.Input((1,), dtype="string", name="text"), "age": keras.Input((1,), name="age")}
        features = [text(inputs["text"]), buckets(inputs["age"])]
        joined = keras.layers.Concatenate()([keras.layers.Flatten()(feature) for feature in features])
        fed = kf.FederatedModel.from_keras(compiled(keras.Model(inputs, keras.layers.Dense(1)(joined))))
        clients = [({"text": np.array([["b d"]], object), "age": np.ones((1, 1))}, np.ones(1))]
        history = fed.fit(clients, rounds=rounds, callbacks=[Checkpoint(tmp_path)], **QUIET)
        assert history.epoch == [rounds - 1]
