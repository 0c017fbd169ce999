"""The arguments of `from_keras`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, Protocol

import keras

from keras_fed import keras_internals
from keras_fed.algorithms import Algorithm, FedAvg
from keras_fed.core.run import RunIdentity
from keras_fed.privacy import GaussianDP, SecureAggregation


class Selection(Protocol):
    """Gives positions in `model.weights`. It is a function because a model has no weights until it is built."""

    def __call__(self, model: keras.Model) -> Collection[int]: ...


@dataclasses.dataclass(frozen=True)
class Positions:
    """A `Selection` that is known already."""

    positions: frozenset[int] = frozenset()

    def __call__(self, model: keras.Model) -> Collection[int]:
        return self.positions

    def __bool__(self) -> bool:
        return bool(self.positions)


@dataclasses.dataclass(frozen=True)
class Config:
    """How a model is federated."""

    algorithm: Algorithm = dataclasses.field(default_factory=FedAvg)
    local: Selection = dataclasses.field(default_factory=Positions)  # the weights that stay with each client
    dense: Selection = dataclasses.field(default_factory=Positions)  # those that are asked to travel whole
    needs_tables: bool = False  # the result depends on knowing the tables, so that even an eager step is analysed
    jit_compile: bool | str = "auto"
    only_local: bool = False  # the global weights are frozen

    # Only the server needs these.
    run: RunIdentity = dataclasses.field(default_factory=RunIdentity, compare=False)
    seed: int = 0
    update_transforms: tuple[Any, ...] = ()
    server_optimizer: Any = None
    aggregation: Any = "auto"
    privacy: GaussianDP | None = None
    secure: SecureAggregation | None = None

    def for_clients(self, model: keras.Model) -> Config:
        """Returns a copy for another process, without the server's settings and with no reference to the model."""
        local, dense = (Positions(frozenset(pick(model) if model.built else ())) for pick in (self.local, self.dense))
        return Config(self.algorithm, local, dense, self.needs_tables, self.jit_compile)

    def for_reconstruction(self) -> Config:
        return Config(local=self.local, dense=self.dense, jit_compile=self.jit_compile, only_local=True)

    def trains(self, model: keras.Model, variable: Any) -> bool:
        if not self.only_local:
            return True
        weights = keras_internals.weights(model)
        return any(keras_internals.storage(weights[i]) is keras_internals.storage(variable) for i in self.local(model))
