"""Callbacks may log the training metrics of a private run, but not act on them."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError
from keras_fed.privacy import GaussianDP
from tests.models import first_weight, scalar, towards

DATA = [towards(1), towards(2)]


@pytest.fixture(scope="module")
def fed():
    return kf.FederatedModel.from_keras(scalar(), privacy=GaussianDP(1.0, 1.0, 1e-5), jit_compile=False)


def test_stock_callbacks_that_choose_by_training_metrics_are_refused_before_a_round(fed, tmp_path):
    before = fed.round
    for callback, validation in [
        (keras.callbacks.EarlyStopping("loss"), [towards(3)]),
        (keras.callbacks.ReduceLROnPlateau("val_loss"), DATA[:1]),
        (keras.callbacks.ModelCheckpoint(str(tmp_path / "best.keras"), "loss", save_best_only=True), None),
    ]:
        with pytest.raises(ArgumentError, match=f"{type(callback).__name__} goes by '{callback.monitor}'"):
            fed.fit(DATA, validation_data=validation, callbacks=[callback], verbose=0)
    assert fed.round == before


class Acts(keras.callbacks.Callback):
    def __init__(self, read, act):
        super().__init__()
        self.read, self.act = read, act

    def on_epoch_end(self, epoch, logs):
        self.read(logs)

    def on_epoch_begin(self, epoch, logs):
        if epoch >= self.params["epochs"] - 1:
            self.act(self.model)


def stop(model):
    model.stop_training = True


class ByUpdates(kf.callbacks.Callback):
    def transform_metrics(self, metrics, context):
        self.model.stop_training = bool(context.updates["norm"].max() >= 0)


@pytest.mark.parametrize(
    "callback, message",
    [
        (Acts(lambda logs: logs["loss"], stop), "'loss' and then set `stop_training`"),
        (Acts(dict, lambda model: model.optimizer.learning_rate.assign(9.0)), "and then set .*learning_rate"),
        (Acts(lambda logs: logs.get("loss"), lambda model: model.set_weights([np.full((1, 1), 77.0)])), "kernel"),
        (ByUpdates(), "'context.updates' and then"),
    ],
)
def test_a_change_that_follows_a_look_at_them_is_taken_back(fed, callback, message):
    with pytest.raises(ArgumentError, match=message):
        fed.fit(DATA, rounds=2, callbacks=[callback], verbose=0)
    assert fed.model.optimizer.learning_rate.numpy() == 0.5 and first_weight(fed.model) != 77
    assert not fed.model.stop_training


def test_logging_and_steering_by_what_is_covered_go_on(fed):
    seen = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["loss"])),
        kf.callbacks.MetricsTransform(lambda metrics: metrics.update(twice=2 * metrics["loss"])),
        keras.callbacks.EarlyStopping("val_twice", mode="min", min_delta=1e9, patience=1, restore_best_weights=True),
        Acts(lambda logs: (logs["epsilon"], logs["val_loss"]), stop),
    ]
    history = fed.fit(DATA, rounds=9, validation_data=[towards(3)], callbacks=callbacks, verbose=0).history
    assert seen == history["loss"] and history["twice"] == [2 * loss for loss in seen] and len(seen) == 2
    assert len(fed.fit(DATA, rounds=2, callbacks=[callbacks[0], Acts(len, stop)], verbose=0).epoch) == 2
    nobody = fed.fit(DATA, rounds=2, clients_per_round=1e-9, callbacks=[keras.callbacks.TerminateOnNaN()], verbose=0)
    assert nobody.history["num_clients"] == [0, 0]


def test_training_metrics_do_not_steer_by_a_detour(fed):
    losses = [1.0]
    logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs["loss"]))
    scheduler = keras.callbacks.LearningRateScheduler(lambda _: 0.5 / len(losses))
    renaming = kf.callbacks.MetricsTransform(lambda metrics: {**metrics, "epsilon": metrics["loss"]})
    for callbacks, validation, message in [
        ([logger, scheduler], None, "LearningRateScheduler has read 'loss'"),
        ([renaming, Acts(lambda logs: logs["epsilon"], stop)], None, "has read 'epsilon'"),
        ([Acts(lambda _: fed.evaluate(DATA, verbose=0), stop)], None, "an evaluation of the training clients"),
        ([keras.callbacks.EarlyStopping()], [towards(1), towards(2)], "goes by 'val_loss'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fed.fit(DATA, rounds=2, validation_data=validation, callbacks=callbacks, verbose=0)
