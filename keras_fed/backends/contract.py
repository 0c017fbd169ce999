"""What a backend must provide. Code above this package uses nothing else of a framework."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_fed.backends.accelerators_contract import Accelerators
from keras_fed.backends.common.device.budget import StackBudget
from keras_fed.backends.common.device.sums import DeviceSums
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.row_finder import RowFinder
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.config import Config
from keras_fed.backends.probes_contract import Probes
from keras_fed.backends.processes_contract import Processes
from keras_fed.backends.variables_contract import Devices, Steps, Variables
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import PackedTensor


@dataclasses.dataclass(frozen=True)
class CompactTable:
    """The rows of one table as several clients received them."""

    starts: np.ndarray  # where each client's rows start, and the end
    local: list[PackedTensor]
    values: dict[int, np.ndarray]  # by the position of the weight
    rows: np.ndarray  # their ids, without any for proxy rows

    def of_client(self, number: int, first_batch: int, end_batch: int) -> CompactTable:
        """Returns one client's slice of the table, leaving out the row ids."""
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
    sums: DeviceSums | None = None  # from `Loop.run_summed`. These weights are then not in `changes`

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
    loop: Any = None  # the loop whose step takes these batches


Pieces = Callable[[], Iterator[PackedPiece]]  # each call goes through one client's work from the start


class Loop:
    """Runs the local steps of several clients. The defaults are those of a loop with no fast path.

    Attributes:
        columns: The columns of the data that the step uses.
        threads: Whether several replicas may run at once.
        one_thread: Set by the engine when all cores run clients, so that each op should keep to one thread.
        stacks: Whether neighbours in a call that have the same batch sizes share a step.
        one_size: Whether all batches of a call must have one size, so that clients run in pieces.
        is_fast: Whether this round runs on a fast path, such as XLA or stacks. Only its finite results count:
            clients with any other result run again on the `careful` loop.
        fast_path_errors: The errors with which a fast path may fail.
        rounds_before_xla: How many more rounds it is to run without XLA.
        can_sum: Whether it has `run_summed`.
        budget: Sets the depth of its stacks on an accelerator. Only a loop that has one gets batches with `buffers`.
    """

    columns: list[str]
    threads = False
    one_thread = False
    stacks = False
    one_size = False
    is_fast = False
    fast_path_errors: tuple[type[Exception], ...] = ()
    rounds_before_xla = 0
    can_sum = False
    budget: StackBudget | None = None

    def describe(self) -> str:
        """Returns a sentence on how the last round ran, or the next will."""
        raise NotImplementedError

    def suited_to(self, group: Sequence[ClientBatches], batch_size: int) -> Loop:
        """Returns the form of this loop that is quickest for these clients."""
        return self

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        """Takes note of the global weights and the round's learning rate."""
        raise NotImplementedError

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        """Runs each client from a fresh optimizer and the global weights.

        `states` has an entry per client for each dense local weight, and for each payload that stays on the client.
        """
        raise NotImplementedError

    def run_summed(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
        factors: np.ndarray,
    ) -> LoopResults:
        """Does `run`, but adds up the changes of the weights at `sums.positions`, each times its client's factor."""
        raise NotImplementedError

    def run_pieces(self, seed: int, pieces: Pieces, states: Mapping[Key, np.ndarray], replica: int) -> LoopResults:
        """Runs one client in several calls, between which it keeps its weights and its optimizer."""
        raise NotImplementedError

    def of_size(self, size: int) -> tuple[Loop, RowFinder]:
        """Returns the loop and the row finder for batches of this size. Only a loop with `one_size` has them."""
        raise NotImplementedError

    def careful(self) -> Loop:
        """Returns the loop that runs this round's clients one by one, with no fast path."""
        return self

    def give_up(self, error: Exception) -> None:
        """Ends the use of a fast path that has raised on clients with whom nothing is wrong."""

    def has_used_xla(self) -> bool:
        return False


@dataclasses.dataclass(eq=False)
class Program:
    """What clients run for one kind of batch. A server whose clients are elsewhere needs only its plan and metrics."""

    plan: ModelPlan
    metrics: MetricState
    _make_loop: Callable[[], Loop]
    _make_finder: Callable[[ModelPlan, Sequence[str]], RowFinder]
    last_loop: Loop | None = None  # what `loop.suited_to` gave last

    @functools.cached_property
    def loop(self) -> Loop:
        return self._make_loop()

    @functools.cached_property
    def finder(self) -> RowFinder | None:
        """Finds the rows that batches read. There is none for a step that could not be traced."""
        return self._make_finder(self.plan, self.loop.columns) if self.plan.analysis else None


class Compiler(Protocol):
    """Turns a Keras model into a program for clients."""

    def compile_program(
        self, model: keras.Model, config: Config, signature: Signature, training: bool, samples: Sequence[ClientBatches]
    ) -> Program:
        """Compiles the model's step. If tracing fails, the step is tried on a batch of `samples`."""

    def plan_without_data(
        self, model: keras.Model, config: Config, signatures: Iterable[Signature]
    ) -> ModelPlan | None:
        """Returns the plan for training on the first of these kinds of batch that the model takes."""

    def accepts(self, model: keras.Model, signature: Signature) -> bool:
        """Whether the model can be called on these inputs. The call builds an unbuilt model."""

    def runs_eagerly(self, model: keras.Model) -> bool:
        """Whether the user has asked for steps to run op by op."""

    def is_misfit(self, error: BaseException) -> bool:
        """Whether an error says that data does not fit the model, which ends a run, and not that one client failed."""


class Backend(NamedTuple):
    """All that keras_fed needs of a framework."""

    compiler: Compiler
    variables: Variables
    devices: Devices
    probes: Probes
    steps: Steps
    processes: Processes
    make_batch: Callable[[Signature, Sequence[np.ndarray]], Any]  # one batch as the framework's tensors
    accelerators: Accelerators | None = None


def difference(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Returns a weight's change, in a type that can be averaged. It may reuse the memory of `after`."""
    if after.dtype in (np.float32, np.float64):
        return np.subtract(after, before, out=after if after.flags.writeable else None)
    dtype = np.float64 if after.dtype.kind in "iub" else np.float32
    return after.astype(dtype) - before.astype(dtype)
