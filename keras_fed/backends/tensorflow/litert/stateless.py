"""Makes a LiteRT model of a function that reads and writes variables. Their values become its inputs and outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.litert import (
    checks,
    conversion,
    gradient_ops,
    random_ops,
    sparse_ops,
    variable_ops,
    window_ops,
)
from keras_fed.backends.tensorflow.litert.conversion import Unconvertible
from keras_fed.backends.tensorflow.tracing import trace
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Output, Override

Tensors = Mapping[str, tf.Tensor]
CHECKS = "checks"  # the name of the output that has a 1 for each check that holds


@dataclasses.dataclass(frozen=True)
class StatelessFunction:
    """A LiteRT model whose only output is a vector of int32 words. docs/protocol.md has their layout.

    LiteRT.js sizes the buffers for outputs before it runs, gives zeros for an output whose size depends on values, and
    does not report every failure. So the caller passes a last input, `room`, which is as long as the output and is
    added to it by the last op. LiteRT.js takes no empty inputs either, so each `padded` input has one extra row.

    Attributes:
        inputs: The spec of each input by name, in the model's order, without `room`.
        outputs: The type and rank of each output by name, in the order of the vector.
        checks: For each entry of the output `CHECKS`, what is wrong if that entry is 0.
    """

    content: bytes
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tuple[str, int]]
    checks: list[str]

    def try_out(self, values: Mapping[str, np.ndarray], room: int = 2**10) -> dict[str, np.ndarray] | None:
        """Runs the model in this process and returns its outputs, or None if no interpreter is installed.

        This finds ops that convert, but have no kernel for their types.
        """
        if (run := conversion.interpreter(self.content)) is None:
            return None
        given = []
        for name, spec in self.inputs.items():
            value = np.asarray(values[name], spec.dtype.as_numpy_dtype)
            given.append(np.insert(value, len(value), 0, axis=0) if padded(spec) else value)
        arguments = {_argument(i): value for i, value in enumerate([*given, np.zeros(room, np.int32)])}
        (words,) = run.get_signature_runner()(**arguments).values()
        if words[1] > room:
            return self.try_out(values, words[1])
        results, at = {}, 2
        for name, (dtype, rank) in self.outputs.items():
            shape, at = words[at : at + rank], at + rank
            size = int(shape.prod()) * np.dtype(dtype).itemsize // 4
            results[name], at = words[at : at + size].view(dtype).reshape(shape), at + size
        return results


def padded(spec: tf.TensorSpec) -> bool:
    """Returns whether an input comes with one extra row, as all do whose first axis varies and so could be empty."""
    return spec.shape[:1].as_list() == [None]


def carrier(dtype: tf.DType) -> tf.DType:
    """Returns the type in which a page holds a tensor of this type."""
    return tf.float32 if dtype.is_floating else tf.int64 if dtype in (tf.int64, tf.uint32, tf.uint64) else tf.int32


def of(
    function: Callable[[Tensors], Tensors], specs: Mapping[str, tf.TensorSpec], variables: Mapping[str, tf.Variable]
) -> StatelessFunction:
    """Converts a function that uses variables into a `StatelessFunction`, or raises `Unconvertible`.

    Args:
        function: Takes tensors by name, and returns tensors by name.
        specs: The tensors that it may take.
        variables: The variables that it may use, by the name under which their values go in and come out.
    """
    with trace.tracing():
        traced = _traced(lambda *tensors: dict(function(dict(zip(specs, tensors, strict=True)))), specs.values())
    rewrite = _StatelessRewrite(traced, specs, variables)
    inputs = [tf.TensorSpec(spec.shape, carrier(spec.dtype)) for spec in rewrite.inputs.values()]
    outputs: dict[str, tuple[str, int]] = {}

    def pure(*arguments: tf.Tensor) -> tf.Tensor:
        *tensors, room = arguments
        given = zip(rewrite.inputs.items(), tensors, strict=True)
        results = rewrite.emit({name: _unpacked(tensor, spec) for (name, spec), tensor in given})
        results = {name: tf.cast(tensor, carrier(tensor.dtype)) for name, tensor in results.items()}
        outputs.update({name: (tensor.dtype.name, tensor.shape.rank) for name, tensor in results.items()})
        return _packed(list(results.values()), room)

    concrete = _traced(pure, [*inputs, tf.TensorSpec((None,), tf.int32)])
    content = conversion.converted(tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module()))
    messages = [check.message for check in rewrite.checks]
    return StatelessFunction(content, dict(zip(rewrite.inputs, inputs, strict=True)), outputs, messages)


class _StatelessRewrite:
    """Writes a traced function out again, without variables and with ops that LiteRT has.

    Attributes:
        inputs: The arguments that it uses, and the variables that it reads before it has assigned them.
    """

    def __init__(self, traced: Any, specs: Mapping[str, tf.TensorSpec], variables: Mapping[str, tf.Variable]) -> None:
        self._graph = graph = Graph(traced.graph)
        self._results = dict(zip(sorted(traced.structured_outputs), graph.outputs, strict=True))
        self._arguments = dict(zip(graph.inputs, specs, strict=False))
        self._captured = dict(zip(graph.inputs[len(specs) :], traced.captured_inputs, strict=True))
        by_handle = {id(variable.handle): name for name, variable in variables.items()}
        self._variables = {value: by_handle[id(t)] for value, t in self._captured.items() if id(t) in by_handle}
        self.checks = [check for node in graph.nodes if (check := checks.of(node))]
        self._values: dict[str, tf.Tensor] = {}  # of the variables, as far as the function has been written
        self._overrides = {
            **{n: Override(n.inputs, functools.partial(_in_float32, n)) for n in graph.nodes if _has_float64(n)},
            **{n: Override(n.inputs, functools.partial(form, n)) for n in graph.nodes if (form := _form(n))},
            **sparse_ops.restated(graph),
            **window_ops.restated(graph),
            **random_ops.restated(graph),
            **{node: self._on_variables(node) for node in graph.nodes if _is_on_variables(node)},
        }
        self._effects = [node for node in graph.effects() if not checks.of(node)]
        self._fetches = [*self._results.values(), *(value for check in self.checks for value in check.inputs)]
        needed = graph.needed([*(value.node for value in self._fetches), *self._effects], self._overrides)
        if lacking := [n.type for n in needed if n not in self._overrides and (n.stateful or "While" in n.type)]:
            raise Unconvertible(lacking)
        used = {value for node in needed for value in node.outputs}
        self.inputs = {name: specs[name] for value, name in self._arguments.items() if value in used}
        self._written: dict[str, None] = {}
        for node in filter(_is_on_variables, needed):
            for name in self._names(node):
                if node.type != "AssignVariableOp" and name not in self._written:
                    self.inputs[name] = tf.TensorSpec(variables[name].shape, variables[name].dtype)
                self._written |= {name: None} if node.has_effect else {}

    def emit(self, given: Tensors) -> dict[str, tf.Tensor]:
        self._values = dict(given)
        feeds = self._captured | {value: given.get(name) for value, name in self._arguments.items()}
        fetched = iter(self._graph.emit(feeds, self._fetches, self._effects, self._overrides))
        results = {name: next(fetched) for name in self._results}
        held = [tf.cast(check.holds(*(next(fetched) for _ in check.inputs)), tf.int32) for check in self.checks]
        return (
            {name: self._values[name] for name in self._written} | results | ({CHECKS: tf.stack(held)} if held else {})
        )

    def _names(self, node: Node) -> list[str]:
        return [self._variables[value] for value in node.inputs if _is_handle(value)]

    def _on_variables(self, node: Node) -> Override:
        """Replaces an op on variables. Ops are written in program order, so each read sees the writes before it."""

        def build(*others: tf.Tensor) -> Any:
            names = self._names(node)
            old = [self._values.get(name) for name in names]
            if node.type in variable_ops.READS:
                return variable_ops.READS[node.type](node, *old, *others)
            self._values.update(zip(names, variable_ops.WRITES[node.type](node, *old, *others), strict=True))
            return []

        return Override([value for value in node.inputs if not _is_handle(value)], build)


def _form(node: Node) -> Callable[..., Any] | None:
    """Returns the function that rewrites this op, if it needs one. `CheckNumerics` becomes a check of its own."""
    return (lambda node, values: values) if node.type == "CheckNumerics" else gradient_ops.FORMS.get(node.type)


def _has_float64(node: Node) -> bool:
    is_copied = node.op is not None and node.build is None and not node.stateful
    return is_copied and any(value.dtype == tf.float64 for value in (*node.inputs, *node.outputs))


def _in_float32(node: Node, *inputs: tf.Tensor) -> Any:
    """Copies an op with float32 in place of float64, for which LiteRT has hardly any kernels."""
    assert node.op is not None
    if node.type == "Const":
        return tf.constant(tf.get_static_value(node.op.outputs[0]).astype("float32"))
    return tf_internals.copy_op(node.op, inputs, narrow=True)


def _unpacked(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.cast(tensor[:-1] if padded(spec) else tensor, tf.float32 if spec.dtype == tf.float64 else spec.dtype)


def _is_handle(value: Output) -> bool:
    return value.dtype == tf.resource


def _is_on_variables(node: Node) -> bool:
    return node.type in variable_ops.READS or node.type in variable_ops.WRITES


def _argument(number: int) -> str:
    return f"input_{number:05}"


def _traced(function: Callable[..., Any], specs: Any) -> Any:
    named = [tf.TensorSpec(spec.shape, spec.dtype, _argument(i)) for i, spec in enumerate(specs)]
    return tf.function(function, autograph=False).get_concrete_function(*named)


def _packed(tensors: list[tf.Tensor], room: tf.Tensor) -> tf.Tensor:
    """Packs tensors into one int32 vector, which is cut or padded to the length of `room`.

    The vector has a zero, the length that it needs, and then each tensor's shape and bits.
    """
    pieces = [tf.zeros([0], tf.int32)]
    for tensor in tensors:
        pieces += [tf.shape(tensor), tf.reshape(tf.bitcast(tf.reshape(tensor, [-1]), tf.int32), [-1])]
    body = tf.concat(pieces, 0)
    words = tf.concat([[0, tf.size(body) + 2], body, tf.zeros_like(room)], 0)
    return words[: tf.size(room)] + room
