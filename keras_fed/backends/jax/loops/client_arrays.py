"""Holds what the clients of one call start from and end with, and hands any of them to a compiled function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common.device import sums
from keras_fed.backends.common.loops import randomness
from keras_fed.backends.common.metrics import MetricState
from keras_fed.backends.contract import CompactTable, LoopResults, difference
from keras_fed.backends.jax import accelerators, variables
from keras_fed.backends.jax.loops import id_checks
from keras_fed.backends.jax.loops.client_function import CallForm, CallInputs, CallOutputs, PerClient
from keras_fed.backends.jax.loops.feed import Feed, gather, joined_spans, padded
from keras_fed.backends.jax.loops.local_training import LocalTraining
from keras_fed.core.update import Key
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.plumbing import aligned


class ClientArrays:
    """The inputs and the results of some clients, in host memory. *Members* are some of them, by their numbers.

    Args:
        start: Gives a replica the first three of the `CallInputs`.
        factors: Each client's weight, if dense changes are to be summed.

    Attributes:
        rows: For each client, its number of rows in each table.
        pending: Marks the clients that have yet to run, or to run again.
        running: The sums so far, on the device.
    """

    def __init__(
        self,
        training: LocalTraining,
        start: Callable[[int], Any],
        batches: PackedBatches,
        tables: Sequence[CompactTable],
        states: Mapping[Key, np.ndarray],
        replica: int,
        factors: np.ndarray | None,
    ) -> None:
        self._training, self._start, self._tables, plan = training, start(replica), tables, training.plan
        self._keys, count, self.is_summed = list(plan.payloads), len(batches.group), factors is not None
        self._group = batches.group
        self.put = functools.partial(accelerators.put, replica=replica)
        self._starts = np.array([table.starts for table in tables], np.int64).reshape(-1, count + 1).T
        self.rows, self.pending = np.diff(self._starts, axis=0), np.ones(count, bool)

        seeds = randomness.first_states([training.variables[i] for i in training.seeds], batches.seeds())
        values = dict(zip(training.seeds, seeds, strict=True)) | {i: states[i] for i in training.local}
        if training.scale is not None:
            values[training.scale] = np.full(count, variables.read(training.variables[training.scale]))
        kept = {self._keys.index(key): states[key] for key in plan.payloads_by("client")}
        self._clients = PerClient(None, values, kept, np.zeros(count, np.float32) if factors is None else factors)

        summed = sums.positions(plan) if self.is_summed else []
        shapes = [*(plan.weights[i].shape for i in summed), ()] if self.is_summed else []
        self.running = [_zeros(shape, accelerators.of_replica(replica)) for shape in shapes]
        lengths = {i: len(rows) for table in tables for i, rows in table.values.items()}
        self._changes = {
            i: np.empty((lengths[i], *w.shape[1:]) if w.sparse else (count, *w.shape), w.dtype)
            for i, w in enumerate(plan.weights)
            if w.changes and i not in summed
        }
        self._metrics = [np.empty((count, *training.variables[i].shape)) for i in training.metrics]
        self._numbers = [np.zeros((count, *shape)) for shape in training.plain.values()]
        ending = plan.payloads_by("up", "client")
        self._payloads = {key: np.empty((count, *spec.shape), spec.dtype) for key, spec in ending.items()}

    def _spans(self, members: np.ndarray) -> np.ndarray:
        """Returns, for each table, where the members' rows start and end."""
        return self._starts[joined_spans(members, members + 1)].transpose(2, 0, 1)

    def inputs(self, members: np.ndarray, form: CallForm, empty: aligned.Allocate) -> CallInputs:
        rows = {}
        for table, spans, room in zip(self._tables, self._spans(members), form.call_rows, strict=True):
            for i, values in table.values.items():
                dtype = jax.dtypes.canonicalize_dtype(values.dtype)
                rows[i] = gather(values, spans, empty((room, *values.shape[1:]), dtype))
        counts = self.rows[members]
        clients = jax.tree.map(lambda array: array[members], self._clients)
        clients = clients._replace(spans=np.stack([counts.cumsum(axis=0) - counts, counts], 2).astype(np.int32))
        clients = jax.tree.map(lambda array: padded(array, form.clients), clients)
        return CallInputs(*self._start, *self.put((rows, np.int32(len(members)), clients)))

    def add_numbers(
        self, members: np.ndarray, counts: np.ndarray, feed: Feed, batches: np.ndarray, numbers: Sequence[Any]
    ) -> None:
        """Adds the plain numbers of some `batches` to the members' sums, which start afresh with every epoch."""
        if not numbers:
            return
        owners, places = np.repeat(members, counts), np.arange(len(batches))
        last_start = np.full(len(self.pending), -1)
        np.maximum.at(last_start, owners, np.where(feed.starts_epoch[batches], places, -1))
        kept = places[places >= last_start[owners]]
        for totals, each in zip(self._numbers, numbers, strict=True):
            totals[last_start >= 0] = 0
            np.add.at(totals, owners[kept], (np.asarray(each)[kept].T * feed.batches.sizes[batches[kept]]).T)

    def take(self, members: np.ndarray, outputs: CallOutputs) -> None:
        """Stores the members' results."""
        training, self.running = self._training, jax.block_until_ready(outputs.running)
        changes, metrics, payloads, retry, notes = jax.tree.map(
            lambda a: np.asarray(a)[: len(members)], outputs.clients
        )
        if notes is not None:
            id_checks.check(training.plan, training.unchecked, [self._group[m].client for m in members], notes)
        for i, change in changes.items():
            if "float" not in keras_internals.dtype_of(training.variables[i]).name:
                before = self._clients.values[i][members] if i in training.local else np.asarray(self._start[0][i])
                change = difference(change, before)
            self._changes[i][members] = change
        held = [*self._metrics, *(self._payloads[self._keys[k]] for k in payloads)]
        for array, own in zip(held, [*metrics, *payloads.values()], strict=True):
            array[members] = own
        self.pending[members] = retry[0] if retry else False
        if training.scale is not None:
            self._clients.values[training.scale][members] = retry[1]

        for table, spans in zip(self._tables, self._spans(members), strict=True):
            for i in table.values.keys() & outputs.rows.keys():
                rows, first = np.asarray(outputs.rows[i]), 0
                for start, end in spans.tolist():
                    own, change, first = rows[first:][: end - start], self._changes[i][start:end], first + end - start
                    if training.table_of[i] in training.by_batch:
                        np.subtract(own, table.values[i][start:end], change, dtype=change.dtype)
                    else:
                        change[:] = own

    def results(self, metrics: MetricState, metric_start: Sequence[Any]) -> LoopResults:
        vectors = metrics.vectors(self._metrics, metric_start, self._numbers)
        vectors = vectors if vectors.size else np.zeros((len(self.pending), 0))
        total = sums.DeviceSums.of(self._training.plan, self.running) if self.is_summed else None
        return LoopResults(self._changes, vectors, self._payloads, total)


def _zeros(shape: tuple[int, ...], accelerator: Any) -> Any:
    if accelerator is None:  # JAX would compile a function for each shape
        return aligned.shareable(shape, np.dtype(np.float32), np.zeros)
    return jnp.zeros(shape, np.float32, device=accelerator)
