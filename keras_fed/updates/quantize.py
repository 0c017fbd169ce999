"""Unbiased quantization."""

import dataclasses
from typing import Any

import numpy as np

from keras_fed.core.update import Key, Update, values_of, with_values
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Message, Transform, TransformContext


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
