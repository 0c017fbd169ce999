"""The Keras optimizer that holds the server's state, and its step. The step is written once, for every backend."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.device.sums import DeviceChange
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.variables_contract import Moved, Tensor
from keras_fed.core.rows import sum_of_pieces
from keras_fed.keras_internals import ops
from keras_fed.optimizers import LazyAdam
from keras_fed.server.weights import lazy_moments, row_step
from keras_fed.server.weights.lazy_moments import MomentPlaces
from keras_fed.server.weights.row_step import RowStep
from keras_fed.server.weights.table_memory import TableChange, WeightChange

# By name, since a copy that shares the user's rate still lists the variable that it was made with.
_RATE = re.compile(r"learning_rate(_\d+)?$")

Places = Mapping[int, MomentPlaces]  # by `id` of each table whose moments have only the rows that moved
Rates = Mapping[Any, float | None]  # by optimizer: its rate if that comes from a Python function


@dataclasses.dataclass(frozen=True)
class BuiltOptimizer:
    """An optimizer that is built for some weights and settings. It is replaced when either changes.

    Attributes:
        optimizer: At first the user's own. Keras builds an optimizer only once, so later it is a copy.
        movers: By `id` of each weight, the optimizer inside any wrappers that moves it.
        settings: The settings of the user's optimizer, on which the slots and the compiled steps depend.
        steps: The compiled steps, by the weights that they move and the form of the changes.
        row_steps: By `id` of a large table, and by whether XLA may be used: the step that skips its idle rows.
    """

    optimizer: Any
    weights: list[Any] = dataclasses.field(default_factory=list)
    movers: dict[int, Any] = dataclasses.field(default_factory=dict)
    settings: list[Any] = dataclasses.field(default_factory=list)
    steps: dict[Any, Callable[..., None]] = dataclasses.field(default_factory=dict)
    row_steps: dict[tuple[int, bool], RowStep] = dataclasses.field(default_factory=dict)

    @property
    def counter(self) -> Any:
        """The variable that counts the steps."""
        return keras_internals.iterations(self.optimizer)

    def slots(self) -> list[Any]:
        """Returns the variables that hold the optimizer's state, except for its step count and its rates."""
        every = keras_internals.optimizer_variables(self.optimizer) if self.weights else ()
        held = map(keras_internals.storage, every)
        return [v for v in held if v is not self.counter and not _RATE.search(keras_internals.path(v))]

    def rebuilt(self, given: Any, variables: Sequence[Any], places: Places, keeps_count: bool) -> BuiltOptimizer:
        """Returns one that also moves these variables and has the settings of `given`, or itself if it does already.

        All state that still applies is carried over.
        """
        weights = self.weights + [variable for variable in variables if id(variable) not in self.movers]
        if not weights or (len(weights) == len(self.weights) and _settings(given, weights) == self.settings):
            return self
        backend = backends.active()
        with (
            backend.devices.first_copies(),
            backend.steps.beside(weights),
            keras_internals.resizable_moments(places, backend.steps.resizable),
        ):
            optimizer = _built_anew(given, weights)
            movers = {id(weight): optimizers.stepping(optimizer, weight) for weight in weights}
            for mover in set(movers.values()):
                keras_internals.prepare_rate(mover)
            if keeps_count:
                backend.variables.write(keras_internals.iterations(optimizer), backend.variables.snapshot(self.counter))
            for weight in weights:
                keras_internals.start_copies(movers[id(weight)], weight)
            for source, target in {(self.movers[id(weight)], movers[id(weight)]) for weight in self.weights}:
                keras_internals.carry_over(source, target)
        return BuiltOptimizer(optimizer, weights, movers, _settings(given, weights))

    def forget_moved_rows(self, but: Collection[RowStep] = ()) -> None:
        """Tells the row steps that other code may have written to their slots."""
        for step in self.row_steps.values():
            if step not in but:
                step.forget()

    def step(
        self,
        plan: ModelPlan,
        changes: Mapping[int, WeightChange],
        by_rows: Collection[int],
        rates: Rates,
        places: Places,
    ) -> None:
        """Takes one step, with the negated changes as gradients.

        Args:
            by_rows: The positions of the tables in which only the changed rows move.
            rates: Has each optimizer that moves one of these weights.
        """
        weights = {i: plan.weights[i].variable for i in changes}
        row_steps = {
            i: self._row_step(weight, use_xla=plan.config.jit_compile is not False)
            for i, weight in weights.items()
            if i not in by_rows and row_step.applies(self.movers[id(weight)], weight, changes[i])
        }
        self.forget_moved_rows(but=row_steps.values())
        moves = [step.prepare(changes[i], rates[self.movers[id(weights[i])]]) for i, step in row_steps.items()]

        rest = [i for i in changes if i not in row_steps]
        variables, arguments = [weights[i] for i in rest], [_arrays(changes[i]) for i in rest]
        sliced = [
            i in by_rows or (isinstance(self.movers[id(weights[i])], LazyAdam) and isinstance(changes[i], TableChange))
            for i in rest
        ]
        fed_rates = [np.array(rate, keras.backend.floatx()) for rate in rates.values() if rate is not None]
        key = tuple(zip(map(id, variables), sliced, (i in by_rows for i in rest), map(len, arguments), strict=True))
        if key not in self.steps:
            step_function = self._step_function(variables, sliced, rates, places)
            moved = [self._moved(weights[i], i in by_rows, places) for i in rest]
            held = [v for each in (self.optimizer, *rates) for v in keras_internals.optimizer_variables(each)]
            state = [*held, *(weight.variable for weight in plan.weights)]  # a constraint may read any weight
            self.steps[key] = backends.active().steps.compile(step_function, moved, state, arguments, fed_rates)
        self.steps[key](arguments, fed_rates)
        for move in moves:
            move()

    def _moved(self, weight: Any, by_rows: bool, places: Places) -> Moved:
        mover = self.movers[id(weight)]
        only_rows = by_rows and getattr(weight, "constraint", None) is None
        if id(weight) in places:
            return Moved(weight, lazy_moments.moments(mover, weight), only_rows, places[id(weight)].map)
        slots = keras_internals.slots_of(mover, weight).values()
        return Moved(weight, [slot for slot in slots if slot.shape[:1] == weight.shape[:1]], only_rows, None)

    def _row_step(self, weight: Any, use_xla: bool) -> RowStep:
        if (id(weight), use_xla) not in self.row_steps:
            with backends.active().devices.first_copies():
                self.row_steps[id(weight), use_xla] = RowStep(self.movers[id(weight)], weight, use_xla)
        return self.row_steps[id(weight), use_xla]

    def _step_function(self, variables: list[Any], sliced: list[bool], rates: Rates, places: Places) -> Callable:
        """Returns the step as a function of tensors. `sliced` says which gradients are to be given as rows."""

        def step(arguments: list[list[Tensor]], fed_rates: list[Tensor]) -> None:
            pairs: dict[Any, list[tuple[Any, Any]]] = {mover: [] for mover in rates}
            tables: dict[Any, dict[int, Callable]] = {mover: {} for mover in rates}  # for `LazyAdam._tables`
            for variable, as_rows, arrays in zip(variables, sliced, arguments, strict=True):
                mover = self.movers[id(variable)]
                pairs[mover].append((_gradient(variable, as_rows, arrays), variable))
                if as_rows and arrays[1] is not None:  # without rows, the backend has left out all that stay
                    place_of = places[id(variable)].map.in_step if id(variable) in places else lambda rows: rows
                    tables[mover][keras_internals.slot_index(mover, variable)] = place_of
            # This goes around any wrappers: there is no loss to scale, and a MultiOptimizer allows no frozen layer.
            fed = iter(fed_rates)
            for mover, rate in rates.items():
                fed_rate = None if rate is None else next(fed)
                lent = {"_tables": tables[mover]} if isinstance(mover, LazyAdam) else {}
                if pairs[mover]:
                    with keras_internals.attributes(mover, **lent):
                        keras_internals.apply_unscaled(mover, pairs[mover], fed_rate)
            if not any(self.counter is keras_internals.iterations(mover) for mover in rates):
                self.counter.assign_add(1)

        return step


def _settings(given: Any, weights: Sequence[Any]) -> list[Any]:
    return [optimizers.settings(inner) for inner in optimizers.all_stepping(given, weights)]


def _built_anew(given: Any, weights: Sequence[Any]) -> Any:
    """Builds the user's optimizer for these weights, or a copy if it is built already or tied to several devices."""
    is_built = any(map(keras_internals.is_built, optimizers.all_stepping(given, weights)))
    if not is_built and not backends.active().devices.is_distributed(given):
        keras_internals.build_optimizer(given, weights)
        return given
    fresh = optimizers.FreshOptimizer(given, [(weight, weight) for weight in weights])
    fresh.build(weights)
    for original, copy in fresh.pairs:
        keras_internals.share_rate(original, copy)
    return fresh.optimizer


def _arrays(change: WeightChange) -> list[Any]:
    """Returns a change as arguments of the compiled step: its values, and for a table also its rows and shrinkage."""
    if isinstance(change, DeviceChange):
        return [change.tensor]
    if not isinstance(change, TableChange):
        return [change]
    rows, values, _ = sum_of_pieces(change.pieces)
    return [values, rows, np.array(change.shrink, np.float32)]


def _gradient(weight: Any, as_rows: bool, arrays: list[Tensor]) -> Any:
    """Returns the gradient for what `_arrays` gave."""
    steps, dtype = backends.active().steps, keras_internals.dtype_of(weight).name
    values = -ops.cast(arrays[0], dtype)
    if len(arrays) == 1:
        return ops.reshape(values, tuple(weight.shape))  # which tells the compiler the length
    _, rows, shrink = arrays
    if as_rows:
        return steps.row_gradient(weight, rows, values)
    return steps.add_rows(-ops.cast(shrink, dtype) * keras_internals.storage(weight), rows, values)
