"""Runs clients outside the server's process, on a copy of the model that fetches the weights it needs."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.trainer import ClientTrainer, ReadWeight
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.engines.local import LocalRunner
from keras_fed.plumbing import aligned

Whole = dict[int, tuple[np.ndarray, str]]  # by a weight's position: its value, and its version if one was asked for


class WeightSource(Protocol):
    """How another process fetches the server's weights. A weight is named by its position in the plan."""

    def agree(self, program: Program) -> Collection[int]:
        """Raises if the server cannot use the results of this program.

        Returns the positions of its sparse weights that come whole all the same, from a server on another backend.
        """

    def whole(self, held: Mapping[int, str | None]) -> Whole:
        """Returns the whole weights whose version on the server differs from the one in `held`.

        A weight whose entry is None is always returned, and without a version.
        """

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        """Returns these rows of an embedding table."""

    def squared_norm(self, position: int) -> float:
        """Returns the sum of the squares of a whole embedding table."""


class RemoteExecutor(LocalRunner):
    """The local runner as a Ray actor or a worker uses it. It is also the `RowSource` of its own jobs.

    Attributes:
        server: Where the weights come from. It must be set before each task.
    """

    server: WeightSource

    def __init__(self, cache: TrainerCache, threads: int | None = None) -> None:
        super().__init__(cache, threads)
        self._positions: dict[int, int] = {}
        self._sent_whole: Collection[int] = ()
        self._versions: dict[int, str] = {}  # by `id` of a variable, the server's version that it holds

    def rows(self, variable: Any, rows: np.ndarray) -> np.ndarray:
        values = aligned.shareable((len(rows), *variable.shape[1:]), keras_internals.dtype_of(variable))
        position = self._positions[id(variable)]
        values[:] = own_rows(variable, rows) if position in self._sent_whole else self.server.rows(position, rows)
        return values

    def squared_norm(self, variable: Any) -> float:
        if (position := self._positions[id(variable)]) not in self._sent_whole:
            return self.server.squared_norm(position)
        values = backends.active().variables.read(variable).ravel()
        return float(np.einsum("i,i", values, values, dtype=np.float64))

    def _with_weights(self, group: Sequence[ClientBatches], task: Task) -> ClientTrainer:
        """Returns the trainer for these clients, after fetching the weights that do not travel by rows."""
        trainer = self.cache.trainer(group, task)
        self._sent_whole = self.server.agree(trainer.program)
        plan, weights, variables = trainer.plan, trainer.plan.weights, trainer.plan.variables
        self._positions = {id(weight.variable): i for i, weight in enumerate(weights)}
        held = {
            i: None if i < len(weights) and weights[i].returns else self._versions.get(id(variables[i]), "")
            for i in (*whole_positions(plan), *self._sent_whole)
        }
        changed, read = False, backends.active().variables.read
        for i, (value, version) in (self.server.whole(held) if held else {}).items():
            changed |= layer_state.copies(plan.model, variables[i]) and bool((read(variables[i]) != value).any())
            _write(variables[i], value)
            self._versions[id(variables[i])] = version
        if changed:  # the trace has a Normalization's old moments as constants, so it is made again
            layer_state.refresh(plan.model)
            self.cache.drop_stale()
            return self._with_weights(group, task)
        return trainer


def whole_positions(plan: ModelPlan) -> list[int]:
    """Returns the positions in `plan.variables` of those that are fetched whole, and not by rows."""
    return [i for i in range(len(plan.variables)) if i >= len(plan.weights) or not plan.weights[i].sparse]


def own_rows(variable: Any, rows: np.ndarray) -> np.ndarray:
    """Returns rows of a variable that has been fetched whole."""
    variables = backends.active().variables
    return variables.take(variables.peek(variable), rows)


def _write(variable: Any, value: np.ndarray) -> None:
    """Sets a variable to a copy of a value from the server, whose memory may be Ray's or a message's."""
    if value.shape != tuple(variable.shape):
        raise ValueError(f"The server sent shape {value.shape} for a variable of shape {tuple(variable.shape)}.")
    backends.active().variables.write(variable, np.array(value, keras_internals.dtype_of(variable)))


class Versions:
    """Answers `WeightSource.whole` on the server. Versions let a weight that does not change be sent only once."""

    def __init__(self, read: ReadWeight) -> None:
        self._read = read
        self._known: dict[int, tuple[np.ndarray, str]] = {}  # by `id` of a variable, its last value and version

    def serve(self, variables: Sequence[Any], held: Mapping[int, str | None]) -> Whole:
        found = {}
        for i, theirs in held.items():
            value = np.asarray(self._read(variables[i]))
            ours = "" if theirs is None else self._version(id(variables[i]), value)
            if ours != theirs:
                found[i] = value, ours
        return found

    def _version(self, key: int, value: np.ndarray) -> str:
        """Returns a digest of a variable's value, and computes it only if the variable has been written since.

        While the last value is held here, a write moves the variable to other memory. So the same address means the
        same value. On a backend whose reads are copies, the bytes are compared, which is far quicker than a digest.
        """
        known = self._known.get(key)
        if known is None or not (known[0].ctypes.data == value.ctypes.data or known[0].tobytes() == value.tobytes()):
            known = self._known[key] = value, hashlib.sha256(value.tobytes()).hexdigest()[:32]
        return known[1]


class Rates:
    """The learning rates of a model's optimizers. The server reads them each round, and other processes set them."""

    def __init__(self, model: keras.Model) -> None:
        held, weights = (
            [model.optimizer, *keras_internals.other_optimizers(model).values()],
            keras_internals.weights(model),
        )
        self._stepping = [inner for optimizer in held for inner in optimizers.all_stepping(optimizer, weights)]

    def of_round(self, round_index: int) -> list[float]:
        return [optimizers.rate_in_round(optimizer, round_index) for optimizer in self._stepping]

    def set(self, values: Sequence[float]) -> None:
        for optimizer, value in zip(self._stepping, values, strict=False):
            keras_internals.fix_rate(optimizer, value)
