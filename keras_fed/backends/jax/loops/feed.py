"""Copies packed batches into the arrays of fixed size that a compiled function takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax.export import is_symbolic_dim as is_symbolic

from keras_fed.backends.common import batches as batch_rules
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import CompactTable
from keras_fed.backends.jax.loops.client_function import StepShapes, Tape, tape_shape
from keras_fed.backends.jax.loops.local_training import BatchStep
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of
from keras_fed.plumbing import aligned


class Feed:
    """The batches of some clients, with their ids in each sparse table.

    Args:
        continues: Whether the first epoch is the rest of one that began in an earlier feed.

    Attributes:
        bounds: For each client, its first batch and how many it has.
        starts_epoch: For each batch, whether metrics start afresh with it.
        sizes: By name, the size of each of the step's symbols in each batch.
        fits: For each batch, whether the step's trace holds for its shapes.
    """

    def __init__(
        self, plan: ModelPlan, batches: PackedBatches, tables: Sequence[CompactTable], continues: bool = False
    ) -> None:
        self.batches, count, specs = batches, len(batches.sizes), plan.step.specs
        batch_rules.check_range(batches, plan.signature, plan.signature.specs)
        self._parts = [*batches.parts, *(ids for table in tables for ids in table.local)]
        starts = batches.client_starts()
        self.bounds = np.stack([starts[:-1], np.diff(starts)], 1)
        self.starts_epoch = np.isin(np.arange(count), batches.epoch_starts[int(continues) :])

        end = 0
        for column in plan.signature.specs.values():
            end += len(column.arrays())
            if column.kind == "sparse":  # the step takes an empty array in place of the dense shape
                examples = self._parts[end - 1].values.reshape(count, -1)[:, 0]
                self._parts[end - 1] = PackedTensor.of(examples[:0], examples, 0)
        self._shapes = [part.shapes for part in self._parts]
        for k in batches.buffers:
            self._shapes[k] = PackedTensor.of(batches.sizes, batches.sizes, *specs[k].shape[1:]).shapes
        self._starts = [part.starts() for part in self._parts]
        self._counts = np.stack([shapes.prod(axis=1) for shapes in self._shapes], 1)

        self.sizes, self.fits = dict[str, np.ndarray](), np.ones(count, bool)
        for spec, shapes in zip(specs, self._shapes, strict=False):
            for length, own in zip(spec.shape, shapes.T, strict=True):
                self.fits &= own == (self.sizes.setdefault(str(length), own) if is_symbolic(length) else length)

    def shapes(self, number: int) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of one batch's arrays."""
        return tuple(tuple(shapes[number].tolist()) for shapes in self._shapes[: len(self.batches.parts)])

    def tape(
        self, bounds: np.ndarray, clients: int, step: BatchStep, shapes: StepShapes, empty: aligned.Allocate
    ) -> tuple[Tape, np.ndarray]:
        """Returns a tape for this many clients with the batches within these `bounds`, and the numbers of those."""
        first, count = bounds.T
        own = starts_of(count)
        numbers = np.repeat(first - own[:-1], count) + np.arange(own[-1])
        counts, specs = self._counts[numbers], step.specs
        lines = [self.batches.sizes, self.starts_epoch, *(self.sizes[symbol] for symbol, _ in shapes.rooms)]
        steps = empty((shapes.steps, len(lines) + len(specs)), np.dtype(np.int32))
        steps[: len(numbers)] = np.column_stack([*(line[numbers] for line in lines), counts.cumsum(axis=0) - counts])
        parts, spans = [], joined_spans(first, first + count)
        for k, (spec, part, starts) in enumerate(zip(specs, self._parts, self._starts, strict=True)):
            shape, buffer = tape_shape(spec, shapes), self.batches.buffers.get(k)
            held = empty(shape, spec.dtype) if buffer is None else np.zeros(shape[0], np.int32)
            gather(part.values, starts[spans], held.reshape(-1))
            parts.append(held if buffer is None else buffer.take(held))
        return Tape(parts, steps, padded(np.stack([own[:-1], count], 1).astype(np.int32), clients)), numbers


def joined_spans(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the pairs of a start and an end, with those that follow each other joined into one."""
    apart = starts[1:] != ends[:-1]
    return np.stack([starts[np.append(True, apart)], ends[np.append(apart, True)]], 1)


def gather(values: np.ndarray, spans: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Copies these spans of the values to the start of an array, and returns that array."""
    pieces = [values[start:end] for start, end in spans.tolist()]
    np.concatenate(pieces, out=into[: sum(map(len, pieces))], casting="unsafe")
    return into


def padded(array: np.ndarray, length: int) -> np.ndarray:
    """Returns a copy of this length, with zeros at its end."""
    result = aligned.shareable((length, *array.shape[1:]), array.dtype, np.zeros)
    result[: len(array)] = array
    return result
