"""Keras's History, which also knows the rounds in which each metric was reported."""

from typing import Any

import keras


class History(keras.callbacks.History):
    """The metrics of each round of a `fit`, which it returns."""

    def __init__(self) -> None:
        super().__init__()
        self._rounds: dict[str, list[int]] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        for name in logs:
            self._rounds.setdefault(name, []).append(epoch)
