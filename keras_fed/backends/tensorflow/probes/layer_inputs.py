"""Traces a model to find what its preprocessing layers get, and which of them feed others.

Layers that have not been adapted cannot be called, so during the trace they give placeholder results.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.tensorflow import batches, tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Graph, Value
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
    parts: list[Value]  # the dense tensors that make up the input
    values: Value  # the one of them that holds the values
    output: Value | None  # the dense tensor that holds the values of its output

    @property
    def dense_shape(self) -> tuple[int | None, ...]:
        return tuple(self.like.shape) if isinstance(self.like, tf.Tensor) and self.like.shape.rank else ()


@dataclasses.dataclass
class GraphLayerInputs:
    """The contract's `LayerInputs`: the graph for inference, as far as unadapted layers let it be traced."""

    signature: Signature
    graph: Graph
    captured: dict[Value, tf.Tensor]
    variables: dict[Value, tf.Variable]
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

    def _upstream(self, calls: Sequence[TracedCall]) -> set[Value]:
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
    seen: list[_RecordedCall] = []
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
            with contextlib.suppress(_Stop):
                preprocessing.converted(forward)(*parts)
        except Error:
            raise
        except Exception as error:
            errors.append(error)
        graph = tf.compat.v1.get_default_graph()
        seen[:] = [call for call in recording.calls if call.graph is graph and tf.is_tensor(call.input)]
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


def _output(call: _RecordedCall) -> list[tf.Tensor]:
    return [_values(call.output)] if tf.is_tensor(call.output) else []


class _Stop(BaseException):
    """Ends a call that can go no further until a layer is adapted. Keras would rewrite or swallow an `Exception`."""


@dataclasses.dataclass
class _RecordedCall:
    """One call of a layer, as it was seen during tracing. It has no output if it failed."""

    layer: Any
    graph: tf.Graph
    input: Any
    output: Any = None


class _Recording(NamedTuple):
    """The calls of a model's adaptable layers and embeddings.

    Attributes:
        blocking: The unadapted layers that were called, and whose vocabulary decides the shape of later weights.
    """

    calls: list[_RecordedCall]
    blocking: list[Any]


@contextlib.contextmanager
def standing_in(model: keras.Model, whole_step: bool = False) -> Iterator[_Recording]:
    """Returns a scope in which unadapted layers give placeholder results, and the calls of layers are recorded.

    No weight is built whose shape could depend on a placeholder. A call of the model that reaches such a weight returns
    early, or with `whole_step` raises `_Stop`.
    """
    recording, building = _Recording([], []), list[Any]()

    @contextlib.contextmanager
    def build(layer: Any) -> Iterator[None]:
        if recording.blocking and not isinstance(layer, (*preprocessing.LOOKUPS, keras.layers.Discretization)):
            raise _Stop
        building.append(layer)
        try:
            with tf.init_scope():
                yield
        finally:
            building.pop()

    def record(layer: Any, blocks: bool, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        noted = _RecordedCall(layer, tf.compat.v1.get_default_graph(), inputs)
        if not building:
            recording.calls.append(noted)
        if blocks:
            recording.blocking.append(layer)
        noted.output = call(inputs, *args, **kwargs)
        return noted.output

    def stop_at(space: keras.utils.FeatureSpace, *_: Any) -> None:
        recording.blocking.extend(preprocessing.adaptable(space))
        raise _Stop

    def return_early(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recording.blocking.clear()
        try:
            return call(*args, **kwargs)
        except _Stop:
            return tf.zeros(())
        except Exception:
            if not recording.blocking:  # otherwise a placeholder's shape may be the cause
                raise
            return tf.zeros(())

    with contextlib.ExitStack() as stack:
        for layer in keras_internals.layers(model):
            if isinstance(layer, keras.utils.FeatureSpace):
                if not preprocessing.is_complete(layer):
                    stack.enter_context(preprocessing.until_encoding(layer, _plain(stop_at, layer)))
            elif not layer.built:
                has_layers = len(keras_internals.layers(layer)) > 1 and not isinstance(layer, preprocessing.KINDS)
                stack.enter_context(preprocessing.building_late(layer, has_layers, functools.partial(build, layer)))
            if isinstance(layer, keras.layers.Embedding):
                stack.enter_context(keras_internals.attributes(layer, call=_plain(record, layer, False, layer.call)))
        for layer in preprocessing.adaptable(model):
            is_open = not preprocessing.is_adapted(layer)
            if is_open:
                stack.enter_context(_placeholder(layer))
            blocks = is_open and preprocessing.width_is_open(layer)
            stack.enter_context(keras_internals.attributes(layer, call=_plain(record, layer, blocks, layer.call)))
        if not whole_step:
            stack.enter_context(
                keras_internals.attributes(model, call=_plain(return_early, preprocessing.converted(model.call)))
            )
        yield recording


def _placeholder(layer: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which this unadapted layer can be called."""
    if isinstance(layer, keras.layers.Normalization):
        return preprocessing.uncast(layer)
    if isinstance(layer, keras.layers.Discretization):
        return keras_internals.attributes(layer, bin_boundaries=[float(i) for i in range(layer.num_bins - 1)])
    return preprocessing.any_vocabulary(preprocessing.lookup_of(layer))


def _plain(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Returns `functools.partial(function, *first)` as a plain function that AutoGraph leaves alone."""

    def bound(*args: Any, **kwargs: Any) -> Any:
        return function(*first, *args, **kwargs)

    return preprocessing.unconverted(bound)
