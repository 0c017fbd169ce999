"""Calls a function that was traced on the model's own variables from a graph that has none of them."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing import replicas
from keras_fed.errors import ModelError


class Transplant:
    """A traced function, with the variables and hash tables that another graph must make anew to call it."""

    def __init__(self, model: keras.Model, function: replicas.ReplicatedFunction) -> None:
        self._traced = traced = function.traced
        for node in tf_internals.nodes_of(traced):
            if "PyFunc" in node.op or node.op.startswith(("LookupTableInsert", "LookupTableRemove")):
                raise _refusal(f"runs Python or changes a hash table, in op {node.name!r} ({node.op})")
        self._private = function.private
        self._variables = {id(v.handle): v for v in map(tf_internals.tf_variable, traced.variables)}
        self._variables |= {
            id(v.handle): v for v in map(tf_internals.tf_variable, keras_internals.weights(model))
        } | self._private
        tables = [
            resource
            for resource in keras_internals.model_resources(model)
            if isinstance(resource, tf.lookup.StaticHashTable)
        ]
        self._tables = {id(table.resource_handle): table for table in tables}
        for tensor in traced.captured_inputs:
            if tensor.dtype == tf.resource and id(tensor) not in self._variables | self._tables:
                raise _refusal("uses a resource that is neither a variable nor the static hash table of a layer")

    def captured(self) -> list[tf.Tensor]:
        """Returns the current values that the function only reads, such as frozen weights and the learning rate."""
        return [
            tf_internals.read(self._variables[id(tensor)]) if tensor.dtype == tf.resource else tensor
            for tensor in self._traced.captured_inputs
            if id(tensor) not in self._private and id(tensor) not in self._tables
        ]

    def __call__(self, arguments: list[tf.Tensor], captured: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Calls the function inside the other graph. `captured` has that graph's tensors for `self.captured()`."""
        values, captures, assignments = iter(captured), [], []
        for number, tensor in enumerate(self._traced.captured_inputs):
            if id(tensor) in self._tables:
                captures.append(_copy(self._tables[id(tensor)]).resource_handle)
            elif tensor.dtype != tf.resource:
                captures.append(next(values))
            else:
                variable = self._variables[id(tensor)]
                captures.append(
                    tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=f"v{number}")
                )
                if id(tensor) not in self._private:
                    assignments.append(tf.raw_ops.AssignVariableOp(resource=captures[-1], value=next(values)))
        with tf.control_dependencies(assignments):
            return tf_internals.call_with_captures(self._traced, arguments, captures)


def _copy(table: tf.lookup.StaticHashTable) -> tf.lookup.StaticHashTable:
    """Makes a hash table with the same entries in the current graph."""
    with tf_internals.eagerly():
        keys, values, default = (tensor.numpy() for tensor in (*table.export(), tf_internals.default_of(table)))
    return tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(keys, values, table.key_dtype, table.value_dtype), default
    )


def _refusal(cause: str) -> ModelError:
    return ModelError(f'engine="tff" cannot serialize the step, which {cause}. Use "local".')
