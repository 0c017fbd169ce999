"""One client's training as pure functions: its start, a step, and its end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
from jax import lax

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.loops import loss_scale, randomness
from keras_fed.backends.common.loops.algorithm_hooks import AlgorithmHooks
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.jax.loops import id_checks
from keras_fed.backends.jax.sparsity.replay import CompactStep
from keras_fed.backends.jax.tracing.trace import JaxprStep
from keras_fed.core.update import Key
from keras_fed.errors import Error, ModelError, gist
from keras_fed.plumbing.muting import muted

Values = dict[int, Any]  # by the number of a variable. A weight's number is its position in the plan


class ClientValues(NamedTuple):
    """All that changes while a client trains."""

    values: Values
    carry: Any  # the algorithm's
    id_notes: Any = None  # as in `id_checks`


class BatchStep:
    """A trace of the model's step, with the *parts* that it takes: a batch's arrays, then the ids of each lookup.

    Attributes:
        specs: Of the parts.
        lookups: For each sparse table, the numbers of the parts with its ids.
    """

    def __init__(self, traced: JaxprStep, plan: ModelPlan) -> None:
        self.traced, self.replay, self.specs = traced, CompactStep(traced, plan), list(traced.specs)
        self.lookups: dict[Table, range] = {}
        for table in plan.sparse_tables():
            self.lookups[table] = range(len(self.specs), len(self.specs) + len(self.replay.id_specs[table]))
            self.specs += self.replay.id_specs[table]


class LocalTraining:
    """The model's traced step, joined to a fresh optimizer and to the algorithm.

    Variables only name things here. Their values go in and come out, and those of a sparse table may have any number
    of rows.

    Attributes:
        variables: The weights, with a stand-in for each sparse one, then all others that a client uses.
        optimizer: A fresh copy of the model's optimizer, or None if the step has no gradients.
        table_of: The table of each sparse weight and of each of its slots.
        by_batch: The tables in which a step changes only the rows that its batch reads, and needs no others.
        written: The variables that a client changes.
        shared: The variables that all clients start from the same value.
        metrics, seeds, local: The metrics' variables, the seed generators' and the dense weights that stay on clients.
        scale: The variable with a dynamic loss scale, or None.
        unchecked: The ranges of the ids and labels that the steps have to check.
    """

    def __init__(self, plan: ModelPlan, metrics: MetricState) -> None:
        self.plan, self.plain, self.hooks, step = plan, metrics.plain_shapes, AlgorithmHooks(plan), plan.step
        weights, self._lock = list(enumerate(plan.weights)), threading.RLock()
        own = [keras_internals.stand_in(w.variable, (1, *w.shape[1:])) if w.sparse else w.variable for _, w in weights]
        self._trained = [i for i, w in weights if step.has_gradient(w.variable)]
        self._fresh = self._fresh_optimizer([(own[i], plan.weights[i].variable) for i in self._trained])
        self.optimizer: Any = self._fresh and self._fresh.optimizer
        state = keras_internals.optimizer_variables(self.optimizer) if self._fresh else []
        seeds = randomness.seed_states(plan.model, step.variables)
        named = keras_internals.distinct([*(w.variable for _, w in weights), *step.variables, *metrics.variables])
        named = keras_internals.distinct([*named, *seeds, *state])
        self.variables = own + named[len(own) :]
        self._numbers = {id(v): i for listed in (named, own) for i, v in enumerate(listed)}
        self._named, self._state = named, self._numbers_of(state)

        self.table_of = {i: w.table for i, w in weights if w.sparse and w.table}
        for i in self.table_of.keys() & self._trained:
            slots = keras_internals.slots_of(optimizers.stepping(self.optimizer, own[i]), own[i]).values()
            self.table_of |= dict.fromkeys(self._numbers_of(slots), self.table_of[i])
        self.by_batch = [table for table in plan.sparse_tables() if self._changes_by_batch(table)]
        self.metrics, self.seeds = self._numbers_of(metrics.variables), self._numbers_of(seeds)
        self.local = [i for i, w in weights if w.local and not w.sparse]
        changed = [*self._trained, *self._state, *self.metrics, *(i for i, w in weights if w.changes)]
        self.written = {*changed, *self._numbers_of(filter(step.assigns, step.variables))}
        used = self.written | {*self._numbers_of(step.variables)}
        self.shared = sorted(used - {*self.seeds, *self.local, *(i for i, w in weights if w.sparse)})
        scale = keras_internals.loss_scale_variable(self.optimizer)
        self.scale = None if scale is None else self._numbers[id(scale)]
        self.unchecked = id_checks.unchecked_ranges(plan)

    def _numbers_of(self, variables: Any) -> list[int]:
        return [self._numbers[id(variable)] for variable in variables]

    def _fresh_optimizer(self, pairs: Sequence[tuple[Any, Any]]) -> optimizers.FreshOptimizer | None:
        if not pairs:
            return None
        with _explained():
            fresh = optimizers.FreshOptimizer(self.plan.model.optimizer, pairs, self.plan.config.algorithm.plain_sgd)
            fresh.build([variable for variable, _ in pairs])
        return fresh

    def _changes_by_batch(self, table: Table) -> bool:
        positions = self.plan.positions(table)
        stepping = [optimizers.stepping(self.optimizer, self.variables[i]) for i in positions if i in self._trained]
        return not (table.has_proxy_row or any(self.plan.weights[i].in_algorithm for i in positions)) and all(
            optimizers.is_stock(optimizer, "SGD", "Adagrad")
            and not any(getattr(optimizer, name, 0) for name in ("momentum", "use_ema", "gradient_accumulation_steps"))
            for optimizer in stepping
        )

    def set_rates(self, round_index: int) -> None:
        if self._fresh:
            self._fresh.set_rates(lambda original: optimizers.rate_in_round(original, round_index))

    def begin(self, values: Values, payloads: Mapping[Key, Any], round_index: Any) -> ClientValues:
        """Starts the optimizer and the algorithm from the values that a client has received."""
        values, notes = dict(values), id_checks.none_wrong(self.unchecked)
        if not self._fresh:
            return ClientValues(values, {}, notes)
        with self._bound(values):
            self._fresh.start([self.variables[i] for i in self._trained if i in values])
        with self._bound(values):
            carry = self.hooks.begin(self._for_hooks(values), payloads, self.optimizer, round_index)
        return jax.tree.map(
            lambda value: lax.convert_element_type(value, value.dtype), ClientValues(values, carry, notes)
        )

    def step(
        self, step: BatchStep, client: ClientValues, fixed: Values, parts: Sequence[Any], size: Any, round_index: Any
    ) -> tuple[ClientValues, list[Any]]:
        """Takes a step, and also returns its plain numbers. `fixed` has the values that no client changes."""
        values, carry = dict(client.values), client.carry

        def counters() -> dict[str, Any]:
            held = keras_internals.scalar_state(self.optimizer) if self._fresh else {}
            return {name: values[self._numbers[id(variable)]] for name, variable in held.items()}

        def update(given: Mapping[int, Any], now: Mapping[int, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
            nonlocal carry
            values.update({self._numbers[key]: value for key, value in now.items()})
            gradients = {self._numbers[key]: gradient for key, gradient in given.items()}
            if self.hooks.changes_gradients:
                seen = {i: gradients.pop(i) for i in self.hooks.positions if i in gradients}
                with self._bound(values):
                    weights = self._for_hooks(values)
                    seen, carry = self.hooks.gradients(seen, weights, carry, self.optimizer, round_index, size)
                gradients |= seen
            self._apply(values, gradients)
            return {id(self._named[i]): values[i] for i in self._trained}, counters()

        before = {id(self._named[i]): value for i, value in (fixed | values).items() if i not in self._state}
        ids = {table: [parts[k] for k in numbers] for table, numbers in step.lookups.items()}
        after, logs = step.replay(before, counters(), parts[: len(step.traced.specs)], ids, update)
        values |= {i: after[id(self._named[i])] for i in values if id(self._named[i]) in after}
        result = jax.tree.map(
            lambda new, old: jnp.asarray(new, old.dtype), client._replace(values=values, carry=carry), client
        )
        return result, [logs[name] for name in self.plain]

    def end(
        self, client: ClientValues, start: Values, payloads: Mapping[Key, Any], round_index: Any
    ) -> tuple[Values, dict[Key, Any], tuple[Any, ...]]:
        """Returns the weights' changes, the payloads that go up or stay, and the result of any `loss_scale.retry`.

        For a weight of integers it returns the value, since JAX may lack a type that holds every change.
        """
        values = dict(client.values)
        if self._fresh:
            with self._bound(values):
                last = self.hooks.last_gradients(self._for_hooks(values), client.carry, self.optimizer, round_index)
            self._apply(values, last)
            with self._bound(values):
                self.optimizer.finalize_variable_values([self.variables[i] for i in self._trained])
        with self._bound(values):
            weights, at_start = self._for_hooks(values), self._for_hooks(start)
            ended, sent = self.hooks.end(weights, at_start, client.carry, payloads, self.optimizer, round_index)
            retry = () if self.scale is None else loss_scale.retry(self.optimizer, start[self.scale])
        changes = {i: values[i] for i, weight in enumerate(self.plan.weights) if weight.changes and i in values}
        return {i: ended[i] if i in ended else _change(value, start[i]) for i, value in changes.items()}, sent, retry

    def _for_hooks(self, values: Values) -> Values:
        return {i: values[i] for i in self.hooks.positions}

    def _apply(self, values: Values, gradients: Values) -> None:
        if not gradients:
            return
        state = self._numbers_of(self.optimizer.variables)
        with _explained(), self._bound(values), muted("Gradients do not exist"):
            weights, after = self.optimizer.stateless_apply(
                [self.variables[i].value for i in state],
                [gradients.get(i) for i in self._trained],
                [self.variables[i].value for i in self._trained],
            )
        values |= {i: new for i, new in zip([*self._trained, *state], [*weights, *after], strict=True) if i in values}

    @contextlib.contextmanager
    def _bound(self, values: Values) -> Iterator[None]:
        """Gives the optimizer and its weights these values, and afterwards writes back what was assigned to them."""
        numbers = [i for i in (*self._trained, *self._state) if i in values]
        with self._lock, contextlib.ExitStack() as shapes:
            for i in self.table_of.keys() & numbers:
                shapes.enter_context(keras_internals.attributes(self.variables[i], _shape=values[i].shape))
            mapping = [(self.variables[i], values[i]) for i in numbers]
            with keras.StatelessScope(mapping, initialize_variables=False) as scope:
                yield
        values |= {i: scope.get_current_value(self.variables[i]) for i in numbers}


def _change(after: Any, before: Any) -> Any:
    if not jnp.issubdtype(after.dtype, jnp.floating):
        return after
    dtype = after.dtype if after.dtype.itemsize >= 4 else jnp.float32
    return jnp.where(after == before, 0, after.astype(dtype) - before.astype(dtype))  # a mask may be -inf


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"The client optimizer cannot take a step on this model ({gist(error)}). "
            "Check that model.fit works with it, or choose other settings for it."
        ) from error
