"""What a workload is: the same data, model, optimizer and cohorts for keras_fed and for every peer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    """One local epoch with no shuffling, and a mean that is weighted by example count."""

    name: str
    build: Callable[[], Any]  # an uncompiled Keras model
    loss: str
    learning_rate: float
    batch_size: int
    clients_per_round: int
    clients: list[tuple[Any, np.ndarray]]  # (x, y) per client
    optimizer: str = "SGD"
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the optimizer
    metrics: tuple[str, ...] = ()
    server: tuple[str, float] = ("SGD", 1.0)  # its optimizer and learning rate

    def cohort(self, round_index: int) -> list[int]:
        """The clients of one round, the same for every system that is measured."""
        rng = np.random.default_rng(round_index)
        return rng.choice(len(self.clients), self.clients_per_round, replace=False).tolist()

    def compile(self, model: Any, **options: Any) -> Any:
        import keras

        optimizer = getattr(keras.optimizers, self.optimizer)(self.learning_rate, **self.settings)
        model.compile(optimizer, self.loss, metrics=list(self.metrics) or None, **options)
        return model

    def server_optimizer(self) -> Any:
        import keras

        return getattr(keras.optimizers, self.server[0])(self.server[1])
