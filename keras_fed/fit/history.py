"""The history that `fit` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras

if TYPE_CHECKING:
    import pandas as pd


class History(keras.callbacks.History):
    """Keras's `History`, which also knows the rounds in which each metric was reported."""

    def __init__(self) -> None:
        super().__init__()
        self._rounds: dict[str, list[int]] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        for name in logs:
            self._rounds.setdefault(name, []).append(epoch)

    def to_frame(self) -> pd.DataFrame:
        """Returns a row for each round, by its number from 0. A metric is NaN in the rounds that did not report it."""
        import pandas as pd

        columns = {name: pd.Series(self.history[name], rounds) for name, rounds in self._rounds.items()}
        return pd.DataFrame(columns, pd.Index(sorted(set().union(*self._rounds.values())), int, name="round"))
