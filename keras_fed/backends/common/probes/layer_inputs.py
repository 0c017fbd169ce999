"""Finds in a recorded forward pass what preprocessing layers get, and which of them feed others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.flow.graph import Role, Value, ancestors
from keras_fed.backends.common.probes import placeholders, tracer
from keras_fed.backends.common.probes.placeholders import Stop
from keras_fed.backends.common.probes.tracer import Tap, Trial
from keras_fed.data.columns import STRING
from keras_fed.errors import ModelError
from keras_fed.keras_internals import ops
from keras_fed.keras_internals.preprocessing import LayerBatch


class TappedLayers:
    """The contract's `LayerInputs`. The graph tells what depends on what, and the model itself computes the values."""

    def __init__(self, trial: Trial) -> None:
        self.signature, self._trial = trial.signature, trial
        trace = trial.trace(tracer.zeros(trial.signature, tracer.EXAMPLES, tracer.open_size(trial.signature)))
        self._graph, self._taps = trace.graph, trace.taps
        self.hidden, self.blocking, self.error = trace.hidden, trace.blocking, trace.error

    def calls_of(self, layers: Sequence[Any]) -> list[Tap]:
        return [tap for tap in self._taps if any(tap.layer is layer for layer in layers)]

    def is_fed_by(self, layer: Any, others: Sequence[Any]) -> bool:
        upstream = ancestors(tap.input for tap in self.calls_of([layer]))
        return any(tap.output in upstream for tap in self.calls_of(others))

    def embeddings_of(self, layer: Any) -> list[keras.layers.Embedding]:
        outputs, found = {tap.output for tap in self.calls_of([layer])}, []
        for tap in self._taps:
            value = tap.input
            while value not in outputs and value.op and _only_moves(value):
                value = value.op.inputs[0]
            if isinstance(tap.layer, keras.layers.Embedding) and value in outputs:
                found.append(tap.layer)
        return found

    def columns(self, calls: Sequence[Tap]) -> list[str]:
        return self._graph.columns(tap.input for tap in calls)

    def weights(self, calls: Sequence[Tap]) -> list[Any]:
        return self._graph.sources(tap.input for tap in calls)

    def reader(self, calls: Sequence[Tap]) -> Callable[[Sequence[np.ndarray]], list[LayerBatch]]:
        trial, names, specs = self._trial, self.columns(calls), self.signature.specs
        direct = [self._column_as_it_is(tap.input) for tap in calls]
        variables, numbers = self.weights(calls), [name for name in specs if specs[name].dtype != STRING]
        # A call is known by its layer, and by how often that was called before.
        wanted = [(tap.layer, self.calls_of([tap.layer]).index(tap)) for tap in calls]

        def forward(tensors: list[Any]) -> list[Any]:
            values = list(zip(variables, tensors[len(numbers) :], strict=True))
            with keras.StatelessScope(values, collect_losses=True):
                return _inputs_of(trial, wanted, dict(zip(numbers, tensors, strict=False)))

        compiled = trial.tracer.compiled(forward)

        def read(parts: Sequence[np.ndarray]) -> list[LayerBatch]:
            arrays = tracer.by_column(self.signature, names, parts)
            if None not in direct:
                return [arrays[str(name)][0] for name in direct]
            columns = trial.tensors(tracer.zeros(self.signature, *self._sizes(arrays)) | arrays)
            found = compiled([*columns.values(), *map(backends.active().variables.peek, variables)])
            return list(map(ops.convert_to_numpy, found))

        return read

    def _column_as_it_is(self, value: Value) -> str | None:
        """Returns the dense column that this value is, if it is one."""
        while value.op and value.op.role is Role.COPY:
            value = value.op.inputs[0]
        name = self._graph.batch.get(value)
        return name if name is not None and self.signature.specs[name].kind == "dense" else None

    def _sizes(self, arrays: tracer.Arrays) -> tuple[int, int]:
        """Returns the count and the length for made-up columns that are to fit beside these, as parallel lists must."""
        specs = self.signature.specs
        shapes = {name: parts[2] if specs[name].kind == "sparse" else parts[0].shape for name, parts in arrays.items()}
        counts = (int(shape[0]) for name, shape in shapes.items() if not specs[name].shared)
        sizes = (
            pair for name, shape in shapes.items() for pair in zip(specs[name].of_rows().shape, shape[1:], strict=False)
        )
        lengths = (int(size) for declared, size in sizes if declared is None)
        return next(counts, tracer.EXAMPLES), next(lengths, tracer.open_size(self.signature))


def _only_moves(value: Value) -> bool:
    assert value.op is not None
    return value.op.role in (Role.COPY, Role.CAST, Role.MOVE) and len(value.op.inputs) == 1


def _inputs_of(trial: Trial, wanted: Sequence[tuple[Any, int]], columns: dict[str, Any]) -> list[Any]:
    """Runs the model until it has made the wanted calls, and returns the input of each."""
    got: dict[int, list[Any]] = {id(layer): [] for layer, _ in wanted}

    def note(layer: Any, call: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        got[id(layer)].append(inputs)
        if all(number < len(got[id(other)]) for other, number in wanted):
            raise Stop
        return call(inputs, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(trial.scope(is_real=True))
        for layer in {id(layer): layer for layer, _ in wanted}.values():
            stack.enter_context(keras_internals.attributes(layer, call=placeholders.bound(note, layer, layer.call)))
        stack.enter_context(contextlib.suppress(Stop))
        trial.run(columns)
    for layer, number in wanted:
        if number >= len(got[id(layer)]):
            raise ModelError(
                f"The model calls the layer {layer.name!r} on some batches and not on others, so fed.adapt cannot "
                "tell its input. Adapt it by itself, with kf.adapt(layer, clients, column=...)."
            )
    return list(map(functools.partial(ops.convert_to_tensor, sparse=False), (got[id(o)][n] for o, n in wanted)))
