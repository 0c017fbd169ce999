"""TensorFlow below its public interface: tensors without copies, and single ops and functions of a graph."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context as _context
from tensorflow.python.ops import control_flow_util_v2 as _control_flow
from tensorflow.python.saved_model import save_context as _saving

from keras_fed.compat import tf_variable


def read(variable: Any) -> tf.Tensor:
    """The variable's value without a copy. While the result is held, a write to the variable makes one."""
    source = tf_variable(variable)
    tf.raw_ops.DisableCopyOnRead(resource=source.handle)  # after any gather or scatter, every read would copy
    return tf.raw_ops.ReadVariableOp(resource=source.handle, dtype=source.dtype)


def assign(variable: tf.Variable, value: np.ndarray) -> None:
    """`variable.assign` without its checks, which take several times as long."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tensor(value))


def empty_handle(variable: tf.Variable) -> tf.Tensor:
    """A new resource of the variable's type that takes no memory until it is assigned."""
    return tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=_context.anonymous_name())


def tensor(array: np.ndarray, dtype: tf.DType | None = None) -> tf.Tensor:
    """A tensor that may share the array's memory, where `tf.constant` would copy it twice."""
    context = _context.context()
    return tf.__internal__.EagerTensor(array, context.device_name, None if dtype is None else dtype.as_datatype_enum)


def shareable(shape: tuple[int, ...], dtype: np.dtype, make: Any = np.empty) -> np.ndarray:
    """An array that is aligned as TensorFlow needs to share it."""
    size = math.prod(shape) * dtype.itemsize
    memory = make(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, into memory that TensorFlow can share."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype
    return np.concatenate(arrays, out=None if dtype.hasobject else shareable(shape, dtype))


def view(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's values without a copy. They must not be written to."""
    return tensor._numpy()


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Even inside a `tf.Graph`, which `tf.init_scope` does not leave."""
    return _context.eager_mode()


def on_first_replicas() -> contextlib.AbstractContextManager[Any]:
    """In this thread, a mirrored variable acts as its first replica alone, as it does while a SavedModel is traced."""
    if _saving.in_save_context():
        return contextlib.nullcontext()
    return _saving.save_context(tf.saved_model.SaveOptions())


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leaves the scope of a distribution strategy for a while, in this thread."""
    graph = tf.compat.v1.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def default_of(table: tf.lookup.StaticHashTable) -> tf.Tensor:
    return table._default_value


def was_batched(dataset: tf.data.Dataset) -> bool | None:
    """Whether the last step of its making that batches or unbatches does the first. None if there is none."""
    kind = type(dataset).__name__
    if "batch" in kind.lower():
        return "Unbatch" not in kind
    sources = dataset._inputs()
    return was_batched(sources[0]) if sources and "FlatMap" not in kind else None


def function_body(op: tf.Operation, name: str, inputs: Sequence[tf.Tensor]) -> Any:
    """The graph of a function that `op` calls on `inputs`."""
    return _control_flow.get_func_graph(op, [tensor.shape for tensor in inputs], name)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Makes the same op in the current graph, on other inputs."""
    graph = tf.compat.v1.get_default_graph()
    attrs = {key: value for key, value in op.node_def.attr.items() if key not in ("_class", "_output_shapes")}
    for name in functions_of(op.node_def):
        graph._add_function_recursive(_find_function(op.graph, name))
    dtypes = [output.dtype for output in op.outputs]
    return list(graph._create_op_internal(op.type, list(inputs), dtypes, name=op.name, attrs=attrs).outputs)


def _find_function(graph: Any, name: str) -> Any:
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def call_with_captures(function: Any, arguments: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
    """Calls a concrete function with other tensors in place of those that it captured."""
    return function._call_flat(arguments, captured_inputs=captures)


def op_types_inside(op: tf.Operation) -> set[str]:
    """The types of the ops in the bodies of a loop or branch, at any depth."""
    types: set[str] = set()
    waiting = [op.node_def]
    while waiting:
        for name in functions_of(waiting.pop()):
            nodes = _find_function(op.graph, name).cached_definition.node_def
            types.update(node.op for node in nodes)
            waiting.extend(nodes)
    return types


def nodes_of(function: Any) -> list[Any]:
    """The `NodeDef`s of a concrete function, and of every function that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def functions_of(node_def: Any) -> list[str]:
    return [f.name for value in node_def.attr.values() for f in (value.func, *value.list.func) if f.name]
