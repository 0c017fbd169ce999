"""Moves the global weights by the aggregated changes, through the server's optimizer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import _backend
from keras_fed.aggregation.rows import Piece, sum_of_pieces
from keras_fed.aggregation.totals import Change, TableChange
from keras_fed.compiler import devices, optimizers
from keras_fed.compiler.analysis import Plan
from keras_fed.optimizers import LazyAdam
from keras_fed.server import weight_store
from keras_fed.server.undo import Undo

_UNDO_BYTES = 2**26  # of tables that move as a whole and may be copied, to be able to take a round back
_RATE = re.compile(r"learning_rate(_\d+)?:0$")
# With these settings, an optimizer goes over all rows of a table.
_SPREADING = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps", "clipvalue", "loss_scale_factor")


class ServerOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self.given = optimizer
        self._working = optimizer  # differs from `given` once that was built for other weights
        self._built_for: list[Any] = []
        self._steps: dict[Any, Any] = {}
        self._traced_with = _backend.plain_attributes(optimizer)

    def begin_fit(self) -> None:
        """Takes up settings that were changed since the last fit. A traced step holds them as constants."""
        settings = _backend.plain_attributes(self.given)
        if settings != self._traced_with:
            vars(self._working).update(settings)
            self._traced_with, self._steps = settings, {}

    def end_fit(self) -> None:
        """With `use_ema`, the averages become the weights, as at the end of Keras's `fit`."""
        if self._built_for and self._uses("use_ema"):
            self._working.finalize_variable_values(self._built_for)

    def is_average(self) -> bool:
        """Whether this is plain FedAvg, which needs no optimizer."""
        rate = _backend.rate_setting(self.given)
        plain = optimizers.is_stock(self.given, "SGD") and not self._uses(*_SPREADING, "clipnorm", "global_clipnorm")
        return plain and _backend.is_variable(rate) and float(_backend.read(rate)) == 1

    def is_lazy(self) -> bool:
        return isinstance(self.given, LazyAdam)

    def moves_only_changed_rows(self) -> bool:
        return (self.is_lazy() or optimizers.is_stock(self.given, "SGD", "Adagrad")) and not self._uses(*_SPREADING)

    def _uses(self, *settings: str) -> bool:
        return any(getattr(self.given, name, None) for name in settings)

    def apply(self, plan: Plan, changes: Mapping[int, Change], undo: Undo | None) -> None:
        average = self.is_average()
        direct = {i: change for i, change in changes.items() if average or not plan.weights[i].trained}
        stepped = {i: change for i, change in changes.items() if i not in direct}
        if self.is_lazy():
            stepped |= {
                i: _moved_rows(plan.weights[i].variable, c) for i, c in stepped.items() if plan.weights[i].table
            }
            changes = direct | stepped
        variables = [plan.weights[i].variable for i in stepped]
        if stepped:
            self._build(variables)
        by_rows = self.moves_only_changed_rows()
        if undo is not None:
            self._prepare(undo, plan, changes, stepped, by_rows)
        if stepped:  # first, since this is what can fail
            self._step(variables, list(stepped.values()), by_rows or self.is_lazy())
        else:
            counter = _backend.iterations(self._working)
            _backend.assign(counter, np.asarray(_backend.view(_backend.read(counter)) + 1))
        for i, change in direct.items():
            _add(_backend.tf_variable(plan.weights[i].variable), change)
        if devices.of(plan.model)[1:]:
            moved = {id(plan.weights[i].variable): rows for i, rows in _rows_alone(changes, stepped, by_rows).items()}
            devices.mirror((plan.weights[i].variable for i in changes), moved)

    def state(self, weights: Sequence[Any]) -> dict[str, Any]:
        """For a checkpoint, in which weights go by their position among these."""
        positions = {id(weight): i for i, weight in enumerate(weights)}
        return {
            "weights": [positions[id(variable)] for variable in self._built_for],
            "iterations": int(_backend.iterations(self._working).numpy()),
            "slots": [_backend.view(_backend.read(slot)) for slot in self._slots()],
        }

    def prepare_for(self, state: Mapping[str, Any], weights: Sequence[Any]) -> bool:
        """Makes room for a stored state, and says whether it fits."""
        self._build([weights[i] for i in state["weights"]])
        return [tuple(slot.shape) for slot in self._slots()] == [value.shape for value in state["slots"]]

    def restore(self, state: Mapping[str, Any]) -> None:
        _backend.iterations(self._working).assign(state["iterations"])
        for slot, value in zip(self._slots(), state["slots"], strict=True):
            slot.assign(value)

    def _slots(self) -> list[tf.Variable]:
        every = map(_backend.tf_variable, _backend.optimizer_variables(self._working) if self._built_for else ())
        return [v for v in every if v is not _backend.iterations(self._working) and not _RATE.search(v.name)]

    def _prepare(
        self, undo: Undo, plan: Plan, changes: Mapping[int, Change], stepped: Mapping[int, Change], by_rows: bool
    ) -> None:
        rows = _rows_alone(changes, stepped, by_rows)
        whole = [plan.weights[i] for i in changes if i not in rows]
        if sum(weight.bytes for weight in whole if weight.sparse) > _UNDO_BYTES:
            undo.possible = False
            return
        for weight in whole:
            undo.keep(_backend.tf_variable(weight.variable))
        for i, moved in rows.items():
            undo.keep_rows(_backend.tf_variable(plan.weights[i].variable), moved)
        for slot in map(_backend.tf_variable, _backend.optimizer_variables(self._working)):
            alike = [i for i in changes if plan.weights[i].shape == slot.shape]
            if alike and all(i in rows for i in alike):
                undo.keep_rows(slot, np.concatenate([rows[i] for i in alike]))
            else:
                undo.keep(slot)

    def _build(self, variables: list[Any]) -> None:
        known = {id(variable) for variable in self._built_for}
        missing = [variable for variable in variables if id(variable) not in known]
        if not missing:
            return
        everything = self._built_for + missing
        # Keras builds an optimizer once, and layers may have been unfrozen since. A copy is also free of any strategy.
        if _backend.is_built(self._working) or _backend.strategy(self._working):
            old, self._working = self._working, self._copy(everything)
            if self._built_for:
                _backend.carry_over(old, self._working)
        else:
            _backend.build_optimizer(self._working, everything)
        self._built_for, self._steps = everything, {}

    def _copy(self, variables: Sequence[Any]) -> Any:
        fresh = optimizers.FreshOptimizer(self.given, [(variable, variable) for variable in variables])
        fresh.build(variables)
        for original, copy in fresh.pairs:
            _backend.share_rate(original, copy)
        return fresh.optimizer

    def _step(self, variables: list[Any], changes: list[Change], by_rows: bool) -> None:
        arguments = [list(map(tf.constant, _arrays(change))) for change in changes]
        sliced = [by_rows and isinstance(change, TableChange) and not change.shrink for change in changes]

        def step(arguments: list[list[tf.Tensor]]) -> None:
            gradients = map(_gradient, map(_backend.tf_variable, variables), sliced, arguments)
            self._working.apply_gradients(list(zip(gradients, variables, strict=True)))

        key = tuple(zip(map(id, variables), sliced, map(len, arguments), strict=True))
        if key not in self._steps:
            specs = [[tf.TensorSpec([None, *t.shape[1:]][: t.shape.rank], t.dtype) for t in ts] for ts in arguments]
            self._steps[key] = tf.function(step, autograph=False).get_concrete_function(specs)
        self._steps[key](arguments)


def _rows_alone(changes: Mapping[int, Change], stepped: Mapping[int, Change], by_rows: bool) -> dict[int, np.ndarray]:
    """For each table of which only some rows move, those."""
    return {
        i: np.concatenate([piece.rows for piece in change.pieces])
        for i, change in changes.items()
        if isinstance(change, TableChange) and not change.shrink and (by_rows or i not in stepped)
    }


def _moved_rows(weight: Any, change: Change) -> TableChange:
    """The rows whose change is not zero, which are the same however the table travelled."""
    if isinstance(change, TableChange) and not change.shrink:
        rows, values, _ = sum_of_pieces(change.pieces)
    else:
        values = weight_store.as_dense(weight, *change) if isinstance(change, TableChange) else change
        rows = np.arange(len(values))
    moved = values.any(axis=tuple(range(1, values.ndim)))
    return TableChange([Piece(rows[moved], values[moved])])


def _arrays(change: Change) -> list[Any]:
    if not isinstance(change, TableChange):
        return [change]
    rows, values, _ = sum_of_pieces(change.pieces)
    return [values, rows, change.shrink]


def _gradient(variable: tf.Variable, sliced: bool, arrays: list[tf.Tensor]) -> Any:
    values = -tf.cast(arrays[0], variable.dtype)
    if len(arrays) == 1:
        return tf.ensure_shape(values, variable.shape)
    _, rows, shrink = arrays
    if sliced:
        return tf.IndexedSlices(values, rows, tf.constant(list(variable.shape), tf.int64))
    return tf.tensor_scatter_nd_add(-tf.cast(shrink, variable.dtype) * variable, rows[:, None], values)


def _add(variable: tf.Variable, change: Change) -> None:
    if isinstance(change, TableChange):
        weight_store.move(variable, change.shrink, change.pieces)
    elif variable.dtype.is_floating:
        tf.raw_ops.AssignAddVariableOp(
            resource=variable.handle, value=_backend.tensor(change.astype(variable.dtype.as_numpy_dtype))
        )
    else:  # such as a counter
        variable.assign(np.rint(variable.numpy() + change).astype(variable.dtype.as_numpy_dtype))
