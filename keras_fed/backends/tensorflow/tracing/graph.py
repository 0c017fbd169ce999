"""A traced function as a flat list of nodes that can be walked, and written out again with some replaced."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals

MARKER = "keras_fed_apply"  # the name of the op that stands for an optimizer step
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
LOOKUPS = {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"}
_PLAIN_DRAWS = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"}  # dropped if unused
_COPIES = {"Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient"}
_KEEP_SHAPE = {"Cast", "Neg", "Relu", "Tanh", "Sigmoid", "BiasAdd", "Square"}
_BROADCAST = {"Mul", "RealDiv", "AddV2", "Sub"}

Shape = tuple[int | None, ...] | None


@dataclasses.dataclass(eq=False, repr=False)
class Output:
    """One output of a node."""

    node: Node
    index: int
    dtype: tf.DType
    shape: Shape
    users: list[Node] = dataclasses.field(default_factory=list)

    def constant(self) -> np.ndarray | None:
        return self.node.value

    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    def pass_users_to(self, other: Output) -> None:
        for node in self.users:
            node.inputs = [other if value is self else value for value in node.inputs]
        other.users, self.users = list(dict.fromkeys([*other.users, *self.users])), []


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An op of the trace, or something simpler that stands for one."""

    type: str
    inputs: list[Output]
    op: tf.Operation | None = None
    build: Callable[..., Any] | None = None  # for nodes that stand for no op of the trace
    value: np.ndarray | None = None  # set for a small constant
    measures: Shape = None  # for a node that returns a shape: what is known of that shape
    outputs: list[Output] = dataclasses.field(default_factory=list)

    def attr(self, name: str) -> Any:
        assert self.op is not None
        return self.op.get_attr(name)

    @property
    def name(self) -> str:
        return self.op.name if self.op is not None else self.type

    @functools.cached_property
    def stateful(self) -> bool:
        return self.type == MARKER or (self.op is not None and self.op.op_def.is_stateful)

    @property
    def has_effect(self) -> bool:
        return self.stateful and self.type not in READS | LOOKUPS | _PLAIN_DRAWS

    def writes(self, handle: Output) -> bool:
        if not self.has_effect:
            return False
        assert self.op is not None
        read_only = tf_internals.read_only_inputs(self.op)
        return any(value is handle and i not in read_only for i, value in enumerate(self.inputs))


class Override(NamedTuple):
    """A replacement for a node: `build` gets the tensors of `inputs`, and returns the node's outputs."""

    inputs: Sequence[Output]
    build: Callable[..., Any]

    @classmethod
    def call(cls, function: Callable[..., Any], *arguments: Output | Override) -> Override:
        """Returns an override that applies `function` to values of the graph and to the results of other overrides."""
        parts = [a if isinstance(a, Override) else cls([a], lambda tensor: tensor) for a in arguments]

        def build(*tensors: tf.Tensor) -> Any:
            remaining = iter(tensors)
            return function(*(part.build(*(next(remaining) for _ in part.inputs)) for part in parts))

        return cls([value for part in parts for value in part.inputs], build)

    @classmethod
    def of(cls, node: Node, replaced: Mapping[int, Override]) -> Override:
        """Returns an override that writes the same op, with the inputs at some positions replaced."""
        arguments = [replaced.get(i, value) for i, value in enumerate(node.inputs)]
        return cls.call(lambda *tensors: tf_internals.copy_op(node.op, tensors), *arguments)


class Graph:
    """The nodes of a traced function, with calls inlined, copies skipped, and known shapes turned into constants.

    Attributes:
        nodes: Those that an output or an effect depends on, in program order.
        inputs: The function's arguments, then what it captured.
    """

    def __init__(self, function: Any) -> None:
        self._keep_alive = [function]  # Python callbacks in a graph live only as long as it does
        self.nodes: list[Node] = []
        self.inputs = [self._add(Node("Input", []), [tensor])[0] for tensor in function.inputs]
        self.outputs = self._inline(function, self.inputs)
        self.nodes = self.needed([*(value.node for value in self.outputs), *self.effects()])
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                value.users.append(node)

    def effects(self) -> list[Node]:
        return [node for node in self.nodes if node.has_effect]

    def needed(self, roots: Iterable[Node], overrides: Mapping[Node, Override] | None = None) -> list[Node]:
        """Returns the roots and all that they depend on, in program order."""
        seen = set(roots)
        stack = list(seen)
        while stack:
            node = stack.pop()
            for value in (overrides or {}).get(node, node).inputs:
                if value.node not in seen:
                    seen.add(value.node)
                    stack.append(value.node)
        return [node for node in self.nodes if node in seen]

    def ancestors(self, values: Iterable[Output]) -> list[Node]:
        return self.needed(value.node for value in values)

    def emit(
        self,
        feeds: Mapping[Output, Any],
        fetches: Sequence[Output],
        effects: Sequence[Node] = (),
        overrides: Mapping[Node, Override] | None = None,
        resized: Collection[Output] = (),
    ) -> list[tf.Tensor]:
        """Writes what the fetches and effects need into the function that is being traced.

        Args:
            feeds: A tensor for each input that is needed.
            resized: The values whose shape the overrides change.
        """
        overrides = overrides or {}
        made = dict(feeds)
        for node in self.needed([*(value.node for value in fetches), *effects], overrides):
            if node.type == "Input":
                continue
            source = overrides.get(node, node)
            inputs = [made[value] for value in source.inputs]
            outputs = source.build(*inputs) if source.build else tf_internals.copy_op(node.op, inputs)
            for value, tensor in zip(node.outputs, outputs if isinstance(outputs, list) else [outputs], strict=False):
                if value not in resized and tensor is not None:
                    tensor.set_shape(value.shape)
                made[value] = tensor
        return [made[value] for value in fetches]

    def _add(self, node: Node, like: Sequence[Any]) -> list[Output]:
        node.outputs = [Output(node, i, t.dtype, _shape(t.shape)) for i, t in enumerate(like)]
        self.nodes.append(node)
        return node.outputs

    def _inline(self, function: Any, arguments: Sequence[Output]) -> list[Output]:
        values = {tensor.name: value for tensor, value in zip(function.inputs, arguments, strict=True)}
        for op in _program_order(function):
            if op.outputs and op.outputs[0].name in values:
                continue
            results = self._translate(op, [values[tensor.name] for tensor in op.inputs])
            for tensor, value in zip(op.outputs, results, strict=True):
                if value.shape is None:
                    value.shape = _shape(tensor.shape)
                values[tensor.name] = value
        return [values[tensor.name] for tensor in function.outputs]

    def _translate(self, op: tf.Operation, inputs: list[Output]) -> list[Output]:
        if op.type == "IdentityN" and MARKER in op.name:
            return self._add(Node(MARKER, inputs, op), op.outputs)
        if op.type in _COPIES:
            return inputs
        if op.type in CALLS:
            self._keep_alive.append(tf_internals.function_body(op, op.get_attr("f").name, op.inputs))
            return self._inline(self._keep_alive[-1], inputs)
        if op.type == "Const":
            small = op.outputs[0].shape.num_elements() <= 64 and op.outputs[0].dtype.is_numpy_compatible
            return self._add(
                Node("Const", [], op, value=tf.get_static_value(op.outputs[0]) if small else None), op.outputs
            )
        if op.type in ("Reshape", "Sum") and inputs[0].is_static() and inputs[0].shape == _shape(op.outputs[0].shape):
            return inputs[:1]
        if op.type in ("Shape", "ShapeN"):
            return [self._shape_of(value, op.outputs[0].dtype) for value in inputs]
        if op.type == "StridedSlice" and (size := _known_dimension(op, inputs)) is not None:
            return [self._constant(size, op.outputs[0].dtype)]
        if op.type == "StridedSlice" and inputs[0].node.type == "Shape" and _dimension(op, inputs) == 0:
            inputs = [self._shape_of(_earliest_as_long(inputs[0].node.inputs[0]), inputs[0].dtype), *inputs[1:]]
        return self._add(Node(op.type, inputs, op), op.outputs)

    def _constant(self, value: Any, dtype: tf.DType) -> Output:
        array = np.array(value, dtype.as_numpy_dtype)
        node = Node("Const", [], build=lambda: tf.constant(array), value=array)
        return self._add(node, [tf.TensorSpec(array.shape, dtype)])[0]

    def _shape_of(self, value: Output, dtype: tf.DType) -> Output:
        """Takes a shape from the earliest tensor that has it, so that it does not seem to depend on a weight."""
        if value.is_static():
            return self._constant(value.shape, dtype)
        while (source := _same_shape(value)) is not None:
            value = source
        node = Node("Shape", [value], build=lambda x: tf.shape(x, dtype))
        if is_row_gather(value.node) and value.shape is not None and (ids := value.node.inputs[1]).shape is not None:
            row = value.shape[len(ids.shape) :]
            if None not in row:
                node = Node(
                    "ShapeOfRows", [ids], build=lambda x: tf.concat([tf.shape(x, dtype), tf.constant(row, dtype)], 0)
                )
        node.measures = value.shape
        return self._add(node, [tf.TensorSpec([None if value.shape is None else len(value.shape)], dtype)])[0]


def is_row_gather(node: Node) -> bool:
    """Returns whether the node gathers along the first axis."""
    if node.type not in ("GatherV2", "ResourceGather") or node.attr("batch_dims"):
        return False
    if node.type == "ResourceGather":
        return True
    axis, shape = node.inputs[2].constant(), node.inputs[0].shape
    return axis is not None and (axis == 0 or (shape is not None and axis == -len(shape)))


def _same_shape(value: Output) -> Output | None:
    """Returns an input of the value's node that is known to have the same shape, or None."""
    node = value.node
    if node.type in _KEEP_SHAPE or (node.type in _BROADCAST and node.inputs[1].shape == ()):
        return node.inputs[0]
    return None


def _earliest_as_long(value: Output) -> Output:
    """Returns the earliest tensor that is known to have the same first dimension, which is mostly the batch size."""
    node, rank = value.node, len(value.shape or ())
    if node.type in ("Mean", "Sum", "Max", "ConcatV2"):
        axes, before = node.inputs[-1].constant(), node.inputs[0].shape
        keeps = axes is not None and bool(before) and (np.ravel(axes) % len(before or ()) != 0).all()
    elif node.type in _BROADCAST:
        other = node.inputs[1].shape
        keeps = other is not None and len(other) < rank
    else:
        keeps = node.type in _KEEP_SHAPE or (node.type == "MatMul" and not node.attr("transpose_a"))
    if is_row_gather(node) and node.inputs[1].shape:
        return _earliest_as_long(node.inputs[1])
    return _earliest_as_long(node.inputs[0]) if keeps else value


def _dimension(op: tf.Operation, inputs: list[Output]) -> int | None:
    """Returns `i` if the slice is `x[i]` with a constant `i`, and otherwise None."""
    begin = inputs[1].constant()
    return None if begin is None or begin.shape != (1,) or op.get_attr("shrink_axis_mask") != 1 else int(begin[0])


def _known_dimension(op: tf.Operation, inputs: list[Output]) -> int | None:
    """Returns the value of `tf.shape(x)[i]` where that dimension is static."""
    shape, dimension = inputs[0].node.measures, _dimension(op, inputs)
    return None if shape is None or dimension is None else shape[dimension]


def _shape(shape: tf.TensorShape) -> Shape:
    return None if shape.rank is None else tuple(shape.as_list())


def _program_order(function: Any) -> Iterator[tf.Operation]:
    """Yields ops in the order of their creation, but each after its inputs. Gradients add later inputs to a loop."""
    done: set[str] = set()
    for op in function.get_operations():
        stack = [op]
        while stack:
            waiting = [tensor.op for tensor in stack[-1].inputs if tensor.op.name not in done]
            if waiting:
                stack.extend(waiting)
            elif (ready := stack.pop()).name not in done:
                done.add(ready.name)
                yield ready
