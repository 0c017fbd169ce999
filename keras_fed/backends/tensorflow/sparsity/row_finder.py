"""Computes, from batches alone, the rows that each client reads, and checks that they exist."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common.plan import ModelPlan, Table, owner
from keras_fed.backends.contract import TableReads
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.sparsity import batchwise, drawn_ids
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Node, Override, Value
from keras_fed.data.batches.batching import PackedBatches
from keras_fed.data.columns import PackedTensor, starts_of
from keras_fed.errors import DataError
from keras_fed.plumbing import sorting

_EXACT_UP_TO = {tf.float32: 2**24, tf.float16: 2**11, tf.bfloat16: 2**8}


def ids_spec(ids: Ids) -> tf.TensorSpec:
    return tf.TensorSpec((None,) if ids.of_sparse_matrix else ids.value.shape, ids.value.dtype)


class RowFinder:
    """Runs the half of a step that maps a batch to ids. `columns` are those that batches will be packed with."""

    def __init__(self, plan: ModelPlan, columns: Sequence[str]) -> None:
        assert plan.step is not None
        self._plan, self._step, self._columns = plan, plan.step, columns
        self.tables = [table for table in plan.tables if not table.hidden_ids]
        lookups = list(dict.fromkeys(ids for table in self.tables for ids in table.space.ids()))
        sources = drawn_ids.sources(self._step, (ids.value for ids in lookups))
        casts = [node for node in sources if node.type == "Cast" and node.outputs[0].dtype.is_integer]
        self._floats = [
            Ids(n.inputs[0]) for n in casts if n.inputs[0].dtype in _EXACT_UP_TO and n.inputs[0].shape is not None
        ]
        self._wanted = list(dict.fromkeys([*lookups, *self._floats]))
        packed = [value for value, name in self._step.batch.items() if name in columns]
        self._used = [i for i, value in enumerate(packed) if value.node in sources]
        self._parts = [packed[i] for i in self._used]
        self._specs = [tf.TensorSpec(value.shape, value.dtype) for value in self._parts]
        self._draws = any(table.drawn for table in self.tables)
        self._advances = drawn_ids.advances(self._step, sources)
        self._seed_states = randomness.seed_states(plan.model, list(self._step.variables.values()))
        self._at_once = (
            not self._draws
            and not any(ids.of_sparse_matrix for ids in lookups)
            and batchwise.is_per_example(self._step, [ids.value for ids in self._wanted])
        )
        if self.tables:
            specs = feeds.argument_specs(self._specs) + [tf.TensorSpec((None,), tf.int64)] * (3 * self._draws)
            self._function = replicas.ReplicatedFunction(self._all_ids, specs, self._seed_states)

    def find(self, batches: PackedBatches, mark_padding: bool = False, replica: int = 0) -> dict[Table, TableReads]:
        """Calls that run at once each need a `replica` of their own."""
        if not self.tables:
            return {}
        found = self._ids(batches, replica)
        self._check(batches, found)
        reads = self._group(batches, found)
        if mark_padding and batches.is_padded():
            unpadded = PackedBatches.pack(batches.group, self._plan.signature, self._columns, real_padding=True)
            unpadded = dataclasses.replace(unpadded, first_step=batches.first_step)
            # As a replica of its own, since the next piece goes on with the seed generators of each.
            for table, real in self._group(unpadded, self._ids(unpadded, -1 - replica)).items():
                keys = [r.owners() * table.rows + r.rows for r in (reads[table], real)]
                reads[table] = dataclasses.replace(reads[table], real=np.isin(*keys))
        return reads

    def _batch_ids(
        self, arguments: list[tf.Tensor], number: tf.Tensor, draws: Mapping[Node, Override] | None = None
    ) -> list[tf.Tensor]:
        """For each wanted tensor: its values, flat, and then for each its shape."""
        batch = feeds.PackedBatch(self._specs, arguments, number)
        inputs = {**self._step.captured, **{value: batch.part(i) for i, value in enumerate(self._parts)}}
        tensors = self._step.graph.emit(inputs, [ids.value for ids in self._wanted], self._advances, draws)
        tensors = [
            tf.convert_to_tensor(t[:, 1] if ids.of_sparse_matrix else t)
            for ids, t in zip(self._wanted, tensors, strict=True)
        ]
        return [tf.reshape(t, [-1]) for t in tensors] + [tf.shape(t, tf.int64)[None] for t in tensors]

    def _all_ids(self, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._at_once:
            return self._batch_ids(arguments, tf.constant(0))
        count = tf.shape(arguments[0], tf.int64)[0]
        specs = [ids_spec(ids) for ids in self._wanted]
        empty = [replicas.collector(spec.dtype, count, [None]) for spec in specs]
        empty += [replicas.collector(tf.int64, count, [1, spec.shape.rank]) for spec in specs]
        if self._draws:
            *arguments, seeds, starts, first_step = arguments
            of_client = functools.partial(self._drawn_by_client, arguments, seeds, starts, first_step[0])
            filled = replicas.repeat(0, tf.size(seeds, tf.int64), of_client, empty)
        else:
            filled = replicas.repeat(
                0, count, lambda i, arrays: replicas.collect(arrays, i, self._batch_ids(arguments, i)), empty
            )
        return [array.concat() for array in filled]

    def _drawn_by_client(
        self,
        arguments: list[tf.Tensor],
        seeds: tf.Tensor,
        starts: tf.Tensor,
        first_step: tf.Tensor,
        client: tf.Tensor,
        arrays: list[Any],
    ) -> list[Any]:
        """Goes through one client's batches with the randomness that its steps will have."""
        seed, first = tf.gather(seeds, client), tf.gather(starts, client)
        if self._advances:
            replicas.when(tf.equal(first_step, 0), lambda: randomness.reseed(self._seed_states, seed))

        def one_batch(number: tf.Tensor, arrays: list[Any]) -> list[Any]:
            draws = randomness.stateless_draws(self._step.graph, seed, first_step + number - first)
            return replicas.collect(arrays, number, self._batch_ids(arguments, number, draws))

        return replicas.repeat(first, tf.gather(starts, client + 1), one_batch, arrays)

    def _ids(self, batches: PackedBatches, replica: int) -> dict[Ids, PackedTensor]:
        parts, sizes = [batches.parts[i] for i in self._used], batches.sizes
        if self._at_once:
            sizes = sizes.sum(keepdims=True)
            parts = [PackedTensor.of(part.values, sizes, *part.shapes[0, 1:]) for part in parts]
        arguments = feeds.arguments(self._specs, parts, sizes)
        if self._draws:
            more = batches.seeds(), batches.client_starts(), [batches.first_step]
            arguments += (tf_internals.tensor(np.asarray(values, np.int64)) for values in more)
        results = [tf_internals.view(tensor) for tensor in self._function(arguments, replica)]
        found = map(PackedTensor, results, results[len(self._wanted) :])
        if self._at_once:
            return {
                ids: PackedTensor.of(p.values, batches.sizes, *p.shapes[0, 1:])
                for ids, p in zip(self._wanted, found, strict=True)
            }
        return dict(zip(self._wanted, found, strict=True))

    def _group(self, batches: PackedBatches, found: dict[Ids, PackedTensor]) -> dict[Table, TableReads]:
        """Tables that are read by the same ids, as one of factors and one of biases often are, share the work."""
        done: dict[Any, TableReads] = {}
        reads, client_starts = {}, batches.client_starts()
        for table in self.tables:
            parts = [found[ids] for ids in table.space.ids()]
            key = tuple((a.dtype, a.shape, a.tobytes()) for part in parts for a in part) if self.tables[1:] else ()
            if key not in done:
                done[key] = _renumber(parts, client_starts, table.rows)
            reads[table] = done[key]
        return reads

    def _check(self, batches: PackedBatches, found: dict[Ids, PackedTensor]) -> None:
        for ids in self._floats:
            part, limit = found[ids], _EXACT_UP_TO[ids.value.dtype]
            if (large := np.abs(part.values) >= limit).any():
                at = int(large.argmax())
                raise DataError(
                    f"Client {_client_at(batches, part, at)!r}: {self._source(ids.value)} has an id of about "
                    f"{float(part.values[at]):.0f} that passes through {ids.value.dtype.name}, where whole numbers "
                    f"from {limit} on turn into their neighbours. Pass integers, and declare the keras.Input with "
                    'dtype="int64".'
                )
        for table in self.tables:
            for ids in table.space.ids():
                values = found[ids].values
                if len(values) and (values.min() < 0 or values.max() >= table.rows):
                    raise self._out_of_range(batches, table, ids, found[ids])

    def _out_of_range(self, batches: PackedBatches, table: Table, ids: Ids, part: PackedTensor) -> DataError:
        at = int(((part.values < 0) | (part.values >= table.rows)).argmax())
        value = int(part.values[at])
        raw = [p.values for p in map(batches.parts.__getitem__, self._used) if p.values.dtype.kind in "if"]
        if value < 0 and any((values == value - table.rows).any() for values in raw):
            value -= table.rows  # Keras 3 has counted it from the end
        return DataError(
            f"Client {_client_at(batches, part, at)!r}: {self._source(ids.value)} has id {value}, but layer "
            f"{owner(self._plan.model, table.weights[0])!r} has {table.rows} rows. "
            "Raise input_dim, or map the ids with IntegerLookup or Hashing."
        )

    def _source(self, value: Value) -> str:
        return " or ".join(self._step.columns(self._step.graph.ancestors([value]))) or "the model"


def _client_at(batches: PackedBatches, part: PackedTensor, position: int) -> object:
    ends = part.starts()[batches.client_starts()[1:]]
    return batches.group[int(np.searchsorted(ends, position, side="right"))].client


def _renumber(parts: list[PackedTensor], client_starts: np.ndarray, rows: int) -> TableReads:
    clients = np.arange(len(client_starts) - 1)
    owners = np.concatenate([np.repeat(clients, np.diff(part.starts()[client_starts])) for part in parts])
    keys, positions = sorting.unique(owners * rows + np.concatenate([part.values for part in parts]))
    starts = np.searchsorted(keys, np.arange(len(client_starts)) * rows)
    local = positions - starts[owners]
    cuts = starts_of([len(part.values) for part in parts])
    renumbered = [
        PackedTensor(local[cuts[i] : cuts[i + 1]].astype(p.values.dtype), p.shapes) for i, p in enumerate(parts)
    ]
    return TableReads(keys - np.repeat(clients * rows, np.diff(starts)), starts, renumbered)
