"""The part of the backend contract that reads, writes and moves variables.

A *tensor* is an array of the framework. Code above the contract passes it on, or computes with it through `keras.ops`.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

Tensor = Any
# Takes a new variable's shape and type. Returns the array that is to hold it, or None to allocate it as usual.
Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray | None]


class Variables(Protocol):
    """Reads and writes Keras variables, or their `keras_internals.storage`, as NumPy arrays."""

    def read(self, variable: Any) -> np.ndarray:
        """Returns the variable's value, without a copy if possible. The array must not be written to.

        The array keeps its values. TensorFlow and JAX move a variable that is written to while the array is held.
        PyTorch writes in place, so there the array is a copy.
        """

    def write(self, variable: Any, value: np.ndarray | Tensor) -> None:
        """Sets the variable to a value of its own shape and type. The variable may keep the value's memory."""

    def snapshot(self, variable: Any) -> Tensor:
        """Returns the variable's present value, which later writes leave as it is.

        It also outlasts Keras's own `fit`, `evaluate` and `predict`. It may cost a copy of the whole variable, either
        now or at the first write while it is held. On JAX, a snapshot in host memory is a NumPy array.
        """

    def peek(self, variable: Any) -> Tensor:
        """Returns the variable's value with no copy, for use before anything writes to it or Keras runs the model."""

    def view(self, tensor: Tensor) -> np.ndarray:
        """Returns a tensor's values, without a copy if possible. They must not be written to."""

    def tensor(self, array: np.ndarray) -> Tensor:
        """Returns a tensor that may share the array's memory."""

    def take(self, tensor: Tensor, rows: np.ndarray) -> np.ndarray:
        """Returns a new array with these rows of a tensor, such as a snapshot."""

    def write_rows(self, variable: Any, rows: np.ndarray, values: np.ndarray) -> None:
        """Sets these rows of the variable, at a cost that does not depend on its size."""

    def add(self, variable: Any, values: np.ndarray | Tensor, rows: np.ndarray | None = None) -> None:
        """Adds to a floating-point variable, or to these rows of it, in place."""

    def memory(self, variable: Any) -> np.ndarray | None:
        """Returns the variable's own memory as an array to write to, or None if NumPy cannot reach it."""

    def allocating(self, allocator: Allocator) -> contextlib.AbstractContextManager[list[tuple[Any, Callable]]]:
        """Returns a scope in which new variables live in the arrays that `allocator` gives, and are not initialized.

        The scope gives a list, to which it adds the storage and the initializer of each such variable.
        """

    def measuring(self, measure: Callable[[tuple[int, ...]], bool]) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope that calls `measure` with the shape of each new variable, before its memory is taken.

        `measure` may raise. If it returns True, the variable starts as zeros and its initializer is not run.
        """


class RowMap(Protocol):
    """A map from row numbers to numbers, which a compiled step can read."""

    def __len__(self) -> int: ...

    def lookup(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of each row, or -1 for a row that has none."""

    def in_step(self, rows: Tensor) -> Tensor:
        """Returns where a compiled step finds these rows in the slots that this map orders."""

    def insert(self, rows: np.ndarray, numbers: np.ndarray) -> None:
        """Gives each row its number."""

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all rows and their numbers, in any order."""


class Moved(NamedTuple):
    """A weight that the step of the server's optimizer moves.

    Attributes:
        slots: The optimizer's variables that have a row for each row of the weight, or for each in `places`.
        only_rows: Whether the step neither reads nor changes a row that the change does not list.
        places: Where each row is in the slots, if they have only some rows.
    """

    weight: Any
    slots: list[Any]
    only_rows: bool
    places: RowMap | None


class Steps(Protocol):
    """Speeds up the step of the server's optimizer, which `server/weights/` states in `keras.ops`."""

    def compile(
        self, step: Callable[..., None], moved: Sequence[Moved], state: Sequence[Any], *arguments: Any
    ) -> Callable[..., None]:
        """Returns a faster form of a function that changes variables.

        Args:
            step: Takes a list with a change for each of `moved`, and a list of rates. A change is a list of tensors:
                its values, and for a table also their rows and the share by which the whole table moves. The rows
                are None if the backend has cut the table and its slots down to them.
            state: The other variables that the step may use.
            arguments: Arrays or tensors like those that the result will be called with. Only their lengths may differ.
        """

    def on_copies(
        self, step: Callable[[Tensor], None], variables: Sequence[Any], use_xla: bool
    ) -> Callable[[Sequence[np.ndarray], int], list[np.ndarray]]:
        """Returns a function that several threads can call to run `step`, each on its own copies of the `variables`.

        The function takes a list of arrays and the thread's number. The list has the argument of `step`, which is
        shaped like the first variable, and then a value for each variable. It returns the variables' new values.
        """

    def row_gradient(self, variable: Any, rows: Tensor, values: Tensor) -> Any:
        """Returns a gradient that is zero outside these rows, in the form that an optimizer takes fastest."""

    def add_rows(self, tensor: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """Returns the tensor with `values` added to these rows."""

    def resizable(self, row_counts: Sequence[int]) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which a new variable with one of these row counts can later hold any number of rows."""

    def beside(self, weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which the new slots of a table that is kept in host memory are made there too."""

    def row_map(self) -> RowMap:
        """Returns an empty `RowMap`."""


class Devices(Protocol):
    """Supports models whose variables have a copy on each of several devices. The first copy is the global weight."""

    def of(self, model: keras.Model) -> tuple[str, ...]:
        """Returns the devices to spread clients over, or none if the framework is to choose. Refuses other setups."""

    def scope(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which new variables are placed as the model's are."""

    def apart(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which the model is traced or stepped on the first copy of its variables alone."""

    def first_copies(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which every variable stands for its first copy, and a new variable has only one."""

    def has_accelerator(self) -> bool:
        """Returns whether the framework can use a GPU or another accelerator."""

    def is_distributed(self, optimizer: Any) -> bool:
        """Returns whether the optimizer was made for several devices, so that it would build its slots on each."""

    def mirror(self, variables: Iterable[Any], rows: Mapping[int, np.ndarray] | None = None) -> None:
        """Copies each variable's first copy to the others: only the `rows` listed under its `id`, if any are."""
