"""The weight store: the server reads and changes the global weights only through it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.backends.common.device.sums import DeviceChange
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.variables_contract import Tensor
from keras_fed.client.state import LocalRows, as_whole
from keras_fed.core.rows import Rows
from keras_fed.core.update import SHRINK, Change, Key, values_of
from keras_fed.plumbing import interrupts
from keras_fed.plumbing.stored_array import StoredArray
from keras_fed.server.weights import table_memory
from keras_fed.server.weights.optimizer import ServerOptimizer
from keras_fed.server.weights.table_memory import GlobalRows, TableChange, WeightChange
from keras_fed.server.weights.undo import Undo

Held = list[tuple[Any, Tensor]]  # variables, each with a snapshot of its value


class Overlay(NamedTuple):
    """One client's value of a local weight, which takes the model's place for a while."""

    weight: Any
    value: np.ndarray | LocalRows
    rows: np.ndarray | None  # the only rows that need to be written, or None for all


class WeightStore:
    """Holds the global weights, which are the model's own variables, and the server optimizer that moves them.

    Attributes:
        optimizer: Other code may ask it about its settings. Its state changes only through the store.
        version: Goes up with each round, each undone round and each `adapt`. Tasks carry it to the workers.
    """

    def __init__(self, model: keras.Model, server_optimizer: Any) -> None:
        self.model, self.optimizer = model, ServerOptimizer(server_optimizer)
        self.version = 0
        self._reader = GlobalRows()
        self._undo: Undo | None = None
        self._until_committed = contextlib.ExitStack()

    # Reading.

    def reader(self) -> GlobalRows:
        """Returns the object that serves the present weights to the clients of one task."""
        self._reader.close()
        self._reader = GlobalRows()
        return self._reader

    def release(self) -> None:
        """Closes the reader. While it holds a table, a write to that table would copy it."""
        self._reader.close()

    def read(self, weight: Any) -> np.ndarray:
        """Returns a weight's value without a copy. It is valid until the next write, and must not be written to."""
        return table_memory.current(weight)

    def equal(self, values: Sequence[np.ndarray]) -> bool:
        """Returns whether the model has these values, which are in the order of `model.get_weights()`."""
        return all(map(np.array_equal, self.model.get_weights(), values))

    # Training.

    def begin_fit(self) -> None:
        """Takes in changed settings of the optimizer. With `use_ema`, puts the trained weights back into the model."""
        self.optimizer.begin_fit(self.model)

    def end_fit(self) -> None:
        """With `use_ema`, gives the model the moving averages of the weights, as the end of Keras's `fit` does."""
        self.optimizer.end_fit()

    def holds_averages(self) -> bool:
        """Returns whether `end_fit` has left moving averages in the model."""
        return self.optimizer.model_holds_averages()

    @contextlib.contextmanager
    def writing(self, undo: Undo | None) -> Iterator[None]:
        """Surrounds one round. Once `apply` has begun, Ctrl-C waits until the block ends.

        Args:
            undo: Gets the values that `apply` overwrites.
        """
        self._undo = undo
        try:
            with self._until_committed:
                yield
        finally:
            self._undo = None
            self.release()

    def apply(self, plan: ModelPlan, update: Mapping[Key, Change]) -> None:
        """Moves the weights by a round's change, through the server optimizer. If this raises, nothing has changed."""
        self.release()
        changes = {key: _with_shrinkage(key, update) for key in update if isinstance(key, int)}
        self._until_committed.enter_context(interrupts.deferred())
        self.optimizer.apply(plan, changes, self._undo)
        self.version += 1

    def take_back(self, undo: Undo) -> None:
        """Returns the weights and the optimizer to where they were before the round that filled `undo`."""
        self.release()
        undo()
        backends.active().devices.mirror(keras_internals.weights(self.model))
        self.version += 1

    # Changes that other code makes through Keras.

    @contextlib.contextmanager
    def adapting(self) -> Iterator[None]:
        """Surrounds `adapt`, in which preprocessing layers set their own weights."""
        try:
            yield
        finally:
            self.release()
            self.version += 1

    def hold(self, variables: Sequence[Any]) -> Held:
        """Returns snapshots of these variables for `put_back`, before a callback runs."""
        snapshot = backends.active().variables.snapshot
        return [(variable, snapshot(variable)) for variable in variables]

    def put_back(self, held: Held) -> list[Any]:
        """Restores each variable that has changed since `hold`, and returns those variables."""
        backend = backends.active()
        changed = [(variable, before) for variable, before in held if _has_changed(variable, before)]
        for variable, before in changed:
            backend.variables.write(variable, before)
            backend.devices.mirror([variable])
        return [variable for variable, _ in changed]

    # One client's view.

    @contextlib.contextmanager
    def overlaid(self, overlays: Sequence[Overlay]) -> Iterator[None]:
        """Gives the model one client's local weights until the block ends."""
        variables, undo = backends.active().variables, contextlib.ExitStack()
        try:
            undo.callback(self._tell_model, overlays)
            for weight, value, rows in overlays:
                if rows is None or not isinstance(value, LocalRows):
                    initial = variables.snapshot(weight)
                    undo.callback(variables.write, weight, initial)
                    table_memory.fill(weight, as_whole(value, variables.view(initial)))
                    continue
                values = table_memory.read_rows(weight, rows)
                undo.callback(variables.write_rows, weight, rows, values.copy())
                value.overlay(rows, values)
                variables.write_rows(weight, rows, values)
            self._tell_model(overlays)
            yield
        finally:
            with interrupts.deferred():
                undo.close()

    def _tell_model(self, overlays: Sequence[Overlay]) -> None:
        """Updates the copies of overlaid weights: those on other devices, and those that layers keep as constants."""
        weights = [overlay.weight for overlay in overlays]
        backends.active().devices.mirror(weights, {id(w): rows for w, _, rows in overlays if rows is not None})
        if any(layer_state.copies(self.model, weight) for weight in weights):
            layer_state.refresh(self.model)
            keras_internals.forget_traces(self.model)

    # Checkpoints. They list weights in the order of `keras_internals.stored_weights`.

    def optimizer_state(self) -> dict[str, Any]:
        """Returns the server optimizer's state, for a checkpoint."""
        return self.optimizer.state(keras_internals.stored_weights(self.model))

    def load(self, values: Sequence[np.ndarray | StoredArray]) -> None:
        """Sets the weights to a checkpoint's values. A weight that has grown keeps its values in the new places."""
        weights = keras_internals.stored_weights(self.model)
        for weight, value in zip(weights, values, strict=True):
            table_memory.fill(weight, value)
        backends.active().devices.mirror(weights)
        layer_state.refresh(self.model)

    def load_optimizer(self, optimizer: ServerOptimizer, state: Mapping[str, Any]) -> None:
        """Goes on with an optimizer that `prepare_for` has made ready for this stored state. Call `load` first."""
        optimizer.restore(state)
        self.optimizer = optimizer

    def grown(self, weight: Any, value: np.ndarray) -> np.ndarray:
        """Returns a value from before the weight grew, filled up to the new shape with the weight's own values."""
        return table_memory.grown(weight, value)


def _with_shrinkage(position: int, update: Mapping[Key, Change]) -> WeightChange:
    """Returns one weight's change, joined with the factor by which its unread rows shrink."""
    change, shrink = update[position], float(values_of(update.get((SHRINK, position), np.zeros(1)))[0])
    if isinstance(change, DeviceChange):
        return change
    if isinstance(change, Rows):
        return TableChange(change.pieces, shrink)
    return TableChange(Rows(np.arange(len(change)), change).pieces, shrink) if shrink else np.asarray(change)


def _has_changed(variable: Any, snapshot: Tensor) -> bool:
    variables = backends.active().variables
    now, then = (np.ravel(variables.view(value)) for value in (variables.peek(variable), snapshot))
    if now.dtype.hasobject:
        return not np.array_equal(now, then)
    # A write never goes to the memory of a snapshot.
    return now.ctypes.data != then.ctypes.data and not np.array_equal(now.view(np.uint8), then.view(np.uint8))
