"""Moves the global weights by the aggregated changes, through the server's optimizer."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.core.rows import Piece, Rows, sum_of_pieces
from keras_fed.fit import schedules
from keras_fed.optimizers import LazyAdam
from keras_fed.plumbing import interrupts
from keras_fed.server.weights import constraints, lazy_moments, overflow, row_step, table_memory
from keras_fed.server.weights.lazy_moments import MomentPlaces
from keras_fed.server.weights.moving_average import AverageSwap
from keras_fed.server.weights.row_step import RowStep
from keras_fed.server.weights.table_memory import Change, TableChange
from keras_fed.server.weights.undo import Undo

_UNDO_BYTES = 2**26  # of tables that move as a whole and may be copied, to be able to take a round back
_RATE = re.compile(r"learning_rate(_\d+)?:0$")
# With these settings, an optimizer goes over all rows of a table.
_SPREADING = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps", "clipvalue")


@dataclasses.dataclass(frozen=True)
class _Built:
    """The optimizer that holds the state, built for some weights and settings. It is replaced when those change.

    Attributes:
        optimizer: The user's own at first. Keras builds an optimizer only once, so later it is a copy.
        movers: By `id` of each weight, the optimizer inside any wrappers that moves it.
        settings: Those of the user's optimizer, which slots and traced steps depend on.
        steps: The traced steps.
        row_steps: By `id` of a large table, and by whether XLA may be used: the step that skips its idle rows.
    """

    optimizer: Any
    weights: list[Any] = dataclasses.field(default_factory=list)
    movers: dict[int, Any] = dataclasses.field(default_factory=dict)
    settings: list[Any] = dataclasses.field(default_factory=list)
    steps: dict[Any, Any] = dataclasses.field(default_factory=dict)
    row_steps: dict[tuple[int, bool], RowStep] = dataclasses.field(default_factory=dict)


class ServerOptimizer:
    """The user's `server_optimizer`, which takes a round's aggregated change as a negative gradient."""

    def __init__(self, optimizer: Any) -> None:
        self.given = optimizer
        self._built = _Built(optimizer)
        self._has_counted = False  # whether the step count is of this run, even though nothing has been built
        self._holds_large_values = False  # which momentum, say, can carry into a later step
        self._swap = AverageSwap()
        self._frozen: Collection[int] = ()
        self._places: dict[int, MomentPlaces] = {}  # by `id` of a table whose moments have only the rows that moved

    def begin_fit(self, model: keras.Model) -> None:
        """Only the `model` can tell which of its weights are frozen under Keras 2."""
        self._follow_settings()
        self._forget_moved_rows()
        trainable = self._built.weights if not model.built else model.trainable_weights
        self._frozen = set(map(id, self._built.weights)) - {id(weight) for weight in trainable if weight.trainable}
        with interrupts.deferred():
            self._swap.to_training(self._averages(), self._frozen)

    def end_fit(self) -> None:
        """With `use_ema`, the model gets the averages of the weights, as at the end of Keras's `fit`."""
        with interrupts.deferred():
            self._swap.to_averages(self._averages(), self._frozen)

    def model_holds_averages(self) -> bool:
        return bool(self._swap.set_aside)

    def _averages(self) -> list[tuple[Any, tf.Variable]]:
        pairs = ((w, keras_internals.moving_average(self._built.movers[id(w)], w)) for w in self._built.weights)
        return [(weight, average) for weight, average in pairs if average is not None]

    def is_average(self) -> bool:
        """Whether this is plain FedAvg, which needs no optimizer."""
        if not optimizers.is_stock(self.given, "SGD") or _uses(self.given, *_SPREADING, "clipnorm", "global_clipnorm"):
            return False
        rate = keras_internals.rate_setting(self.given)
        return keras_internals.is_variable(rate) and float(tf_internals.read(rate)) == 1

    def schedule_end(self, rounds: int) -> int | None:
        """After how many of the next `rounds` its schedule has run down to 0, if it does. That counts steps."""
        stepping = optimizers.inside(self.given)
        taken = int(tf_internals.read(keras_internals.iterations(self._built.optimizer))) if self._has_counted else 0
        per_step = max(getattr(inner, "gradient_accumulation_steps", None) or 1 for inner in stepping)
        first, waiting = divmod(taken, per_step)
        end = schedules.end(stepping, first, rounds and (waiting + rounds - 1) // per_step + 1)
        return end and end * per_step - waiting

    def is_lazy(self) -> bool:
        return any(isinstance(inner, LazyAdam) for inner in optimizers.inside(self.given))

    def moves_only_changed_rows(self) -> bool:
        return all(map(_moves_only_changed_rows, optimizers.inside(self.given)))

    def apply(self, plan: ModelPlan, changes: Mapping[int, Change], undo: Undo | None) -> None:
        """If it raises, neither the weights nor the optimizer have changed."""
        average = self.is_average()
        direct = {i: change for i, change in changes.items() if average or not plan.weights[i].trained}
        stepped = {i: change for i, change in changes.items() if i not in direct}
        for i, change in direct.items():
            overflow.check_sum(plan.weights[i].variable, change)
        by_rows = {i: change for i, change in direct.items() if _is_by_rows(change)}  # tables that move in part

        put_back = functools.partial(self._put_back, self._built, self._has_counted, self._holds_large_values)
        try:
            if stepped:
                self._keep_moments_by_row([plan.weights[i].variable for i in stepped if plan.weights[i].table])
                self._build([plan.weights[i].variable for i in stepped])
            for i in stepped:
                weight = plan.weights[i]
                mover = self._built.movers[id(weight.variable)]
                if isinstance(mover, LazyAdam) and (weight.table or id(weight.variable) in self._places):
                    stepped[i] = _moved_rows(weight.variable, stepped[i])
                if places := self._places.get(id(weight.variable)):
                    places.reserve(_rows(stepped[i]), lazy_moments.moments(mover, weight.variable))
                if _is_by_rows(stepped[i]) and _moves_only_changed_rows(mover):
                    by_rows[i] = stepped[i]
            if undo is not None:
                whole = [plan.weights[i] for i in changes if i not in by_rows]
                undo.possible &= sum(weight.bytes for weight in whole if weight.sparse) <= _UNDO_BYTES
            if undo is not None and undo.possible:
                self._keep(undo, plan, changes, by_rows)
                undo.add(put_back)
            if stepped:  # first, since this is what can fail
                self._step_safely(plan, stepped, by_rows)
            else:
                counter = keras_internals.iterations(self._built.optimizer)
                tf_internals.assign(counter, np.asarray(backends.active().variables.read(counter) + 1))
        except BaseException:
            put_back()
            raise
        self._has_counted = True

        for i, change in direct.items():
            _add(keras_internals.storage(plan.weights[i].variable), change)
            constraints.enforce(plan.weights[i].variable, _rows(change) if i in by_rows else None)
        if backends.active().devices.of(plan.model)[1:]:
            moved = {id(plan.weights[i].variable): _rows(change) for i, change in by_rows.items()}
            backends.active().devices.mirror((plan.weights[i].variable for i in changes), moved)

    def _put_back(self, built: _Built, has_counted: bool, holds_large_values: bool) -> None:
        self._built, self._has_counted, self._holds_large_values = built, has_counted, holds_large_values

    def state(self, weights: Sequence[Any]) -> dict[str, Any]:
        """For a checkpoint, in which weights go by their position among these."""
        self._follow_settings()  # the slots must be those of the config that is stored with them
        positions = {id(weight): i for i, weight in enumerate(weights)}
        by_row = self._moments_by_row()
        state: dict[str, Any] = {
            "weights": [positions[id(variable)] for variable in self._built.weights],
            "iterations": int(keras_internals.iterations(self._built.optimizer).numpy()),
            "slots": [
                self._places[id(by_row[id(slot)])].stored(slot)
                if id(slot) in by_row
                else backends.active().variables.read(slot)
                for slot in self._slots()
            ],
        }
        if by_row:
            state["by_row"] = [positions[id(weight)] for weight in self._built.weights if id(weight) in self._places]
        if self.model_holds_averages():
            set_aside = [self._swap.set_aside.get(id(variable)) for variable in self._built.weights]
            state["unaveraged"] = [None if value is None else tf_internals.view(value) for value in set_aside]
        return state

    def prepare_for(self, state: Mapping[str, Any], weights: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> bool:
        """Makes room for a stored state, and says whether it fits. The weights may have grown from these `shapes`."""
        self._places = {id(weights[i]): MomentPlaces() for i in state.get("by_row", ())}
        if not all(self._is_lazy_for(weights[i]) for i in state.get("by_row", ())):
            return False
        self._build([weights[i] for i in state["weights"]])
        unaveraged = zip(state["weights"], state.get("unaveraged", ()), strict=False)
        if any(value is not None and value.shape != shapes[i] for i, value in unaveraged):
            return False
        by_row, growth = self._moments_by_row(), {(shapes[i], tuple(weights[i].shape)) for i in state["weights"]}

        def fits(slot: tf.Variable, value: Any) -> bool:
            if id(slot) in by_row:
                return isinstance(value, Rows) and value.values.shape == (len(value.rows), *slot.shape[1:])
            return value.shape == tuple(slot.shape) or (value.shape, tuple(slot.shape)) in growth

        return len(self._slots()) == len(state["slots"]) and all(map(fits, self._slots(), state["slots"]))

    def restore(self, state: Mapping[str, Any]) -> None:
        """For a model that has the stored weights."""
        keras_internals.iterations(self._built.optimizer).assign(state["iterations"])
        by_row = self._moments_by_row()
        for slot, value in zip(self._slots(), state["slots"], strict=True):
            if id(slot) in by_row:
                self._places[id(by_row[id(slot)])].restore(slot, value)
            else:
                table_memory.fill(slot, value)
        self._swap.set_aside = {}
        for weight, value in zip(self._built.weights, state.get("unaveraged", ()), strict=False):
            if value is not None:
                whole = np.array(backends.active().variables.read(weight))
                whole[tuple(map(slice, value.shape))] = value
                self._swap.set_aside[id(weight)] = tf.constant(whole)
        self._forget_moved_rows()
        self._has_counted = True
        slots = (backends.active().variables.read(slot) for slot in self._slots())
        self._holds_large_values = not all(map(overflow.holds_moderate_values, slots))

    def _forget_moved_rows(self, but: Collection[RowStep] = ()) -> None:
        for step in self._built.row_steps.values():
            if step not in but:
                step.forget()

    def _slots(self) -> list[tf.Variable]:
        optimizer = self._built.optimizer
        every = map(
            keras_internals.storage, keras_internals.optimizer_variables(optimizer) if self._built.weights else ()
        )
        return [v for v in every if v is not keras_internals.iterations(optimizer) and not _RATE.search(v.name)]

    def _keep(self, undo: Undo, plan: ModelPlan, moving: Collection[int], by_rows: Mapping[int, Change]) -> None:
        """Notes the values of these weights and of the optimizer: of a table in `by_rows`, just the changed rows."""
        for i in moving:
            variable = keras_internals.storage(plan.weights[i].variable)
            if i in by_rows:
                undo.keep_rows(variable, _rows(by_rows[i]))
            else:
                undo.keep(variable)
        by_row = self._moments_by_row()
        for slot in map(keras_internals.storage, keras_internals.optimizer_variables(self._built.optimizer)):
            if (table := by_row.get(id(slot))) is not None:
                alike = [i for i in moving if plan.weights[i].variable is table]
            else:
                alike = [i for i in moving if plan.weights[i].shape == slot.shape]
            if alike and all(i in by_rows for i in alike):
                rows = np.concatenate([_rows(by_rows[i]) for i in alike])
                undo.keep_rows(slot, rows if table is None else self._places[id(table)].of(rows).numpy())
            else:
                undo.keep(slot)

    def _keep_moments_by_row(self, tables: Sequence[Any]) -> None:
        """For those that are large, under `LazyAdam`, and have no moments yet."""
        for table in tables:
            is_new = id(table) not in self._built.movers and id(table) not in self._places
            if is_new and lazy_moments.is_worthwhile(table) and self._is_lazy_for(table):
                self._places[id(table)] = MomentPlaces()

    def _is_lazy_for(self, weight: Any) -> bool:
        """A subclass may use the moments in a way of its own."""
        return type(optimizers.stepping(self.given, weight)) is LazyAdam

    def _moments_by_row(self) -> dict[int, Any]:
        """By `id` of each such slot, its table."""
        tables = [weight for weight in self._built.weights if id(weight) in self._places]
        return {id(slot): t for t in tables for slot in lazy_moments.moments(self._built.movers[id(t)], t)}

    def _follow_settings(self) -> None:
        self._build([])

    def _build(self, variables: Sequence[Any]) -> None:
        """Builds again if layers have been unfrozen or settings have changed, and keeps all state that still counts."""
        old = self._built
        weights = old.weights + [variable for variable in variables if id(variable) not in old.movers]
        if not weights or (len(weights) == len(old.weights) and self._settings(weights) == old.settings):
            return
        with (
            tf_internals.outside_strategy(),
            tf_internals.on_first_replicas(),
            keras_internals.resizable_moments(self._places),
        ):
            optimizer = self._built_anew(weights)
            movers = {id(weight): optimizers.stepping(optimizer, weight) for weight in weights}
            for mover in set(movers.values()):
                keras_internals.prepare_rate(mover)
            if self._has_counted:
                keras_internals.iterations(optimizer).assign(keras_internals.iterations(old.optimizer))
            for weight in weights:
                keras_internals.start_copies(movers[id(weight)], weight)
            for source, target in {(old.movers[id(weight)], movers[id(weight)]) for weight in old.weights}:
                keras_internals.carry_over(source, target)
        self._built = _Built(optimizer, weights, movers, self._settings(weights))

    def _settings(self, weights: Sequence[Any]) -> list[Any]:
        return [optimizers.settings(inner) for inner in optimizers.all_stepping(self.given, weights)]

    def _built_anew(self, weights: Sequence[Any]) -> Any:
        inner = optimizers.all_stepping(self.given, weights)
        if not any(map(keras_internals.is_built, inner)) and not tf_internals.strategy(
            self.given
        ):  # a copy is free of that
            keras_internals.build_optimizer(self.given, weights)
            return self.given
        fresh = optimizers.FreshOptimizer(self.given, [(weight, weight) for weight in weights])
        fresh.build(weights)
        for original, copy in fresh.pairs:
            keras_internals.share_rate(original, copy)
        return fresh.optimizer

    def _step_safely(self, plan: ModelPlan, changes: Mapping[int, Change], by_rows: Mapping[int, Change]) -> None:
        variables = [plan.weights[i].variable for i in changes]
        movers = list(dict.fromkeys(self._built.movers[id(variable)] for variable in variables))
        called_rates = {mover: keras_internals.called_rate(mover) for mover in movers}
        largest_rate = max(abs(called_rates[mover] or _fixed_rate(mover)) for mover in movers)
        safe = not self._holds_large_values and all(overflow.is_tame(mover, largest_rate) for mover in movers)
        safe = safe and all(
            overflow.is_moderate(keras_internals.storage(variable), change, largest_rate)
            for variable, change in zip(variables, changes.values(), strict=True)
        )
        kept = Undo()
        if not safe:
            self._keep(kept, plan, changes, by_rows)
        row_steps = self._row_steps(plan, {i: change for i, change in changes.items() if i not in by_rows})
        self._forget_moved_rows(but=row_steps.values())
        moves = [
            step.prepare(changes[i], called_rates[self._built.movers[id(plan.weights[i].variable)]])
            for i, step in row_steps.items()
        ]
        rest = [i for i in changes if i not in row_steps]
        self._step(
            [plan.weights[i].variable for i in rest],
            [changes[i] for i in rest],
            [i in by_rows for i in rest],
            called_rates,
        )
        for move in moves:
            move()
        self._holds_large_values = not overflow.check_step(kept, self.given)

    def _row_steps(self, plan: ModelPlan, changes: Mapping[int, Change]) -> dict[int, RowStep]:
        found, made, use_xla = {}, self._built.row_steps, plan.config.jit_compile is not False
        for i, change in changes.items():
            weight = plan.weights[i].variable
            if row_step.applies(mover := self._built.movers[id(weight)], weight, change):
                if (id(weight), use_xla) not in made:
                    with tf_internals.outside_strategy():
                        made[id(weight), use_xla] = RowStep(mover, weight, use_xla)
                found[i] = made[id(weight), use_xla]
        return found

    def _step(
        self, variables: list[Any], changes: list[Change], by_rows: list[bool], rates: Mapping[Any, float | None]
    ) -> None:
        """`rates` has each optimizer that moves a variable, with its rate if that comes from a Python function."""
        built = self._built
        arguments = [list(map(tf.constant, _arrays(change))) for change in changes]
        fed_rates = [tf.constant(rate, keras.backend.floatx()) for rate in rates.values() if rate is not None]

        def step(arguments: list[list[tf.Tensor]], fed_rates: list[tf.Tensor]) -> None:
            pairs: dict[Any, list[tuple[Any, Any]]] = {mover: [] for mover in rates}
            for variable, only_rows, arrays in zip(variables, by_rows, arguments, strict=True):
                mover = built.movers[id(variable)]
                sliced = only_rows or (isinstance(mover, LazyAdam) and len(arrays) > 1)
                pairs[mover].append((_gradient(keras_internals.storage(variable), sliced, arrays), variable))
            # Wrappers are passed by: there is no loss to scale, and a MultiOptimizer would allow no frozen layer.
            fed = iter(fed_rates)
            for mover, rate in rates.items():
                tables = {
                    keras_internals.slot_index(mover, v): self._places[id(v)].of
                    if id(v) in self._places
                    else tf.identity
                    for g, v in pairs[mover]
                    if isinstance(g, tf.IndexedSlices)
                }
                with keras_internals.attributes(mover, **({"_tables": tables} if isinstance(mover, LazyAdam) else {})):
                    fed_rate = None if rate is None else next(fed)
                    if pairs[mover]:
                        keras_internals.apply_unscaled(mover, pairs[mover], fed_rate)
            counter = keras_internals.iterations(built.optimizer)
            if not any(counter is keras_internals.iterations(mover) for mover in rates):
                counter.assign_add(1)

        key = tuple(zip(map(id, variables), by_rows, map(len, arguments), strict=True))
        if key not in built.steps:
            specs = [[tf.TensorSpec([None, *t.shape[1:]][: t.shape.rank], t.dtype) for t in ts] for ts in arguments]
            built.steps[key] = tf.function(step, autograph=False).get_concrete_function(specs, fed_rates)
        built.steps[key](arguments, fed_rates)


def _uses(optimizer: Any, *settings: str) -> bool:
    return any(getattr(optimizer, name, None) for name in settings)


def _moves_only_changed_rows(optimizer: Any) -> bool:
    known = isinstance(optimizer, LazyAdam) or optimizers.is_stock(optimizer, "SGD", "Adagrad")
    return known and not _uses(optimizer, *_SPREADING)


def _fixed_rate(optimizer: Any) -> float:
    """A schedule takes too long to evaluate, and counts as a rate of 1."""
    rate = keras_internals.rate_setting(optimizer)
    return float(tf_internals.read(rate)) if keras_internals.is_variable(rate) else 1.0


def _is_by_rows(change: Change) -> bool:
    return isinstance(change, TableChange) and not change.shrink


def _rows(change: Change) -> np.ndarray:
    assert isinstance(change, TableChange)
    return np.concatenate([piece.rows for piece in change.pieces])


def _moved_rows(weight: Any, change: Change) -> TableChange:
    """The rows whose change is not zero, which are the same however the table travelled."""
    if isinstance(change, TableChange) and not change.shrink:
        rows, values, _ = sum_of_pieces(change.pieces)
    else:
        values = table_memory.as_dense(weight, *change) if isinstance(change, TableChange) else change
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
        table_memory.move(variable, change.shrink, change.pieces)
    elif variable.dtype.is_floating:
        tf.raw_ops.AssignAddVariableOp(
            resource=variable.handle, value=tf_internals.tensor(change.astype(variable.dtype.as_numpy_dtype))
        )
    else:  # such as a counter
        variable.assign(np.rint(variable.numpy() + change).astype(variable.dtype.as_numpy_dtype))
