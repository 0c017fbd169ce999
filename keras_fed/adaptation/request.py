"""What clients are asked for in one pass of `adapt`, and their answers, merged."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed.adaptation import layers
from keras_fed.adaptation.moments import Moments
from keras_fed.adaptation.quantiles import Quantiles
from keras_fed.adaptation.statistic import Arrays, Statistic, Unfit
from keras_fed.adaptation.tokens import TokenCounts
from keras_fed.errors import DataError


@dataclasses.dataclass(frozen=True)
class StatisticsRequest:
    """The layers whose statistics are wanted. Without any, it asks only for the form of the data.

    Attributes:
        positions: Among `layers.adaptable(model)`.
        centers: By position, for a second pass of a `Normalization`: what its sums are taken around, flat.
        only_sums: Whether all statistics are float64 arrays of known shapes, which merge by addition.
    """

    positions: tuple[int, ...] = ()
    centers: Mapping[int, Sequence[float]] = dataclasses.field(default_factory=dict)
    only_sums: bool = False

    def plain(self) -> dict[str, Any]:
        centers = [list(self.centers[i]) if i in self.centers else None for i in self.positions]
        return {"positions": list(self.positions), "centers": centers, "only_sums": self.only_sums}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> StatisticsRequest:
        positions = tuple(map(int, plain["positions"]))
        centers = {i: center for i, center in zip(positions, plain["centers"], strict=True) if center is not None}
        return cls(positions, centers, bool(plain["only_sums"]))


class Statistics:
    """What a request asks for, of one client or of several. Its arrays have names such as `"0/counts"`.

    Args:
        adaptable: The layers that the request's positions refer to. A `Normalization` must be built.
    """

    def __init__(self, adaptable: Sequence[Any], request: StatisticsRequest) -> None:
        if not all(0 <= i < len(adaptable) for i in request.positions):
            raise DataError(f"The layers {request.positions} are to be adapted, but there are {len(adaptable)}.")
        self._layers = adaptable
        self.parts = {i: _statistic(adaptable[i], request.centers.get(i)) for i in request.positions}
        if request.only_sums and not all(isinstance(part, Moments) for part in self.parts.values()):
            raise DataError("The request is for sums only, but it names a layer that is no Normalization.")

    def add(self, position: int, batch: Any, client: Any) -> None:
        with self._naming(position, client):
            self.parts[position].add(batch)

    def arrays(self, client: Any = None) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for i, part in self.parts.items():
            with self._naming(i, client):
                found |= {f"{i}/{name}": array for name, array in part.arrays().items()}
        return found

    def merge(self, arrays: Arrays) -> None:
        for i, part in self.parts.items():
            part.merge(_of_layer(i, arrays))

    def check(self, arrays: Arrays) -> None:
        """Raises a `DataError` unless these could be the arrays of one client. They are then safe to merge."""
        if sum(len(_of_layer(i, arrays)) for i in self.parts) != len(arrays):
            raise DataError("There are statistics of a layer that was not asked for.")
        if sum(array.nbytes for array in arrays.values()) > self.max_bytes():
            raise DataError(f"The statistics take more than {self.max_bytes():,} bytes.")
        for i, part in self.parts.items():
            with self._naming(i, None):
                part.check(_of_layer(i, arrays))

    def max_bytes(self) -> int:
        """The most that the arrays of one client may take."""
        return sum(part.max_bytes() for part in self.parts.values())

    def learnt(self, position: int, min_clients: int) -> dict[str, Any]:
        with self._naming(position, None):
            return self.parts[position].learnt(min_clients)

    @contextlib.contextmanager
    def _naming(self, position: int, client: Any) -> Iterator[None]:
        try:
            yield
        except Unfit as error:
            where = "" if client is None else f"Client {client!r}: "
            raise DataError(f"{where}{layers.described(self._layers[position])} {error}.") from None


def fit(
    adaptable: Sequence[Any],
    positions: Sequence[int],
    gather: Callable[[StatisticsRequest], Statistics],
    min_clients: int,
) -> None:
    """Adapts layers that do not feed one another. `gather` gives the merged statistics of all clients."""

    def ask(wanted: Sequence[int], centers: Mapping[int, Sequence[float]]) -> Statistics:
        only_sums = all(isinstance(adaptable[i], keras.layers.Normalization) for i in wanted)
        return gather(StatisticsRequest(tuple(wanted), centers, only_sums))

    first = ask(positions, {})
    centers = {i: part.better_center() for i, part in first.parts.items() if isinstance(part, Moments)}
    again = {i: center for i, center in centers.items() if center is not None}
    second = ask(list(again), again) if again else first
    results = {i: (second if i in again else first).learnt(i, min_clients) for i in positions}
    for i, result in results.items():
        layers.teach(adaptable[i], result)


def _statistic(layer: Any, center: Sequence[float] | None) -> Statistic:
    if isinstance(layer, keras.layers.Normalization):
        return Moments(layer, center)
    return Quantiles(layer) if isinstance(layer, keras.layers.Discretization) else TokenCounts(layer)


def _of_layer(position: int, arrays: Arrays) -> Arrays:
    prefix = f"{position}/"
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
