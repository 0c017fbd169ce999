"""Runs the part of a traced step that computes ids, ahead of training."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.common import row_finder
from keras_fed.backends.common.loops.randomness import seed_states
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.sparsity import batchwise, drawn_ids
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids
from keras_fed.backends.tensorflow.tracing import feeds, randomness, replicas
from keras_fed.backends.tensorflow.tracing.graph import Node, Override
from keras_fed.backends.tensorflow.tracing.trace import TracedStep
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import PackedTensor


def ids_spec(ids: Ids) -> tf.TensorSpec:
    return tf.TensorSpec((None,) if ids.of_sparse_matrix else ids.value.shape, ids.value.dtype)


class GraphRowFinder(row_finder.RowFinder):
    """The `RowFinder` of a TensorFlow graph. Its keys are `Ids`."""

    def __init__(self, plan: ModelPlan, columns: Sequence[str]) -> None:
        super().__init__(plan, columns)
        self._step: TracedStep = plan.step
        self.lookups = {table: table.space.ids() for table in self.tables}
        lookups = list(dict.fromkeys(ids for keys in self.lookups.values() for ids in keys))
        sources = drawn_ids.sources(self._step, (ids.value for ids in lookups))
        casts = [node for node in sources if node.type == "Cast" and node.outputs[0].dtype.is_integer]
        self.floats = [
            Ids(n.inputs[0])
            for n in casts
            if n.inputs[0].dtype.name in row_finder.EXACT_UP_TO and n.inputs[0].shape is not None
        ]
        self._wanted = list(dict.fromkeys([*lookups, *self.floats]))
        packed = [value for value, name in self._step.batch.items() if name in columns]
        self._used = [i for i, value in enumerate(packed) if value.node in sources]
        self._parts = [packed[i] for i in self._used]
        self._specs = [tf.TensorSpec(value.shape, value.dtype) for value in self._parts]
        self._draws = any(table.drawn for table in self.tables)
        self._advances = drawn_ids.advances(self._step, sources)
        self._seed_states = seed_states(plan.model, list(self._step.variables.values()))
        self._at_once = (
            not self._draws
            and not any(ids.of_sparse_matrix for ids in lookups)
            and batchwise.is_per_example(self._step, [ids.value for ids in self._wanted])
        )
        if self.tables:
            specs = feeds.argument_specs(self._specs) + [tf.TensorSpec((None,), tf.int64)] * (3 * self._draws)
            self._function = replicas.ReplicatedFunction(self._all_ids, specs, self._seed_states)

    def _batch_ids(
        self, arguments: list[tf.Tensor], number: tf.Tensor, draws: Mapping[Node, Override] | None = None
    ) -> list[tf.Tensor]:
        """Returns the flat values of each wanted tensor for one batch, and then the shape of each."""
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

    def _ids(self, batches: PackedBatches, replica: int) -> row_finder.FoundIds:
        inputs = [batches.parts[i] for i in self._used]
        parts, sizes = inputs, batches.sizes
        if self._at_once:
            sizes = sizes.sum(keepdims=True)
            parts = [PackedTensor.of(part.values, sizes, *part.shapes[0, 1:]) for part in parts]
        arguments = feeds.arguments(self._specs, parts, sizes)
        if self._draws:
            more = batches.seeds(), batches.client_starts(), [batches.first_step]
            arguments += (tf_internals.tensor(np.asarray(values, np.int64)) for values in more)
        results = [tf_internals.view(tensor) for tensor in self._function(arguments, replica)]
        found = list(map(PackedTensor, results, results[len(self._wanted) :]))
        if self._at_once:
            found = [PackedTensor.of(part.values, batches.sizes, *part.shapes[0, 1:]) for part in found]
        return row_finder.FoundIds(dict(zip(self._wanted, found, strict=True)), inputs)

    def _columns_behind(self, key: Ids) -> list[str]:
        return self._step.columns(self._step.graph.ancestors([key.value]))
