"""Converts a model for LiteRT, with only the ops that every LiteRT interpreter has built in."""

import contextlib
import io
import re
import tempfile

import tensorflow as tf

from keras_fed.compiler.graph import Graph
from keras_fed.errors import ModelError, gist
from keras_fed.saving import sparse_ops
from keras_fed.saving.serving import Serving

QUANTIZATIONS = ("int8", "float16")


def convert(serving: Serving, quantize: str | None) -> bytes:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        _stage(serving, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16] * (quantize == "float16")
        try:
            return converter.convert()
        except Exception as error:
            raise _refusal(error, serving) from error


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

    function = restated if overrides else serving.call_flat
    serving.save(folder, serving_default=(function, serving.flat_specs()))


def _refusal(error: Exception, serving: Serving) -> ModelError:
    text = str(error)
    listed = (name for line in re.findall(r"(?:TF Select|Custom) ops: (.*)", text) for name in line.split(", "))
    names = list(dict.fromkeys([*listed, *re.findall(r"'tf\.(\w+)' op ", text)]))
    if not names:
        return ModelError(f"The model cannot be converted for LiteRT ({gist(error)}). Export it as a SavedModel.")
    fix = "Move that work out of the model, as into the code that prepares its inputs"
    if serving.batch_size is None and any(name.startswith("TensorList") for name in names):
        fix = "A recurrent layer needs batches of one size there: pass `batch_size`"
    elif re.search(r"xb?f16>", text):
        fix = "It lacks them for mixed precision: make the model again in float32, and give it these weights"
    return ModelError(
        f"LiteRT cannot run the op{'s' * (len(names) > 1)} {', '.join(names)}. {fix}, or export a SavedModel."
    )
