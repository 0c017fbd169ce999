"""Adapts Keras's TensorBoard callback to rounds, and adds histograms of the clients' metrics."""

import contextlib
import importlib.util
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.errors import require

_COUNTING_HOOKS = ("on_epoch_begin", "on_train_batch_end", "on_epoch_end", "on_test_end")


class TensorBoardAdapter:
    """Calls the hooks of one TensorBoard callback, so that a round is a step in its plots."""

    def __init__(self, callback: keras.callbacks.TensorBoard) -> None:
        # Keras writes with TensorFlow wherever that is installed, on every backend.
        self._uses_tensorflow = importlib.util.find_spec("tensorflow") is not None
        require("tensorboard" if self._uses_tensorflow else "tensorboardX", "tensorboard", "The TensorBoard callback")
        self._callback = callback

    def tell(self, hook: str, round_index: int, *args: Any) -> None:
        """Calls one hook with the metrics as single numbers, and flushes the log after each round."""
        # The count must be the round's number at its end, where the callback logs a schedule's rate. It starts one
        # lower, so that `steps_per_second` sees one step.
        step = round_index - 1 if hook == "on_epoch_begin" else round_index
        with self._counting(step) if hook in _COUNTING_HOOKS else contextlib.nullcontext():
            getattr(self._callback, hook)(*args[:-1], _scalars(args[-1]))
        if hook == "on_epoch_end":  # a round can take long, and a run can be killed
            for phase in ("train", "val")[: 1 + any(name.startswith("val_") for name in args[-1])]:
                keras_internals.tensorboard_writer(self._callback, phase).flush()

    @contextlib.contextmanager
    def _counting(self, step: int) -> Iterator[None]:
        """Sets the model's step counters to `step` for a while.

        The callback takes its step from the model's optimizer, whose count stays at 0 since only its copies train.
        """
        model = self._callback.model
        counted = [model.optimizer, *optimizers.inside(model.optimizer)]
        counters = keras_internals.distinct(
            [*map(keras_internals.iterations, counted), *keras_internals.batch_counters(model)]
        )
        before = [counter.numpy() for counter in counters]
        for counter in counters:
            counter.assign(step)
        try:
            yield
        finally:
            for counter, value in zip(counters, before, strict=True):
                counter.assign(value)

    def histograms(self, clients: Any, round_index: int, phase: str) -> None:
        """Writes a histogram for each numeric column of `clients`, which is `context.clients`."""
        writer = keras_internals.tensorboard_writer(self._callback, "train" if phase == "train" else "val")
        for name, column in clients.drop(columns="round").select_dtypes("number").items():
            values = column.to_numpy(np.float64)
            values = values[np.isfinite(values)]
            if self._uses_tensorflow:
                import tensorflow as tf

                with writer.as_default(), tf.summary.record_if(True):
                    tf.summary.histogram(f"clients/{name}", values, step=round_index)
            elif len(values):
                writer.add_histogram(f"clients/{name}", values, round_index, bins=30)


def _scalars(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics as single numbers. An array becomes `name/0`, `name/1` and so on, and the rest is dropped."""
    found = {}
    for name, value in logs.items():
        if isinstance(value, numbers.Real):
            found[name] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            found |= {f"{name}/{i}": entry for i, entry in enumerate(value.ravel().tolist())}
    return found
