"""Traces the model's own `train_step` or `test_step`, with a marker where the optimizer would act."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.optimizers import FreshOptimizer
from keras_fed.backends.common.tracing import HiddenUpdate, Untraceable, flat_logs, users_code
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.batches import assemble, tensor_specs
from keras_fed.backends.tensorflow.rewrites import recurrent_layers
from keras_fed.backends.tensorflow.tracing import control_flow, randomness
from keras_fed.backends.tensorflow.tracing.graph import MARKER, Graph, Node, Output
from keras_fed.data.batches.signature import Signature
from keras_fed.plumbing.muting import muted


class Gradient(NamedTuple):
    """What a step hands its optimizer for one weight."""

    weight: Any
    values: Output
    indices: Output | None  # set if the gradient is `tf.IndexedSlices`


@dataclasses.dataclass
class TracedStep:
    """One step on one batch, as a graph."""

    graph: Graph
    batch: dict[Output, str]  # the parts of the batch, with the name of the column of each
    captured: dict[Output, tf.Tensor]
    variables: dict[Output, tf.Variable]  # by handle
    updates: dict[Node, list[Gradient]]  # by marker
    logs: dict[str, Output]
    optimizer: FreshOptimizer | None  # what the step saw as `model.optimizer`

    def handle(self, variable: Any) -> Output | None:
        """Returns the input through which the step uses a variable, or None if it does not use it."""
        return self._handles.get(id(tf_internals.tf_variable(variable)))

    def __post_init__(self) -> None:
        self._handles = {id(variable): handle for handle, variable in self.variables.items()}
        self._gradients: dict[int, list[Gradient]] = {}
        for update in self.updates.values():
            for gradient in update:
                self._gradients.setdefault(id(tf_internals.tf_variable(gradient.weight)), []).append(gradient)

    def substitute(self, old: tf.Variable, new: tf.Variable) -> None:
        """Makes the step read `new` wherever it read `old`."""
        handle = self._handles.pop(id(old), None)
        if handle is None:
            return
        if id(new) in self._handles:
            handle.pass_users_to(self._handles[id(new)])
            del self.variables[handle]
        else:
            self._handles[id(new)], self.variables[handle], self.captured[handle] = handle, new, new.handle

    def gradients(self, variable: Any) -> list[Gradient]:
        return self._gradients.get(id(tf_internals.tf_variable(variable)), [])

    def assigns(self, variable: Any) -> bool:
        """Returns whether the step writes to the variable other than through the optimizer."""
        handle = self.handle(variable)
        return handle is not None and any(node.writes(handle) for node in handle.users)

    def changes(self, variable: Any) -> bool:
        """Returns whether a variable can differ after the step: by a gradient, a write, or as optimizer state."""
        counters = keras_internals.scalar_state(self.optimizer.optimizer).values() if self.optimizer else ()
        counted = any(tf_internals.tf_variable(counter) is tf_internals.tf_variable(variable) for counter in counters)
        return counted or bool(self.gradients(variable)) or self.assigns(variable)

    def columns(self, nodes: list[Node]) -> list[str]:
        """Returns the names of the batch's columns whose inputs are among these nodes."""
        return list(
            dict.fromkeys(self.batch[n.outputs[0]] for n in nodes if n.type == "Input" and n.outputs[0] in self.batch)
        )


def trace(
    model: keras.Model, signature: Signature, training: bool, trains: Callable[[Any], bool], size: int | None = None
) -> TracedStep:
    """Traces the step for batches of `size` examples, or of any. It builds whatever is unbuilt, and runs nothing."""
    fresh = FreshOptimizer(model.optimizer) if training and model.optimizer is not None else None
    recorded: list[tuple[str, list[tuple[Any, bool]]]] = []
    names: list[str] = []
    graphs: list[tf.Graph] = []

    def record(*args: Any, **kwargs: Any) -> None:
        if tf.compat.v1.get_default_graph() is not graphs[-1]:
            raise HiddenUpdate("its optimizer is called inside a branch, a loop or a nested tf.function")
        pairs = [(g, v) for g, v in keras_internals.applied_pairs(*args, **kwargs) if g is not None]
        if not pairs:
            raise Untraceable("No gradients provided for any variable")
        pairs = [(g, v) for g, v in pairs if trains(v)]
        if not pairs:
            return
        parts = [[g.values, g.indices] if isinstance(g, tf.IndexedSlices) else [g] for g, _ in pairs]
        marker = tf.identity_n([tensor for part in parts for tensor in part], name=MARKER)[0].op
        recorded.append((marker.name, [(v, isinstance(g, tf.IndexedSlices)) for g, v in pairs]))

    def step(*parts: tf.Tensor) -> list[tf.Tensor]:
        graphs.append(tf.compat.v1.get_default_graph())
        recorded.clear()  # a function that makes variables is traced twice
        logs = flat_logs(keras_internals.run_step(model, training, assemble(signature, parts)))
        names[:] = logs
        return [tf.convert_to_tensor(value) for value in logs.values()]

    swapped = {}
    if fresh is not None:
        if keras_internals.scales_once_built(fresh.optimizer):
            fresh.optimizer.build(
                [
                    keras_internals.stand_in(weight, (1, *weight.shape[1:]))
                    for weight in model.trainable_weights[:1]
                    if weight.shape
                ]
            )
        vars(fresh.optimizer)[keras_internals.APPLY] = record
        swapped["optimizer"] = fresh.optimizer
    rates = optimizers.rates_of_copies(fresh.pairs if fresh else ())
    columns = [array.column for array in signature.arrays()]
    specs = [
        tf.TensorSpec([size, *part.shape[1:]], part.dtype) if column.kind == "dense" and not column.shared else part
        for column, part in zip(map(signature.specs.__getitem__, columns), tensor_specs(signature), strict=True)
    ]
    with keras_internals.attributes(model, **swapped), rates, recurrent_layers.in_use(model), tracing(), users_code():
        traced = tf.function(step, autograph=keras_internals.AUTOGRAPH).get_concrete_function(*specs)

    graph = control_flow.runnable_graph(traced.graph)
    captured = dict(zip(graph.inputs[len(columns) :], traced.captured_inputs, strict=True))
    known = [*keras_internals.weights(model), *keras_internals.metric_variables(model)]
    by_handle = {
        id(v.handle): v for v in map(tf_internals.tf_variable, keras_internals.distinct([*known, *traced.variables]))
    }
    markers = {node.name: node for node in graph.nodes if node.type == MARKER}
    randomness.check_draws(graph)
    result = TracedStep(
        graph=graph,
        batch=dict(zip(graph.inputs, columns, strict=False)),
        captured=captured,
        variables={value: by_handle[id(tensor)] for value, tensor in captured.items() if id(tensor) in by_handle},
        updates={markers[name]: _gradients(markers[name], layout) for name, layout in recorded},
        logs=dict(zip(names, graph.outputs, strict=True)),
        optimizer=fresh,
    )
    if fresh is not None:
        _read_client_optimizer(result, fresh, model)
    return result


def _read_client_optimizer(step: TracedStep, fresh: FreshOptimizer, model: keras.Model) -> None:
    """Where the step reads the step count or the rate of the user's optimizer, makes it read the client's."""
    stepping = optimizers.all_stepping(model.optimizer, keras_internals.weights(model))
    for original in stepping:
        count = keras_internals.iterations(original)
        copy = next((copy for source, copy in fresh.pairs if source is original), None)
        if step.assigns(count):  # the step applies the original, which then starts afresh like any variable
            if not keras_internals.is_variable(keras_internals.rate_setting(original)):
                raise HiddenUpdate("it applies gradients under a schedule, other than through model.optimizer")
        elif copy is not None:
            for held, client in keras_internals.count_and_rate(original, copy):
                step.substitute(held, client)
        elif step.handle(count) is not None:
            raise HiddenUpdate("it reads the step count of one of several optimizers")


def _gradients(marker: Node, layout: list[tuple[Any, bool]]) -> list[Gradient]:
    values = iter(marker.inputs)
    return [Gradient(weight, next(values), next(values) if sliced else None) for weight, sliced in layout]


def executor(inline: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Chooses the single-threaded executor, on which small ops cost far less. Only a CPU allows it."""
    return tf.experimental.function_executor_type(
        "SINGLE_THREADED_EXECUTOR" if inline and not devices.has_accelerator() else None
    )


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Traces for the single-threaded executor, since loops that are traced for it run on the default one too."""
    with executor(), muted("Converting sparse IndexedSlices"):  # about the full table, which never runs
        yield
