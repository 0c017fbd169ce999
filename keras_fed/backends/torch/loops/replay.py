"""Runs the ops of a recorded step on a client's variables, without Keras's Python code around each of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from keras_fed.backends.common.flow.graph import FlowGraph, Op, Role, Value
from keras_fed.backends.common.flow.rows import RowFlow
from keras_fed.backends.torch.loops.client_rows import ClientRows
from keras_fed.backends.torch.tracing import feeds
from keras_fed.data.batches.signature import Signature

Update = Callable[[list[tuple[torch.Tensor, Any]]], None]  # takes pairs of a gradient and a weight


class _Call(NamedTuple):
    """A function of some values that gives others."""

    run: Callable[..., Sequence[torch.Tensor]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Replay:
    """One step on batches of one shape.

    Args:
        tensors: The tensor that holds each variable that the graph reads, whichever client runs.
        spaces: The sparse tables, each with its rows in this graph.
        update: Takes the optimizer's step, in place.
    """

    def __init__(
        self,
        graph: FlowGraph,
        signature: Signature,
        tensors: Mapping[Value, torch.Tensor],
        spaces: Mapping[ClientRows, RowFlow],
        update: Update,
    ) -> None:
        self._graph, self._update = graph, update
        self._members = {value: (rows, axis) for rows, flow in spaces.items() for value, axis in flow.members.items()}
        self._by_ids = {op: rows for rows, flow in spaces.items() for op in (*flow.lookups, *flow.scatters)}
        self._same: dict[Value, Value] = {}
        self._fixed: dict[Any, torch.Tensor] = {}
        self._calls: list[_Call] = []
        self._renumbered: set[Any] = set()
        final = {start: end for start, end in graph.final.items() if end is not start and end.op not in graph.updates}
        for op in graph.needed([*final.values(), *(value for marker in graph.updates for value in marker.outputs)]):
            self._add(op)
        for start, end in final.items():
            self._calls.append(_Call(lambda old, new: [old.copy_(new)][:0], [start, self._source(end)], []))
        used = {value for call in self._calls for value in call.inputs}
        batch = [value for value in graph.batch if value in used]
        self._feed = feeds.feeder(signature, graph, batch, torch.device("cpu"))
        self._place(batch, {**self._fixed, **tensors})

    def __call__(self, arrays: Sequence[np.ndarray]) -> None:
        slots = self._feed(arrays) + self._slots
        with torch.inference_mode():
            for run, read, written in self._program:
                slots[written] = run(*read(slots))

    def _source(self, value: Value) -> Value:
        if value.constant is not None:
            self._fixed[value] = value.constant
        return self._same.get(value, value)

    def _add(self, op: Op) -> None:
        """Plans an op, unless its results are known already."""
        inputs: list[Any] = [self._source(value) for value in op.inputs]
        member, run = self._members.get(op.outputs[0]), op.run
        if op.role is Role.UPDATE:
            self._same.update(zip(op.outputs, inputs[len(op.outputs) :], strict=True))
            step = functools.partial(self._step, self._graph.updates[op])
            self._calls.append(_Call(step, inputs[: len(op.outputs)], []))
            return
        # No op here changes a tensor, so only what may be a variable's memory needs to be copied.
        if op.name == "copy" and op.role is Role.COPY and inputs[0].op and inputs[0].op.role is not Role.MOVE:
            self._same[op.outputs[0]] = inputs[0]
            return
        if rows := self._by_ids.get(op):
            ids, inputs[1] = inputs[1], (rows, inputs[1])
            if inputs[1] not in self._renumbered:
                self._renumbered.add(inputs[1])
                self._calls.append(_Call(lambda ids: [rows.positions(ids)], [ids], [inputs[1]]))
        # A constant that is a parameter belongs to a variable, which a callback may change.
        if member:
            run = functools.partial(member[0].run, op, member[1])
        elif op.role is not Role.DRAW and all(type(self._fixed.get(value)) is torch.Tensor for value in inputs):
            with torch.no_grad():
                self._fixed.update(zip(op.outputs, run(*map(self._fixed.__getitem__, inputs)), strict=True))
            return
        self._calls.append(_Call(run, inputs, op.outputs))

    def _step(self, weights: Sequence[Any], *gradients: torch.Tensor) -> list[torch.Tensor]:
        self._update(list(zip(gradients, weights, strict=True)))
        return []

    def _place(self, batch: Sequence[Value], held: Mapping[Any, torch.Tensor]) -> None:
        """Gives each value a slot. One whose value is no longer needed is used again, which frees that tensor."""
        last = {value: i for i, call in enumerate(self._calls) for value in call.inputs}
        held = {value: tensor for value, tensor in held.items() if value in last}
        place = {value: i for i, value in enumerate([*batch, *held])}
        count, free, self._program = len(place), list[int](), []
        for i, (run, inputs, outputs) in enumerate(self._calls):
            at = [place[value] for value in inputs]
            read = (
                operator.itemgetter(*at) if at[1:] else operator.itemgetter(slice(at[0], at[0] + 1) if at else slice(0))
            )
            free += [place[value] for value in dict.fromkeys(inputs) if last[value] == i and value not in held]
            first = free.pop() if free and len(outputs) == 1 else count
            count = max(count, first + len(outputs))
            place.update((value, first + k) for k, value in enumerate(outputs))
            self._program.append((run, read, slice(first, first + len(outputs))))
        self._slots = [*held.values(), *[None] * (count - len(batch) - len(held))]
