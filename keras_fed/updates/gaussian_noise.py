"""Noise on the client."""

import dataclasses
from typing import Any

from keras_fed.core.update import Key, Update, values_of, with_values
from keras_fed.plumbing import checks
from keras_fed.updates.transform import Message, Transform, TransformContext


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
