"""What the server asks of every client of a cohort, and how it chooses that cohort."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.core.update import Key

Sampler = Callable[[Any, int, np.random.Generator], Iterable[Any]]
ALL = 0  # as a batch size: each client has one batch, with all its examples


@dataclasses.dataclass(frozen=True)
class Batching:
    """The arguments of `fit` that say how a client goes through its examples.

    Attributes:
        steps: If given, a client takes so many, in place of `epochs`.
        by_client: Each client's own steps or epochs, where they differ. `steps` or `epochs` is then the largest.
    """

    batch_size: int = 32
    epochs: int = 1
    shuffle: bool = False
    sampler: Sampler | None = None
    class_weight: Mapping[int, float] | None = None
    steps: int | None = None
    by_client: Mapping[Any, int] | None = None

    def with_amounts(self, by_client: Mapping[Any, int]) -> Batching:
        most = max(by_client.values(), default=1)
        epochs, steps = (most, None) if self.steps is None else (1, most)
        return dataclasses.replace(self, epochs=epochs, steps=steps, by_client=by_client)

    def amount(self, client: Any) -> int:
        """The client's steps if `steps` is given, and otherwise its epochs."""
        return (self.steps or self.epochs) if self.by_client is None else self.by_client[client]


@dataclasses.dataclass(frozen=True)
class Task:
    """What every client of a cohort is to do."""

    training: bool
    round: int
    seed: int
    batching: Batching
    reconstructing: bool = False  # local weights start afresh, and only they are trained
    version: int = 0  # of the global weights that it starts from
    payloads: Mapping[Key, np.ndarray] = dataclasses.field(default_factory=dict)  # what the algorithm sends down
    transforms: Sequence[Any] = ()  # of the update, in order
    site_transforms: Sequence[Any] = ()  # a worker's own, which come after those and which the server knows nothing of
    shared_seed: int | None = None  # the server's, on a worker, whose `seed` is its own

    @property
    def returns_update(self) -> bool:
        return self.training and not self.reconstructing


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The arguments of `fit` that say which clients take part in a round.

    Attributes:
        population: The ids of all clients, sorted.
        clients_per_round: A count, a fraction, or None for all.
        client_sampler: In place of that, `(round_index, client_ids) -> ids`.
        min_clients: A round in which fewer finish raises an error.
        may_grow: Whether workers that join a task store later are taken in.
    """

    population: Sequence[Any]
    clients_per_round: int | float | None = None
    client_sampler: Callable[[int, Sequence[Any]], Any] | None = None
    min_clients: int = 1
    may_grow: bool = True
