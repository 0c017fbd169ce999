"""Traces a model to find what its preprocessing layers get, and which of them feed others."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.adaptation import stand_ins
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Graph, Value
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import Error
from keras_fed.keras_internals import preprocessing as backend
from keras_fed.plumbing.muting import muted

# By op: the input whose values it only rearranges.
_REARRANGING = {"Cast": 0, "Reshape": 0, "Squeeze": 0, "ExpandDims": 0, "Transpose": 0, "RaggedTensorToTensor": 1}


class Tap(NamedTuple):
    """One call of a layer, in the traced graph."""

    layer: Any
    like: Any  # its input, as a dense, sparse or ragged tensor
    parts: list[Value]  # the dense tensors that make up the input
    values: Value  # the one of them that holds the values
    output: Value | None  # likewise


@dataclasses.dataclass
class LayerInputs:
    """A model's graph for inference, as far as it can be traced while some layers are unadapted.

    Attributes:
        hidden: Layers that are called inside a branch, a loop or a nested function, where nothing can be read.
        blocking: If the trace ended early, the layers that must be adapted for it to go on.
        error: What ended it, if not those.
    """

    signature: Signature
    graph: Graph
    captured: dict[Value, tf.Tensor]
    variables: dict[Value, tf.Variable]
    taps: list[Tap]
    hidden: list[Any]
    blocking: list[Any]
    error: Exception | None

    def of(self, layers: Sequence[Any]) -> list[Tap]:
        return [tap for tap in self.taps if any(tap.layer is layer for layer in layers)]

    def is_fed_by(self, layer: Any, others: Sequence[Any]) -> bool:
        upstream = self._upstream(self.of([layer]))
        return any(tap.output in upstream for tap in self.of(others))

    def columns(self, taps: Sequence[Tap]) -> list[str]:
        """The columns of the batch that these calls depend on."""
        upstream, parts = self._upstream(taps), zip(self.graph.inputs, self.signature.parts(), strict=False)
        return list(dict.fromkeys(name for value, (name, _) in parts if value in upstream))

    def weights(self, taps: Sequence[Tap]) -> list[tf.Variable]:
        """The variables that these calls depend on, in the order in which the model first reads them."""
        upstream = self._upstream(taps)
        return [variable for handle, variable in self.variables.items() if handle in upstream]

    def embeddings_of(self, layer: Any) -> list[keras.layers.Embedding]:
        """Those that get the output of this layer as their ids."""
        outputs, found = {tap.output for tap in self.of([layer])}, []
        for tap in self.taps:
            value = tap.values
            while value not in outputs and value.node.type in _REARRANGING:
                value = value.node.inputs[_REARRANGING[value.node.type]]
            if isinstance(tap.layer, keras.layers.Embedding) and value in outputs:
                found.append(tap.layer)
        return found

    def reader(self, taps: Sequence[Tap]) -> Callable[[Sequence[tf.Tensor]], list[Any]]:
        """A function from the parts of `columns(taps)` to the input of each call. It runs nothing else of the model."""
        names = self.columns(taps)
        pairs = zip(self.graph.inputs, self.signature.parts(), strict=False)
        specs = {value: spec for value, (name, spec) in pairs if name in names}

        def compute(*parts: tf.Tensor) -> list[tf.Tensor]:
            feeds = self.captured | dict(zip(specs, parts, strict=True))
            return self.graph.emit(feeds, [part for tap in taps for part in tap.parts])

        function = tf.function(compute, autograph=False).get_concrete_function(*specs.values())
        like = [tf.type_spec_from_value(tap.like) for tap in taps]
        return lambda parts: tf.nest.pack_sequence_as(like, function(*parts), expand_composites=True)

    def _upstream(self, taps: Sequence[Tap]) -> set[Value]:
        parts = [part for tap in taps for part in tap.parts]
        return {*parts, *(value for node in self.graph.ancestors(parts) for value in node.inputs)}


def trace(model: keras.Model, signature: Signature) -> LayerInputs:
    """Builds the layers that it reaches, and runs nothing."""
    while True:  # a layer may make further ones when it is built
        count = len(keras_internals.layers(model))
        traced = _trace(model, signature)
        if len(keras_internals.layers(model)) == count:
            return traced


def _trace(model: keras.Model, signature: Signature) -> LayerInputs:
    own_step = any(keras_internals.overrides(model, name) for name in ("test_step", "compute_loss"))
    seen: list[stand_ins.LayerCall] = []
    errors: list[Exception] = []

    def forward(*parts: tf.Tensor) -> None:
        batch = signature.assemble(parts)
        if own_step:  # which may look up the labels
            keras_internals.run_step(model, False, batch)
        else:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)

    def step(*parts: tf.Tensor) -> list[tf.Tensor]:
        for noted in (*recording, errors):  # a function that makes variables is traced twice
            noted.clear()
        try:
            with contextlib.suppress(stand_ins.Stop):
                backend.converted(forward)(*parts)
        except Error:
            raise
        except Exception as error:
            errors.append(error)
        graph = tf.compat.v1.get_default_graph()
        seen[:] = [call for call in recording.calls if call.graph is graph and tf.is_tensor(call.input)]
        outputs = [[*_parts(call.input), _values(call.input), *_output(call)] for call in seen]
        return [tensor for tensors in outputs for tensor in tensors]

    with stand_ins.standing_in(model, whole_step=True) as recording, muted():
        specs = [spec for _, spec in signature.parts()]
        function = tf.function(step, autograph=False).get_concrete_function(*specs)

    graph, taps = Graph(function.graph), []
    outputs = iter(graph.outputs)
    for call in seen:
        parts = [next(outputs) for _ in _parts(call.input)]
        taps.append(Tap(call.layer, call.input, parts, next(outputs), next(outputs) if _output(call) else None))
    captured = dict(zip(graph.inputs[len(specs) :], function.captured_inputs, strict=True))
    by_handle = {
        id(v.handle): v
        for v in map(tf_internals.tf_variable, [*keras_internals.weights_of(model), *function.variables])
    }
    return LayerInputs(
        signature=signature,
        graph=graph,
        captured=captured,
        variables={value: by_handle[id(tensor)] for value, tensor in captured.items() if id(tensor) in by_handle},
        taps=taps,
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


def _output(call: stand_ins.LayerCall) -> list[tf.Tensor]:
    return [_values(call.output)] if tf.is_tensor(call.output) else []
