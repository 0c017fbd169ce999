"""The plan of a model, as algorithms and rules see it: its weights, and the other arrays that a round carries."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_fed.core.update import Key


@dataclasses.dataclass(eq=False)
class Weight:
    """What algorithms, transforms and aggregators are told about one weight of the model.

    Attributes:
        path: Its path in the model, which need not be unique.
        shape: Its shape.
        dtype: The type of its changes: float32, or float64 for a float64 or integer weight.
        is_table: Whether the model reads it only by rows, as it does an embedding table.
        trained: Whether an optimizer moves it. Moving statistics and frozen weights are not trained.
        changes: Whether a client's steps change it.
        local: Whether it stays with each client.
    """

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_table: bool
    trained: bool
    changes: bool
    local: bool

    @property
    def returns(self) -> bool:
        """Whether its change travels back to the server."""
        return self.changes and not self.local


class PayloadSpec(NamedTuple):
    """The route, shape and type of one array of an algorithm's `Payload`."""

    route: str  # "down", "up", "client" or "server"
    shape: tuple[int, ...]
    dtype: np.dtype
    weighting: str
    mean_of: Key | None = None  # the "client" array of which this "down" array is the mean

    def zeros(self) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)


@dataclasses.dataclass(eq=False)
class Plan:
    """A model's weights, which are known everywhere by their position, and the arrays that its algorithm adds."""

    weights: Sequence[Weight]
    payloads: Mapping[Key, PayloadSpec]

    def payloads_by(self, *routes: str) -> dict[Key, PayloadSpec]:
        """Returns the payloads that take one of these routes."""
        return {key: spec for key, spec in self.payloads.items() if spec.route in routes}

    def payload_bytes(self, route: str) -> int:
        """Returns the size of one client's payloads on this route."""
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.payloads_by(route).values())
