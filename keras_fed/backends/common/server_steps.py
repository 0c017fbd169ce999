"""Runs the step of the server's optimizer on backends where Keras takes only dense gradients.

The step becomes a pure function of the variables' values. A table of which only some rows move is *narrowed*: the
function gets only those rows of it and of its slots, so the optimizer's dense update costs no more than they do.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.variables_contract import Moved, Tensor

_NO_ROW = -1


class PureSteps(Protocol):
    """What `CompiledStep` needs of a framework."""

    def pure(self, step: Callable[..., None], variables: Sequence[Any], use_xla: bool) -> Callable[..., dict]:
        """Returns `step` as a function that leaves the variables as they are, and that several threads can call.

        It takes a value for each variable, of any length, and then the arguments of `step`, as tensors or arrays. It
        returns the new values of at least those that have changed, by their index.
        """

    def keep(self, variable: Any, value: Tensor) -> None:
        """Gives a variable a value that the function has returned."""

    def capacity(self, count: int, before: int) -> int:
        """Returns the length to which this many rows are padded, given the length in the call before."""


class CompiledStep:
    """What `Steps.compile` returns."""

    def __init__(self, steps: PureSteps, step: Callable[..., None], moved: Sequence[Moved], state: Sequence[Any]):
        self._steps, self._moved = steps, moved
        self._variables = keras_internals.distinct([*(each.weight for each in moved), *state])
        self._function = steps.pure(step, self._variables, use_xla=True)
        self._lengths = [0] * len(moved)

    def __call__(self, changes: list[list[Any]], rates: list[np.ndarray]) -> None:
        variables, changes = backends.active().variables, list(changes)
        windows: dict[int, np.ndarray] = {}  # by `id` of a variable, the only rows of it that the step sees
        for i, moved in enumerate(self._moved):
            if len(changes[i]) == 1:
                continue
            values, rows, shrink = changes[i]
            length = self._lengths[i] = min(self._steps.capacity(len(rows), self._lengths[i]), moved.weight.shape[0])
            values, rows = _padded(values, length, 0), _padded(rows, length, _NO_ROW)
            changes[i] = [values, None if moved.only_rows else rows, shrink]
            windows |= _windows(moved, rows)
        results = self._function([_value(v, windows.get(id(v))) for v in self._variables], changes, rates)
        for index, result in results.items():
            variable = self._variables[index]
            if (window := windows.get(id(variable))) is None:
                self._steps.keep(variable, result)
            else:
                is_real = window != _NO_ROW
                count = np.count_nonzero(is_real)
                real = slice(count) if is_real[:count].all() else is_real  # a slice copies nothing
                variables.write_rows(variable, window[real], variables.view(result)[real])


def _windows(moved: Moved, rows: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the rows that the step sees of a table and of its slots, for each that it does not see as it is."""
    windows = {id(variable): rows for variable in (moved.weight, *moved.slots)} if moved.only_rows else {}
    if moved.places is not None:  # the step sees these slots in the order of the table's rows
        places = moved.places.lookup(rows if moved.only_rows else np.arange(moved.weight.shape[0]))
        windows |= {id(slot): places for slot in moved.slots}
    return windows


def _value(variable: Any, rows: np.ndarray | None) -> Any:
    variables = backends.active().variables
    return variables.peek(variable) if rows is None else variables.take(variables.peek(variable), np.maximum(rows, 0))


def _padded(array: np.ndarray, length: int, fill: int) -> np.ndarray:
    if len(array) == length:
        return array
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill, array.dtype)])


def on_copies(
    steps: PureSteps, step: Callable[[Tensor], None], variables: Sequence[Any], use_xla: bool
) -> Callable[[Sequence[np.ndarray], int], list[np.ndarray]]:
    """See `Steps.on_copies`."""
    function, view = steps.pure(step, variables, use_xla), backends.active().variables.view

    def call(arrays: Sequence[np.ndarray], thread: int) -> list[np.ndarray]:
        argument, *values = arrays
        results = function(values, argument)
        return [view(results.get(i, value)) for i, value in enumerate(values)]

    return call


def row_gradient(variable: Any, rows: Tensor | None, values: Tensor) -> Tensor:
    """See `Steps.row_gradient`. A narrowed table has no rows but those of the values."""
    if rows is None:
        return values
    zeros = keras_internals.ops.zeros(variable.shape, keras_internals.dtype_of(variable).name)
    return backends.active().steps.add_rows(zeros, rows, values)


def resizable(row_counts: Sequence[int]) -> contextlib.AbstractContextManager[Any]:
    """See `Steps.resizable`. On these backends, `Variables.write` can resize any variable."""
    return contextlib.nullcontext()


class SortedRowMap:
    """A `RowMap` in host memory.

    New rows go into a short sorted list, and only now and then into the long one, so that adding some does not cost as
    much as there are.
    """

    def __init__(self) -> None:
        self._old = self._new = np.zeros((2, 0), np.int64)  # rising rows above their numbers

    def __len__(self) -> int:
        return self._old.shape[1] + self._new.shape[1]

    def lookup(self, rows: np.ndarray) -> np.ndarray:
        found = np.full(len(rows), _NO_ROW)
        for known, numbers in self._old, self._new:
            if len(known):
                at = np.searchsorted(known, rows).clip(max=len(known) - 1)
                found = np.where(known[at] == rows, numbers[at], found)
        return found

    def in_step(self, rows: Tensor) -> Tensor:
        return rows

    def insert(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        self._new = _merged(self._new, np.stack([rows, numbers])[:, np.argsort(rows)])
        if self._new.shape[1] ** 2 > len(rows) * self._old.shape[1]:
            self._old, self._new = _merged(self._old, self._new), self._new[:, :0]

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        rows, numbers = np.concatenate([self._old, self._new], axis=1)
        return rows, numbers


def _merged(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.insert(one, np.searchsorted(one[0], other[0]), other, axis=1)
