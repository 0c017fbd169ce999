"""Finds, for one weight, every tensor of a step that has one row per row of it, and what happens to unread rows.

Starting from the weight and its gradient, the search spreads through ops that treat each row by itself. It must end
at *lookups*, which pick rows by id, at *scatters*, which put gradients back by the same ids, and at sums to which
unread rows add a known amount. If it does, the step gives the same result on just the rows that are read.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from keras_fed.backends.common.sparsity import Unread, UnreadForm
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import MARKER, Graph, Node, Output, is_row_gather
from keras_fed.backends.tensorflow.tracing.trace import TracedStep

SEGMENT_READS = {f"SparseSegment{how}{n}" for how in ("Sum", "Mean", "SqrtN") for n in ("", "WithNumSegments")}
SEGMENT_SCATTERS = {f"SparseSegment{how}Grad" for how in ("Sum", "Mean", "SqrtN")}
SPARSE_MATMUL = "SparseTensorDenseMatMul"
FILLS = {"Tile", "BroadcastTo", "Fill"}
_UNARY = {"Cast", "Neg", "Square", "Abs", "Sign", "Tanh", "Sigmoid", "Relu", "Exp", "Sqrt", "Softplus"}
_ADD = {"AddV2", "Add", "Sub", "AddN"}
_BINARY = _ADD | {"Mul", "RealDiv", "Maximum", "Minimum", "TanhGrad", "SigmoidGrad", "ReluGrad"}
_TOTALS = {"Sum", "Mean", "L2Loss"}
# These give ids that are among those of the named input, and do not depend on how rows are numbered.
KEEP_IDS = {"Reshape": 0, "Cast": 0, "Unique": 0} | {f"{name}V2": 1 for name in SEGMENT_SCATTERS}


class Ids(NamedTuple):
    """A tensor of row numbers: all of `value`, or the column numbers among the indices of a sparse matrix."""

    value: Output
    of_sparse_matrix: bool = False


@dataclasses.dataclass
class RowSpace:
    """Weights that are read by the same row numbers (several under LoRA), and the tensors that share their rows."""

    weights: list[Any] = dataclasses.field(default_factory=list)
    members: dict[Output, Unread] = dataclasses.field(default_factory=dict)
    lookups: dict[Node, Ids] = dataclasses.field(default_factory=dict)
    scatters: dict[Node, Ids] = dataclasses.field(default_factory=dict)
    totals: list[Node] = dataclasses.field(default_factory=list)
    whole_uses: list[Node] = dataclasses.field(default_factory=list)  # these need every row
    opaque: list[Node] = dataclasses.field(default_factory=list)  # these give every row a value of its own

    def ids(self) -> list[Ids]:
        return list(dict.fromkeys(self.lookups.values()))

    def may_not_be_finite(self) -> list[Output]:
        """Returns the members in which a row that is no row of the table can turn infinite or NaN, and pass that on.

        A compact table has rows of zeros as padding, and may have one as large as all unread rows together. The
        search takes zero times anything for zero, which holds for finite numbers only.
        """
        return [
            value
            for value in self.members
            if self._can_overflow(value) and not (value.users and all(node in self.lookups for node in value.users))
        ]

    def _can_overflow(self, value: Output) -> bool:
        node, form = value.node, self.members[value].form
        rows = [v for v in node.inputs if v in self.members and self.members[v].form is not UnreadForm.UNIFORM]
        if node.type == "RealDiv":
            return node.inputs[1] in rows
        if form is not UnreadForm.OTHER or not value.dtype.is_floating:
            return False
        if node.type == "Mul":
            return len(rows) == 2
        return node.type in ("Exp", "Sqrt", "Square") or (node.type == "Cast" and value.dtype.name == "float16")

    def is_read(self, ids: Ids) -> bool:
        """Whether every one of these ids is also looked up."""
        node = ids.value.node
        if ids in self.lookups.values() or sparse_columns(ids.value) in self.lookups.values():
            return True
        if ids.of_sparse_matrix:
            return False
        if node.type == "ConcatV2":
            return all(self.is_read(Ids(value)) for value in node.inputs[:-1])
        source = KEEP_IDS.get(node.type)
        return source is not None and ids.value.index == source and self.is_read(Ids(node.inputs[source]))


def sparse_columns(value: Output) -> Ids | None:
    """Recognises `indices[:, -1]`, by which the gradient of a sparse matrix product looks rows up."""
    node = value.node
    if node.type != "StridedSlice" or node.inputs[0].shape is None or node.inputs[0].shape[1:] != (2,):
        return None
    begin, masks = node.inputs[1].constant(), [node.attr(f"{m}_mask") for m in ("begin", "end", "shrink_axis")]
    return Ids(node.inputs[0], True) if begin is not None and begin[-1] in (1, -1) and masks == [1, 1, 2] else None


def explore(step: TracedStep, weight: Any, weights: list[Any]) -> RowSpace:
    return _Search(step, weights, weight.shape[0]).run(weight)


class _Search:
    """One search, which spreads from a weight both with and against the flow of the graph."""

    def __init__(self, step: TracedStep, weights: list[Any], rows: int) -> None:
        self.step, self.rows = step, rows
        self.weights = {step.handle(weight): weight for weight in weights}
        self.space = RowSpace()
        self.found: set[Output] = set()
        self.queue: list[Output] = []

    def run(self, weight: Any) -> RowSpace:
        self.add_weight(weight)
        while self.queue:
            value = self.queue.pop()
            self.look_at_source(value)
            for node in value.users:
                self.look_at_use(node, value)
        space = self.space
        for node in self.step.graph.nodes:
            space.members.update({value: self.unread(node) for value in node.outputs if value in self.found})
        space.whole_uses += [node for node in self.contractions() if not self.is_contraction_with_zero(node)]
        return space

    def add(self, *values: Output) -> None:
        self.queue += [value for value in dict.fromkeys(values) if value not in self.found]
        self.found.update(values)

    def add_weight(self, weight: Any) -> None:
        if any(weight is known for known in self.space.weights):
            return
        self.space.weights.append(weight)
        handle = self.step.handle(weight)
        for node in handle.users if handle else ():
            if node.type == "ReadVariableOp":
                self.add(node.outputs[0])
            elif is_row_gather(node):
                self.space.lookups[node] = Ids(node.inputs[1])
            elif node.type != "VariableShape":
                self.space.whole_uses.append(node)
        self.add(*(gradient.values for gradient in self.step.gradients(weight) if gradient.indices is None))

    def look_at_source(self, value: Output) -> None:
        node = value.node
        operands = self.row_operands(node)
        if node.type == "ReadVariableOp" and node.inputs[0] in self.weights:
            self.add_weight(self.weights[node.inputs[0]])
        elif operands:
            self.add(*operands)
        elif node.type == "UnsortedSegmentSum" or node.type in SEGMENT_SCATTERS:
            self.space.scatters[node] = Ids(node.inputs[1])
        elif node.type == SPARSE_MATMUL and node.attr("adjoint_a") and not node.attr("adjoint_b"):
            self.space.scatters[node] = Ids(node.inputs[0], True)
        elif not _is_uniform(node):
            self.space.opaque.append(node)

    def look_at_use(self, node: Node, value: Output) -> None:
        first = value is node.inputs[0] and value not in node.inputs[1:]
        if value in self.row_operands(node):
            self.add(node.outputs[0])
        elif first and (is_row_gather(node) or node.type in SEGMENT_READS):
            self.space.lookups[node] = Ids(node.inputs[1])
        elif node.type == SPARSE_MATMUL and value is node.inputs[3] and not _any(node, "adjoint_a", "adjoint_b"):
            self.space.lookups[node] = Ids(node.inputs[0], True)
        elif node.type in _TOTALS and first and _is_scalar(node.outputs[0]):
            self.space.totals.append(node)
        elif (
            _is_contraction(node)
            and self.space.lookups
            and all(i.shape and i.shape[0] == self.rows for i in node.inputs)
        ):
            self.add(*node.inputs)  # the gradient of LoRA's second factor
        elif node.type != MARKER or not self.is_own_gradient(node, value):
            self.space.whole_uses.append(node)

    def is_own_gradient(self, marker: Node, value: Output) -> bool:
        takers = [gradient for gradient in self.step.updates[marker] if gradient.values is value]
        return all(g.indices is None and any(g.weight is w for w in self.space.weights) for g in takers)

    def contractions(self) -> list[Node]:
        return [node for value in self.found for node in value.users if _is_contraction(node)]

    def is_contraction_with_zero(self, node: Node) -> bool:
        forms = [self.space.members.get(value) for value in node.inputs]
        return None not in forms and Unread(UnreadForm.ZERO) in forms

    def row_operands(self, node: Node) -> list[Output]:
        """Returns the inputs whose rows the node treats one by one. There are none if it mixes rows."""
        shape = node.outputs[0].shape if node.outputs else None
        if not shape or shape[0] not in (self.rows, None):
            return []
        if node.type in _UNARY or (node.type == "MatMul" and not node.attr("transpose_a")):
            return node.inputs[:1] if node.inputs[0] not in node.inputs[1:] else []
        if node.type not in _BINARY or any(value.shape is None for value in node.inputs):
            return []
        return [v for v in node.inputs if v.shape and len(v.shape) == len(shape) and v.shape[0] != 1]

    def unread(self, node: Node) -> Unread:
        if node in self.space.scatters:
            return Unread(UnreadForm.ZERO)
        if node.type == "ReadVariableOp" and node.inputs[0] in self.weights:
            return Unread(UnreadForm.LINEAR, id(self.weights[node.inputs[0]]))
        if _is_uniform(node):
            return Unread(UnreadForm.UNIFORM)
        other = Unread(UnreadForm.OTHER)
        if not self.row_operands(node):
            return other
        forms = [self.space.members.get(v, Unread(UnreadForm.UNIFORM) if _is_scalar(v) else other) for v in node.inputs]
        return _combine(node, forms)


def _combine(node: Node, forms: list[Unread]) -> Unread:
    zero, uniform, first = Unread(UnreadForm.ZERO), Unread(UnreadForm.UNIFORM), forms[0]
    if node.type in ("TanhGrad", "SigmoidGrad"):
        return zero if forms[1] == zero else Unread(UnreadForm.OTHER)
    if node.type == "Mul" and zero in forms:
        return zero
    if first == zero and node.type in ("Cast", "Neg", "Square", "Abs", "Sign", "RealDiv", "MatMul", "ReluGrad"):
        return zero
    if first.form is UnreadForm.LINEAR and (node.type == "Square" or (node.type == "Mul" and forms[1] == first)):
        return Unread(UnreadForm.SQUARE, first.weight)
    neutral = zero if node.type in _ADD else uniform
    rest = [form for form in forms if form != neutral] or [neutral]
    if node.type in _ADD and len(set(rest)) == 1:
        return rest[0]
    scales = node.type in ("Mul", "Neg") or (node.type == "RealDiv" and forms[1] == uniform)
    if len(rest) == 1 and (scales or (node.type == "Cast" and node.outputs[0].dtype.size >= 4)):
        return rest[0] if node.outputs[0].dtype.is_floating else Unread(UnreadForm.OTHER)
    return Unread(UnreadForm.OTHER)


def _any(node: Node, *flags: str) -> bool:
    return any(map(node.attr, flags))


def _is_scalar(value: Output) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def _is_uniform(node: Node) -> bool:
    return node.type in FILLS and _is_scalar(node.inputs[node.type == "Fill"]) and node.outputs[0].is_static()


def _is_contraction(node: Node) -> bool:
    return node.type == "MatMul" and node.attr("transpose_a") and not node.attr("transpose_b")


def looks_up_inside(node: Node, handle: Output) -> bool:
    """Whether a loop or branch that is handed the weight does nothing with it but look rows up."""
    if node.op is None or not node.type.endswith(("While", "If")):
        return False
    skip = int(node.type.endswith("If"))  # the condition is no argument of the branches
    uses = []
    for name in ("then_branch", "else_branch") if skip else ("body",):
        body = Graph(tf_internals.function_body(node.op, node.attr(name).name, list(node.op.inputs)[skip:]))
        for user in body.inputs[node.inputs.index(handle) - skip].users:
            uses += user.outputs[0].users if user.type == "ReadVariableOp" else [user]
    return all(is_row_gather(use) or use.type in ("VariableShape", "TensorListPushBack") for use in uses)
