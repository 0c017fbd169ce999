"""Clipping on the client."""

import dataclasses
from typing import Any

from keras_fed.core.update import Key, Update
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Message, Transform, TransformContext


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
