"""Reads, copies and calls single ops and functions of a TensorFlow graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as _xla_ops
from tensorflow.python.eager import context as _context
from tensorflow.python.ops import control_flow_util_v2 as _control_flow
from tensorflow.python.ops.parallel_for import control_flow_ops as _parallel_for


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Runs ops eagerly, even inside a `tf.Graph`, which `tf.init_scope` does not leave."""
    return _context.eager_mode()


@contextlib.contextmanager
def eager_seed(seed: int) -> Iterator[None]:
    """Sets the seed of `tf.random` for a while. Afterwards the user's own seed, or the lack of one, holds again."""
    context = _context.context()
    before = {name: vars(context).get(name) for name in ("_seed", "_rng")}
    tf.random.set_seed(seed)
    try:
        yield
    finally:
        vars(context).update(before)


def unfused(value: tf.Tensor) -> tf.Tensor:
    """Under XLA, computes the value once and stores it, where XLA might compute it anew for each use."""
    return _xla_ops.xla_optimization_barrier([value])[0]


def function_body(op: tf.Operation, name: str, inputs: Sequence[tf.Tensor]) -> Any:
    """Returns the graph of a function that `op` calls on `inputs`."""
    return _control_flow.get_func_graph(op, [tensor.shape for tensor in inputs], name)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], narrow: bool = False) -> list[tf.Tensor]:
    """Makes the same op in the current graph, on other inputs. With `narrow`, float32 takes the place of float64.

    The public `Graph.create_op` inspects its own signature on every call, and a step has thousands of ops.
    """
    graph = tf.compat.v1.get_default_graph()
    attrs = {key: value for key, value in op.node_def.attr.items() if key not in ("_class", "_output_shapes")}
    for name in functions_of(op.node_def):
        graph._add_function_recursive(_find_function(op.graph, name))
    dtypes = [tf.float32 if narrow and output.dtype == tf.float64 else output.dtype for output in op.outputs]
    if narrow:
        single = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        attrs |= {key: single for key, value in attrs.items() if value.type == tf.float64.as_datatype_enum}
    return list(graph._create_op_internal(op.type, list(inputs), dtypes, name=op.name, attrs=attrs).outputs)


def _find_function(graph: Any, name: str) -> Any:
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def vectorized(function: Callable[..., Any], count: tf.Tensor) -> Any:
    """Returns the results of `function(0)` to `function(count - 1)`, stacked.

    This is the core of the public `tf.vectorized_map`, which would add a range and a gather to every step.
    A `function` with the argument `pfor_config` gets an object whose `reduce_concat(x)` is the stack of all `x`.
    """
    return _parallel_for.pfor(function, count, fallback_to_while_loop=True, warn=False)


def call_with_captures(function: Any, arguments: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
    """Calls a concrete function with other tensors in place of those that it captured."""
    return function._call_flat(arguments, captured_inputs=captures)


def op_types_inside(op: tf.Operation) -> set[str]:
    """Returns the types of the ops in the bodies of a loop or branch, at any depth."""
    types: set[str] = set()
    waiting = [op.node_def]
    while waiting:
        for name in functions_of(waiting.pop()):
            nodes = _find_function(op.graph, name).cached_definition.node_def
            types.update(node.op for node in nodes)
            waiting.extend(nodes)
    return types


def nodes_of(function: Any) -> list[Any]:
    """Returns the `NodeDef`s of a concrete function, and of every function that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def functions_of(node_def: Any) -> list[str]:
    """Returns the names of the functions that a node calls."""
    return [f.name for value in node_def.attr.values() for f in (value.func, *value.list.func) if f.name]


def read_only_inputs(op: tf.Operation) -> Sequence[int]:
    """Returns the positions of the resources that a call or a loop does not write to."""
    return op.node_def.attr["_read_only_resource_inputs"].list.i


def is_xla_call(node_def: Any) -> bool:
    return "_XlaMustCompile" in node_def.attr and bool(node_def.attr["_XlaMustCompile"].b)
