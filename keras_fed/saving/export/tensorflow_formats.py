"""Writes a model for inference, as a SavedModel or as a LiteRT file, on the TensorFlow backend."""

import pathlib
import re
import tempfile
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow.litert import conversion, sparse_ops
from keras_fed.backends.tensorflow.tracing.graph import Graph
from keras_fed.errors import ModelError
from keras_fed.plumbing import atomic
from keras_fed.saving.export import other_clients
from keras_fed.saving.export.serving import Serving
from keras_fed.server import personal
from keras_fed.server.server import Server


def write(
    server: Server, path: pathlib.Path, format: str, client: Any, quantize: str | None, batch_size: int | None
) -> None:
    """Writes the model, with the local weights of `client` if one is named."""
    serving = Serving.of(server.model, server.cache.adapter.declared, server.signature, batch_size)
    own_ids_only = other_clients.left_out(server, client)  # first, while the model has the initial local weights
    with personal.in_model(server, client), own_ids_only:
        if format == "litert":
            content = _litert(serving, quantize)
            with atomic.file(path) as stream:
                stream.write(content)
        else:
            _write_saved_model(serving, path)


def _write_saved_model(serving: Serving, path: pathlib.Path) -> None:
    endpoints: dict[str, Any] = {
        "serve": (serving.call, [serving.input_spec()]),
        "serving_default": (serving.call_flat, serving.flat_specs()),
    }
    with atomic.folder(path) as draft:
        try:
            serving.save(str(draft), **endpoints)
        except tf.errors.OpError as error:  # which is how TensorFlow reports a full disk
            raise OSError(error.message) from error


def _litert(serving: Serving, quantize: str | None) -> bytes:
    """Returns the model as a LiteRT file that uses only the ops which every interpreter has built in."""
    with tempfile.TemporaryDirectory() as folder:
        _save_for_converter(serving, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16] * (quantize == "float16")
        try:
            return conversion.converted(converter)
        except conversion.Unconvertible as error:
            raise _refusal(error, serving) from error.__cause__


def _save_for_converter(serving: Serving, folder: str) -> None:
    """Writes a SavedModel in which the sparse ops are replaced with ops that LiteRT has."""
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
    """Passes an output through one more op, which changes nothing and which the converter does not remove.

    LiteRT.js loses an output whose size is set by its op at run time, as that of a segment sum is.
    """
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
