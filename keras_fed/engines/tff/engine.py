"""`engine="tff"`: runs a round as the local engine does, with a TFF computation in place of its threads."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregator, Mean, PerWeight
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.contract import CompactTable, Loop, LoopResults, Program
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.client.trainer import ClientTrainer
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.core.update import Key
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.engines.contract import Engine, Job, Runner
from keras_fed.engines.local import LocalRunner
from keras_fed.engines.tff.computation import RoundComputation
from keras_fed.errors import ArgumentError, ModelError
from keras_fed.plumbing import parallel
from keras_fed.tff import _internals as tff_backend


class TFF(Engine):
    """The engine that runs clients on the executor of TensorFlow Federated."""

    def __init__(self) -> None:
        tff_backend.library('engine="tff"')

    def _start(self, cache: TrainerCache) -> Runner:
        config = cache.config
        if config.local:
            raise ArgumentError(
                'engine="tff" cannot keep `local_weights`, since clients in TFF have no state. Use "local".'
            )
        if payloads.declared(config.algorithm) or overrides(config.algorithm, "end"):
            raise ArgumentError(
                f'engine="tff" cannot run {type(config.algorithm).__name__}, since its clients exchange only weights '
                'and their changes. Use "local".'
            )
        if config.jit_compile is True:
            raise ArgumentError(
                'engine="tff" cannot do `jit_compile=True`: its executor runs plain graphs. Leave it out.'
            )
        return _TFFRunner(cache)


class _TFFRunner(LocalRunner):
    """The local runner, with a `TFFLoop` in place of the compiled one."""

    def __init__(self, cache: TrainerCache) -> None:
        super().__init__(cache)
        self._loops: weakref.WeakKeyDictionary[ClientTrainer, dict[bool, TFFLoop]] = weakref.WeakKeyDictionary()

    def _executing(
        self, trainer: ClientTrainer, group: Sequence[ClientBatches], aggregator: Aggregator, job: Job
    ) -> ClientTrainer:
        if trainer.plan.why_plain or not isinstance(trainer.loop, CompiledLoop):
            raise ModelError(f'engine="tff" needs the step as one graph, but {trainer.plan.why_plain}. Use "local".')
        needs_each = bool(job.task.transforms or job.details.update_bytes)
        loops = self._loops.setdefault(trainer, {})
        if needs_each not in loops:
            loops[needs_each] = TFFLoop(
                trainer.plan, trainer.loop, {} if needs_each else _averaged(trainer, aggregator)
            )
        through_tff = copy.copy(trainer)
        through_tff.loop = loops[needs_each]
        return through_tff

    def _divide(self, trainer: ClientTrainer, group: Sequence[ClientBatches]) -> tuple[list[list[ClientBatches]], int]:
        return [list(group)], 1

    def describe(self, program: Program) -> str:
        return "Each round is a computation on the executor of TensorFlow Federated."


def _averaged(trainer: ClientTrainer, aggregator: Aggregator) -> dict[int, str]:
    """Returns, by position, the weighting of each dense weight of which the aggregator needs only the mean."""
    rules = aggregator.rules if type(aggregator) is PerWeight else {}
    return {i: rule.weighting for i, rule in rules.items() if type(rule) is Mean and not trainer.plan.weights[i].sparse}


class TFFLoop(Loop):
    """The `Loop` that runs a compiled loop's function inside TFF. `averaged` is as for `RoundComputation`."""

    threads = is_fast = False

    def __init__(self, plan: ModelPlan, inner: CompiledLoop, averaged: Mapping[int, str]) -> None:
        self._plan, self._inner, self._averaged = plan, inner.portable(), averaged
        self.columns = inner.columns
        self._rounds: dict[Any, RoundComputation] = {}

    def describe(self) -> str:
        return self._inner.describe()

    def start_round(self, task: Task, batch_size: int, metric_start: Sequence[Any]) -> None:
        self._inner.start_round(task, batch_size, metric_start)
        function = self._inner.function(use_xla=False)
        if function not in self._rounds:
            self._rounds[function] = RoundComputation(self._plan, self._inner, function, self._averaged)
        self._round = self._rounds[function]

    def run(
        self,
        batches: PackedBatches,
        tables: Mapping[Table, CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
    ) -> LoopResults:
        ids = {table: _ids(table, compact) for table, compact in tables.items()}
        clients = []
        for number, client_batches in enumerate(batches.group):
            span = batches.client_starts()[number : number + 2]
            mine = {table: compact.of_client(number, *span) for table, compact in tables.items()}
            given = self._inner.arguments(batches.of_client(number), mine, {}, use_xla=False)
            asked = [ids[table][slice(*compact.starts[number : number + 2])] for table, compact in tables.items()]
            data = [*given.batches, given.bounds, given.seeds, *given.spans]
            clients.append((number, float(client_batches.size), list(map(tf_internals.view, data)), asked))
        shared = list(map(tf_internals.view, [*given.start, *given.metric_start, *self._round.captured()]))
        held = [_distinct(ids[table], compact) for table, compact in tables.items()]
        try:
            joined, sums = tff_backend.local_context(parallel.cores()).invoke(
                self._round.computation, self._round.pack(shared, held, clients)
            )
        except Exception as error:
            if not hasattr(error, "details"):
                raise
            raise ValueError(error.details()) from None  # what TensorFlow said inside the executor
        return self._round.results(list(joined), list(sums))


def _ids(table: Table, compact: CompactTable) -> np.ndarray:
    """Returns the ids of the clients' rows. Each client's proxy row, if there is one, gets an id beyond the table."""
    if not table.has_proxy_row:
        return compact.rows
    clients = np.arange(len(compact.starts) - 1)
    return np.insert(compact.rows, compact.starts[1:] - clients - 1, table.rows + clients)


def _distinct(ids: np.ndarray, compact: CompactTable) -> list[np.ndarray]:
    """Returns the distinct ids that the cohort reads, and their rows. The executor never gets a whole table."""
    rows, first = np.unique(ids, return_index=True)
    return [rows, *(values[first] for values in compact.values.values())]
