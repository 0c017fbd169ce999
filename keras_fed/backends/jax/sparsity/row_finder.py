"""Runs the part of a traced step that computes ids, padded so that batches of all sizes share few compilations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from keras_fed.backends.common.flow.analysis import FlowAnalysis
from keras_fed.backends.common.flow.finder import FlowRowFinder, IdProgram, Runner, Shapes
from keras_fed.backends.jax.loops.padded_run import CannotPad, PaddedRun, evaluate, rooms_of
from keras_fed.backends.jax.tracing import primitives
from keras_fed.backends.jax.tracing.recording import spec_of
from keras_fed.backends.jax.tracing.trace import JaxprStep
from keras_fed.data.batches.packed_batches import PackedBatches


class JaxprRowFinder(FlowRowFinder):
    """The `RowFinder` of a JAX step."""

    _pads = True

    def _ids(self, batches: PackedBatches, replica: int) -> Any:
        try:
            return super()._ids(batches, replica)
        except CannotPad:
            self._pads = False
            return super()._ids(batches, replica)

    def shapes(self, batches: PackedBatches, number: int) -> Shapes:
        shapes, specs = list(super().shapes(batches, number)), self._plan.step.specs
        for i in (i for i, spec in enumerate(specs) if spec.shape[1:2] == (0,) and len(shapes[i] or ()) == 1):
            shapes[i] = (int(batches.parts[i].values.reshape(len(batches.sizes), -1)[number, 0]), 0)
        return tuple(shapes)

    def _analyses(self, batches: PackedBatches) -> Sequence[tuple[FlowAnalysis, np.ndarray]]:
        step: JaxprStep = self._plan.step
        if self._pads and step.fits_all:
            return [(step.analysis, np.arange(len(batches.sizes)))]
        found: dict[FlowAnalysis, list[np.ndarray]] = {}
        for numbers in self.by_shape(batches):
            shapes: Any = self.shapes(batches, numbers[0])
            fitting = step if self._pads and step.fits(shapes) else step.for_shapes(shapes)
            found.setdefault(fitting.analysis, []).append(numbers)
        return [(analysis, np.sort(np.concatenate(numbers))) for analysis, numbers in found.items()]

    def _can_join(self, analysis: FlowAnalysis) -> bool:
        return "b" in map(str, analysis.step.symbols)

    def _runner(self, program: IdProgram) -> Runner:
        step: JaxprStep = program.analysis.step
        closed = jax.make_jaxpr(lambda *inputs: program.run(inputs, primitives.run))(*map(spec_of, program.inputs))
        specs, names = [step.specs[i] for i in program.parts], list(map(str, step.symbols))
        used = [name for name in names if name in str(closed)]
        least = 1024 if program.examples else 8

        @functools.cache
        def compiled(*room: int) -> tuple[Any, list[tuple[int, ...]]]:
            rooms = dict(zip(used, room, strict=True))

            def run(sizes: Any, *inputs: Any) -> list[Any]:
                return PaddedRun(rooms, dict(zip(used, sizes, strict=True)), {})(closed, *inputs)

            return jax.jit(run), [rooms_of(spec.shape, rooms) for spec in specs]

        def runner(inputs: Sequence[Any], shapes: Any) -> list[np.ndarray]:
            given = dict(zip(program.parts, inputs, strict=False))
            sizes = step.sizes(shapes) | step.sizes([given[i].shape if i in given else () for i in range(len(shapes))])
            # Powers of four for the number of examples or entries, and of two for lengths.
            room = [_room(sizes[name], 8, 2) if name[0] == "t" else _room(sizes[name], least, 4) for name in used]
            function, padded = compiled(*room)
            arrays = [np.zeros(shape, spec.dtype) for shape, spec in zip(padded, specs, strict=True)]
            for array, part in zip(arrays, inputs, strict=False):
                array[tuple(map(slice, part.shape))] = part
            results = function(np.array([sizes[name] for name in used], np.int32), *arrays, *inputs[len(arrays) :])
            return [
                np.asarray(result)[tuple(slice(evaluate(size, sizes)) for size in value.shape)]
                for result, value in zip(results, program.outputs, strict=True)
            ]

        return runner


def _room(size: int, least: int, factor: int) -> int:
    return least if size <= least else _room(size, least * factor, factor)
