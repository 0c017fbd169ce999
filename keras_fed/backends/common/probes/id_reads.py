"""Finds in a recorded forward pass how ids become row numbers, and runs only that part."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import Op, Role, Value, ancestors, run_ops
from keras_fed.backends.common.probes import tracer
from keras_fed.backends.common.probes.tracer import FOREIGN, Trace, Tracer, Trial
from keras_fed.backends.probes_contract import NO_ROW, IdReads, Vocabulary, made_up_arrays
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import ColumnSpec
from keras_fed.keras_internals import ops, tree

_DRAWS = Role.DRAW, Role.UNSEEDED_DRAW
_CHUNK = 64  # examples of a prediction that are recorded, and then looked at together

Numbered = tuple[int, int]  # a weight's position, and the number of a read among those of that weight


class _Reads:
    """The reads of rows in one trace.

    Attributes:
        ids: By weight, the row numbers of each read. For a product with a sparse column, that column's name.
        drawn: The results of random draws, which count as zeros.
    """

    def __init__(self, trace: Trace, signature: Signature, weights: Sequence[Any]) -> None:
        self.graph, self._specs = trace.graph, signature.specs
        self.lookups = {tap.output: tap for tap in trace.taps if isinstance(tap.layer, keras.layers.IntegerLookup)}
        self.drawn = {value for op in self.graph.ops if op.role in _DRAWS for value in op.outputs}
        self._of_batch = set(self.graph.batch)
        for op in self.graph.ops:
            self._of_batch.update(op.outputs if self._of_batch.intersection(op.inputs) else ())
        self.ids: dict[int, list[Value | str]] = {}
        self.hidden: set[int] = set()
        inputs = {id(variable): value for value, variable in self.graph.variables.items() if value.users}
        self.unused = {i for i, weight in enumerate(weights) if id(weight) not in inputs}
        for i, weight in enumerate(weights):
            if i not in self.unused and len(weight.shape):
                self._follow(i, inputs[id(weight)], weight.shape[0])

    def sources(self, values: Iterable[Value]) -> set[Value]:
        return ancestors(values, self.drawn)

    def _follow(self, position: int, value: Value, rows: int) -> None:
        """Follows `value`, which has the weight's rows, to the ops that pick rows of it, and notes their ids."""
        for op in value.users:
            others = [other for other in op.inputs if other in self._of_batch]
            if op.role is Role.LOOKUP and op.inputs[0] is value:
                self._add(position, op.inputs[1])
            elif op.role is Role.LOOP:
                if any(inner.role is Role.LOOKUP for inner in op.with_inner()):
                    self.hidden.add(position)
            elif not others and op.outputs and op.outputs[0].shape[:1] == (rows,):
                self._follow(position, op.outputs[0], rows)
            elif op.role is Role.MATMUL and others:
                self._add_encoded(position, others[0], rows)

    def _add_encoded(self, position: int, matrix: Value, rows: int) -> None:
        """Notes the ids behind a matrix that the weight is multiplied with, if it is sparse or one-hot."""
        while matrix.op and matrix.op.role in (Role.COPY, Role.CAST):
            matrix = matrix.op.inputs[0]
        if (name := self.graph.batch.get(matrix)) and self._specs[name].kind == "sparse":
            self.ids.setdefault(position, []).append(name)
        for op in self.graph.needed([matrix]):
            given = [value for value in op.inputs if value in self._of_batch]
            if len(given) == 1 and "int" in given[0].dtype and op.role is not Role.LOOKUP and op.name != FOREIGN:
                widens = op.outputs[0].shape[-1:] == (rows,) != given[0].shape[-1:]
                if widens and rows > 1:
                    self._add(position, _unclamped(given[0]))

    def _add(self, position: int, ids: Value) -> None:
        sources = self.sources([ids]) - self.drawn
        if not sources.isdisjoint(self.graph.variables):  # stored weights choose these rows, and stay as they were
            return
        if any(value.op and value.op.role is Role.UNREPEATABLE for value in sources):
            self.hidden.add(position)
        elif ids not in self.ids.setdefault(position, []):
            self.ids[position].append(ids)


class RecordedIdReads(IdReads):
    """The contract's `IdReads`. A lookup is an `IntegerLookup`, and a read has a number, which holds in every trace."""

    def __init__(self, trial: Trial, trace: Trace, weights: Sequence[Any]) -> None:
        self.signature, self._trial, self._weights = trial.signature, trial, weights
        self._found, self._sized = _Reads(trace, trial.signature, weights), dict[int, _Reads]()
        self.reads = {i: [(i, number) for number in range(len(each))] for i, each in self._found.ids.items()}
        self.hidden, self.unused = self._found.hidden, self._found.unused

    def _ids(self, reads: Iterable[Numbered]) -> list[Value | str]:
        return [self._found.ids[position][number] for position, number in reads]

    def _columns(self, each: Sequence[Value | str]) -> list[str]:
        sources = self._found.sources(ids for ids in each if isinstance(ids, Value))
        return list(dict.fromkeys(n for value, n in self._found.graph.batch.items() if value in sources or n in each))

    def columns(self, reads: Iterable[Numbered]) -> list[str]:
        return self._columns(self._ids(reads))

    def lookups(self, reads: Iterable[Numbered]) -> list[Any]:
        sources = self._found.sources(ids for ids in self._ids(reads) if isinstance(ids, Value))
        return list(dict.fromkeys(tap.layer for value, tap in self._found.lookups.items() if value in sources))

    def columns_of(self, lookup: Any) -> list[str]:
        return self._columns([tap.input for tap in self._found.lookups.values() if tap.layer is lookup])

    def vocabulary(self, lookup: Any) -> Vocabulary:
        words, numbers = map(np.ravel, lookup.lookup_table.export())
        order = np.argsort(numbers, kind="stable")
        return Vocabulary(words[order], numbers[order])

    def is_table(self, lookup: Any, table: Any) -> bool:
        return lookup.lookup_table is table

    def rows(
        self,
        reads: Sequence[Numbered],
        batch: Mapping[str, np.ndarray],
        *,
        highest: Mapping[Any, int] | None = None,
        fixed: Mapping[Any, int] | None = None,
    ) -> list[np.ndarray | None]:
        with contextlib.ExitStack() as stack:
            for change, numbers in (_up_to, highest), (_always, fixed):
                for lookup, number in (numbers or {}).items():
                    table = types.SimpleNamespace(lookup=change(lookup.lookup_table, number))
                    stack.enter_context(keras_internals.attributes(lookup, lookup_table=table))
            return [self._rows(read, batch) for read in reads]

    def _rows(self, read: Numbered, batch: Mapping[str, np.ndarray]) -> np.ndarray | None:
        try:
            if isinstance(name := self._ids([read])[0], str):
                return made_up_arrays(self.signature.specs[name], batch[name])[0][:, -1]
            arrays = {name: made_up_arrays(self.signature.specs[name], batch[name]) for name in self.columns([read])}
            found = self._of_size(max(map(len, batch.values()), default=1))
            ids = found.ids[read[0]][read[1]]
            assert isinstance(ids, Value)
            zeros = {value: ops.zeros(value.shape, value.dtype) for value in found.sources([ids]) & found.drawn}
            given = self._trial.feeds(found.graph, arrays) | zeros
            return _numbers(run_ops(found.graph.needed([ids], given), [ids], given, _within_lists)[0])
        except Exception:  # the model fails on these values, with an error of its framework
            return None

    def _of_size(self, count: int) -> _Reads:
        """Returns the reads for so many examples. A trace that fails on their shape still has those that came first."""
        if count not in self._sized:
            trace = self._trial.trace(tracer.zeros(self.signature, count, 1))
            self._sized[count] = _Reads(trace, self.signature, self._weights)
        return self._sized[count]


def _unclamped(ids: Value) -> Value:
    """Returns the ids that Keras's `one_hot` was given. On PyTorch, it first clamps them to its range."""
    value = ids
    while value.op and value.op.role in (Role.COPY, Role.CAST, Role.MOVE) and len(value.op.inputs) == 1:
        value = value.op.inputs[0]
    is_clamped = value.op and value.op.name == "clamp" and math.prod(value.shape) == math.prod(ids.shape)
    return value.op.inputs[0] if value.op and is_clamped else ids


def _numbers(tensor: Any) -> np.ndarray:
    return np.ravel(ops.convert_to_numpy(tensor)).astype(np.int64)


def _up_to(table: Any, highest: int) -> Any:
    """Returns the table's `lookup`, with the number for unknown words in place of any above `highest`."""
    return lambda words: np.where((found := np.asarray(table.lookup(words))) > highest, table.default_value, found)


def _always(table: Any, number: int) -> Any:
    """Returns a `lookup` that gives this number for every word."""
    return lambda words: np.full_like(table.lookup(words), number)


def _within_lists(op: Op, inputs: list[Any]) -> Sequence[Any]:
    """Runs an op. A gather from a constant list of numbers gives `NO_ROW` for an id that is out of its range."""
    if op.role is not Role.LOOKUP or len(op.inputs[0].shape) != 1 or op.inputs[0].dtype not in ("int32", "int64"):
        return op.run(*inputs)
    listed, ids = _numbers(inputs[0]), _numbers(inputs[1])
    found = np.where((ids >= 0) & (ids < len(listed)), listed.take(ids, mode="clip"), NO_ROW)
    return [ops.convert_to_tensor(found.reshape(op.outputs[0].shape), op.outputs[0].dtype)]


def rows_for_prediction(
    framework: Tracer, model: keras.Model, x: Any, table: Any, unknown: Sequence[Any]
) -> np.ndarray | None:
    """Returns the sorted rows, or None if any row may be read or the ids depend on one of the `unknown` weights."""
    leaves = tree.flatten(x)
    is_dense = all(ops.is_tensor(leaf) and len(framework.parts(leaf)) == 1 and leaf.ndim for leaf in leaves)
    if not is_dense or len({len(leaf) for leaf in leaves}) != 1 or keras_internals.overrides(model, "predict_step"):
        return None
    whole = {str(i): ops.convert_to_numpy(leaf) for i, leaf in enumerate(leaves)}
    specs = {name: ColumnSpec("dense", array.dtype, array.shape[1:]) for name, array in whole.items()}
    trial = Trial(framework, model, Signature((tree.pack_sequence_as(x, list(whole)), None, None), specs))
    count = len(leaves[0])
    size = min(count, max(_CHUNK, count // _CHUNK))
    chunks = [np.arange(start, start + size) % count for start in range(0, count, size)]
    trace = trial.trace({name: [array[chunks[0]]] for name, array in whole.items()})
    graph, needed = trace.graph, set(trace.graph.needed(trace.outputs))
    uses = [use for value, variable in graph.variables.items() if variable is table for use in _uses(value, needed)]
    if trace.error or not all(op.role is Role.LOOKUP and op.inputs[0] is value for op, value in uses):
        return None
    ids = [op.inputs[1] for op, _ in uses]
    sources, before = graph.sources(ids), graph.needed(ids)
    branches = [op for op in graph.ops if not op.outputs]  # in Python, on a tensor's value
    if any(op.role in (*_DRAWS, Role.UNREPEATABLE) for op in (*before, *branches)):
        return None
    if set(map(id, sources)) & set(map(id, unknown)):
        return None
    weights = {value: backends.active().variables.peek(variable) for value, variable in graph.variables.items()}
    found = [np.zeros(0, np.int64)]
    for chunk in chunks:
        feeds = trial.feeds(graph, {name: [array[chunk]] for name, array in whole.items()})
        found += map(_numbers, run_ops(before, ids, weights | feeds))
    rows = np.unique(np.concatenate(found))
    return rows[(rows >= 0) & (rows < table.shape[0])]


def _uses(value: Value, needed: set[Op]) -> list[tuple[Op, Value]]:
    """Returns the ops that take the table, once it has been cast, each with the value that it takes."""
    uses = []
    for op in needed.intersection(value.users):
        uses += _uses(op.outputs[0], needed) if op.role in (Role.COPY, Role.CAST) else [(op, value)]
    return uses
