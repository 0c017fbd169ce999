"""The callbacks of one call, and the order in which they hear of things."""

import inspect
import math
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.callbacks.callback import Callback, MetricsContext
from keras_fed.callbacks.checkpoint import Checkpoint
from keras_fed.callbacks.metrics_transform import MetricsTransform
from keras_fed.client import option_checks
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import Details
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.fit.steering import Steering
from keras_fed.fit.tensorboard import TensorBoardAdapter
from keras_fed.saving.checkpoint import csv_log
from keras_fed.server.reports import Report
from keras_fed.server.server import Server

_KEPT_UPDATE_BYTES = 2**28


class Listeners:
    """The callbacks of one call of `fit` or `evaluate`."""

    def __init__(self, callbacks: Any) -> None:
        given = getattr(callbacks, "callbacks", callbacks)  # a CallbackList
        self.all = [] if given is None else tf.nest.flatten(given)
        for callback in self.all:
            if not isinstance(callback, keras.callbacks.Callback):
                hint = " For a function of the metrics, pass kf.callbacks.MetricsTransform(fn)." * callable(callback)
                raise ArgumentTypeError(f"`callbacks` must hold Keras callback objects. Received: {callback!r}.{hint}")
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                raise ArgumentError(
                    "BackupAndRestore saves the model alone, and would lose the round and the server's optimizer. "
                    "Use kf.callbacks.Checkpoint(directory), which saves and resumes the whole run."
                )
            if isinstance(callback, getattr(keras.callbacks, "SwapEMAWeights", ())):
                raise ArgumentError(
                    "SwapEMAWeights swaps in the averages of the model's optimizer, but only clients' copies of that "
                    "ever take a step. Leave it out. To end a fit on averaged weights, pass "
                    "server_optimizer=keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.9)."
                )
        checkpoints = [callback for callback in self.all if isinstance(callback, Checkpoint)]
        if len(checkpoints) > 1:
            raise ArgumentError("`callbacks` has two Checkpoints, but a run can resume from only one. Drop one.")
        self.checkpoint = checkpoints[0] if checkpoints else None
        self.all.sort(key=lambda callback: callback is self.checkpoint)  # it saves what the others have done
        self._tensorboards = {
            id(c): TensorBoardAdapter(c) for c in self.all if isinstance(c, keras.callbacks.TensorBoard)
        }
        self.round = 0
        self._steering: Steering | None = None
        self.may_change_model = any(type(callback) not in (Checkpoint, MetricsTransform) for callback in self.all)
        self._transforms = [
            callback
            for callback in self.all
            if getattr(getattr(callback, "transform_metrics", None), "__func__", 0) is not Callback.transform_metrics
            and hasattr(callback, "transform_metrics")
        ]

    @property
    def transforming(self) -> bool:
        return bool(self._transforms)

    @property
    def details(self) -> Details:
        """What they may ask of single clients."""
        update_bytes = max(map(_update_bytes, self._transforms), default=0)
        return Details(metrics=bool(self._transforms or self._tensorboards), update_bytes=update_bytes)

    def guard(self, server: Server, clients: Clients, validation: Clients | None, amount: Any = None) -> None:
        """Keeps the callbacks of a private fit from voiding its guarantee. `amount` is its `LocalWork.function`."""
        if server.config.privacy is not None and server.config.privacy.noise_multiplier:
            self._steering = Steering(server, self.all, clients, validation, amount)

    def attach(self, fed: Any, **params: Any) -> None:
        for callback in self.all:
            if isinstance(callback, Callback):
                callback.fed = fed
            if isinstance(callback, keras.callbacks.LearningRateScheduler | keras.callbacks.ReduceLROnPlateau):
                option_checks.check_rate_can_be_set(fed.model, type(callback).__name__)
            callback.set_params(params)
            callback.set_model(fed.model)

    def tell(self, hook: str, *args: Any) -> None:
        for callback in self.all:
            if id(callback) in self._tensorboards:
                self._tensorboards[id(callback)].tell(hook, self.round, *args)
                continue
            if hook == "on_epoch_end" and isinstance(callback, keras.callbacks.CSVLogger):
                csv_log.match_columns(callback, args[-1])
            if self._steering is None:
                getattr(callback, hook)(*args)
            else:
                self._steering.tell(callback, hook, *args)

    def transform(self, report: Report, round_index: int, phase: str) -> dict[str, Any]:
        metrics, context = dict(report.metrics), MetricsContext(round_index, phase, report)
        for callback in self._transforms:
            if self._steering is None:
                result = callback.transform_metrics(metrics, context)
            else:
                result = self._steering.transform(callback, metrics, context)
            if result is not None and not (isinstance(result, Mapping) and all(isinstance(k, str) for k in result)):
                raise ArgumentTypeError(
                    f"The metrics transform {type(callback).__name__} returned {result!r:.80}, a "
                    f"{type(result).__name__}. Return a dict from names to values, such as "
                    '{**metrics, "name": value}, or change the metrics in place and return None.'
                )
            metrics = metrics if result is None else dict(result)
        for tensorboard in self._tensorboards.values():
            tensorboard.histograms(context.clients, round_index, phase)
        return {name: _plain(value) for name, value in metrics.items()}


def _update_bytes(callback: Any) -> float:
    """How much of a round's updates to keep for this callback. That must be known before it can ask for them."""
    needs = getattr(callback, "needs_updates", None)
    if needs is not None:
        return math.inf if needs else 0
    classes = [kind for kind in type(callback).__mro__ if kind not in Callback.__mro__]
    members = [member for holder in (callback, *classes) for member in vars(holder).values()]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType | staticmethod)]
    return _KEPT_UPDATE_BYTES if any(_names_updates(getattr(f, "__code__", None)) for f in functions) else 0


def _names_updates(code: Any) -> bool:
    return inspect.iscode(code) and ("updates" in code.co_names or any(map(_names_updates, code.co_consts)))


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value
