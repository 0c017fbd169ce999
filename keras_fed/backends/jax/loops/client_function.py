"""The function that XLA compiles: for each client, or stack of clients, its start, its steps and its results.

Every array has a fixed capacity, and loops take as many turns as the call needs. So one compilation serves any number
of clients, steps and rows within those capacities.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from keras_fed.backends.common.device import sums
from keras_fed.backends.jax import accelerators
from keras_fed.backends.jax.loops.id_checks import CheckingRun
from keras_fed.backends.jax.loops.local_training import BatchStep, ClientValues, LocalTraining, Values
from keras_fed.backends.jax.loops.padded_run import CannotPad, rooms_of
from keras_fed.backends.jax.rewrites.cpu_kernels import CPU_KERNELS
from keras_fed.core.update import Key
from keras_fed.errors import gist

_STACK = "clients"  # the name of the axis
_NOWHERE = np.iinfo(np.int32).max  # as the place of a row: reading it gives zeros, and writing it does nothing


class StepShapes(NamedTuple):
    """The shapes of the batches that a function takes, and how many of those."""

    steps: int
    rooms: tuple[tuple[str, int], ...]  # for each symbol of the step
    trace: Any  # the shapes of a batch's arrays, if the step is traced for just those


class CallForm(NamedTuple):
    """All that a function is compiled for."""

    phase: str  # "whole" runs whole clients. "begin", "steps" and "end" run one stack in several calls
    depth: int  # the clients in a stack
    clients: int
    client_rows: tuple[int, ...]  # for each sparse table, or 0 if it changes by batch
    call_rows: tuple[int, ...]
    summed: bool
    shapes: StepShapes | None


class PerClient(NamedTuple):
    """What differs between the clients of a call."""

    spans: Any  # per table: its first row, and how many it has
    values: Values  # dense local weights, seeds and a loss scale
    payloads: dict[int, Any]  # that stay on the client, by their place in the plan
    factor: Any  # its weight in the sums


class CallInputs(NamedTuple):
    """The arguments of a call, other than batches."""

    start: Values
    down: dict[int, Any]  # the payloads that the server sends
    round: Any
    rows: Values  # for each sparse weight, the rows of all clients end to end
    count: Any  # of clients
    clients: PerClient  # with an entry per client


class Tape(NamedTuple):
    """The batches of a call."""

    parts: list[Any]  # for each array of a batch, then for each lookup's ids: the values of all batches end to end
    steps: Any  # per batch: its size, whether it starts an epoch, the size of each symbol, and where each part starts
    bounds: Any  # per client: its first batch, and how many it has


class CallOutputs(NamedTuple):
    """What a call returns."""

    rows: Values  # for each sparse weight that changes: its rows, or their changes unless it changes by batch
    clients: Any  # with an entry per client: dense changes, metrics, payloads, `loss_scale.retry`'s pair, `id_notes`
    running: list[Any]  # as for `sums.with_stack`


class _InPlace(NamedTuple):
    """The tables that change by batch, and their slots. All clients of a call work on their rows of these."""

    rows: Values
    scratch: list[Any]  # for each of these tables, a number per row


class ClientFunction:
    """The function for one `CallForm`, which is compiled when it is first called.

    A table that changes by batch is never copied: each step gathers the rows that its batch reads, trains them as a
    small table, and writes them back. Of any other table, a client trains all its rows, followed by rows of zeros.
    """

    def __init__(self, training: LocalTraining, form: CallForm, step: BatchStep) -> None:
        self._training, self._form, self._batch_step, plan = training, form, step, training.plan
        self._specs, self._lookups = step.specs, step.lookups
        self._tables, self._keys = plan.sparse_tables(), list(plan.payloads)
        self._in_place = {i for i, table in training.table_of.items() if table in training.by_batch}
        self._summed = sums.positions(plan) if form.summed else []
        self._lead = (form.depth,) if form.depth > 1 else ()
        self._kernels = {} if accelerators.names() else CPU_KERNELS
        self._traced_step: tuple[ClosedJaxpr, Any] | None = None
        self._lock, self._is_compiled = threading.Lock(), False
        self._function = getattr(self, f"_{form.phase}")
        if plan.config.jit_compile is False:
            self._function = jax.disable_jit()(self._function)
        else:
            self._function = jax.jit(self._function, donate_argnums=(2,) if form.phase == "steps" else ())

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_compiled:
            with self._lock:  # or each thread would compile it
                if not self._is_compiled:
                    results, self._is_compiled = self._function(*arguments), True
                    return results
        return self._function(*arguments)

    # The phases.

    def _whole(self, given: CallInputs, tape: Tape, running: list[Any]) -> tuple[CallOutputs, list[Any]]:
        """Also returns the plain numbers of each batch."""

        def stack(number: Any, carried: Any) -> Any:
            in_place, outputs, numbers = carried
            client = self._stack_of(given.clients, number)
            state = self._started(given, client)
            bounds = self._stack_of(tape.bounds, number)
            in_place, state, numbers = self._all_steps(given, tape, client, bounds, (in_place, state, numbers))
            return in_place, self._ended(given, client, state, outputs, number), numbers

        first = self._opened(given), self._no_outputs(given, running), self._no_numbers()
        in_place, outputs, numbers = lax.fori_loop(0, -(-given.count // self._form.depth), stack, first)
        return self._closed(outputs, in_place), numbers

    def _begin(self, given: CallInputs) -> tuple[_InPlace, ClientValues]:
        return self._opened(given), self._started(given, self._stack_of(given.clients, 0))

    def _steps(self, given: CallInputs, tape: Tape, carried: Any) -> tuple[Any, list[Any]]:
        client, bounds = self._stack_of((given.clients, tape.bounds), 0)
        *carried, numbers = self._all_steps(given, tape, client, bounds, (*carried, self._no_numbers()))
        return tuple(carried), numbers

    def _end(self, given: CallInputs, carried: Any, running: list[Any]) -> CallOutputs:
        client, (in_place, state) = self._stack_of(given.clients, 0), carried
        return self._closed(self._ended(given, client, state, self._no_outputs(given, running), 0), in_place)

    # Their parts. In a stack, all that belongs to a client has a leading axis.

    def _each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, axis_name=_STACK) if self._lead else function

    def _stack_of(self, arrays: Any, number: Any) -> Any:
        def cut(array: Any) -> Any:
            part = lax.dynamic_slice_in_dim(array, jnp.uint32(number * self._form.depth), self._form.depth)
            return part.reshape(self._lead + array.shape[1:])

        return jax.tree.map(cut, arrays)

    def _rows_of(self, given: CallInputs, i: int, count: int) -> Any:
        """Returns the first value of a table's slot, for this many rows."""
        return jnp.broadcast_to(given.start[i], (count, *given.start[i].shape[1:]))

    def _places(self, client: PerClient, i: int) -> Any:
        """Returns the places of a client's rows of a sparse weight among those of the call."""
        number = self._tables.index(self._training.table_of[i])
        own, span = jnp.arange(self._form.client_rows[number]), client.spans[..., number, :]
        return jnp.where(own < span[..., 1:], span[..., :1] + own, _NOWHERE)

    def _opened(self, given: CallInputs) -> _InPlace:
        counts, table_of = dict(zip(self._tables, self._form.call_rows, strict=True)), self._training.table_of
        changed = sorted(self._in_place & self._training.written)
        rows = {i: given.rows[i] if i in given.rows else self._rows_of(given, i, counts[table_of[i]]) for i in changed}
        return _InPlace(rows, [jnp.zeros(counts[table], np.int32) for table in self._training.by_batch])

    def _closed(self, outputs: CallOutputs, in_place: _InPlace) -> CallOutputs:
        weights = self._training.plan.weights
        return outputs._replace(rows=outputs.rows | {i: r for i, r in in_place.rows.items() if i < len(weights)})

    def _received(self, given: CallInputs, client: PerClient) -> tuple[Values, dict[Key, Any]]:
        """Returns the values and the payloads that one client starts from."""
        training = self._training
        values = {i: value for i, value in given.start.items() if i in training.written} | client.values
        for i in training.table_of:
            if i in self._in_place:
                values.pop(i, None)
            elif i in given.rows:
                values[i] = _read(given.rows[i], self._places(client, i))
            else:
                values[i] = self._rows_of(given, i, len(self._places(client, i)))
        return values, {self._keys[k]: value for k, value in (given.down | client.payloads).items()}

    def _started(self, given: CallInputs, client: PerClient) -> ClientValues:
        return self._each(lambda own: self._training.begin(*self._received(given, own), given.round))(client)

    def _results(self, given: CallInputs, client: PerClient, state: ClientValues) -> Any:
        def of_client(own: PerClient, state: ClientValues) -> Any:
            changes, sent, retry = self._training.end(state, *self._received(given, own), given.round)
            metrics = [state.values[i] for i in self._training.metrics]
            return (
                changes,
                metrics,
                {self._keys.index(key): value for key, value in sent.items()},
                retry,
                state.id_notes,
            )

        return self._each(of_client)(client, state)

    def _no_outputs(self, given: CallInputs, running: list[Any]) -> CallOutputs:
        client = self._stack_of(given.clients, 0)
        changes, *rest = jax.eval_shape(lambda: self._results(given, client, self._started(given, client)))
        rows = {i: jnp.zeros(given.rows[i].shape, changes.pop(i).dtype) for i in given.rows if i in changes}
        like = {i: change for i, change in changes.items() if i not in self._summed}, *rest
        each = jax.tree.map(lambda s: jnp.zeros((self._form.clients, *s.shape[len(self._lead) :]), s.dtype), like)
        return CallOutputs(rows, each, running)

    def _ended(
        self, given: CallInputs, client: PerClient, state: ClientValues, outputs: CallOutputs, number: Any
    ) -> CallOutputs:
        """Returns the outputs with the results of one more stack."""
        depth, running = self._form.depth, outputs.running
        changes, metrics, payloads, retry, notes = self._results(given, client, state)
        rows = {i: _written(held, self._places(client, i), changes.pop(i)) for i, held in outputs.rows.items()}
        if self._form.summed:
            counts = (number * depth + jnp.arange(depth) < given.count) & ~(retry[0] if retry else np.False_)
            each = [
                changes.pop(i).reshape(depth, *total.shape) for i, total in zip(self._summed, running, strict=False)
            ]
            running = sums.with_stack(running, [_where(counts, c, 0) for c in each], client.factor.reshape(depth))

        def put(held: Any, own: Any) -> Any:
            own = own.reshape(depth, *held.shape[1:])
            return lax.dynamic_update_slice_in_dim(held, own, jnp.uint32(number * depth), 0)

        return CallOutputs(
            rows, jax.tree.map(put, outputs.clients, (changes, metrics, payloads, retry, notes)), running
        )

    def _no_numbers(self) -> list[Any]:
        assert self._form.shapes is not None
        return [jnp.zeros((self._form.shapes.steps, *shape), float) for shape in self._training.plain.values()]

    def _all_steps(self, given: CallInputs, tape: Tape, client: PerClient, bounds: Any, carried: Any) -> Any:
        """Takes a stack's steps. A client that has fewer than the others sits out the last ones."""
        training, first, count = self._training, bounds[..., 0], bounds[..., 1]

        def turn(number: Any, carried: Any) -> Any:
            in_place, before, numbers = carried
            is_on = number < count if self._lead else np.True_
            at = jnp.where(is_on, first + number, 0).astype(np.uint32)
            line = self._each(lambda at: lax.dynamic_index_in_dim(tape.steps, at, keepdims=False))(at)
            flat, places = self._each(functools.partial(self._cut, tape))(line, client.spans, is_on)
            values, kept, scratch = dict(before.values), {}, []
            for table, wanted, marks in zip(training.by_batch, places, in_place.scratch, strict=True):
                # Of the ids that name one row, all are pointed to one of them, whose row gets the whole gradient.
                own = jnp.broadcast_to(jnp.arange(wanted.shape[-1]), wanted.shape)
                scratch.append(_written(marks, wanted, own))
                chosen = _read(scratch[-1], wanted)
                lookups = self._lookups[table]
                cuts = np.cumsum([flat[k].shape[-1] for k in lookups])[:-1]
                flat[lookups.start : lookups.stop] = jnp.split(chosen, cuts, -1)
                for i in (i for i in sorted(self._in_place) if training.table_of[i] is table):
                    values[i] = _read(in_place.rows[i] if i in in_place.rows else given.rows[i], wanted)
                    kept[i] = jnp.where(chosen == own, wanted, _NOWHERE)
            for i in training.metrics:
                values[i] = _where(line[..., 1] > 0, given.start[i], values[i])
            after, own_numbers = self._each(functools.partial(self._step, given))(
                before._replace(values=values), line, flat
            )
            rows = {i: _written(held, kept[i], after.values[i]) for i, held in in_place.rows.items()}
            after = after._replace(values={i: after.values[i] for i in before.values})
            if self._lead:
                after = jax.tree.map(functools.partial(_where, is_on), after, before)
            at = jnp.where(is_on, at.astype(np.int32), _NOWHERE)
            numbers = [_written(held, at, own) for held, own in zip(numbers, own_numbers, strict=True)]
            return _InPlace(rows, scratch), after, numbers

        return lax.fori_loop(0, count.max(), turn, carried)

    def _padded_run(self, line: Any) -> CheckingRun:
        assert self._form.shapes is not None
        rooms = dict(self._form.shapes.rooms)
        sizes = {symbol: line[2 + k] for k, symbol in enumerate(rooms)}
        return CheckingRun(rooms, sizes, self._kernels, _STACK if self._lead else None)

    def _cut(self, tape: Tape, line: Any, spans: Any, is_on: Any) -> tuple[list[Any], list[Any]]:
        """Returns a batch's parts, still flat, and the places of the rows that it reads of the by-batch tables."""
        run, flat, places = self._padded_run(line), [], []
        counts = [math.prod(spec.shape) for spec in self._specs]
        for k, (part, count) in enumerate(zip(tape.parts, counts, strict=True), -len(counts)):
            flat.append(lax.dynamic_slice_in_dim(part.ravel(), line[k].astype(np.uint32), run.room(count)))
        for table in self._training.by_batch:
            first = spans[self._tables.index(table), 0]
            own = [run.filled(flat[k] + first, [counts[k]], None, _NOWHERE) for k in self._lookups[table]]
            places.append(jnp.where(is_on, jnp.concatenate(own), _NOWHERE))
        return flat, places

    def _step(self, given: CallInputs, state: ClientValues, line: Any, flat: Sequence[Any]) -> Any:
        """Takes one client's step on a padded batch."""
        run, fixed = self._padded_run(line), {i: value for i, value in given.start.items() if i not in state.values}
        others = state, fixed, line[0].astype(np.float32), given.round
        jaxpr, structure = self._traced_step = self._traced_step or self._trace(others)
        run.ranges, run.notes = self._training.unchecked, state.id_notes
        try:
            parts = [
                run.zeroed(run.reshaped(part.astype(spec.dtype), [math.prod(spec.shape)], spec.shape), spec.shape)
                for part, spec in zip(flat, self._specs, strict=True)
            ]
            results = run(jaxpr, *jax.tree.leaves(others), *parts)
        except (TypeError, ValueError) as error:
            if self._lead or not (self._form.shapes and self._form.shapes.rooms):
                raise
            raise CannotPad(f"an op fails on padded arrays ({gist(error)})") from error
        after, numbers = jax.tree.unflatten(structure, results)
        return after._replace(id_notes=run.notes), numbers

    def _trace(self, others: Any) -> tuple[ClosedJaxpr, Any]:
        """Traces the step on the true shapes of its batch, and leaves out all that its results do not need."""

        def step(others: Any, parts: list[Any]) -> Any:
            state, fixed, size, round_index = others
            return self._training.step(self._batch_step, state, fixed, parts, size, round_index)

        specs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), others)
        with jax.disable_jit(False):
            closed, results = jax.make_jaxpr(step, return_shape=True)(specs, self._specs)
        jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
        return ClosedJaxpr(jaxpr, closed.consts), jax.tree.structure(results)


def tape_shape(spec: Any, shapes: StepShapes) -> tuple[int, ...]:
    """Returns the shape of the array that holds one of a tape's `parts`."""
    first, *rest = rooms_of(spec.shape, dict(shapes.rooms)) or (1,)
    return shapes.steps * first, *rest


def _read(array: Any, places: Any) -> Any:
    return jnp.asarray(array).at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _written(array: Any, places: Any, values: Any) -> Any:
    return jnp.asarray(array).at[places].set(values.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def _where(marks: Any, array: Any, other: Any) -> Any:
    """Chooses between two values for each client."""
    return jnp.where(jnp.expand_dims(marks, range(marks.ndim, max(np.ndim(array), np.ndim(other)))), array, other)
