"""Chooses the sizes that functions are compiled for. They are few, and depend on nothing but shapes."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim as is_symbolic

from keras_fed.backends.common.device import sums
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.jax.loops.client_function import StepShapes
from keras_fed.backends.jax.loops.feed import Feed
from keras_fed.backends.jax.loops.local_training import BatchStep, LocalTraining
from keras_fed.backends.jax.loops.padded_run import evaluate

Rooms = tuple[tuple[str, int], ...]

_GROWTH = 4  # from one capacity to the next
_LEAST_ROOM = 32  # for a symbol
_LEAST_EXAMPLES, _LEAST_ROW_BYTES = 64, 2**16  # a client has room for the rows of this many examples, and bytes
_TAPE_BYTES, _MAX_STEPS = 2**24, 4096  # what a call does not fill of a tape costs nothing on a CPU
_RESULT_BYTES, _MAX_CLIENTS = 2**22, 512  # of a call's rows, and of its other results. These are always copied whole
_CHEAP = 32  # rows cost a step little while they take this many times fewer bytes than its activations
_NOMINAL = 16  # the size of a symbol, where only proportions count


class Capacities:
    """The capacities for one step. Tables go by their order in the plan."""

    def __init__(self, training: LocalTraining, step: BatchStep, metrics: MetricState) -> None:
        plan, specs = training.plan, step.traced.specs
        tables, names = plan.sparse_tables(), [array.column for array in plan.signature.arrays()]
        column = next((name for name in names if not plan.signature.specs[name].shared), names[0])
        examples = specs[len(names) - 1 - names[::-1].index(column)].shape[0]
        symbols = list(map(str, step.traced.symbols))
        self._batch, others = str(examples), [symbol for symbol in symbols if symbol != str(examples)]
        self.takes_any_size = is_symbolic(examples)
        # Symbols of one kind have the same room. With many kinds, there would be too many combinations.
        self._kinds = [[self._batch]] * (self._batch in symbols) + ([others] if others[2:] else [[s] for s in others])

        nominal = dict.fromkeys(symbols, _NOMINAL)
        ids = [sum(_count(step.specs[k].shape, nominal) for k in step.lookups[table]) for table in tables]
        self._per_example = np.maximum(np.array(ids) / evaluate(examples, nominal), 1)
        self._row_bytes = np.array([sum(plan.weights[i].bytes for i in plan.positions(t)) / t.rows for t in tables])
        self._example_bytes = max(self._per_example @ self._row_bytes, 1)
        self._most_rows = np.array([table.rows + 1 for table in tables], np.int64)
        self._copied = np.array([table not in training.by_batch for table in tables], bool)

        made = (value.shape for op in step.traced.graph.ops for value in op.outputs)
        self._activations = collections.Counter(shape for shape in made if any(map(is_symbolic, shape)))
        dense = sum(weight.bytes for weight in plan.weights if not weight.sparse and (weight.changes or weight.local))
        self._client_bytes = dense + plan.payload_bytes("up") + 2 * plan.payload_bytes("client") + 4 * metrics.size
        self._summed_bytes = sum(plan.weights[i].bytes for i in sums.positions(plan))

    def groups(
        self, feed: Feed, members: np.ndarray, rows: np.ndarray, batch_size: int, least: int | None
    ) -> Iterator[tuple[np.ndarray, Rooms, tuple[int, ...]]]:
        """Divides clients by their capacities. Yields each group, its rooms, and its rows for each table.

        All of a group's capacities are the same number of levels below those that the largest client needs.

        Args:
            rows: For each of the feed's clients, its number of rows in each table.
            least: The least room for a batch that is worth compiling for. With None, there is just one group.
        """
        floor = batch_size if batch_size > 0 else _LEAST_ROOM
        while floor >= _GROWTH * (least or _LEAST_ROOM):
            floor = -(-floor // _GROWTH)
        floors = [floor if kind == [self._batch] else _LEAST_ROOM for kind in self._kinds]
        sizes = [np.max([feed.sizes[symbol] for symbol in kind], axis=0) for kind in self._kinds]
        needs = [np.maximum.reduceat(size, feed.bounds[:, 0]) for size in sizes]
        smallest = {symbol: size for kind, size in zip(self._kinds, floors, strict=True) for symbol in kind}
        cheap = max(_LEAST_ROW_BYTES, self._computed_bytes(smallest) / _CHEAP)
        floors.append(max(_LEAST_EXAMPLES, int(cheap / self._example_bytes)))
        needs.append((rows / self._per_example * self._copied).max(axis=1, initial=0))
        levels = _level(np.stack(needs, 1)[members] / floors)
        top = levels.max(axis=0)
        lower = np.where(levels > 0, top - levels, top.max()).min(axis=1) * (least is not None)
        for below in np.unique(lower):
            *room, examples = (floors * _GROWTH ** np.maximum(top - below, 0)).tolist()
            rooms = {symbol: size for kind, size in zip(self._kinds, room, strict=True) for symbol in kind}
            if batch_size < rooms.get(self._batch, 0) < 2 * batch_size and needs[0].max() <= batch_size:
                rooms[self._batch] = batch_size
            own = np.minimum(np.ceil(examples * self._per_example), self._most_rows) * self._copied
            yield members[lower == below], tuple(rooms.items()), tuple(own.astype(int).tolist())

    def call_rows(self, needed: np.ndarray, clients: int) -> tuple[int, ...]:
        """Returns the rows of each table that a call of this many clients has room for, at least those `needed`."""
        usual = np.ceil(_RESULT_BYTES / self._example_bytes * self._per_example)
        room = usual * _GROWTH ** _level((needed / usual).max(initial=0))
        return tuple(np.minimum(room, self._most_rows * clients).astype(int).tolist())

    def clients(self, summed: bool, depth: int) -> int:
        """Returns how many clients a call has room for, in whole stacks."""
        each = max(self._client_bytes - summed * self._summed_bytes, 1)
        return max(min(_RESULT_BYTES // each, _MAX_CLIENTS) // depth, 1) * depth

    def client_bytes(self, rooms: Mapping[str, int], rows: Any = 0) -> int:
        """Estimates the memory that one client takes in a stack: its weights, gradients, slots and activations."""
        return int(5 * (self._client_bytes + np.sum(self._row_bytes * rows)) + self._computed_bytes(rooms))

    def _computed_bytes(self, rooms: Mapping[str, int]) -> int:
        """Returns the bytes of all arrays that a step computes from its batch. It never holds them all at once."""
        return sum(4 * times * _count(shape, rooms) for shape, times in self._activations.items())


def step_shapes(step: BatchStep, rooms: Rooms, trace: Any = None, depth: int = 1, most: int = 0) -> StepShapes:
    """Returns the shapes of a tape, with room for at least one step of a stack, and for no more than `most`."""
    batch = sum(_count(spec.shape, dict(rooms)) * spec.dtype.itemsize for spec in step.specs)
    steps = min(_TAPE_BYTES // (batch * depth + 1), most or _MAX_STEPS // depth)
    return StepShapes(max(steps, 1) * depth, rooms, trace)


def _count(shape: Any, rooms: Mapping[str, int]) -> int:
    return math.prod(int(evaluate(dimension, rooms)) for dimension in shape)


def _level(ratio: Any) -> Any:
    """Returns how often a capacity must grow to become this many times as large."""
    return np.ceil(np.log2(np.maximum(ratio, 1)) / math.log2(_GROWTH)).astype(np.int64)
