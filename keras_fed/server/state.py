"""The state of a run as an immutable value. A round makes a new one, undo keeps the old, and a checkpoint stores it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.client.state import ClientState
from keras_fed.core.update import Key, rekeyed
from keras_fed.engines.round_result import RoundResult, UnionSize
from keras_fed.plumbing.layered import LayeredDict


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Counts the bytes of all rounds so far, and those that would have travelled if every weight were sent whole."""

    download_bytes: int = 0
    upload_bytes: int = 0
    dense_bytes: int = 0
    served: LayeredDict[None] = dataclasses.field(default_factory=LayeredDict)  # who holds the frozen dense weights
    shares_read: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of each table, in the last round
    plain_bytes: int = 0  # what a secure run would have taken without secure aggregation
    unions: Sequence[UnionSize] = ()  # of the secure groups in the last round
    since: int = 0  # the first round that is counted

    def stored(self, private: bool, round_index: int) -> dict[str, Any]:
        """Returns the counts for a checkpoint. A private run stores none, as they would show its cohorts."""
        traffic = Traffic(since=round_index) if private else self
        names = "download_bytes", "upload_bytes", "dense_bytes", "plain_bytes", "since"
        return {**{name: getattr(traffic, name) for name in names}, "served": set(traffic.served)}

    def after(self, plan: ModelPlan, result: RoundResult) -> Traffic:
        """Returns the counts with one more round. A frozen dense weight counts once for each client."""
        clients, shared = result.examples, [weight for weight in plan.weights if not weight.local]
        frozen = sum(weight.bytes for weight in shared if not weight.sparse and not weight.changes)
        new = dict.fromkeys(client for client in clients if client not in self.served) if frozen else {}
        whole = sum(weight.bytes * (1 + weight.changes) for weight in shared if weight.changes or weight.sparse)
        whole += plan.payload_bytes("down") + plan.payload_bytes("up")
        tables = {i: weight for i, weight in enumerate(plan.weights) if i in result.rows_read}
        return Traffic(
            self.download_bytes + result.download_bytes + frozen * len(new),
            self.upload_bytes + result.upload_bytes,
            self.dense_bytes + whole * len(clients) + frozen * len(new),
            self.served.updated(new),
            {weight.path: result.rows_read[i] / len(clients) / weight.shape[0] for i, weight in tables.items()},
            self.plain_bytes + result.plain_bytes + (frozen * len(new) if result.plain_bytes else 0),
            result.unions,
            self.since,
        )


@dataclasses.dataclass(frozen=True)
class RunState:
    """All that a run carries from round to round, except for what the `WeightStore` holds.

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
        """Returns the state for reordered weights. `positions` maps each old position to the new one."""
        clients = LayeredDict({client: state.rekeyed(positions) for client, state in self.clients.items()})
        return dataclasses.replace(self, payloads=rekeyed(self.payloads, positions), clients=clients)


def new_positions(old: list[Any], new: list[Any]) -> dict[int, int | None]:
    """Maps the position of each `old` variable to its position among the `new`, or to None if it is gone."""
    found = {id(variable): i for i, variable in enumerate(new)}
    return {i: found.get(id(variable)) for i, variable in enumerate(old)}
