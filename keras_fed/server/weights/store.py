"""The one way to read and to move the global weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.core.rows import Rows
from keras_fed.core.update import SHRINK, Change, Key, values_of
from keras_fed.plumbing import interrupts
from keras_fed.server.weights import table_memory
from keras_fed.server.weights.optimizer import ServerOptimizer
from keras_fed.server.weights.table_memory import GlobalRows, TableChange
from keras_fed.server.weights.undo import Undo


class WeightStore:
    """The global weights, which are the model's own variables, and the server optimizer that moves them.

    Attributes:
        version: Goes up with every write. A task names the version that it starts from.
    """

    def __init__(self, model: keras.Model, optimizer: ServerOptimizer) -> None:
        self._model, self.optimizer = model, optimizer
        self.version = 0
        self._reader = GlobalRows()
        self._undo: Undo | None = None
        self._until_committed = contextlib.ExitStack()

    def reader(self) -> GlobalRows:
        """Serves the present version to the clients of one task."""
        self._reader.close()
        self._reader = GlobalRows()
        return self._reader

    def release(self) -> None:
        """Lets go of what the reader holds, since a table that is written to while it is held must be copied."""
        self._reader.close()

    @contextlib.contextmanager
    def writing(self, undo: Undo | None) -> Iterator[None]:
        """Once `apply` has begun in here, Ctrl-C waits until the block ends. `undo` gets what is overwritten."""
        self._undo = undo
        try:
            with self._until_committed:
                yield
        finally:
            self._undo = None
            self.release()

    def apply(self, plan: ModelPlan, update: Mapping[Key, Change]) -> None:
        """Hands a round's change to the server optimizer. If this raises, nothing has changed."""
        self.release()
        changes = {key: _with_shrinkage(key, update) for key in update if isinstance(key, int)}
        self._until_committed.enter_context(interrupts.deferred())
        self.optimizer.apply(plan, changes, self._undo)
        self.version += 1

    def take_back(self, undo: Undo) -> None:
        self.release()
        undo()
        backends.active().devices.mirror(keras_internals.weights(self._model))
        self.version += 1


def _with_shrinkage(position: int, update: Mapping[Key, Change]) -> table_memory.Change:
    change, shrink = update[position], float(values_of(update.get((SHRINK, position), np.zeros(1)))[0])
    if isinstance(change, Rows):
        return TableChange(change.pieces, shrink)
    return TableChange(Rows(np.arange(len(change)), change).pieces, shrink) if shrink else np.asarray(change)
