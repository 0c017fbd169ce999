"""What the server asks of every client of a cohort."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Sampler = Callable[[Any, int, np.random.Generator], Iterable[Any]]


@dataclasses.dataclass(frozen=True)
class Batching:
    """The arguments of `fit` that say how a client goes through its examples."""

    batch_size: int = 32
    epochs: int = 1
    shuffle: bool = False
    sampler: Sampler | None = None
    class_weight: Mapping[int, float] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """What every client of a cohort is to do."""

    training: bool
    round: int
    seed: int
    batching: Batching
    reconstructing: bool = False  # local weights start afresh, and only they are trained
