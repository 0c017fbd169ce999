"""The state of a run as a value. A round makes a new one, undo goes back to the last, and a checkpoint stores it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.client.state import ClientState
from keras_fed.core.update import Key, rekeyed
from keras_fed.plumbing.layered import LayeredDict
from keras_fed.server.traffic import Traffic


@dataclasses.dataclass(frozen=True)
class RunState:
    """All that goes from round to round, but for the weights and the server optimizer, which the `WeightStore` holds.

    Attributes:
        round: The number of rounds completed.
        payloads: The algorithm's `"down"` and `"server"` payloads. One that is absent is zeros.
        aggregator: The state of the aggregator.
        clients: What stays with each client, by id. Only the engine reads it.
    """

    round: int = 0
    payloads: Mapping[Key, np.ndarray] = dataclasses.field(default_factory=dict)
    aggregator: Any = None
    clients: LayeredDict[ClientState] = dataclasses.field(default_factory=LayeredDict)
    traffic: Traffic = dataclasses.field(default_factory=Traffic)

    def rekeyed(self, positions: Mapping[int, int | None]) -> RunState:
        """For weights in another order."""
        clients = LayeredDict({client: state.rekeyed(positions) for client, state in self.clients.items()})
        return dataclasses.replace(self, payloads=rekeyed(self.payloads, positions), clients=clients)


def new_positions(old: list[Any], new: list[Any]) -> dict[int, int | None]:
    """For each position among the `old` variables, that of the same variable among the `new`."""
    found = {id(variable): i for i, variable in enumerate(new)}
    return {i: found.get(id(variable)) for i, variable in enumerate(old)}
