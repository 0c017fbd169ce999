import csv
import itertools

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.callbacks import MetricsTransform
from keras_fed.errors import ArgumentError, ArgumentTypeError
from tests import reference, zoo
from tests.models import first_weight, id_clients, pooled, scalar, sgd, towards

stock = keras.callbacks


def rmse():
    return MetricsTransform(lambda m: {**m, "rmse": m["loss"] ** 0.5})


class Scripted(kf.callbacks.Callback):
    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def transform_metrics(self, metrics, context):
        metrics["score"] = self.scores[context.round]


def halving():
    """Each round halves the distance of its weight to 8: 4, 6, 7, 7.5."""
    return kf.FederatedModel.from_keras(scalar(sgd(0.25)), jit_compile=False), [towards(8)]


def test_transforms_run_in_order_before_any_other_callback():
    (fed, clients), seen = halving(), []
    spy = stock.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    only = MetricsTransform(lambda m: {"twice": 2 * m["rmse"]})
    history = fed.fit(clients, validation_data=clients, callbacks=[spy, rmse(), only], verbose=0)
    assert seen == [{"twice": 16, "val_twice": 8}] and history.history == {"twice": [16], "val_twice": [8]}
    assert fed.evaluate(clients, callbacks=[rmse(), only], verbose=0) == {"twice": 8}


def test_context_has_round_phase_and_the_callback_has_fed():
    (fed, clients), seen = halving(), []

    class Spy(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            seen.append((context.round, context.phase, metrics["loss"], first_weight(self.model)[0], self.fed is fed))

    fed.fit(clients, validation_data=clients, callbacks=[Spy()], verbose=0)
    fed.evaluate(clients, callbacks=[Spy()], verbose=0)
    assert seen == [(0, "train", 64, 4, True), (0, "val", 16, 4, True), (1, "evaluate", 16, 4, True)]


def test_per_client_metrics_have_round_id_and_example_count():
    frames = []

    class Keep(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            frames.append(context.clients)

    clients = {f"c{n}": towards(*[n] * n) for n in range(1, 6)}
    kf.FederatedModel.from_keras(scalar(sgd(0.0))).fit(
        clients, rounds=3, clients_per_round=2, callbacks=[Keep()], verbose=0
    )
    records = pd.concat(frames)
    assert list(records["round"]) == [0, 0, 1, 1, 2, 2]
    assert [f"c{n}" for n in records["num_examples"]] == list(records.index)
    assert list(records["loss"]) == list(records["num_examples"] ** 2)


@pytest.mark.parametrize(
    "server, phase",
    [
        pytest.param(*case, marks=[] if case == ("adam", "val") else pytest.mark.slow)
        for case in itertools.product([None, "adam", "adagrad"], ["train", "val"])
    ],
)
def test_a_transform_that_returns_no_dict_leaves_the_last_complete_round(server, phase):
    class Bad(kf.callbacks.Callback):
        def transform_metrics(self, metrics, context):
            return 0.5 if (context.round, context.phase) == (1, phase) else metrics

    def federation():
        keras.utils.set_random_seed(0)
        return kf.FederatedModel.from_keras(pooled(), server_optimizer=server, jit_compile=False)

    fed, undisturbed = federation(), federation()
    with pytest.raises(ArgumentTypeError, match=r"Bad returned 0\.5.*Return a dict"):
        fed.fit(id_clients(), rounds=3, validation_data=id_clients(), callbacks=[Bad()], verbose=0)
    assert fed.round == 1
    fed.fit(id_clients(), verbose=0)
    undisturbed.fit(id_clients(), rounds=2, verbose=0)
    reference.assert_same_bits(fed.model.get_weights(), undisturbed.model.get_weights())


def test_early_stopping_restores_the_best_weights_and_rewinds_nothing_else():
    fed, clients = halving()
    stop = stock.EarlyStopping("val_score", mode="min", patience=2, restore_best_weights=True)
    fed.fit(clients, rounds=9, validation_data=clients, callbacks=[stop, Scripted(5, 1, 2, 3)], verbose=0)
    assert fed.round == 4 and first_weight(fed.model) == [6]
    assert len(fed.fit(clients, rounds=2, verbose=0).epoch) == 2 and first_weight(fed.model) == [7.5]


def test_reduce_lr_on_plateau_changes_the_clients_rate():
    fed, clients = halving()
    reduce = stock.ReduceLROnPlateau("score", mode="min", factor=0.5, patience=1)
    fed.fit(clients, rounds=3, callbacks=[reduce, Scripted(1, 1, 0)], verbose=0)
    assert first_weight(fed.model) == [6.5]


def test_learning_rate_scheduler_sets_the_rate_of_each_round():
    fed, clients = halving()
    fed.fit(clients, rounds=2, callbacks=[stock.LearningRateScheduler(lambda index: [0.125, 0.25][index])], verbose=0)
    assert first_weight(fed.model) == [5]


def test_model_checkpoint_saves_the_best_model(tmp_path):
    # Keras 2.14's callback cannot write a .keras file, even in model.fit.
    (fed, clients), path = halving(), str(tmp_path / ("best.keras" if zoo.KERAS3 else "best.h5"))
    save = stock.ModelCheckpoint(path, monitor="score", mode="max", save_best_only=True)
    fed.fit(clients, rounds=3, callbacks=[save, Scripted(1, 3, 2)], verbose=0)
    assert first_weight(keras.models.load_model(path)) == [6]


def test_csv_logger_has_transformed_metrics(tmp_path):
    (fed, clients), path = halving(), tmp_path / "log.csv"
    fed.fit(clients, rounds=2, validation_data=clients, callbacks=[stock.CSVLogger(str(path)), rmse()], verbose=0)
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(row["epoch"], row["rmse"], row["val_rmse"]) for row in rows] == [("0", "8.0", "4.0"), ("1", "4.0", "2.0")]


def test_terminate_on_nan_sees_a_transformed_loss():
    fed, clients = halving()
    poison = MetricsTransform(lambda m: {**m, "loss": np.nan if m["loss"] < 20 else m["loss"]})
    fed.fit(clients, rounds=9, callbacks=[stock.TerminateOnNaN(), poison], verbose=0)
    assert fed.round == 2


def test_progress_shows_an_eta_and_transformed_metrics(capsys):
    fed, clients = halving()
    fed.fit(clients, rounds=4, callbacks=[rmse()])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("Round 2/4 [==========..........]") and "ETA 0s" in lines[1]
    assert lines[-1].startswith("Round 4/4") and lines[-1].endswith("loss: 1.0000 - rmse: 1.0000")
    fed.fit(clients, rounds=2, verbose=2)
    assert [line[:9] for line in capsys.readouterr().out.splitlines()] == ["Round 5/6", "Round 6/6"]
    fed.fit(clients, verbose=0)
    assert capsys.readouterr().out == ""


def test_callbacks_that_cannot_work_are_refused(tmp_path):
    fed, clients = halving()
    with pytest.raises(ArgumentTypeError, match="MetricsTransform"):
        fed.fit(clients, callbacks=[lambda metrics: metrics])
    with pytest.raises(ArgumentError, match="BackupAndRestore"):
        fed.fit(clients, callbacks=[stock.BackupAndRestore(str(tmp_path))])


@pytest.mark.parametrize("name, meant", [("transform_metric", "transform_metrics"), ("on_round_end", "on_epoch_end")])
def test_a_misspelt_hook_is_refused(name, meant):
    mine = type("Mine", (kf.callbacks.Callback,), {name: lambda self, first, second: None})
    with pytest.raises(kf.Error, match=f"never uses Mine.{name}. Did you mean '{meant}'"):
        kf.FederatedModel.from_keras(scalar()).fit([towards(1)], callbacks=[mine()], verbose=0)
