"""The callbacks of one call, and the order in which they hear of things."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.callbacks.callback import Callback, Context
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.server.reports import Report


class Listeners:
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
                    "Use keras.callbacks.ModelCheckpoint to keep the model."
                )
        self._transforms = [
            callback
            for callback in self.all
            if getattr(getattr(callback, "transform_metrics", None), "__func__", 0) is not Callback.transform_metrics
            and hasattr(callback, "transform_metrics")
        ]

    @property
    def transforming(self) -> bool:
        return bool(self._transforms)

    def attach(self, fed: Any, **params: Any) -> None:
        for callback in self.all:
            if isinstance(callback, Callback):
                callback.fed = fed
            callback.set_params(params)
            callback.set_model(fed.model)

    def tell(self, hook: str, *args: Any) -> None:
        for callback in self.all:
            getattr(callback, hook)(*args)

    def transform(self, report: Report, round_index: int, phase: str) -> dict[str, Any]:
        metrics, context = dict(report.metrics), Context(round_index, phase, report.per_client)
        for callback in self._transforms:
            result = callback.transform_metrics(metrics, context)
            if result is not None and not (isinstance(result, Mapping) and all(isinstance(k, str) for k in result)):
                raise ArgumentTypeError(
                    f"The metrics transform {type(callback).__name__} returned {result!r:.80}, a "
                    f"{type(result).__name__}. Return a dict from names to values, such as "
                    '{**metrics, "name": value}, or change the metrics in place and return None.'
                )
            metrics = metrics if result is None else dict(result)
        return {name: _plain(value) for name, value in metrics.items()}


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value
