"""What the two ways of running clients' steps, compiled and plain, have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.probes_contract import Probes
from keras_fed.backends.processes_contract import Processes
from keras_fed.backends.variables_contract import Devices, Steps, Variables
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.batching import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import PackedTensor


@dataclasses.dataclass(frozen=True)
class TableReads:
    """The rows of one table that several clients read."""

    rows: np.ndarray  # each client's, sorted
    starts: np.ndarray  # where each client's rows start, and the end
    local: list[PackedTensor]  # per lookup, its ids as positions among the client's rows
    real: np.ndarray | None = None  # False for a row that only our padding reads

    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


@dataclasses.dataclass(frozen=True)
class CompactTable:
    """The rows of one table as several clients received them."""

    starts: np.ndarray  # where each client's rows start, and the end
    local: list[PackedTensor]
    values: dict[int, np.ndarray]  # by the position of the weight
    rows: np.ndarray  # their ids, without any for proxy rows

    def of_client(self, number: int, first_batch: int, end_batch: int) -> CompactTable:
        """Without the ids."""
        start, end = self.starts[number : number + 2]
        local = [part.of_batches(first_batch, end_batch) for part in self.local]
        values = {i: rows[start:end] for i, rows in self.values.items()}
        return CompactTable(np.array([0, end - start]), local, values, self.rows[:0])


@dataclasses.dataclass(frozen=True)
class LoopResults:
    """What the steps of several clients have given."""

    changes: dict[int, np.ndarray]  # by weight: one entry per client, or for a compact table one per row
    metrics: np.ndarray  # one vector of `MetricState` per client
    payloads: dict[Key, np.ndarray] = dataclasses.field(default_factory=dict)  # that go up or stay; one per client

    @classmethod
    def join(cls, each: Sequence[LoopResults]) -> LoopResults:
        if len(each) == 1:
            return each[0]
        return cls(
            {i: np.concatenate([results.changes[i] for results in each]) for i in each[0].changes},
            np.concatenate([results.metrics for results in each]),
            {key: np.concatenate([results.payloads[key] for results in each]) for key in each[0].payloads},
        )


class PackedPiece(NamedTuple):
    """Consecutive batches of one client, with all the rows that the client reads in any of its pieces."""

    batches: PackedBatches
    tables: Mapping[Table, CompactTable]
    continues: bool = False  # whether its first epoch is the rest of the previous piece's last
    loop: Any = None  # the compiled loop whose step takes these batches


Pieces = Callable[[], Iterator[PackedPiece]]  # each call goes through one client's work from the start


class Loop(Protocol):
    """Runs the local steps of several clients."""

    columns: list[str]  # those that the step uses
    threads: bool  # whether several replicas may run at once
    is_fast: bool  # whether this round runs on a fast path, which makes it a `FastLoop`

    def describe(self) -> str:
        """A sentence on how the last round ran, or the next will."""

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        """Takes note of the global weights and the round's learning rate."""

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        """Runs each client in turn, from a fresh optimizer and the global weights.

        `states` has an entry per client for each dense local weight, and for each payload that stays on the client.
        """


class FastLoop(Loop, Protocol):
    """A loop under XLA or with stacked clients. Only its finite results count: it has no say in how a client fails."""

    def careful(self) -> Loop:
        """The loop that runs this round's clients one by one on TensorFlow's own kernels."""

    def give_up(self, error: Exception) -> None:
        """Ends the use of a fast path that has raised on clients with whom nothing is wrong."""


@dataclasses.dataclass(eq=False)
class Program:
    """What clients run for one kind of batch. A server whose clients are elsewhere needs only its plan and metrics."""

    plan: ModelPlan
    metrics: Any
    _make_loop: Callable[[], Loop]
    last_loop: Loop | None = None  # `loop`, or its form for stacks of clients

    @functools.cached_property
    def loop(self) -> Loop:
        return self._make_loop()


def difference(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """A weight's change, in a type that can be averaged. It may take the memory of `after`."""
    if after.dtype in (np.float32, np.float64):
        return np.subtract(after, before, out=after if after.flags.writeable else None)
    dtype = np.float64 if after.dtype.kind in "iub" else np.float32
    return after.astype(dtype) - before.astype(dtype)


class Backend(NamedTuple):
    """All that keras_fed needs of a framework."""

    variables: Variables
    devices: Devices
    probes: Probes
    steps: Steps
    processes: Processes
    make_batch: Callable[[Signature, Sequence[np.ndarray]], Any]  # one batch as the framework's tensors
