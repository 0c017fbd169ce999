"""Moves the global weights by a round's change, through the server's optimizer, and saves and restores its state."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.core.rows import Rows
from keras_fed.optimizers import LazyAdam
from keras_fed.plumbing import interrupts
from keras_fed.server import schedules
from keras_fed.server.weights import constraints, lazy_moments, overflow, table_memory
from keras_fed.server.weights.built_optimizer import BuiltOptimizer
from keras_fed.server.weights.lazy_moments import MomentPlaces
from keras_fed.server.weights.moving_average import AverageSwap
from keras_fed.server.weights.table_memory import WeightChange, is_by_rows, rows_of
from keras_fed.server.weights.undo import Undo

_UNDO_BYTES = 2**26  # the most that is copied of tables that move as a whole, so that a round can be taken back
# With any of these settings, an optimizer goes over all rows of a table.
_SPREADING = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps", "clipvalue")

Changes = Mapping[int, WeightChange]  # by the position of the weight


class ServerOptimizer:
    """Runs the user's `server_optimizer`, which takes a round's aggregated change as a negative gradient.

    Attributes:
        given: The user's optimizer, whose settings count. The state may be in a copy of it.
    """

    def __init__(self, optimizer: Any) -> None:
        self.given = optimizer
        self._built = BuiltOptimizer(optimizer)
        self._has_counted = False  # whether the step count is this run's, which it can be before anything is built
        self._holds_large_values = False  # whether a slot, such as momentum, could make a later step overflow
        self._swap = AverageSwap()
        self._frozen: Collection[int] = ()
        self._places: dict[int, MomentPlaces] = {}  # by `id` of a table whose moments have only the rows that moved

    # Questions about its settings.

    def is_average(self) -> bool:
        """Returns whether this is plain FedAvg, which adds the change and needs no optimizer."""
        if not optimizers.is_stock(self.given, "SGD") or _uses(self.given, *_SPREADING, "clipnorm", "global_clipnorm"):
            return False
        return schedules.fixed_rate(self.given) == 1

    def is_lazy(self) -> bool:
        return any(isinstance(inner, LazyAdam) for inner in optimizers.inside(self.given))

    def moves_only_changed_rows(self) -> bool:
        return all(map(_moves_only_changed_rows, optimizers.inside(self.given)))

    def schedule_end(self, rounds: int) -> int | None:
        """Returns after how many of the next `rounds` its schedule has run down to 0, or None if it does not."""
        stepping = optimizers.inside(self.given)
        # A schedule counts steps, and with gradient accumulation a step takes several rounds.
        per_step = max(getattr(inner, "gradient_accumulation_steps", None) or 1 for inner in stepping)
        first, waiting = divmod(self._count() if self._has_counted else 0, per_step)
        end = schedules.end(stepping, first, rounds and (waiting + rounds - 1) // per_step + 1)
        return end and end * per_step - waiting

    def _count(self) -> int:
        return int(backends.active().variables.read(self._built.counter))

    # The start and the end of a fit.

    def begin_fit(self, model: keras.Model) -> None:
        """See `WeightStore.begin_fit`. Under Keras 2, only the `model` can tell which of its weights are frozen."""
        self._build()
        self._built.forget_moved_rows()
        trainable = self._built.weights if not model.built else model.trainable_weights
        self._frozen = set(map(id, self._built.weights)) - {id(weight) for weight in trainable if weight.trainable}
        with interrupts.deferred():
            self._swap.to_training(self._averages(), self._frozen)

    def end_fit(self) -> None:
        with interrupts.deferred():
            self._swap.to_averages(self._averages(), self._frozen)

    def model_holds_averages(self) -> bool:
        return bool(self._swap.set_aside)

    def _averages(self) -> list[tuple[Any, Any]]:
        """Returns each weight that has a moving average, with the variable that holds it."""
        pairs = ((w, keras_internals.moving_average(self._built.movers[id(w)], w)) for w in self._built.weights)
        return [(weight, average) for weight, average in pairs if average is not None]

    # A round.

    def apply(self, plan: ModelPlan, changes: Changes, undo: Undo | None) -> None:
        """Moves the weights by their changes. If this raises, neither they nor the optimizer have changed.

        State that gradients do not train, such as BatchNorm's statistics, gets its change added directly. Under plain
        FedAvg, all weights do.
        """
        average = self.is_average()
        direct = {i: change for i, change in changes.items() if average or not plan.weights[i].trained}
        stepped = {i: change for i, change in changes.items() if i not in direct}
        for i, change in direct.items():
            overflow.check_sum(plan.weights[i].variable, change)
        by_rows = {i: change for i, change in direct.items() if is_by_rows(change)}  # tables of which only part moves

        put_back = functools.partial(self._put_back, self._built, self._has_counted, self._holds_large_values)
        try:
            if stepped:
                stepped, stepped_by_rows = self._prepare_step(plan, stepped)
                by_rows |= stepped_by_rows
            if undo is not None:
                whole = [plan.weights[i] for i in changes if i not in by_rows]
                undo.possible &= sum(weight.bytes for weight in whole if weight.sparse) <= _UNDO_BYTES
            if undo is not None and undo.possible:
                self._keep(undo, plan, changes, by_rows)
                undo.add(put_back)
            if stepped:  # before the direct changes, since only this can fail
                self._step_safely(plan, stepped, by_rows)
            else:
                self._set_count(self._count() + 1)
        except BaseException:
            put_back()
            raise
        self._has_counted = True

        for i, change in direct.items():
            table_memory.add(plan.weights[i].variable, change)
            constraints.enforce(plan.weights[i].variable, rows_of(change) if i in by_rows else None)
        devices = backends.active().devices
        if devices.of(plan.model)[1:]:
            moved = {id(plan.weights[i].variable): rows_of(change) for i, change in by_rows.items()}
            devices.mirror((plan.weights[i].variable for i in changes), moved)

    def _put_back(self, built: BuiltOptimizer, has_counted: bool, holds_large_values: bool) -> None:
        self._built, self._has_counted, self._holds_large_values = built, has_counted, holds_large_values

    def _set_count(self, count: int) -> None:
        table_memory.fill(self._built.counter, np.array(count))

    def _build(self, variables: Sequence[Any] = ()) -> None:
        """Builds the optimizer again if these variables are new to it, or if the user has changed its settings."""
        self._built = self._built.rebuilt(self.given, variables, self._places, self._has_counted)

    def _prepare_step(self, plan: ModelPlan, changes: Changes) -> tuple[dict[int, WeightChange], Changes]:
        """Builds the optimizer for these changes, and makes room in its moments.

        Returns the changes in the form that it takes, and those among them by which only the listed rows move.
        """
        for table in (plan.weights[i].variable for i in changes if plan.weights[i].table):
            is_new = id(table) not in self._built.movers and id(table) not in self._places
            if is_new and lazy_moments.is_worthwhile(table) and self._is_lazy_for(table):
                self._places[id(table)] = MomentPlaces()
        self._build([plan.weights[i].variable for i in changes])
        prepared, by_rows = {}, {}
        for i, change in changes.items():
            weight = plan.weights[i]
            mover, places = self._built.movers[id(weight.variable)], self._places.get(id(weight.variable))
            if isinstance(mover, LazyAdam) and (weight.table or places):
                change = table_memory.nonzero_rows(weight.variable, change)
            if places:
                places.reserve(rows_of(change), lazy_moments.moments(mover, weight.variable))
            prepared[i] = change
            if is_by_rows(change) and _moves_only_changed_rows(mover):
                by_rows[i] = change
        return prepared, by_rows

    def _step_safely(self, plan: ModelPlan, changes: Changes, by_rows: Changes) -> None:
        """Takes the optimizer's step. If it could overflow, checks its result, and undoes it and raises if it did."""
        variables = [plan.weights[i].variable for i in changes]
        movers = list(dict.fromkeys(self._built.movers[id(variable)] for variable in variables))
        called_rates = {mover: keras_internals.called_rate(mover) for mover in movers}
        largest_rate = max(abs(called_rates[mover] or _rate_or_one(mover)) for mover in movers)
        safe = not self._holds_large_values and all(overflow.is_tame(mover, largest_rate) for mover in movers)
        safe = safe and all(
            overflow.is_moderate(variable, change, largest_rate)
            for variable, change in zip(variables, changes.values(), strict=True)
        )
        kept = Undo()
        if not safe:
            self._keep(kept, plan, changes, by_rows)
        self._built.step(plan, changes, by_rows, called_rates, self._places)
        self._holds_large_values = not overflow.check_step(kept, self.given)

    def _keep(self, undo: Undo, plan: ModelPlan, moving: Collection[int], by_rows: Changes) -> None:
        """Gives `undo` the values of the moving weights and of the optimizer.

        Of a table in `by_rows`, and of its slots, only the changed rows are kept.
        """
        for i in moving:
            variable = keras_internals.storage(plan.weights[i].variable)
            if i in by_rows:
                undo.keep_rows(variable, rows_of(by_rows[i]))
            else:
                undo.keep(variable)
        by_row = self._moments_by_row()
        for slot in map(keras_internals.storage, keras_internals.optimizer_variables(self._built.optimizer)):
            if (table := by_row.get(id(slot))) is not None:
                alike = [i for i in moving if plan.weights[i].variable is table]
            else:  # the slot may belong to any weight of its shape
                shape = tuple(slot.shape)
                alike = [i for i in moving if plan.weights[i].shape == shape]
            if alike and all(i in by_rows for i in alike):
                rows = np.concatenate([rows_of(by_rows[i]) for i in alike])
                undo.keep_rows(slot, rows if table is None else self._places[id(table)].of(rows))
            else:
                undo.keep(slot)

    def _is_lazy_for(self, weight: Any) -> bool:
        """Returns whether `LazyAdam` itself moves this weight. A subclass may use the moments in a way of its own."""
        return type(optimizers.stepping(self.given, weight)) is LazyAdam

    def _moments_by_row(self) -> dict[int, Any]:
        """Returns the tables whose moments have only the rows that moved, by the `id` of each such slot."""
        tables = [weight for weight in self._built.weights if id(weight) in self._places]
        return {id(slot): t for t in tables for slot in lazy_moments.moments(self._built.movers[id(t)], t)}

    # Checkpoints. They refer to a weight by its position among `weights`.

    def state(self, weights: Sequence[Any]) -> dict[str, Any]:
        """Returns the optimizer's state as plain values and arrays, which are valid until its next step."""
        self._build()  # the slots must fit the settings that are stored with them
        variables, built = backends.active().variables, self._built
        positions, by_row = {id(weight): i for i, weight in enumerate(weights)}, self._moments_by_row()
        state: dict[str, Any] = {
            "weights": [positions[id(variable)] for variable in built.weights],
            "iterations": self._count(),
            "slots": [
                self._places[id(by_row[id(slot)])].stored(slot) if id(slot) in by_row else table_memory.current(slot)
                for slot in built.slots()
            ],
        }
        if by_row:
            state["by_row"] = [positions[id(weight)] for weight in built.weights if id(weight) in self._places]
        if self.model_holds_averages():
            set_aside = [self._swap.set_aside.get(id(variable)) for variable in built.weights]
            state["unaveraged"] = [None if value is None else variables.view(value) for value in set_aside]
        return state

    def prepare_for(self, state: Mapping[str, Any], weights: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> bool:
        """Builds a new optimizer's slots for a stored state, and returns whether that state fits them.

        Args:
            shapes: The stored shapes of the `weights`, which may have grown since.
        """
        self._places = {id(weights[i]): MomentPlaces() for i in state.get("by_row", ())}
        if not all(self._is_lazy_for(weights[i]) for i in state.get("by_row", ())):
            return False
        self._build([weights[i] for i in state["weights"]])
        unaveraged = zip(state["weights"], state.get("unaveraged", ()), strict=False)
        if any(value is not None and value.shape != shapes[i] for i, value in unaveraged):
            return False
        by_row, growth = self._moments_by_row(), {(shapes[i], tuple(weights[i].shape)) for i in state["weights"]}

        def fits(slot: Any, value: Any) -> bool:
            if id(slot) in by_row:
                return isinstance(value, Rows) and value.values.shape == (len(value.rows), *slot.shape[1:])
            return value.shape == tuple(slot.shape) or (value.shape, tuple(slot.shape)) in growth

        slots = self._built.slots()
        return len(slots) == len(state["slots"]) and all(map(fits, slots, state["slots"]))

    def restore(self, state: Mapping[str, Any]) -> None:
        """Takes in a state that `prepare_for` has accepted. The model must have the stored weights already."""
        variables, slots, by_row = backends.active().variables, self._built.slots(), self._moments_by_row()
        self._set_count(state["iterations"])
        for slot, value in zip(slots, state["slots"], strict=True):
            if id(slot) in by_row:
                self._places[id(by_row[id(slot)])].restore(slot, value)
            else:
                table_memory.fill(slot, value)
        self._swap.set_aside = {
            id(weight): variables.tensor(table_memory.grown(weight, value))
            for weight, value in zip(self._built.weights, state.get("unaveraged", ()), strict=False)
            if value is not None
        }
        self._built.forget_moved_rows()
        self._has_counted = True
        self._holds_large_values = not all(map(overflow.holds_moderate_values, map(table_memory.current, slots)))


def _uses(optimizer: Any, *settings: str) -> bool:
    return any(getattr(optimizer, name, None) for name in settings)


def _moves_only_changed_rows(optimizer: Any) -> bool:
    known = isinstance(optimizer, LazyAdam) or optimizers.is_stock(optimizer, "SGD", "Adagrad")
    return known and not _uses(optimizer, *_SPREADING)


def _rate_or_one(optimizer: Any) -> float:
    """Returns the rate for the check of overflow. A schedule takes too long to evaluate, and counts as 1."""
    rate = schedules.fixed_rate(optimizer)
    return 1.0 if rate is None else rate
