"""Stands in for Keras's TensorBoard callback: gives it rounds in a form that it can log, and adds histograms."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.errors import require


class Board:
    def __init__(self, callback: keras.callbacks.TensorBoard) -> None:
        require("tensorboard", "tensorboard", "The TensorBoard callback")
        self._callback = callback

    def tell(self, hook: str, round_index: int, *args: Any) -> None:
        with self._counting(round_index) if hook in ("on_epoch_end", "on_test_end") else contextlib.nullcontext():
            getattr(self._callback, hook)(*args[:-1], _scalars(args[-1]))
        if hook == "on_epoch_end":  # a round can take long, and a run can be killed
            for phase in ("train", "val")[: 1 + any(name.startswith("val_") for name in args[-1])]:
                _backend.board_writer(self._callback, phase).flush()

    @contextlib.contextmanager
    def _counting(self, round_index: int) -> Iterator[None]:
        """The callback goes by the step count of the model's optimizer, of which only copies take steps."""
        optimizer = self._callback.model.optimizer
        counter = _backend.iterations(optimizer.inner_optimizer if _backend.is_loss_scaled(optimizer) else optimizer)
        before = counter.numpy()
        counter.assign(round_index)
        try:
            yield
        finally:
            counter.assign(before)

    def histograms(self, clients: Any, round_index: int, phase: str) -> None:
        writer = _backend.board_writer(self._callback, "train" if phase == "train" else "val")
        with writer.as_default(), tf.summary.record_if(True):
            for name, column in clients.drop(columns="round").select_dtypes("number").items():
                values = column.to_numpy(np.float64)
                tf.summary.histogram(f"clients/{name}", values[np.isfinite(values)], step=round_index)


def _scalars(logs: Mapping[str, Any]) -> dict[str, Any]:
    """A metric with a value per class becomes one per class. What is no number is left out."""
    found = {}
    for name, value in logs.items():
        if isinstance(value, numbers.Real):
            found[name] = value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
            found |= {f"{name}/{i}": own for i, own in enumerate(value.ravel().tolist())}
    return found
