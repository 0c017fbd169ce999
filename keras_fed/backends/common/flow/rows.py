"""Finds, for one weight, every tensor of a step that has one slice per row of it, and what those of unread rows hold.

Starting from the weight and its gradient, the search spreads through ops that treat each row by itself. It must end
at *lookups*, which pick rows by id, at *scatters*, which put gradients back by the same ids, and at sums to which
unread rows add a known amount. If it does, the step gives the same result on just the rows that are read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value, ancestors
from keras_fed.backends.common.sparsity import OpName, Unread, UnreadForm

_ZERO, _UNIFORM, _OTHER = Unread(UnreadForm.ZERO), Unread(UnreadForm.UNIFORM), Unread(UnreadForm.OTHER)
_SAME_NUMBERS = (Role.COPY, Role.CAST, Role.MOVE)
_WIDE = ("float32", "float64")  # in any narrower type, a proxy row could overflow


@dataclasses.dataclass(eq=False)
class RowFlow:
    """Weights that are read by the same row numbers (several under LoRA), and the tensors that share their rows.

    Attributes:
        inputs: The value of each of the `weights` before the step.
        members: The tensors, each with the axis along which the rows lie.
        forms: What each holds in a row that is not read.
        lookups: The ops that pick rows, each with its ids. So for `scatters`.
        totals: The ops that sum a tensor up to one number.
        loops: The loops and branches that only look rows up.
        whole_uses: The ops that need every row.
        opaque: The ops that give every row a value of its own.
        written: Whether the step changes a weight other than through the optimizer.
    """

    weights: list[Any] = dataclasses.field(default_factory=list)
    inputs: list[Value] = dataclasses.field(default_factory=list)
    members: dict[Value, int] = dataclasses.field(default_factory=dict)
    forms: dict[Value, Unread] = dataclasses.field(default_factory=dict)
    lookups: dict[Op, Value] = dataclasses.field(default_factory=dict)
    scatters: dict[Op, Value] = dataclasses.field(default_factory=dict)
    totals: list[Op] = dataclasses.field(default_factory=list)
    loops: list[Op] = dataclasses.field(default_factory=list)
    whole_uses: list[OpName] = dataclasses.field(default_factory=list)
    opaque: list[OpName] = dataclasses.field(default_factory=list)
    written: bool = False

    def ids(self) -> list[Value]:
        """Returns each tensor of ids once, in the order of the step."""
        return list(dict.fromkeys(self.lookups.values()))

    def is_read(self, ids: Value) -> bool:
        """Whether every one of these ids is also looked up."""
        if ids in self.lookups.values():
            return True
        kept = ids.op is not None and ids.op.role in _SAME_NUMBERS and ids.dtype in ("int32", "int64")
        return kept and ids.op is not None and bool(ids.op.inputs) and all(map(self.is_read, ids.op.inputs))

    def may_not_be_finite(self) -> list[Value]:
        """Returns the members in which a row that is no row of the table can turn infinite or NaN, and pass that on.

        A compact table has rows of zeros as padding, and may have one as large as all unread rows together. The
        search takes zero times anything for zero, which holds for finite numbers only.
        """
        return [
            value
            for value, form in self.forms.items()
            if value.is_float and value.op and not (value.users and all(op in self.lookups for op in value.users))
            if form == _OTHER or (form == _ZERO and self._may_divide(value.op))
        ]

    def _may_divide(self, op: Op) -> bool:
        rest = (self.forms.get(value, _UNIFORM) for value in op.inputs[1:])
        return op.role in (Role.DIVIDE, Role.KEEPS_ZERO) and any(form != _UNIFORM for form in rest)


def follow(graph: FlowGraph, weight: Any, weights: Sequence[Any]) -> RowFlow:
    """Follows the rows of one of the model's `weights` through the step."""
    return _Search(graph, weights).run(weight)


def _name(op: Op) -> OpName:
    return OpName(f"{op.scope}/{op.name}".lstrip("/"), op.name)


class _Search:
    """One search, which spreads from a weight both with and against the flow of the graph."""

    def __init__(self, graph: FlowGraph, weights: Sequence[Any]) -> None:
        self.graph, self.flow = graph, RowFlow()
        known = set(map(id, weights))
        self.weights = {value: v for value, v in graph.variables.items() if id(v) in known}
        for op, trained in graph.updates.items():
            self.weights.update(zip(op.outputs, trained, strict=False))
        self.queue: list[Value] = []
        self.whole: set[Op] = set()
        self.sums: set[Op] = set()  # over the rows, as in a product of two tables

    def run(self, weight: Any) -> RowFlow:
        flow = self.flow
        self.add_weight(weight)
        while self.queue:
            value = self.queue.pop()
            self.look_at_source(value, flow.members[value])
            for op in value.users:
                self.look_at_use(op, value, flow.members[value])
            if not self.queue and flow.lookups:
                self.add_other_factors()
        for value in [*(v for v in flow.members if not v.op), *(v for op in self.graph.ops for v in op.outputs)]:
            if value in flow.members:
                flow.forms[value] = self.unread(value)
        self.whole.update(op for op in self.sums if not self.sums_zeros(op))
        flow.lookups = {op: flow.lookups[op] for op in self.graph.ops if op in flow.lookups}
        flow.whole_uses += [_name(op) for op in self.graph.ops if op in self.whole]
        of_others = (end for start, end in self.graph.final.items() if start not in flow.inputs)
        if any(value in flow.members for value in (*self.graph.outputs.values(), *of_others)):
            flow.whole_uses.append(OpName("return", "a result of the step"))
        return flow

    def add(self, value: Value, axis: int, op: Op | None = None) -> None:
        if value not in self.flow.members:
            self.flow.members[value] = axis
            self.queue.append(value)
        elif self.flow.members[value] != axis:  # as in the product of a table with itself
            self.whole.update([op] if op else value.users)

    def add_weight(self, weight: Any) -> None:
        flow = self.flow
        if any(weight is known for known in flow.weights):
            return
        versions = [value for value, held in self.weights.items() if held is weight]
        flow.weights.append(weight)
        flow.inputs += versions[:1]
        for value in versions:
            self.add(value, 0)
        ends = [self.graph.final[value] for value in versions[:1] if value in self.graph.final]
        for op, trained in self.graph.updates.items():
            for i in (i for i, held in enumerate(trained) if held is weight):
                self.add(op.inputs[i], 0)
                ends.append(op.inputs[len(trained) + i])
        flow.written |= not set(ends) <= set(versions)

    def look_at_source(self, value: Value, axis: int) -> None:
        op = value.op
        if value in self.weights and axis == 0:
            self.add_weight(self.weights[value])
        elif op is None:
            self.flow.opaque.append(OpName("input", "a constant or an input"))
        elif op.role is Role.SCATTER and axis == 0:
            self.flow.scatters[op] = op.inputs[1]
            self.add(op.inputs[0], 0, op)
        elif op.role is not Role.SCATTER and (operands := operands_along(op, axis)):
            for operand, own in operands:
                self.add(operand, own, op)
            for output in op.outputs:
                self.add(output, axis, op)
        elif _number_form(value) == _OTHER or not _broadcasts(op):
            self.flow.opaque.append(_name(op))

    def look_at_use(self, op: Op, value: Value, axis: int) -> None:
        for position in (i for i, operand in enumerate(op.inputs) if operand is value):
            after = op.axis_after(position, axis)
            if op.role in (Role.LOOKUP, Role.SCATTER):
                if position or axis:
                    self.whole.add(op)
                elif op.role is Role.LOOKUP:
                    self.flow.lookups[op] = op.inputs[1]
                else:
                    self.add(op.outputs[0], 0, op)
            elif op.role is Role.MATMUL and after is not None and self.has_data(op.inputs[1 - position]):
                self.whole.add(op)  # it scores every row, as a tied output layer does
            elif after is not None:
                for output in op.outputs:
                    self.add(output, after, op)
            elif op.role in (Role.SUM, Role.NORM) and is_number(op.outputs[0]):
                self.flow.totals.append(op)
            elif op.role in (Role.SUM, Role.NORM, Role.MATMUL) and op.axes:
                self.sums.add(op)
            elif op.role is Role.LOOP and axis == 0 and _only_looks_up(op, position):
                self.flow.loops.append(op)
            elif op.role is not Role.UPDATE or not self.is_own(op, position):
                self.whole.add(op)

    def has_data(self, value: Value) -> bool:
        return not self.graph.batch.keys().isdisjoint(ancestors([value], self.weights))

    def is_own(self, update: Op, position: int) -> bool:
        trained = self.graph.updates[update]
        return position < 2 * len(trained) and any(trained[position % len(trained)] is w for w in self.flow.weights)

    def add_other_factors(self) -> None:
        """Adds what the rows are multiplied with in a sum over rows, as in the gradient of LoRA's second factor."""
        for op in [op for op in self.sums if op.role is Role.MATMUL]:
            if all(axes.count(None) == 1 for axes in op.axes):
                for value, axes in zip(op.inputs, op.axes, strict=True):
                    self.add(value, axes.index(None), op)

    def sums_zeros(self, op: Op) -> bool:
        members = self.flow.members
        summed = all(v in members and axes[members[v]] is None for v, axes in zip(op.inputs, op.axes, strict=True))
        paired = op.role is not Role.MATMUL or all(axes.count(None) == 1 for axes in op.axes)
        return summed and paired and any(self.flow.forms[value] == _ZERO for value in op.inputs)

    def unread(self, value: Value) -> Unread:
        op, forms = value.op, self.flow.forms
        if value in self.weights:
            return Unread(UnreadForm.LINEAR, id(self.weights[value]))
        if op in self.flow.scatters:
            return forms[op.inputs[0]]
        if op is None or not operands_along(op, self.flow.members[value]):
            return _number_form(value)
        if op.role is Role.CLIP:
            return _ZERO if all(forms[operand] == _ZERO for operand in op.inputs if operand in forms) else _OTHER
        operands = [forms.get(operand) or _number_form(operand) for operand in op.inputs]
        # A row that is broadcast against a wider one is no longer the weight's row times a number.
        operands = [
            _OTHER if form.weight and operand.shape != value.shape else form
            for form, operand in zip(operands, op.inputs, strict=True)
        ]
        return _combine(op.role, operands, value)


def operands_along(op: Op, axis: int) -> list[tuple[Value, int]]:
    """Returns the inputs whose slices become those of the outputs along this axis, each with its own axis."""
    return [(value, axes.index(axis)) for value, axes in zip(op.inputs, op.axes, strict=False) if axis in axes]


def is_number(value: Value) -> bool:
    return all(size == 1 for size in value.shape)


def _broadcasts(op: Op) -> bool:
    """Whether an op cuts and joins no axis, so that it can as well make a new one of another size."""
    axes = ((i, axis, size) for i, value in enumerate(op.inputs) for axis, size in enumerate(value.shape))
    return all(size == 1 or op.axis_after(i, axis) is not None for i, axis, size in axes)


def _number_form(value: Value) -> Unread:
    """Returns the form of a tensor that is not computed from rows. It is `OTHER` unless it is one number throughout."""
    op = value.op
    if op and op.role in _SAME_NUMBERS and len(op.inputs) == 1 and (form := _number_form(op.inputs[0])) != _OTHER:
        return form
    if op and op.role is Role.ZEROS:
        return _ZERO
    if not is_number(value):
        return _OTHER
    return (
        _ZERO if isinstance(value.constant, int | float | np.generic | np.ndarray) and not value.constant else _UNIFORM
    )


def _combine(role: Role, forms: list[Unread], result: Value) -> Unread:
    first = forms[0]
    if role in (Role.MULTIPLY, Role.MATMUL) and _ZERO in forms:
        return _ZERO
    if first == _ZERO and role in (Role.CAST, Role.SQUARE, Role.DIVIDE, Role.KEEPS_ZERO, Role.SUM, Role.NORM):
        return _ZERO
    if role is Role.COPY or (role is Role.MOVE and set(forms) == {_ZERO}):
        return first
    if role is Role.MOVE:
        return _UNIFORM if forms == [_UNIFORM] else _OTHER
    if role is Role.SELECT and set(forms[1:]) == {_ZERO}:
        return _ZERO
    if role is Role.ADD or (role is Role.SELECT and first == _UNIFORM):
        rest = set(forms if role is Role.ADD else forms[1:]) - {_ZERO} or {_ZERO}
        return rest.pop() if len(rest) == 1 else _OTHER
    if first.form is UnreadForm.LINEAR and (role is Role.SQUARE or (role is Role.MULTIPLY and forms[1:] == [first])):
        return Unread(UnreadForm.SQUARE, first.weight)
    factors = [form for form in forms if form != _UNIFORM] or [_UNIFORM]
    scales = role is Role.MULTIPLY or (role is Role.DIVIDE and forms[1:] == [_UNIFORM])
    if len(factors) == 1 and result.is_float and (scales or (role is Role.CAST and result.dtype in _WIDE)):
        return factors[0]
    return _OTHER


def _only_looks_up(loop: Op, position: int) -> bool:
    """Whether a loop or branch does nothing with one of its inputs but look rows up."""
    inside = [values[position] for _, values in loop.bodies]
    return any(inside) and all(
        op.role is Role.LOOKUP or (op.role is Role.LOOP and _only_looks_up(op, op.inputs.index(value)))
        for value in filter(None, inside)
        for op in value.users
    )
