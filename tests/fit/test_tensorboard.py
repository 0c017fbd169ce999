import importlib.util
import sys
import time
import types

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import keras_fed as kf
from keras_fed.errors import MissingExtraError
from tests.models import QUIET, scalar, sgd, towards

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
needs_writer = pytest.mark.skipif(
    not HAS_TENSORFLOW and not importlib.util.find_spec("tensorboardX"), reason="Keras has nothing to write with"
)


def read(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: {e.step: make_ndarray(e.tensor_proto) for e in events.Tensors(tag)} for tag in events.Tags()["tensors"]
    }


@needs_writer
def test_rounds_transforms_traffic_and_clients_are_logged(tmp_path):
    model = scalar(sgd(keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)))
    more = kf.callbacks.MetricsTransform(
        lambda m: {**m, "rmse": m["loss"] ** 0.5, "pair": np.array([1, 2]), "a": "text"}
    )
    fed, clients = kf.FederatedModel.from_keras(model), [towards(1), towards(7)]
    for rounds in 2, 1:
        board = keras.callbacks.TensorBoard(str(tmp_path))
        fed.fit(clients, rounds=rounds, validation_data=clients, callbacks=[board, more], **QUIET)
    train, validation = read(tmp_path / "train"), read(tmp_path / "validation")
    assert train["epoch_rmse"] == {0: 5, 1: 3, 2: 3} and validation["epoch_rmse"] == {0: 3, 1: 3, 2: 3}
    assert train["epoch_download_bytes"] == train["epoch_upload_bytes"] == {0: 8, 1: 8, 2: 8}
    assert train["epoch_learning_rate"] == pytest.approx({0: 0.5, 1: 0.25, 2: 0.125}) and train["epoch_pair/1"][0] == 2
    assert validation["evaluation_loss_vs_iterations"] == {0: 9, 1: 9, 2: 9} and int(model.optimizer.iterations) == 0
    buckets = train["clients/loss"][0]  # the two clients had the losses 1 and 49
    assert (buckets[0, 0], buckets[-1, 1], *buckets[[0, -1], 2], buckets[:, 2].sum()) == (1, 49, 1, 1, 2)
    assert list(validation["clients/num_examples"]) == [0, 1, 2]


@needs_writer
def test_batch_metrics_and_speed_count_a_round_as_a_step(tmp_path, monkeypatch):
    clock = [0]
    tick = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: clock.insert(0, clock[0] + 4))
    board = keras.callbacks.TensorBoard(str(tmp_path), update_freq="batch", write_steps_per_second=True)
    stopped = types.SimpleNamespace(time=lambda: clock[0], time_ns=time.time_ns)  # which names tensorboardX's files
    monkeypatch.setattr(sys.modules[type(board).__module__], "time", stopped)
    kf.FederatedModel.from_keras(scalar(sgd(0.25))).fit([towards(4)], rounds=3, callbacks=[board, tick], **QUIET)
    train = read(tmp_path / "train")
    assert list(train["batch_loss"].values()) == [16, 4, 1]
    assert train["epoch_steps_per_second"] == {0: 0.25, 1: 0.25, 2: 0.25}


@pytest.mark.skipif(HAS_TENSORFLOW, reason="Keras writes with TensorFlow")
def test_a_missing_writer_is_named_before_the_first_round(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    fed = kf.FederatedModel.from_keras(scalar())
    with pytest.raises(MissingExtraError, match="TensorBoard callback needs tensorboardX"):
        fed.fit([towards(1)], callbacks=[keras.callbacks.TensorBoard(str(tmp_path))], **QUIET)
    assert fed.round == 0
