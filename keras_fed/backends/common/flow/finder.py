"""Runs the part of a flow graph that computes ids, ahead of training."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed import backends
from keras_fed.backends.common.batches import check_range
from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.flow.compact import Run, is_regrouped
from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value, ancestors, run_ops
from keras_fed.backends.common.flow.rows import RowFlow, is_number, operands_along
from keras_fed.backends.common.loops import randomness
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.row_finder import EXACT_UP_TO, FoundIds, RowFinder
from keras_fed.backends.common.sparsity import Table
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of

KEPT_TRACES = 128  # of a step that needs one for each shape of batch
Shapes = tuple[tuple[int, ...] | None, ...]  # of the arrays of one batch, with None for those that were not packed


class IdProgram:
    """The ops of a step that give some of its ids.

    Attributes:
        parts: The positions among `Signature.arrays` of the arrays that they read.
        inputs: The values of those arrays, then those of the `seeds`, then those of the other variables that they read.
        seeds: The states of the seed generators that they read. The `outputs` end with the next state of each.
        examples: If the examples of several batches can be run as one batch, the values that have a slice for each,
            with the axis along which they lie.
    """

    def __init__(
        self, analysis: FlowAnalysis, wanted: Sequence[Value], examples: Mapping[Value, int] | None = None
    ) -> None:
        graph, seeds = analysis.graph, analysis.seeds_behind(wanted)
        self.analysis, self.wanted, self.examples = analysis, wanted, examples
        self.outputs = [*wanted, *seeds.values()]
        self.ops, sources, arrays = graph.needed(self.outputs), ancestors(self.outputs), list(graph.batch)
        self.parts = [i for i, value in enumerate(arrays) if value in sources]
        others = [value for value in graph.variables if value in sources and value not in seeds]
        self.seeds, self.variables = ([graph.variables[value] for value in held] for held in (seeds, others))
        self.inputs = [*(arrays[i] for i in self.parts), *seeds, *others]

    def run(self, inputs: Sequence[Any], run: Run) -> list[Any]:
        """Returns the outputs. `run` is told the number of examples wherever that may differ from the trace's."""

        def with_size(op: Op, operands: list[Any]) -> Sequence[Any]:
            axes = self.examples or {}
            sizes = [a.shape[axes[v]] for v, a in zip(op.inputs, operands, strict=True) if v in axes]
            return run(op, operands, (axes[op.outputs[0]], sizes[0]) if sizes else None)

        return run_ops(self.ops, self.outputs, dict(zip(self.inputs, inputs, strict=True)), with_size)


# Takes the program's inputs and the shapes of the batch, and gives its outputs as NumPy arrays.
Runner = Callable[[Sequence[Any], Shapes], list[np.ndarray]]


class _TraceIds(NamedTuple):
    """What is needed of one trace to find its ids."""

    graph: FlowGraph
    spaces: dict[Table, RowFlow]
    floats: list[Value]
    others: list[tuple[Any, Value]]  # as `FlowAnalysis.other_lookups` gives them
    programs: list[tuple[IdProgram, Runner]]


class FlowRowFinder(RowFinder):
    """The `RowFinder` of flow graphs, of which a backend may have one for each batch shape.

    Each of its keys starts with a graph and a value in it.
    """

    def __init__(self, plan: ModelPlan, columns: Sequence[str]) -> None:
        super().__init__(plan, columns)
        analysis = plan.analysis
        assert isinstance(analysis, FlowAnalysis)
        self._has_others = bool(analysis.other_lookups(plan))
        self.lookups = {table: [(analysis.graph, ids, table) for ids in table.space.ids()] for table in self.tables}
        packed = [i for i, array in enumerate(plan.signature.arrays()) if array.column in columns]
        self._packed = {position: i for i, position in enumerate(packed)}
        self._prepared = functools.lru_cache(KEPT_TRACES)(self._prepare)
        self._states: dict[int, dict[int, np.ndarray]] = {}  # by replica, the seed generators after its last batch

    @property
    def has_ids(self) -> bool:
        """Ids into whole weights are checked too, since the step would read another row, or NaN, without a word."""
        return super().has_ids or self._has_others

    @abc.abstractmethod
    def _analyses(self, batches: PackedBatches) -> Sequence[tuple[FlowAnalysis, np.ndarray]]:
        """Returns the traces that these batches take, each with the rising numbers of its batches. See `by_shape`."""

    @abc.abstractmethod
    def _runner(self, program: IdProgram) -> Runner:
        """Returns a function that runs the program. It is called once for each."""

    def _can_join(self, analysis: FlowAnalysis) -> bool:
        """Whether a runner for this trace takes any number of examples."""
        return True

    def shapes(self, batches: PackedBatches, number: int) -> Shapes:
        """Returns the shapes of one batch."""
        at = map(self._packed.get, range(len(self._plan.signature.arrays())))
        return tuple(None if i is None else tuple(batches.parts[i].shapes[number].tolist()) for i in at)

    def by_shape(self, batches: PackedBatches) -> list[np.ndarray]:
        """Returns the numbers of the batches of each shape. A sparse column's includes its number of entries."""
        return _groups(
            [batches.sizes[:, None], *(part.shapes for part in batches.parts)], np.arange(len(batches.sizes))
        )

    def _columns_behind(self, key: tuple[Any, ...]) -> list[str]:
        return key[0].columns([key[1]])

    def _ids(self, batches: PackedBatches, replica: int) -> FoundIds:
        check_range(batches, self._plan.signature, self._columns)
        traces = [(self._prepared(analysis), numbers) for analysis, numbers in self._analyses(batches)]
        found: dict[Value, list[tuple[np.ndarray, PackedTensor]]] = {}
        singly: list[tuple[int, IdProgram, Runner]] = []
        for trace, numbers in traces:
            for program, runner in trace.programs:
                if program.examples is None:
                    singly += [(number, program, runner) for number in numbers.tolist()]
                    continue
                for value, some, part in self._at_once(batches, numbers, program, runner):
                    found.setdefault(value, []).append((some, part))
        found |= self._one_by_one(batches, sorted(singly, key=lambda item: item[0]), replica)
        pieces: dict[Any, list[tuple[np.ndarray, PackedTensor]]] = {}
        for trace, numbers in traces:
            for value in trace.floats:
                self._check_exact(batches, (trace.graph, value), _merged(found[value], len(batches.sizes)))
            for weight, ids in trace.others:
                part = _merged(found[ids], len(batches.sizes))
                self._check_range(batches, weight, (trace.graph, ids), part, batches.parts)
            for table, flow in trace.spaces.items():
                each = [found[ids] for ids in flow.ids()]
                if is_regrouped(table, flow):
                    each = _regrouped(table, [_merged(own, len(batches.sizes)) for own in each], numbers)
                for key, own in zip(self.lookups[table], each, strict=True):
                    pieces.setdefault(key, []).extend(own)
        values = {key: _merged(own, len(batches.sizes)) for key, own in pieces.items()}
        return FoundIds(values, batches.parts)

    def _prepare(self, analysis: FlowAnalysis) -> _TraceIds:
        spaces, others = analysis.spaces_for(self._plan), analysis.other_lookups(self._plan)
        ids = [*(value for flow in spaces.values() for value in flow.ids()), *(value for _, value in others)]
        casts = [op for op in analysis.graph.needed(ids) if op.role is Role.CAST and "int" in op.outputs[0].dtype]
        floats = list(dict.fromkeys(op.inputs[0] for op in casts if op.inputs[0].dtype in EXACT_UP_TO))
        examples = _per_example(analysis) if self._can_join(analysis) else {}
        wanted = list(dict.fromkeys([*ids, *floats]))
        apart = [value for value in wanted if examples.get(value) == 0 and analysis.graph.columns([value])]
        rest = [value for value in wanted if value not in apart]
        programs = [IdProgram(analysis, apart, examples), IdProgram(analysis, rest)]
        runners = [(program, self._runner(program)) for program in programs if program.wanted]
        return _TraceIds(analysis.graph, spaces, floats, others, runners)

    def _at_once(
        self, batches: PackedBatches, numbers: np.ndarray, program: IdProgram, runner: Runner
    ) -> Iterator[tuple[Value, np.ndarray, PackedTensor]]:
        """Runs all the examples that have one shape as one batch."""
        parts, variables = [batches.parts[self._packed[i]] for i in program.parts], _values(program)
        for some in _groups([part.shapes[:, 1:] for part in parts], numbers):
            arrays = [_taken(p, some).reshape(p.shapes[some, 0].sum(), *p.shapes[some[0], 1:]) for p in parts]
            results = runner([*arrays, *variables], self.shapes(batches, some[0]))
            for value, result in zip(program.wanted, results, strict=True):
                source = next(p for p, v in zip(parts, program.inputs, strict=False) if v in ancestors([value]))
                yield value, some, PackedTensor.of(result, source.shapes[some, 0], *result.shape[1:])

    def _one_by_one(
        self, batches: PackedBatches, work: Sequence[tuple[int, IdProgram, Runner]], replica: int
    ) -> dict[Value, list[tuple[np.ndarray, PackedTensor]]]:
        """Goes through the batches in order, with the randomness that the steps will have."""
        if not work:
            return {}
        programs = {program for _, program, _ in work}
        variables, starts = {p: _values(p) for p in programs}, [part.starts() for part in batches.parts]
        seeds = [state for program in programs for state in program.seeds]
        generators = randomness.seed_states(self._plan.model, seeds) if seeds else []
        first = randomness.first_states(generators, batches.seeds()) if generators else []
        owners = np.repeat(np.arange(len(batches.group)), np.diff(batches.client_starts()))
        states, client = self._states.setdefault(replica, {}), 0 if batches.first_step else -1
        results: dict[Value, dict[int, np.ndarray]] = {value: {} for p in programs for value in p.wanted}
        by_shape: dict[Any, list[np.ndarray]] = {}
        for number, program, runner in work:
            if owners[number] != client:
                client = owners[number]
                states.update({id(state): values[client] for state, values in zip(generators, first, strict=True)})
            shapes = self.shapes(batches, number)
            if program.parts or program.seeds or (program, shapes) not in by_shape:  # positions follow from shapes
                packed = [self._packed[i] for i in program.parts]
                flat = [batches.parts[i].values[starts[i][number] : starts[i][number + 1]] for i in packed]
                arrays = [values.reshape(shapes[i]) for values, i in zip(flat, program.parts, strict=True)]
                now = [states[id(state)] for state in program.seeds]
                by_shape[program, shapes] = runner([*arrays, *now, *variables[program]], shapes)
            outputs = by_shape[program, shapes]
            states.update(zip(map(id, program.seeds), outputs[len(program.wanted) :], strict=True))
            for value, output in zip(program.wanted, outputs, strict=False):
                results[value][number] = np.atleast_1d(output)
        return {value: [(np.array(list(each)), _packed(list(each.values())))] for value, each in results.items()}


def _per_example(analysis: FlowAnalysis) -> dict[Value, int]:
    """Returns the values whose slice for an example depends on that example alone, with the axis of those slices."""
    graph = analysis.graph
    found = {value: 0 for value in graph.batch if value.shape}
    # What depends on the batch in any other way, or on the step.
    varying = {*graph.batch, *analysis.seeds_behind(graph.variables)} - found.keys()
    widths = {size for value in graph.batch for size in value.shape[1:]}  # the same in all batches that are joined
    for op in graph.ops:
        own = [(value, found[value]) for value in op.inputs if value in found]
        axis = op.axis_after(op.inputs.index(own[0][0]), own[0][1]) if own else 0
        sizes = [(i, size) for value in op.outputs for i, size in enumerate(value.shape) if not isinstance(size, int)]
        # One number for each example, however many there are.
        fills = op.role in (Role.MOVE, Role.ZEROS) and not own and all(map(is_number, op.inputs)) and 0 in dict(sizes)
        keeps_apart = axis is not None and (fills or (own and own == operands_along(op, axis)))
        if keeps_apart and varying.isdisjoint(op.inputs) and all(i == axis or size in widths for i, size in sizes):
            found.update(dict.fromkeys(op.outputs, axis or 0))
        elif own or sizes or op.role in (Role.SIZE, Role.DRAW, Role.LOOP) or not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
    return found


def _values(program: IdProgram) -> list[Any]:
    return [backends.active().variables.peek(variable) for variable in program.variables]


def _groups(keys: Sequence[np.ndarray], numbers: np.ndarray) -> list[np.ndarray]:
    """Splits the numbers of some batches into those that agree in every one of these matrices, a row for each batch."""
    rows = np.concatenate(keys, axis=1)[numbers]
    rows = rows[:, (rows != rows[:1]).any(axis=0)]
    if not rows.size:
        return [numbers]
    order = np.lexsort(rows.T)
    return np.split(numbers[order], 1 + np.flatnonzero(np.diff(rows[order], axis=0).any(axis=1)))


def _places(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the positions in some spans, end to end."""
    return np.repeat(starts - starts_of(lengths)[:-1], lengths) + np.arange(lengths.sum())


def _taken(part: PackedTensor, numbers: np.ndarray) -> np.ndarray:
    if len(numbers) == len(part.shapes):
        return part.values
    return part.values[_places(part.starts()[numbers], part.shapes[numbers].prod(axis=1))]


def _packed(arrays: Sequence[np.ndarray]) -> PackedTensor:
    return PackedTensor(np.concatenate([a.reshape(-1) for a in arrays]), np.array([a.shape for a in arrays], np.int64))


def _merged(pieces: Sequence[tuple[np.ndarray, PackedTensor]], count: int) -> PackedTensor:
    """Puts the arrays of some batches in order. Any other of the `count` batches gets an empty one."""
    if len(pieces) == 1 and len(pieces[0][0]) == count:
        return pieces[0][1]
    shapes = np.zeros((count, pieces[0][1].shapes.shape[1]), np.int64)
    for numbers, part in pieces:
        shapes[numbers] = part.shapes
    lengths = shapes.prod(axis=1)
    starts, values = starts_of(lengths), np.empty(lengths.sum(), pieces[0][1].values.dtype)
    for numbers, part in pieces:
        values[_places(starts[numbers], lengths[numbers])] = part.values
    return PackedTensor(values, shapes)


def _regrouped(table: Table, parts: list[PackedTensor], numbers: np.ndarray) -> list[list[Any]]:
    """Lays out the ids of some batches of one shape as `is_regrouped` says."""
    flat = np.concatenate(
        [np.zeros((len(numbers), 0), np.int32), *(p.values.reshape(len(numbers), -1) for p in parts)], 1
    )
    result = []
    for ids in table.space.ids():
        ones = [1] * (len(ids.shape) - 1)
        result.append([(numbers, PackedTensor.of(flat.astype(ids.dtype), np.full(len(numbers), flat.shape[1]), *ones))])
        flat = flat[:, :0]
    return result
