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
        steps: If given, the number of steps that a client takes. It replaces `epochs`.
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
        """Returns a copy in which each client has its own number of steps or epochs."""
        most = max(by_client.values(), default=1)
        epochs, steps = (most, None) if self.steps is None else (1, most)
        return dataclasses.replace(self, epochs=epochs, steps=steps, by_client=by_client)

    def amount(self, client: Any) -> int:
        """Returns the client's number of steps if `steps` is given, and otherwise its number of epochs."""
        return (self.steps or self.epochs) if self.by_client is None else self.by_client[client]


@dataclasses.dataclass(frozen=True)
class Task:
    """What every client of a cohort is to do.

    Attributes:
        reconstructing: Whether local weights start afresh, and only they are trained.
        version: The version of the global weights that the task starts from.
        payloads: The arrays that the algorithm sends down.
        transforms: The update transforms, in order.
        site_transforms: A worker's own transforms, which run after those. The server knows nothing of them.
        shared_seed: On a worker, the server's seed. `seed` is then the worker's own.
    """

    training: bool
    round: int
    seed: int
    batching: Batching
    reconstructing: bool = False
    version: int = 0
    payloads: Mapping[Key, np.ndarray] = dataclasses.field(default_factory=dict)
    transforms: Sequence[Any] = ()
    site_transforms: Sequence[Any] = ()
    shared_seed: int | None = None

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
