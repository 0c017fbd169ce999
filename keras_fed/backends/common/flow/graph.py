"""A step as a flat list of ops without side effects. A backend records its own ops into it, and says what each does."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

Axes = tuple[int | None, ...]


class Role(enum.Enum):
    """What an op does, as far as a proof about rows needs to know. `OTHER` is always safe."""

    COPY = enum.auto()  # gives its input as it is
    CAST = enum.auto()
    MOVE = enum.auto()  # moves, repeats or drops numbers: broadcast, reshape, transpose, slice, concatenate
    ZEROS = enum.auto()  # gives zeros of some shape
    SIZE = enum.auto()  # gives a size that varies from batch to batch
    ADD = enum.auto()  # adds or subtracts its inputs, each perhaps times a constant
    MULTIPLY = enum.auto()  # multiplies its inputs, or its one input by a constant
    DIVIDE = enum.auto()  # its first input by its second
    SQUARE = enum.auto()
    SELECT = enum.auto()  # picks each number from one of its other inputs, as its first says
    CLIP = enum.auto()  # limits one input by another, which is one number that leaves zero as it is
    KEEPS_ZERO = enum.auto()  # works number by number, and gives zero where its first input is zero
    ELEMENTWISE = enum.auto()  # any other that works number by number
    MATMUL = enum.auto()  # of two inputs: sums products over the axes that are not in `Op.axes`
    SUM = enum.auto()  # over the axes that are not in `Op.axes`; a mean is none, since it counts the rows
    NORM = enum.auto()  # the square root of the sum of squares, over those axes
    LOOKUP = enum.auto()  # (table, ids): picks along the table's first axis
    SCATTER = enum.auto()  # (table, ids, values): adds along the table's first axis
    DENSIFY = enum.auto()  # makes a sparse tensor dense
    UPDATE = enum.auto()  # where the optimizer acts; see `FlowGraph.updates`
    LOOP = enum.auto()  # or a branch; see `Op.bodies`
    DRAW = enum.auto()  # random numbers that follow from the client's seed
    UNSEEDED_DRAW = enum.auto()
    UNREPEATABLE = enum.auto()  # may give another result each time, as a call of Python code may
    OTHER = enum.auto()


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A tensor of the step: the output of an op, a constant, or else an input.

    Attributes:
        shape: A size that varies from batch to batch is the backend's symbol for it, and no `int`.
        dtype: As Keras names it, such as "float32".
    """

    shape: tuple[Any, ...]
    dtype: str
    op: Op | None = None
    constant: Any = None
    users: list[Op] = dataclasses.field(default_factory=list)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One operation of the step.

    Attributes:
        name: The framework's name for this kind of op.
        run: Takes a tensor for each input, and returns one for each output.
        axes: For each input and each of its axes, the axis of the outputs that it becomes. That promises that slice i
            of the outputs depends on no slice of this input but the i-th, in the same way for each i. An axis that is
            summed, cut, mixed or broadcast from size 1 has None. Leaving `axes` empty promises nothing.
        has_effect: Whether it must run even if nothing needs its outputs, as one that prints must.
        params: Whatever else the backend keeps of the op.
        scope: Where in the model the op is, for messages.
        bodies: The graphs inside a loop or branch. Each comes with the value inside that stands for each of the op's
            inputs, or None.
    """

    name: str
    role: Role
    inputs: list[Value]
    run: Callable[..., Sequence[Any]]
    axes: Sequence[Axes] = ()
    params: Any = None
    scope: str = ""
    bodies: Sequence[tuple[FlowGraph, Sequence[Value | None]]] = ()
    outputs: list[Value] = dataclasses.field(default_factory=list)
    has_effect: bool = False

    def axis_after(self, position: int, axis: int) -> int | None:
        """Returns the axis of the outputs that an axis of the input at `position` becomes, if any."""
        return self.axes[position][axis] if self.axes else None

    def with_inner(self) -> list[Op]:
        """Returns this op and all those inside it."""
        return [self, *(inner for body, _ in self.bodies for op in body.ops for inner in op.with_inner())]


@dataclasses.dataclass(eq=False, repr=False)
class FlowGraph:
    """The ops of one step or call, in an order in which they can run.

    Attributes:
        batch: The inputs that make up the batch, in the order of `Signature.arrays`, with the column of each.
        variables: The inputs that hold the value of a variable before the step.
        final: For each of those that the step may change, its value after the step.
        updates: For each `UPDATE` op, the n weights that it trains. Its inputs start with their n gradients and then
            their n current values, and its outputs start with their n new values.
        counters: The inputs that hold the optimizer's step count, rate or loss scale.
        inner_lookups: For lookups inside loops, the table and the ids of all turns, where those can be told before.
        outputs: What else the step returns, such as its logs.
    """

    ops: list[Op] = dataclasses.field(default_factory=list)
    batch: dict[Value, str] = dataclasses.field(default_factory=dict)
    variables: dict[Value, Any] = dataclasses.field(default_factory=dict)
    final: dict[Value, Value] = dataclasses.field(default_factory=dict)
    updates: dict[Op, list[Any]] = dataclasses.field(default_factory=dict)
    counters: dict[Value, Any] = dataclasses.field(default_factory=dict)
    inner_lookups: list[tuple[Value, Value]] = dataclasses.field(default_factory=list)
    outputs: dict[Any, Value] = dataclasses.field(default_factory=dict)

    def add(self, op: Op, outputs: Iterable[tuple[Sequence[Any], str]]) -> list[Value]:
        """Appends an op, given the shape and type of each output, and returns its outputs."""
        op.outputs = [Value(tuple(shape), dtype, op) for shape, dtype in outputs]
        for value in dict.fromkeys(op.inputs):
            value.users.append(op)
        self.ops.append(op)
        return op.outputs

    def prune(self, keep: Iterable[Op] = ()) -> None:
        """Drops the ops that nothing depends on, so that they do not count as uses of a weight."""
        keep = [*keep, *self.updates, *(op for op in self.ops if op.has_effect)]
        ends = [*(value for op in keep for value in op.inputs), *(ids for _, ids in self.inner_lookups)]
        live = {*self.needed([*self.outputs.values(), *self.final.values(), *ends]), *keep}
        for value in {value for op in self.ops for value in op.inputs}:
            value.users = [op for op in value.users if op in live]
        self.ops = [op for op in self.ops if op in live]

    def needed(self, values: Iterable[Value], given: Collection[Value] = ()) -> list[Op]:
        """Returns, in order, the ops that compute these values, if the `given` ones are known."""
        found = {value.op for value in ancestors(values, given) if value not in given}
        return [op for op in self.ops if op in found]

    def columns(self, values: Iterable[Value]) -> list[str]:
        """Returns the columns of the batch that these values are computed from."""
        found = ancestors(values)
        return list(dict.fromkeys(column for value, column in self.batch.items() if value in found))

    def sources(self, values: Iterable[Value]) -> list[Any]:
        """Returns the variables that these values are computed from."""
        found = ancestors(values)
        return [variable for value, variable in self.variables.items() if value in found]

    def evaluate(self, wanted: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
        """Computes the wanted values, and runs nothing else. For many calls, keep `needed` and use `run_ops`."""
        return run_ops(self.needed(wanted, given), wanted, given)


def ancestors(values: Iterable[Value], given: Collection[Value] = ()) -> set[Value]:
    """Returns these values and all that they are computed from, without looking behind the `given` ones."""
    found, queue = set(), list(values)
    while queue:
        if (value := queue.pop()) not in found:
            found.add(value)
            queue += value.op.inputs if value.op and value not in given else ()
    return found


def run_ops(
    ops: Iterable[Op],
    wanted: Sequence[Value],
    given: Mapping[Value, Any],
    run: Callable[[Op, list[Any]], Sequence[Any]] = lambda op, inputs: op.run(*inputs),
) -> list[Any]:
    """Runs the ops in order, each through `run`, and returns the wanted values."""
    known = dict(given)
    for op in ops:
        inputs = [known[value] if value.constant is None else value.constant for value in op.inputs]
        known.update(zip(op.outputs, run(op, inputs), strict=True))
    return [known[value] if value.constant is None else value.constant for value in wanted]


def broadcast_axes(inputs: Iterable[Value], shape: Sequence[Any]) -> list[Axes]:
    """Returns the `Op.axes` of an op that works number by number, broadcasts as NumPy does, and gives this shape."""
    return [
        tuple(axis if size == shape[axis] else None for axis, size in enumerate(v.shape, len(shape) - len(v.shape)))
        for v in inputs
    ]


def reshaped_axes(before: Sequence[Any], after: Sequence[Any]) -> Axes:
    """Returns the `Op.axes` of a reshape: an axis is kept if it keeps its size, and as many numbers lie before it."""

    def layout(shape: Sequence[Any]) -> list[tuple[Any, Any]]:
        pairs, count = [], 1
        for size in shape:
            pairs.append((count, size))
            count = count * size
        return pairs

    new = layout(after)
    return tuple(new.index(pair) if pair in new else None for pair in layout(before))


def reduced_axes(rank: int, reduced: Collection[int], keepdims: bool = False) -> Axes:
    """Returns the `Op.axes` of an input whose `reduced` axes, which are not negative, are summed or the like."""
    kept = [axis for axis in range(rank) if axis not in reduced]
    return tuple(None if axis in reduced else axis if keepdims else kept.index(axis) for axis in range(rank))
