"""Tries a model on a form of batch: traces its step or its call, or runs the call with made-up weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.probes.trial_calls import LARGE, weight_scale
from keras_fed.backends.tensorflow import batches
from keras_fed.backends.tensorflow.tracing import trace
from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Output, Override, is_row_gather
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import Error
from keras_fed.plumbing.muting import muted


def can_trace_step(model: keras.Model, signature: Signature, training: bool) -> bool:
    """Returns whether the whole step, with its loss, takes such batches."""
    with muted():
        try:
            trace.trace(model, signature, training, lambda _: True)
        except trace.HiddenUpdate:
            return True
        except (trace.Untraceable, Error):
            return False
    return True


def output_lengths(model: keras.Model, signature: Signature, lengths: Mapping[str, int]) -> set[int | None] | None:
    """Returns the first dimensions of the model's outputs, given those of its dense inputs by column.

    Returns None if the model cannot be traced on inputs of these lengths.
    """
    rows = Signature(signature.structure, {name: spec.of_rows() for name, spec in signature.specs.items()})
    specs = [
        tf.TensorSpec((lengths.get(array.column), *spec.shape[1:]), spec.dtype)
        if rows.specs[array.column].kind == "dense"
        else spec
        for array, spec in zip(rows.arrays(), batches.tensor_specs(rows), strict=True)
    ]
    found: set[int | None] = set()

    def call(*parts: tf.Tensor) -> None:
        outputs = model(keras.utils.unpack_x_y_sample_weight(batches.assemble(rows, parts))[0])
        found.update(output.shape[0] for output in tf.nest.flatten(outputs) if output.shape.rank != 0)

    with muted():
        try:
            tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)
        except Exception:  # whatever the user's code raises on symbolic tensors
            return None
    return found


def made_up_call(model: keras.Model, signature: Signature) -> _Forward | None:
    """Returns the model's call with made-up weights, or None if the model cannot take such batches."""
    try:
        return _Forward(model, signature)
    except Exception:  # whatever the user's code raises on symbolic tensors
        return None


class _Forward:
    """The contract's `MadeUpCall`: the traced call, with its reads of weights replaced."""

    def __init__(self, model: keras.Model, signature: Signature) -> None:
        names, self._specs = [array.column for array in signature.arrays()], batches.tensor_specs(signature)

        def call(*parts: tf.Tensor) -> list[tf.Tensor]:
            outputs = model(keras.utils.unpack_x_y_sample_weight(batches.assemble(signature, parts))[0], training=False)
            return [tf.cast(tf.convert_to_tensor(output), tf.float32) for output in tf.nest.flatten(outputs)]

        traced = tf.function(call, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*self._specs)
        graph = Graph(traced.graph)
        looped = graph.needed(node for node in graph.nodes if node.type.endswith("While"))
        self.recurrent = {name for name, value in zip(names, graph.inputs, strict=False) if value.node in looped}
        overrides = {node: override for node in graph.nodes if (override := _made_up(node))}

        def run(*parts: tf.Tensor) -> list[tf.Tensor]:
            feeds = dict(zip(graph.inputs, [*parts, *traced.captured_inputs], strict=True))
            return graph.emit(feeds, graph.outputs, overrides=overrides)

        self._traced = traced  # it owns what the graph has captured
        self._run = tf.function(run, autograph=False).get_concrete_function(*self._specs)

    def __call__(self, parts: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        tensors = [tf.constant(part, spec.dtype) for part, spec in zip(parts, self._specs, strict=True)]
        try:
            return [output.numpy() for output in self._run(*tensors)]
        except tf.errors.OpError:
            return None


def _made_up(node: Node) -> Override | None:
    """Stands in for a node that reads a weight, or rows of one."""
    output = node.outputs[0] if node.outputs else None
    if output is None or not output.dtype.is_floating:
        return None
    if is_row_gather(node) and (node.type == "ResourceGather" or node.inputs[0].node.type == "ReadVariableOp"):
        ids = node.inputs[1]
        if output.shape is not None and ids.shape is not None:
            return Override([ids], functools.partial(_rows, output.shape[len(ids.shape) :], output.dtype))
    if node.type == "ReadVariableOp" and output.is_static() and math.prod(_sizes(output)) <= LARGE:
        return Override([], _weight(output))
    return None


def _sizes(value: Output) -> list[int]:
    return [size or 0 for size in value.shape or ()]


def _rows(shape: tuple[Any, ...], dtype: tf.DType, ids: tf.Tensor) -> tf.Tensor:
    """Returns rows of positive numbers that differ by id and by column."""
    column = np.arange(math.prod(shape), dtype="float32").reshape(shape)
    ids = tf.cast(ids, tf.float32)[(..., *[None] * len(shape))]
    return tf.cast(0.5 + 0.4 * tf.cos((column + 1) * ids + 2 * column), dtype)


def _weight(like: Output) -> Callable[[], tf.Tensor]:
    """Returns a function that makes up a weight: positive, so that no ReLU hides it, and too small to saturate."""
    shape = _sizes(like)
    scale = weight_scale(shape)
    return lambda: tf.cast(scale * tf.random.stateless_uniform(shape, [0, 0], 0.1, 1.0), like.dtype)
