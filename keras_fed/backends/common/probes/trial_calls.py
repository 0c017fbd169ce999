"""Runs a model's call with made-up weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends
from keras_fed.backends.common.flow.graph import Op, Role, Value, run_ops
from keras_fed.backends.common.probes import tracer
from keras_fed.backends.common.probes.tracer import Trace, Trial
from keras_fed.keras_internals import ops

LARGE = 2**22  # a weight with more elements keeps its real values, unless it is read by rows


def weight_scale(shape: Sequence[int]) -> float:
    """Returns the largest value for a made-up weight, which is too small to saturate an activation."""
    return 1 / max(math.prod(shape[:-1]), 1) if len(shape) > 1 else 0.2


class MadeUpGraph:
    """The contract's `MadeUpCall`: the call is recorded for each shape of batch, and replayed with other weights."""

    def __init__(self, trial: Trial, trace: Trace) -> None:
        looped = [tap.input for tap in trace.taps if isinstance(tap.layer, keras.layers.RNN)]
        looped += [value for op in trace.graph.ops if op.role is Role.LOOP and op.name != "cond" for value in op.inputs]
        self.recurrent = set(trace.graph.columns(looped))
        self._trial, self._runs = trial, dict[Any, Callable[[tracer.Arrays], list[Any]]]()

    def __call__(self, parts: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        arrays = tracer.by_column(self._trial.signature, list(self._trial.signature.specs), parts)
        if (key := tuple(part.shape for part in parts)) not in self._runs:
            if (trace := self._trial.trace(arrays)).error is not None:
                return None
            self._runs[key] = self._replay(trace)
        try:
            return [np.asarray(ops.convert_to_numpy(output), np.float32) for output in self._runs[key](arrays)]
        except Exception:  # the model fails on these values, with an error of its framework
            return None

    def _replay(self, trace: Trace) -> Callable[[tracer.Arrays], list[Any]]:
        graph = trace.graph
        gathers = {op for op in graph.ops if op.role is Role.LOOKUP and _is_weight(op.inputs[0], trace)}
        needed = graph.needed(trace.outputs)
        used = {value for op in needed for value in op.inputs[op in gathers :]} | set(trace.outputs)
        weights = {value: _weight(value, variable, value in used) for value, variable in graph.variables.items()}

        def run(op: Op, inputs: list[Any]) -> Sequence[Any]:
            return [_rows(op.outputs[0], op.inputs[0], inputs[1])] if op in gathers else op.run(*inputs)

        @functools.cache
        def compiled(inputs: tuple[Value, ...]) -> Callable[[list[Any]], list[Any]]:
            return self._trial.tracer.compiled(
                lambda tensors: run_ops(needed, trace.outputs, dict(zip(inputs, tensors, strict=True)), run)
            )

        def on(arrays: tracer.Arrays) -> list[Any]:
            given = weights | self._trial.feeds(graph, arrays)
            return compiled(tuple(given))(list(given.values()))

        return on


def _is_weight(value: Value, trace: Trace) -> bool:
    while value.op and value.op.role in (Role.COPY, Role.CAST):
        value = value.op.inputs[0]
    return value in trace.graph.variables and value.is_float


def _rows(like: Value, table: Value, ids: Any) -> Any:
    """Returns rows of positive numbers that differ by id and by column."""
    column = ops.arange(math.prod(table.shape[1:]), dtype="float32")
    ids = ops.reshape(ops.cast(ids, "float32"), (-1, 1))
    return ops.reshape(ops.cast(0.5 + 0.4 * ops.cos((column + 1) * ids + 2 * column), like.dtype), like.shape)


def _weight(like: Value, variable: Any, is_used_whole: bool) -> Any:
    """Makes up a weight. It is positive, so that no ReLU hides it."""
    if not (is_used_whole and like.is_float and math.prod(like.shape) <= LARGE):
        return backends.active().variables.peek(variable)
    values = weight_scale(like.shape) * np.random.default_rng(0).uniform(0.1, 1.0, like.shape)
    return ops.convert_to_tensor(np.asarray(values, np.float32), like.dtype)
