"""What the user has asked of clients' training, as far as it bears on the plan."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras_fed.algorithms import Algorithm, FedAvg, FedProx, FedSGD


@dataclasses.dataclass(frozen=True)
class Recipe:
    algorithm: Algorithm = dataclasses.field(default_factory=FedAvg)
    wants_dense: Callable[[Any], bool] = lambda _: False
    is_local: Callable[[Any], bool] = lambda _: False
    has_local: bool = False
    only_local: bool = False  # the global weights are frozen

    def trains(self, weight: Any) -> bool:
        return not self.only_local or self.is_local(weight)

    @property
    def is_plain(self) -> bool:
        """Whether a client just does what `model.fit` would."""
        return isinstance(self.algorithm, FedAvg) and not self.only_local

    @property
    def plain_sgd(self) -> bool:
        """Whether only the rate of the client optimizer counts."""
        return isinstance(self.algorithm, FedSGD)

    @property
    def pulls_back(self) -> bool:
        return isinstance(self.algorithm, FedProx) and self.algorithm.mu > 0
