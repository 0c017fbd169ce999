"""What an engine returns for a cohort. Clients are folded in as they finish, so memory does not grow with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.aggregation import Aggregator
from keras_fed.aggregation.aggregator import Aggregate, AggregationContext
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.common.device.sums import DeviceSums
from keras_fed.backends.contract import Program
from keras_fed.client.results import ClientResults, Failure
from keras_fed.client.rows_read import ByTable
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.core.rows import as_matrix
from keras_fed.core.update import Key, RowBatch, position_of


class Details(NamedTuple):
    """What is to be kept of single clients, beside the sums."""

    metrics: bool = False
    update_bytes: float = 0  # whole results are kept as long as their updates take no more than this
    rows: bool = False  # the rows that each reads, for a simulation of secure aggregation


class ClientRecord(NamedTuple):
    """One client's number of examples, and its vector of `MetricState`."""

    examples: int
    metrics: np.ndarray


class UnionSize(NamedTuple):
    """How many rows of one table the members of one group read, and how many of those only one of them reads."""

    path: str
    rows: int
    lone: int


@dataclasses.dataclass
class RoundResult:
    """The merged results of some clients.

    Attributes:
        program: The one that they ran. It is None until a client has run.
        partial: The aggregator's partial result, or None.
        sums: The dense changes that loops have added up on a device, which `partial` lacks.
        examples: The number of examples of each client that counts, by id.
        metrics: The sum of their vectors of `MetricState`.
        payloads: The weighted sum of each `"up"` payload.
        rows_read: By table, how many rows they returned together.
        states: What stays with each of them now, where anything does or did.
        records: By id, if they were asked for.
        kept: Their whole results, if they were asked for. It is None once those have grown too large.
        rows: By id, if they were asked for. That includes clients whose updates were not finite.
        pooled_examples: Under secure aggregation, the examples of all clients together. Each has 0 in `examples`.
        plain_bytes: What they would have exchanged without it.
        unions: One for each group and table.
    """

    program: Program | None = None
    partial: Any = None
    sums: DeviceSums | None = None
    examples: dict[Any, int] = dataclasses.field(default_factory=dict)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    metrics: Any = 0.0
    payloads: dict[Key, np.ndarray] = dataclasses.field(default_factory=dict)
    download_bytes: int = 0
    upload_bytes: int = 0
    rows_read: dict[Key, int] = dataclasses.field(default_factory=dict)
    states: dict[Any, ClientState] = dataclasses.field(default_factory=dict)
    records: dict[Any, ClientRecord] = dataclasses.field(default_factory=dict)
    kept: list[ClientResults] | None = dataclasses.field(default_factory=list)
    rows: dict[Any, ByTable] = dataclasses.field(default_factory=dict)
    pooled_examples: int = 0
    plain_bytes: int = 0
    unions: list[UnionSize] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        results: ClientResults,
        program: Program,
        aggregator: Aggregator,
        context: AggregationContext,
        details: Details,
    ) -> RoundResult:
        updates, clients = results.updates, results.clients
        if not clients:
            return cls(program)
        sizes = updates.examples.tolist()
        return cls(
            program,
            partial=aggregator.add(None, updates, context),
            sums=results.sums,
            examples=dict(zip(clients, sizes, strict=True)),
            metrics=results.metrics.sum(axis=0),
            payloads={
                key: _weighted_sum(values, updates.weights(program.plan.payloads[key].weighting))
                for key, values in results.payloads.items()
            },
            download_bytes=int(results.download_bytes.sum()),
            upload_bytes=int(results.upload_bytes.sum()),
            rows_read={key: len(c.rows) for key, c in updates.changes.items() if isinstance(c, RowBatch)},
            states={
                client: state for client, state in zip(clients, results.states, strict=False) if state is not NO_STATE
            },
            records=dict(zip(clients, map(ClientRecord, sizes, results.metrics), strict=True))
            if details.metrics
            else {},
            kept=[results] if details.update_bytes else None,
        )

    @property
    def num_examples(self) -> int:
        return sum(self.examples.values()) + self.pooled_examples

    def aggregate(self, aggregator: Aggregator, state: Any, context: AggregationContext) -> Aggregate:
        """Finishes the aggregation. A mean of `sums` stays on its device, unless NumPy has more to do with it."""
        aggregate = aggregator.finish(state, self.partial, context)
        if self.sums is None or self.program is None:
            return aggregate
        update: dict[Key, Any] = dict(aggregate.update)
        is_altered = overrides(self.program.plan.config.algorithm, "server_update")
        for i in self.sums.totals:
            cohort = context.num_examples if aggregator.weighting_for(i) == "examples" else context.num_clients
            mean = self.sums.mean(i, cohort)
            update[i] = np.asarray(np.asarray(mean) + update.get(i, 0)) if is_altered or i in update else mean
        in_order = sorted(update, key=lambda key: position_of(key) or 0)
        return dataclasses.replace(aggregate, update={key: update[key] for key in in_order})

    def add(self, other: RoundResult, aggregator: Aggregator, details: Details) -> None:
        if other.examples:
            self.partial = aggregator.merge(self.partial, other.partial) if self.examples else other.partial
        self.sums = self.sums + other.sums if self.sums and other.sums else self.sums or other.sums
        self.program = other.program or self.program
        self.examples |= other.examples
        self.failures += other.failures
        self.metrics = self.metrics + other.metrics
        self.payloads = _summed(self.payloads, other.payloads)
        self.download_bytes += other.download_bytes
        self.upload_bytes += other.upload_bytes
        self.rows_read = _summed(self.rows_read, other.rows_read)
        self.states |= other.states
        self.records |= other.records
        self.rows |= other.rows
        self.pooled_examples += other.pooled_examples
        self.plain_bytes += other.plain_bytes
        self.unions += other.unions
        self.kept = None if self.kept is None or other.kept is None else self.kept + other.kept
        if self.kept and sum(results.updates.nbytes for results in self.kept) > details.update_bytes:
            self.kept = None


def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("i,ij->j", weights.astype(values.dtype), as_matrix(values)).reshape(values.shape[1:])


def _summed(one: Mapping[Key, Any], other: Mapping[Key, Any]) -> dict[Key, Any]:
    return {**one, **{key: one[key] + value if key in one else value for key, value in other.items()}}
