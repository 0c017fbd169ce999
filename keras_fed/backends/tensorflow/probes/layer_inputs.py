"""Traces a model to find what its preprocessing layers get, and which of them feed others."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.probes import placeholders
from keras_fed.backends.common.probes.placeholders import RecordedCall, Recording, Stop
from keras_fed.backends.tensorflow import batches, tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Graph, Output
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import Error
from keras_fed.keras_internals import preprocessing
from keras_fed.plumbing.muting import muted

# Ops that only rearrange values, each with the position of the input that has them.
_REARRANGING = {"Cast": 0, "Reshape": 0, "Squeeze": 0, "ExpandDims": 0, "Transpose": 0, "RaggedTensorToTensor": 1}


class TracedCall(NamedTuple):
    """The contract's `LayerCall`: one call of a layer in the traced graph."""

    layer: Any
    like: Any  # its input, as a dense, sparse or ragged tensor
    parts: list[Output]  # the dense tensors that make up the input
    values: Output  # the one of them that holds the values
    output: Output | None  # the dense tensor that holds the values of its output

    @property
    def dense_shape(self) -> tuple[int | None, ...]:
        return tuple(self.like.shape) if isinstance(self.like, tf.Tensor) and self.like.shape.rank else ()


@dataclasses.dataclass
class GraphLayerInputs:
    """The contract's `LayerInputs`: the graph for inference, as far as unadapted layers let it be traced."""

    signature: Signature
    graph: Graph
    captured: dict[Output, tf.Tensor]
    variables: dict[Output, tf.Variable]
    calls: list[TracedCall]
    hidden: list[Any]
    blocking: list[Any]
    error: Exception | None

    def calls_of(self, layers: Sequence[Any]) -> list[TracedCall]:
        return [call for call in self.calls if any(call.layer is layer for layer in layers)]

    def is_fed_by(self, layer: Any, others: Sequence[Any]) -> bool:
        upstream = self._upstream(self.calls_of([layer]))
        return any(call.output in upstream for call in self.calls_of(others))

    def columns(self, calls: Sequence[TracedCall]) -> list[str]:
        upstream, parts = self._upstream(calls), zip(self.graph.inputs, self.signature.arrays(), strict=False)
        return list(dict.fromkeys(array.column for value, array in parts if value in upstream))

    def weights(self, calls: Sequence[TracedCall]) -> list[tf.Variable]:
        upstream = self._upstream(calls)
        return [variable for handle, variable in self.variables.items() if handle in upstream]

    def embeddings_of(self, layer: Any) -> list[keras.layers.Embedding]:
        outputs, found = {call.output for call in self.calls_of([layer])}, []
        for call in self.calls:
            value = call.values
            while value not in outputs and value.node.type in _REARRANGING:
                value = value.node.inputs[_REARRANGING[value.node.type]]
            if isinstance(call.layer, keras.layers.Embedding) and value in outputs:
                found.append(call.layer)
        return found

    def reader(self, calls: Sequence[TracedCall]) -> Callable[[Sequence[np.ndarray]], list[preprocessing.LayerBatch]]:
        names = self.columns(calls)
        pairs = zip(self.graph.inputs, self.signature.arrays(), batches.tensor_specs(self.signature), strict=False)
        specs = {value: spec for value, array, spec in pairs if array.column in names}

        def compute(*parts: tf.Tensor) -> list[tf.Tensor]:
            feeds = self.captured | dict(zip(specs, parts, strict=True))
            return self.graph.emit(feeds, [part for call in calls for part in call.parts])

        function = tf.function(compute, autograph=False).get_concrete_function(*specs.values())
        like = [tf.type_spec_from_value(call.like) for call in calls]

        def read(arrays: Sequence[np.ndarray]) -> list[preprocessing.LayerBatch]:
            inputs = tf.nest.pack_sequence_as(like, function(*batches.tensors(arrays)), expand_composites=True)
            return list(map(preprocessing.as_arrays, inputs))

        return read

    def _upstream(self, calls: Sequence[TracedCall]) -> set[Output]:
        parts = [part for call in calls for part in call.parts]
        return {*parts, *(value for node in self.graph.ancestors(parts) for value in node.inputs)}


def trace_layers(model: keras.Model, signature: Signature) -> GraphLayerInputs:
    """Traces the model as far as its unadapted layers allow. It builds the layers on the way, and runs nothing."""
    while True:  # a layer may make further ones when it is built
        count = len(keras_internals.layers(model))
        traced = _trace(model, signature)
        if len(keras_internals.layers(model)) == count:
            return traced


def _trace(model: keras.Model, signature: Signature) -> GraphLayerInputs:
    own_step = any(keras_internals.overrides(model, name) for name in ("test_step", "compute_loss"))
    seen: list[RecordedCall] = []
    errors: list[Exception] = []

    def forward(*parts: tf.Tensor) -> None:
        batch = batches.assemble(signature, parts)
        if own_step:  # it may pass the labels through a lookup
            keras_internals.run_step(model, False, batch)
        else:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)

    def step(*parts: tf.Tensor) -> list[tf.Tensor]:
        for noted in (*recording, errors):  # a function that makes variables is traced twice
            noted.clear()
        try:
            with contextlib.suppress(Stop):
                preprocessing.converted(forward)(*parts)
        except Error:
            raise
        except Exception as error:
            errors.append(error)
        graph = tf.compat.v1.get_default_graph()
        seen[:] = [call for call in recording.calls if call.trace is graph and tf.is_tensor(call.input)]
        outputs = [[*_parts(call.input), _values(call.input), *_output(call)] for call in seen]
        return [tensor for tensors in outputs for tensor in tensors]

    with standing_in(model, whole_step=True) as recording, muted():
        specs = batches.tensor_specs(signature)
        function = tf.function(step, autograph=False).get_concrete_function(*specs)

    graph, calls = Graph(function.graph), []
    outputs = iter(graph.outputs)
    for call in seen:
        parts = [next(outputs) for _ in _parts(call.input)]
        calls.append(TracedCall(call.layer, call.input, parts, next(outputs), next(outputs) if _output(call) else None))
    captured = dict(zip(graph.inputs[len(specs) :], function.captured_inputs, strict=True))
    by_handle = {
        id(v.handle): v
        for v in map(tf_internals.tf_variable, [*keras_internals.weights_of(model), *function.variables])
    }
    return GraphLayerInputs(
        signature=signature,
        graph=graph,
        captured=captured,
        variables={value: by_handle[id(tensor)] for value, tensor in captured.items() if id(tensor) in by_handle},
        calls=calls,
        hidden=[call.layer for call in recording.calls if not any(call is other for other in seen)],
        blocking=recording.blocking,
        error=errors[0] if errors else None,
    )


def _parts(tensor: Any) -> list[tf.Tensor]:
    return tf.nest.flatten(tensor, expand_composites=True)


def _values(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def _output(call: RecordedCall) -> list[tf.Tensor]:
    return [_values(call.output)] if tf.is_tensor(call.output) else []


def standing_in(model: keras.Model, whole_step: bool = False) -> contextlib.AbstractContextManager[Recording]:
    """Returns a scope in which unadapted layers give placeholder results, and the calls of layers are recorded."""
    return placeholders.standing_in(model, tf.init_scope, tf.compat.v1.get_default_graph, whole_step)
