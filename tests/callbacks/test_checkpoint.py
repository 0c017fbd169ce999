import os

import keras
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, CheckpointError, CheckpointWarning, WriteError
from tests import reference
from tests.models import QUIET, first_weight, scalar, sgd, towards
from tests.saving import runs

Checkpoint = kf.callbacks.Checkpoint


class Crash(keras.callbacks.Callback):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.at:
            raise KeyboardInterrupt


def script(folder, *callbacks, rounds=6, checkpoint=None, **options):
    """Each round halves the distance to 64."""
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.25)), jit_compile=False, **options)
    history = fed.fit(
        [towards(64)], rounds=rounds, callbacks=[Checkpoint(folder, **checkpoint or {}), *callbacks], **QUIET
    )
    return fed, history.epoch


@pytest.mark.parametrize("make", [pytest.param(runs.ALL[0], marks=pytest.mark.slow), runs.ALL[1]])
def test_a_script_that_is_run_again_ends_with_the_same_bits(tmp_path, make):
    def run(*callbacks):
        keras.utils.set_random_seed(0)
        fed, clients, fit = make()
        history = fed.fit(clients, rounds=4, callbacks=callbacks, verbose=0, **fit)
        return history.epoch, reference.weights(fed.model)

    with pytest.raises(KeyboardInterrupt):
        run(Checkpoint(tmp_path, every_rounds=2), Crash(3))
    rounds, weights = run(Checkpoint(tmp_path, every_rounds=2))
    assert rounds == [2, 3]
    reference.assert_same_bits(weights, run()[1])


def test_it_keeps_the_last_few_and_stops_at_the_total(tmp_path):
    script(tmp_path, rounds=5, checkpoint={"every_rounds": 2, "keep": 2})
    assert sorted(os.listdir(tmp_path)) == ["round-000004.kfed", "round-000005.kfed"]
    fed, rounds = script(tmp_path, rounds=5)
    assert rounds == [] and fed.round == 5 and first_weight(fed.model) == [62]
    fed, rounds = script(tmp_path, rounds=6)
    assert rounds == [5] and first_weight(fed.model) == [63]
    loaded = kf.FederatedModel.load(tmp_path)
    assert loaded.fit([towards(64)], rounds=2, callbacks=[Checkpoint(tmp_path)], **QUIET).epoch == [6, 7]


def test_it_saves_by_time(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr("keras_fed.callbacks.checkpoint.monotonic", lambda: clock[0])
    tick = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: clock.insert(0, clock[0] + 25))
    script(tmp_path, tick, rounds=7, checkpoint={"every_seconds": 60})
    assert sorted(name[-6] for name in os.listdir(tmp_path)) == ["3", "6", "7"]


@pytest.mark.slow
def test_each_fit_of_a_script_stops_at_its_own_total(tmp_path):
    def run(*callbacks):
        fed = kf.FederatedModel.from_keras(scalar())
        return [
            fed.fit([towards(1)], rounds=n, callbacks=[Checkpoint(tmp_path), *callbacks], **QUIET).epoch
            for n in (2, 3, 1)
        ]

    with pytest.raises(KeyboardInterrupt):
        run(Crash(3))
    assert run() == [[], [3, 4], [5]] and run() == [[], [], []]


def test_a_call_that_is_made_again_after_ctrl_c_goes_on_as_if_nothing_had_happened(tmp_path):
    def fit(fed, folder, *more, rounds=9):
        halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=4)
        callbacks = [Checkpoint(tmp_path / folder, every_rounds=2), halve, stop, *more]
        return fed.fit([towards(1)], rounds=rounds, callbacks=callbacks, **QUIET).epoch

    whole, again, other = (kf.FederatedModel.from_keras(scalar()) for _ in range(3))
    for fed, folder in (again, "again"), (other, "other"):
        with pytest.raises(KeyboardInterrupt):
            fit(fed, folder, Crash(3))
    assert fit(whole, "whole") == [0, 1, 2, 3, 4] and fit(again, "again") == [3, 4]
    assert first_weight(again.model) == first_weight(whole.model) and fit(other, "new", rounds=2) == [3, 4]


def test_stock_callbacks_remember_what_they_had_seen(tmp_path):
    def run(folder, *more):
        settings = {"monitor": "loss", "mode": "max"}  # so that the first round is the best
        stop = keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True, **settings)
        fed, rounds = script(folder, stop, keras.callbacks.ReduceLROnPlateau(patience=2, **settings), *more, rounds=20)
        return rounds, first_weight(fed.model)[0], float(fed.model.optimizer.learning_rate)

    assert run(tmp_path / "whole") == ([0, 1, 2, 3, 4], 32, pytest.approx(0.0025))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Crash(2))
    assert run(tmp_path) == ([2, 3, 4], 32, pytest.approx(0.0025))
    assert run(tmp_path) == ([], 32, pytest.approx(0.0025))


def test_code_between_fits_sees_the_weights_that_it_saw_before(tmp_path, monkeypatch):
    def run(counts=(3, 2, 2, 2), **settings):
        fed, seen = kf.FederatedModel.from_keras(scalar(sgd(0.25)), jit_compile=False), []
        for rounds in counts:
            fed.fit([towards(512)], rounds=rounds, callbacks=[Checkpoint(tmp_path, keep=2, **settings)], **QUIET)
            seen.append(first_weight(fed.model)[0])
        return seen

    assert run((3, 2, 2)) == [448, 496, 508] and run() == run() == [448, 496, 508, 511]
    monkeypatch.setattr("keras_fed.saving.checkpoint.series.ENDS_BYTES", 0)
    run((3, 2, 2, 3))
    with pytest.raises(CheckpointError, match=r"after round 3 has no checkpoint any more.*weights of round 10"):
        run()
    assert run((3, 2, 2, 3), accept_changes=True) == [511.5, 496, 508, 511.5]
    with pytest.raises(CheckpointError, match="no fit of 4 rounds from round 0"):
        run((4, 2))


@pytest.mark.slow
def test_a_log_goes_on_without_gaps_or_repeats(tmp_path):
    def run(*more):
        script(tmp_path, keras.callbacks.CSVLogger(tmp_path / "log.csv"), *more, checkpoint={"every_rounds": 2})
        return [row.split(",")[0] for row in (tmp_path / "log.csv").read_text().split()]

    with pytest.raises(KeyboardInterrupt):
        run(Crash(3))
    assert run() == run() == ["epoch", *"012345"]


def test_a_damaged_checkpoint_is_passed_over_but_never_all(tmp_path):
    script(tmp_path, rounds=3)
    os.truncate(tmp_path / "round-000003.kfed", 100)
    with pytest.warns(CheckpointWarning, match=r"round-000003.kfed' is truncated.*Going on from round-000002"):
        assert script(tmp_path, rounds=3)[1] == [2]
    for path in tmp_path.iterdir():
        path.write_bytes(b"\0" * 500)
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is whole"):
        script(tmp_path)


def test_an_unusable_folder_is_refused_before_the_first_round(tmp_path):
    (tmp_path / "file").touch()
    fed = kf.FederatedModel.from_keras(scalar())
    with pytest.raises(WriteError, match="Not a directory"):
        fed.fit([towards(1)], callbacks=[Checkpoint(tmp_path / "file/run", every_seconds=3600)], **QUIET)
    assert fed.round == 0


def test_backup_and_restore_points_to_checkpoint(tmp_path):
    with pytest.raises(ArgumentError, match=r"Use kf.callbacks.Checkpoint"):
        script(tmp_path, keras.callbacks.BackupAndRestore(str(tmp_path)))
