"""Checks the callbacks of one call of `fit` or `evaluate`, and calls their hooks in order."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.callbacks.callback import Callback, MetricsContext
from keras_fed.callbacks.checkpoint import Checkpoint
from keras_fed.callbacks.federation import Federation
from keras_fed.callbacks.metrics_transform import MetricsTransform
from keras_fed.client import option_checks
from keras_fed.core import hooks
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import Details
from keras_fed.engines.secure.checks import single_clients
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.fit import context_reads
from keras_fed.fit.steering import Steering
from keras_fed.fit.tensorboard import TensorBoardAdapter
from keras_fed.inspection import user_code
from keras_fed.plumbing import nests
from keras_fed.saving.checkpoint import csv_log
from keras_fed.server.reports import Report
from keras_fed.server.server import Server

_KEPT_UPDATE_BYTES = 2**28  # for a callback that names `.updates`, but does not set `needs_updates`


class Listeners:
    """The callbacks of one call of `fit` or `evaluate`. The constructor refuses those that cannot work.

    Args:
        sums_only: Whether the run has secure aggregation, so that nothing is known of single clients.

    Attributes:
        all: The callbacks, in the order in which they are called.
        checkpoint: The `Checkpoint` among them, if there is one.
        round: The round that is being reported, for TensorBoard.
        may_change_model: Whether some callback could change the model, which must then be looked at in every round.
    """

    def __init__(self, callbacks: Any, sums_only: bool) -> None:
        given = getattr(callbacks, "callbacks", callbacks)  # a CallbackList
        self.all = [] if given is None else nests.leaves(given)
        for callback in self.all:
            _check_kind(callback)
        checkpoints = [callback for callback in self.all if isinstance(callback, Checkpoint)]
        if len(checkpoints) > 1:
            raise ArgumentError("`callbacks` has two Checkpoints, but a run can resume from only one. Drop one.")
        self.checkpoint = checkpoints[0] if checkpoints else None
        self.all.sort(key=lambda callback: callback is self.checkpoint)  # last, so that it saves what the others did
        self._tensorboards = {
            id(c): TensorBoardAdapter(c) for c in self.all if isinstance(c, keras.callbacks.TensorBoard)
        }
        self.round = 0
        self._steering: Steering | None = None
        self.may_change_model = any(type(callback) not in (Checkpoint, MetricsTransform) for callback in self.all)
        self._sums_only = sums_only
        self._transforms = list(filter(_has_transform, self.all))
        for callback in self._transforms if sums_only else ():
            _refuse_single_clients(callback)
        for callback in self.all:
            if user_code.own_methods_of(type(callback)):  # a library's callback may have hooks for other training loops
                hooks.check_spelling(callback)

    @property
    def transforming(self) -> bool:
        """Whether some callback transforms metrics."""
        return bool(self._transforms)

    @property
    def details(self) -> Details:
        """What the engine must keep of single clients, in case a callback asks for it."""
        update_bytes = max(map(_update_bytes, self._transforms), default=0)
        return Details(metrics=bool(self._transforms or self._tensorboards), update_bytes=update_bytes)

    def guard(self, server: Server, clients: Clients, validation: Clients | None, amount: Any = None) -> None:
        """Keeps the callbacks of a private fit from voiding its guarantee. `amount` is its `LocalWork.function`."""
        if server.config.privacy is not None and server.config.privacy.noise_multiplier:
            self._steering = Steering(server, self.all, clients, validation, amount)

    def attach(self, fed: Federation, **params: Any) -> None:
        """Gives each callback the federation, its model and Keras's `params`."""
        for callback in self.all:
            if isinstance(callback, Callback):
                callback.fed = fed
            if isinstance(callback, keras.callbacks.LearningRateScheduler | keras.callbacks.ReduceLROnPlateau):
                option_checks.check_rate_can_be_set(fed.model, type(callback).__name__)
            callback.set_params(params)
            callback.set_model(fed.model)

    def tell(self, hook: str, *args: Any) -> None:
        """Calls one hook, such as `"on_epoch_end"`, of every callback. The last argument is the logs."""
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
        """Returns the report's metrics after all transforms, and gives TensorBoard its histograms of clients."""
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
        for tensorboard in () if self._sums_only else self._tensorboards.values():
            tensorboard.histograms(context.clients, round_index, phase)
        return {name: _plain(value) for name, value in metrics.items()}


def _check_kind(callback: Any) -> None:
    """Raises if the object is no callback, or is one of Keras's that cannot work in a federation."""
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


def _has_transform(callback: Any) -> bool:
    """Returns whether the callback has a `transform_metrics` other than the empty one of our base class."""
    if not hasattr(callback, "transform_metrics"):
        return False
    return getattr(callback.transform_metrics, "__func__", None) is not Callback.transform_metrics


def _refuse_single_clients(callback: Any) -> None:
    """Raises if the callback is sure to ask for single clients, of which secure aggregation shows nothing."""
    declared = {"updates"} if getattr(callback, "needs_updates", None) else set()
    if names := context_reads.of(callback).surely | declared:
        raise single_clients(f"`context.{min(names)}`, which {type(callback).__name__} reads,")


def _update_bytes(callback: Any) -> float:
    """Returns how many bytes of a round's updates to keep, in case the callback asks for `context.updates`."""
    needs = getattr(callback, "needs_updates", None)
    if needs is not None:
        return math.inf if needs else 0
    return _KEPT_UPDATE_BYTES if "updates" in context_reads.of(callback).perhaps else 0


def _plain(value: Any) -> Any:
    """Converts a tensor to an array, and an array with a single number to that number."""
    if keras_internals.KERAS3 and keras.ops.is_tensor(value):
        value = keras.ops.convert_to_numpy(value)
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value
