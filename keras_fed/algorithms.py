"""What clients do with their gradients, for `from_keras(algorithm=)`.

FedAvgM, FedAdam, FedAdagrad and FedYogi are `FedAvg` with that optimizer as the `server_optimizer`.
"""

import dataclasses

from keras_fed.core import checks

__all__ = ["FedAvg", "FedProx", "FedSGD"]


@dataclasses.dataclass(frozen=True)
class FedAvg:
    """Each client takes a step of its optimizer on every batch. This is the default."""


@dataclasses.dataclass(frozen=True)
class FedProx:
    """Adds `mu * (w - global w)` to every gradient, which holds clients near the global weights.

    The reported loss does not include the term. Local weights do not get it.
    """

    mu: float

    def __post_init__(self) -> None:
        checks.number("mu", self.mu, 0, ends="[)")


@dataclasses.dataclass(frozen=True)
class FedSGD:
    """Each client takes one plain step, at its optimizer's rate, along the gradient of all its data."""


Algorithm = FedAvg | FedProx | FedSGD
