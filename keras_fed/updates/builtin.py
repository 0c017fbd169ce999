"""The built-in update transforms: clipping, noise, quantization and sparsification."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from keras_fed.core import settings
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import Change, Key, Update, values_of, with_values
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Message, Transform, TransformContext


@settings.stores(norm="norm")
@dataclasses.dataclass(frozen=True)
class Clip(Transform):
    """Scales the whole update down to at most the L2 norm `norm`.

    The client does this itself. To bound what a worker can do whatever it runs, use `kf.aggregation.Clipped`.
    """

    norm: float
    keeps_state = False

    def __post_init__(self) -> None:
        checks.number("norm", self.norm, 0)

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        return update * (self.norm / max(update.norm(), self.norm)), state


@settings.stores(stddev="stddev")
@dataclasses.dataclass(frozen=True)
class GaussianNoise(Transform):
    """Adds noise with the standard deviation `stddev` to the change of each trained weight.

    Of an embedding table, only the rows that the client read get noise. In a simulation the noise derives from the
    run's seed, and on a real worker it is the worker's secret. For a privacy guarantee that is accounted for, use
    `kf.privacy.GaussianDP`.
    """

    stddev: float
    keeps_state = False

    def __post_init__(self) -> None:
        checks.number("stddev", self.stddev, 0, ends="[)")

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        noisy = dict(update)
        for i, change in context.trained(update).items():
            values = values_of(change)
            noisy[i] = with_values(change, values + self.stddev * context.rng.standard_normal(values.shape, "float32"))
        return noisy, state


@settings.stores(bits="bits")
@dataclasses.dataclass(frozen=True)
class Quantize(Transform):
    """Rounds each trained weight's change to whole multiples of one step, up or down at random, so without bias.

    This is QSGD (Alistarh et al., 2017), with the largest magnitude in each weight's change as its scale. Zeros stay
    zeros, so it can follow `TopK`. With one bit, every value becomes plus or minus that magnitude.

    Args:
        bits: From 1 to 16. There are `2**bits - 1` levels. Small values take fewer bits on the wire than this.
    """

    bits: int = 8
    keeps_state = False

    def __post_init__(self) -> None:
        if checks.whole_number("bits", self.bits) > 16:
            raise ArgumentError(f"`bits` must be from 1 to 16. Received: {self.bits!r}.")

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        message, top = dict(update), max(2 ** (self.bits - 1) - 1, 1)
        for i, change in context.trained(update).items():
            values = values_of(change)
            step = np.asarray(np.abs(values).max(initial=0) / top, values.dtype)
            scaled, chance = values / (step or 1), context.rng.random(values.shape, "float32")
            codes = np.floor(scaled + chance) if self.bits > 1 else np.where(2 * chance - 1 < scaled, 1, -1)
            message[i] = with_values(change, np.clip(codes, -top, top).astype(np.int8 if self.bits <= 8 else np.int16))
            message["step", i] = step
        return message, state

    def decode(self, message: Message, context: TransformContext) -> Message:
        update = dict(message)
        for i in context.trained(message):
            step = values_of(update.pop(("step", i)))
            update[i] = with_values(update[i], values_of(update[i]).astype(step.dtype) * step)
        return update


@settings.stores(fraction="fraction")
@dataclasses.dataclass(frozen=True)
class TopK(Transform):
    """Sends only the values of largest magnitude. The client keeps the rest, and adds it to its next update.

    This is top-k with error feedback (Stich et al., 2018), over all trained weights together.

    Args:
        fraction: How many values to send, as a share of those in the update. Of an embedding table, an update has the
            rows that the client read.
    """

    fraction: float

    def __post_init__(self) -> None:
        checks.number("fraction", self.fraction, 0, 1, ends="(]")

    def encode(
        self, update: Update, state: dict[Key, Any], context: TransformContext
    ) -> tuple[Message, dict[Key, Any]]:
        changes = context.trained(update)
        owed = {i: _plus(change, state.get(i), context.weights[i].shape) for i, change in changes.items()}
        count = math.ceil(round(self.fraction * sum(values_of(change).size for change in changes.values()), 6))
        if not count:
            return update, state
        message, rest = dict(update), dict(state)
        for (i, change), chosen in zip(owed.items(), _largest(list(map(values_of, owed.values())), count), strict=True):
            message[i] = with_values(change, np.where(chosen, values_of(change), 0).astype(values_of(change).dtype))
            rest[i] = with_values(change, values_of(change) - values_of(message[i]))
            if isinstance(read := changes[i], Rows):  # the rows that it read stay, since rules can go by readers
                message[i], rest[i] = _without_zeros(message[i], read.rows), _without_zeros(rest[i], read.rows[:0])
        return message, rest


def _plus(change: Any, kept: Any, shape: tuple[int, ...]) -> Change:
    """Returns a change plus what the client has kept.

    Either can be whole or by rows, since that can change between two calls of `fit`.
    """
    if kept is None:
        return change
    if isinstance(change, Rows):
        return change + (kept if isinstance(kept, Rows) else Rows(np.arange(len(kept)), kept))
    return change + (kept.to_dense(shape[0]) if isinstance(kept, Rows) else kept)


def _largest(arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Returns a mask for each array that marks the `count` largest magnitudes of all. Ties go to the first."""
    sizes = np.concatenate([np.abs(array).ravel() for array in arrays])
    least = np.partition(sizes, -count)[-count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    parts = np.split(chosen, np.cumsum([array.size for array in arrays])[:-1])
    return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _without_zeros(change: Any, but: np.ndarray) -> Rows:
    """Returns the change without its rows of zeros, except for the rows in `but`."""
    keep = as_matrix(change.values).any(axis=1) | np.isin(change.rows, but)
    return Rows(change.rows[keep], change.values[keep])
