"""Converts a model for LiteRT, with only the ops that every LiteRT interpreter has built in."""

import re
import tempfile

import tensorflow as tf

from keras_fed.backends.tensorflow.litert import conversion, sparse_ops
from keras_fed.backends.tensorflow.tracing.graph import Graph
from keras_fed.errors import ModelError
from keras_fed.saving.export.serving import Serving

QUANTIZATIONS = ("int8", "float16")


def convert(serving: Serving, quantize: str | None) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        _stage(serving, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16] * (quantize == "float16")
        try:
            return conversion.converted(converter)
        except conversion.Unconvertible as error:
            raise _refusal(error, serving) from error.__cause__


def _stage(serving: Serving, folder: str) -> None:
    """Writes a SavedModel in which the sparse ops are restated."""
    traced = serving.traced()
    graph = Graph(traced.graph)
    overrides = sparse_ops.restated(graph)

    def restated(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        feeds = dict(zip(graph.inputs, [*tensors, *traced.captured_inputs], strict=True))
        for variable in traced.variables:  # so that they are saved
            tf.compat.v1.get_default_graph().watch_variable(variable)
        outputs = graph.emit(feeds, graph.outputs, graph.effects(), overrides)
        return tf.nest.pack_sequence_as(traced.structured_outputs, outputs)

    def served(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return tf.nest.map_structure(_copied, (restated if overrides else serving.call_flat)(*tensors))

    serving.save(folder, serving_default=(served, serving.flat_specs()))


def _copied(output: tf.Tensor) -> tf.Tensor:
    """LiteRT.js loses an output whose op sizes it while it runs, as a segment sum does. The converter keeps this op."""
    return tf.maximum(output, output) if output.dtype in (tf.float32, tf.int32, tf.int64) else output


def _refusal(error: conversion.Unconvertible, serving: Serving) -> ModelError:
    if not error.ops:
        return ModelError(f"The model cannot be converted for LiteRT ({error}). Export it as a SavedModel.")
    fix = "Move that work out of the model, as into the code that prepares its inputs"
    if serving.batch_size is None and any(name.startswith("TensorList") for name in error.ops):
        fix = "A recurrent layer needs batches of one size there: pass `batch_size`"
    elif re.search(r"xb?f16>", str(error.__cause__)):
        fix = "It lacks them for mixed precision: make the model again in float32, and give it these weights"
    return ModelError(f"{error}. {fix}, or export a SavedModel.")
