"""Runs a model's forward pass on made-up examples, without changing the model, and records it as a graph of ops."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import batches
from keras_fed.backends.common.flow.graph import FlowGraph, Role, Value
from keras_fed.backends.common.probes import placeholders
from keras_fed.backends.common.probes.placeholders import RecordedCall, Recording, Stop
from keras_fed.backends.probes_contract import made_up_arrays, made_up_column
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.errors import Error
from keras_fed.keras_internals import ops, preprocessing, tree
from keras_fed.plumbing.muting import muted

Arrays = Mapping[str, Sequence[np.ndarray]]  # by column, the arrays that make it up
Forward = Callable[[keras.Model, Any], Any]  # takes the model and a batch

EXAMPLES = 2
FOREIGN = "TensorFlow"  # the name of an op that stands for a whole layer which computes there


class Tracer(Protocol):
    """What the probes need of a framework. A `function` takes a list of dense or sparse tensors."""

    def record(
        self, function: Callable[[list[Any]], list[Any]], tensors: list[Any], variables: Sequence[Any]
    ) -> tuple[FlowGraph, list[Value], list[Value]]:
        """Records a function of the tensors and then the variables' values, which stay as they are.

        Returns all of its ops, an input for each of the `parts` of each tensor and for each variable, and its outputs.
        """

    def compiled(self, function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        """Returns the function in the form that is quickest for a few calls."""

    def parts(self, tensor: Any) -> list[Any]:
        """Returns the dense tensors that make up a tensor."""

    def outside(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which ops give real values, and are not part of any trace."""

    def current_trace(self) -> Any:
        """Returns an object that is equal for the ops of one trace, and differs inside a branch or a loop."""

    def own_step(self, model: keras.Model, training: bool, batch: Any) -> None:
        """Runs the model's step at least as far as its loss."""


@dataclasses.dataclass
class Tap:
    """One call of a layer in the graph. It has no output if it failed."""

    layer: Any
    input: Value
    output: Value | None
    dense_shape: tuple[int | None, ...]


@dataclasses.dataclass
class Trace:
    """A forward pass as far as it went. The graph's variables are in the order in which the model first reads them.

    Attributes:
        taps: The calls of preprocessing layers, embeddings and recurrent layers.
        hidden: The layers among those that are called in a branch or a loop.
        blocking: If the pass ended early, the layers that must be adapted for it to go on.
        error: What ended the pass, if those layers did not.
    """

    graph: FlowGraph
    outputs: list[Value]
    taps: list[Tap]
    hidden: list[Any]
    blocking: list[Any]
    error: Exception | None


def call(model: keras.Model, batch: Any) -> Any:
    """The `Forward` of a prediction."""
    return model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)


def open_size(signature: Signature) -> int:
    """Returns a length for axes that may have any. Kernels fit into it, and it is that of no fixed axis."""
    fixed = {size for spec in signature.specs.values() for size in spec.shape}
    return next(size for size in range(37, 2**20, 2) if size not in fixed)


def zeros(signature: Signature, count: int | Mapping[str, int], length: int) -> dict[str, list[np.ndarray]]:
    """Returns `count` examples of zeros, or by column so many, with this `length` on each axis that may have any."""

    def arrays(spec: ColumnSpec, examples: int) -> list[np.ndarray]:
        sized = spec._replace(shape=tuple(size or length for size in spec.shape))
        return made_up_arrays(sized, made_up_column(sized, np.zeros(examples, np.int64)))

    counts = count if isinstance(count, Mapping) else dict.fromkeys(signature.specs, count)
    return {name: arrays(spec.of_rows(), counts[name]) for name, spec in signature.specs.items()}


def by_column(signature: Signature, names: Sequence[str], arrays: Sequence[np.ndarray]) -> dict[str, list[np.ndarray]]:
    """Groups the arrays that make up these columns of a batch. A shared column loses the axis that packing adds."""
    rest, specs = iter(arrays), {name: spec for name, spec in signature.specs.items() if name in names}
    found = {name: [next(rest) for _ in spec.arrays()] for name, spec in specs.items()}
    return found | {name: [found[name][0][0]] for name, spec in specs.items() if spec.shared and spec.kind == "dense"}


class Trial:
    """A model and a form of batch, on which a `Forward` can be tried."""

    def __init__(self, tracer: Tracer, model: keras.Model, signature: Signature, forward: Forward = call) -> None:
        self.tracer, self.model, self.signature, self._forward = tracer, model, signature, forward

    def tensors(self, arrays: Arrays) -> dict[str, Any]:
        """Returns each column as the tensor that the model gets. Text has none, and the model must not use it."""
        specs = {name: self.signature.specs[name].of_rows() for name in arrays}
        if ragged := {name: spec for name, spec in specs.items() if spec.kind == "ragged"}:
            batches.check_kinds(Signature(self.signature.structure, ragged, self.signature.source))
        return {
            name: backends.active().make_batch(Signature((name, None, None), {name: spec}), arrays[name])
            for name, spec in specs.items()
            if spec.dtype != STRING
        }

    def feeds(self, graph: FlowGraph, arrays: Arrays) -> dict[Value, Any]:
        """Returns the tensor for each input of the graph that belongs to these columns."""
        feeds: dict[Value, Any] = {}
        for name, tensor in self.tensors(arrays).items():
            inputs = [value for value, column in graph.batch.items() if column == name]
            feeds.update(zip(inputs, self.tracer.parts(tensor), strict=True))
        return feeds

    def run(self, columns: Mapping[str, Any]) -> Any:
        """Runs the forward pass on these tensors."""
        return self._forward(self.model, batches.nest(self.signature, columns))

    def trace(self, arrays: Arrays) -> Trace:
        """Records the forward pass on these arrays. It builds the layers on the way."""
        while True:  # a layer that is built makes variables, and perhaps further layers
            layers, variables = keras_internals.layers(self.model), keras_internals.weights_of(self.model)
            trace = self._trace(self.tensors(arrays), variables)
            if (len(keras_internals.layers(self.model)), len(keras_internals.weights_of(self.model))) == (
                len(layers),
                len(variables),
            ):
                return trace

    def _trace(self, columns: Mapping[str, Any], variables: Sequence[Any]) -> Trace:
        errors, seen, order = list[Exception](), list[RecordedCall](), dict[int, None]()

        def function(tensors: list[Any]) -> list[Any]:
            outputs = []
            with _ending(errors), _noting_reads(zip(variables, tensors[len(columns) :], strict=True), order):
                found = tree.flatten(self.run(dict(zip(columns, tensors, strict=False))))
                outputs = [_dense(output) for output in found if ops.is_tensor(output)]
            here = self.tracer.current_trace()
            seen[:] = [noted for noted in recording.calls if noted.trace == here and _inputs(noted)]
            return [_dense(tensor) for noted in seen for tensor in (*_inputs(noted), *_outputs(noted))] + outputs

        # A variable that is made in a stateless scope gets its value when the outermost one ends.
        with self.scope() as recording, keras.StatelessScope():
            graph, inputs, outputs = self.tracer.record(function, list(columns.values()), variables)
        names = [name for name, tensor in columns.items() for _ in self.tracer.parts(tensor)]
        graph.batch = dict(zip(inputs, names, strict=False))
        places = {key: place for place, key in enumerate(order)}
        pairs = zip(inputs[len(names) :], variables, strict=True)
        graph.variables = dict(sorted(pairs, key=lambda pair: places.get(id(pair[1]), len(places))))
        rest, size = iter(outputs), open_size(self.signature)
        taps = [_tap(noted, rest, size) for noted in seen]
        hidden = [noted.layer for noted in recording.calls if not any(noted is other for other in seen)]
        return Trace(graph, list(rest), taps, hidden, recording.blocking, errors[0] if errors else None)

    @contextlib.contextmanager
    def scope(self, is_real: bool = False) -> Iterator[Recording]:
        """Returns a scope that notes the calls of layers. TensorFlow's layers see data only if it `is_real`."""
        layers = keras_internals.layers(self.model)
        foreign = [layer for layer in layers if isinstance(layer, preprocessing.WRITTEN_IN_TENSORFLOW)]
        loops = [layer for layer in layers if isinstance(layer, keras.layers.RNN) and not layer.unroll]
        with contextlib.ExitStack() as stack:
            stack.enter_context(muted())
            for layer in foreign:
                if is_real and (not isinstance(layer, preprocessing.KINDS) or preprocessing.is_adapted(layer)):
                    continue
                shaped = placeholders.bound(self._shaped_like, layer, layer.call)
                stack.enter_context(keras_internals.attributes(layer, call=shaped))
            also = [layer for layer in (*foreign, *loops) if not isinstance(layer, preprocessing.KINDS)]
            yield stack.enter_context(standing_in(self.tracer, self.model, True, also))

    def _shaped_like(self, layer: Any, real_call: Callable[..., Any], inputs: Any) -> Any:
        """Stands in for a layer that computes in TensorFlow, where no trace can follow. `_tap` puts it back."""
        table = types.SimpleNamespace(lookup=np.zeros_like)  # a lookup's own fails until it is adapted
        with self.tracer.outside(), keras_internals.attributes(layer, num_oov_indices=1, lookup_table=table):
            like = real_call(tree.map_structure(lambda tensor: np.zeros(tuple(tensor.shape), np.int64), inputs))
        nothing = sum(ops.cast(ops.sum(tensor), like.dtype) * 0 for tensor in tree.flatten(inputs))
        return ops.zeros(tuple(like.shape), like.dtype) + nothing


def standing_in(
    tracer: Tracer, model: keras.Model, whole_step: bool = False, also: Sequence[Any] = ()
) -> contextlib.AbstractContextManager[Recording]:
    """Returns the scope of `placeholders.standing_in` for this framework."""

    @contextlib.contextmanager
    def outside() -> Iterator[None]:
        with tracer.outside(), preprocessing.creating_variables():
            yield

    return placeholders.standing_in(model, outside, tracer.current_trace, whole_step, also)


def _noting_reads(values: Any, order: dict[int, None]) -> Any:
    """Returns a `StatelessScope` that adds the `id` of each variable that is read to `order`."""
    scope = keras.StatelessScope(list(values), collect_losses=True)
    get = scope.get_current_value

    def noting(variable: Any) -> Any:
        order.setdefault(id(variable))
        return get(variable)

    scope.get_current_value = noting
    return scope


@contextlib.contextmanager
def _ending(errors: list[Exception]) -> Iterator[None]:
    """Returns a scope that ends quietly if the forward pass does, and notes the error that the model has raised."""
    try:
        yield
    except Stop:
        pass
    except (Error, MemoryError):
        raise
    except Exception as error:
        errors.append(error)


def _dense(tensor: Any) -> Any:
    return ops.convert_to_tensor(tensor, sparse=False)


def _inputs(noted: RecordedCall) -> list[Any]:
    return [tensor for tensor in tree.flatten(noted.input) if ops.is_tensor(tensor)]


def _outputs(noted: RecordedCall) -> list[Any]:
    return [noted.output] if ops.is_tensor(noted.output) else []


def _tap(noted: RecordedCall, values: Iterator[Value], open_size: int) -> Tap:
    """Returns the tap for a call, whose inputs and output come next in `values`."""
    inputs, output = [next(values) for _ in _inputs(noted)], next(values) if _outputs(noted) else None
    if output is not None and output.op and isinstance(noted.layer, preprocessing.WRITTEN_IN_TENSORFLOW):
        op = output.op
        op.name, op.role, op.axes = FOREIGN, Role.OTHER, ()
        op.inputs, op.run = inputs, functools.partial(_on_arrays, noted.layer)
    _, *sizes = inputs[0].shape or (None,)
    return Tap(noted.layer, inputs[0], output, (None, *(None if size == open_size else size for size in sizes)))


def _on_arrays(layer: Any, *tensors: Any) -> list[Any]:
    arrays = tuple(map(ops.convert_to_numpy, tensors))
    return [layer.call(arrays if len(arrays) > 1 else arrays[0])]
