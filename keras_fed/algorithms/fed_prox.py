"""FedProx."""

import dataclasses
from typing import Any

from keras_fed.algorithms.algorithm import Algorithm, ClientContext, Tensors
from keras_fed.core.plan import Weight
from keras_fed.plumbing import checks


@dataclasses.dataclass(frozen=True)
class FedProx(Algorithm):
    """FedProx (Li et al., 2020): adds `mu * (w - global w)` to every gradient, to hold clients near the global weights.

    The reported loss does not include the term. Local weights do not get it.
    """

    mu: float
    moves_unread_rows = False

    def __post_init__(self) -> None:
        checks.number("mu", self.mu, 0, ends="[)")

    def applies_to(self, weight: Weight) -> bool:
        return self.mu > 0 and not weight.local

    def begin(self, weights: Tensors, payloads: dict[str, Any], client: ClientContext) -> dict[Any, Any]:
        return {"global": weights}

    def gradients(self, gradients: Tensors, weights: Tensors, carry: dict[Any, Any], client: ClientContext) -> Tensors:
        return {i: gradient + self.mu * (weights[i] - carry["global"][i]) for i, gradient in gradients.items()}
