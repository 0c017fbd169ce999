"""The model's traced step, joined to a real optimizer and to compact tables."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.backends.common.bundled_tables import Bundles
from keras_fed.backends.common.loops.gradient_transform import Pairs
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.tensorflow import devices, tf_internals
from keras_fed.backends.tensorflow.loops.client_variables import ClientVariables
from keras_fed.backends.tensorflow.rewrites import conv_rewrite
from keras_fed.backends.tensorflow.rewrites.table_rewrite import CompactRows
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids
from keras_fed.backends.tensorflow.sparsity.row_finder import ids_spec
from keras_fed.backends.tensorflow.tracing import feeds, randomness
from keras_fed.backends.tensorflow.tracing.graph import Node, Output, Override
from keras_fed.backends.tensorflow.tracing.trace import Gradient


class LocalStep:
    """Writes the model's step as a client runs it, on the client's variables.

    Args:
        fetches: The values that a step returns.
        stacked: Whether the optimizer moves the weights of several clients at once.

    Attributes:
        tables: The first table of each bundle, which stands for the bundle.
        columns: The columns of the data that the step uses.
        data: The step's inputs from those columns.
        lookups: Each tensor of ids that a sparse table is read by, with that table.
        specs: The parts of a batch: the `data`, then the ids of each of the `lookups` as positions in a compact table.
    """

    def __init__(self, plan: ModelPlan, fetches: Sequence[Output], bundles: Bundles, stacked: bool = False) -> None:
        assert plan.step is not None
        self._plan, self._step, self.fetches = plan, plan.step, fetches
        self.bundles, self.tables = bundles, list(bundles)
        self._first = {table: first for first, bundle in bundles.items() for table in bundle}
        roots = [*(value.node for value in fetches), *self._step.graph.effects()]
        self.columns = self._step.columns(self._step.graph.needed(roots))
        self.data = [value for value, name in self._step.batch.items() if name in self.columns]
        self.lookups = [(table, ids) for table in self._first for ids in table.space.ids()]
        self._places = {lookup: i for i, lookup in enumerate(self.lookups, len(self.data))}
        self.specs = [tf.TensorSpec(v.shape, v.dtype) for v in self.data] + [ids_spec(ids) for _, ids in self.lookups]
        self.variables = ClientVariables(plan, bundles, stacked)
        self._handles = self.variables.handles()
        self.fixed_specs = functools.cache(self._fixed_specs)

    def _fixed_specs(self, size: int) -> list[tf.TensorSpec] | None:
        """Returns the `specs` for a batch of `size` examples, or None if the size leaves any shape open."""
        columns = [self._plan.signature.specs[name] for name in self.columns]
        if any(spec.kind != "dense" or None in spec.shape for spec in columns):
            return None
        if any(ids.of_sparse_matrix for _, ids in self.lookups):
            return None
        specs = [tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) for spec in self.specs[: len(self.data)]]

        def all_ids(*parts: tf.Tensor) -> list[tf.Tensor]:
            inputs = self._step.captured | dict(zip(self.data, parts, strict=True))
            return self._step.graph.emit(inputs, [ids.value for _, ids in self.lookups])

        try:
            outputs = tf.function(all_ids, autograph=False).get_concrete_function(*specs).outputs
        except ValueError:  # the model takes no batch of this size, and a client that has one will fail on it
            return None
        specs += [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in outputs]
        return specs if all(spec.shape.is_fully_defined() for spec in specs) else None

    def activation_bytes(self, fixed_specs: Sequence[tf.TensorSpec]) -> int:
        """Returns the bytes of all tensors that the step computes from one batch. It never holds them all at once."""
        made = [value for node in self.nodes() if not node.stateful and node.inputs for value in node.outputs]

        def activations(*parts: tf.Tensor) -> list[tf.Tensor]:
            return self._step.graph.emit(self._step.captured | dict(zip(self.data, parts, strict=True)), made)

        traced = tf.function(activations, autograph=False).get_concrete_function(*fixed_specs[: len(self.data)])
        return sum(t.dtype.size * math.prod(filter(None, t.shape if t.shape.rank else ())) for t in traced.outputs)

    def ids_per_batch(self, fixed_specs: Sequence[tf.TensorSpec]) -> dict[Table, int]:
        """Returns how many ids one batch looks up in each bundle."""
        counts = dict.fromkeys(self.tables, 0)
        for (table, _), spec in zip(self.lookups, fixed_specs[len(self.data) :], strict=True):
            counts[self._first[table]] += spec.shape.num_elements()
        return counts

    def row_lookups(self) -> dict[Node, tuple[tf.Variable, int]]:
        """Returns the variable that each lookup reads, and the part that has its ids. Tables must have one weight."""
        return {
            node: (self.variables.rows_of(first), self._places[table, ids])
            for table, first in self._first.items()
            for node, ids in table.space.lookups.items()
        }

    def nodes(self) -> list[Node]:
        """Returns the nodes of the step that a client runs, which excludes those that only compute ids."""
        graph = self._step.graph
        return graph.needed([*(value.node for value in self.fetches), *graph.effects()], self._overrides(None, None))

    def emit(
        self,
        batch: feeds.BatchTensors,
        size: Any,
        seed: tf.Tensor,
        number: tf.Tensor,
        for_xla: bool = False,
        replaced: Mapping[Node, Override] | None = None,
        apply: Callable[[Pairs], None] | None = None,
    ) -> list[tf.Tensor]:
        """Writes one step into the function that is being traced, and returns the fetches.

        Args:
            size: The batch's number of examples.
            number: How many batches the client has been through.
            for_xla: Whether to use the forms of convolutions and random draws that suit XLA.
            replaced: Further nodes to replace.
            apply: A function that gets the gradients in place of the optimizer.
        """
        graph, needed = self._step.graph, set(self.nodes())
        inputs = self._handles | {value: batch.part(i) for i, value in enumerate(self.data) if value.node in needed}
        overrides = (
            randomness.stateless_draws(graph, seed, number) | self._overrides(batch, size, apply) | dict(replaced or {})
        )
        if for_xla and not devices.has_accelerator():
            overrides |= {node: form for node in needed if (form := conv_rewrite.restated(node))}
        if for_xla:
            overrides |= randomness.for_xla(needed)
        resized = {value for table in self._first for value in table.space.members}
        return graph.emit(inputs, self.fetches, graph.effects(), overrides, resized)

    def _overrides(
        self, batch: feeds.BatchTensors | None, size: Any, apply: Callable[[Pairs], None] | None = None
    ) -> dict[Node, Override]:
        """Returns the replacements that make tables compact and turn each marker into a step of the optimizer."""
        step = self._step

        @functools.cache
        def local(table: Table, ids: Ids) -> tf.Tensor:
            assert batch is not None
            return batch.part(self._places[table, ids])

        def count(table: Table) -> tf.Tensor:
            handle = self.variables.rows_of(table).handle
            return tf.raw_ops.VariableShape(input=handle, out_type=tf.int64)[0]

        def shape(position: int, dtype: tf.DType) -> tf.Tensor:
            assert batch is not None
            return batch.shape(position, dtype)

        # A step may need no more of an input than its shape, and XLA cannot be handed strings.
        overrides = {
            node: Override([], functools.partial(shape, i, node.outputs[0].dtype))
            for i, value in enumerate(self.data)
            for node in value.users
            if node.type == "Shape"
        }
        compact = {}
        for table, first in self._first.items():
            compact[table] = CompactRows(
                step.graph, table.space, functools.partial(count, first), functools.partial(local, table)
            )
            overrides |= compact[table].overrides({h: w for w in table.weights if (h := step.handle(w)) is not None})
        return overrides | {
            marker: self._update(marker, compact, apply or functools.partial(self._apply, size))
            for marker in step.updates
        }

    def _update(self, marker: Node, compact: Mapping[Table, CompactRows], apply: Callable[[Pairs], None]) -> Override:
        """Returns the optimizer's step as a replacement for its marker."""
        rewriters = {
            id(tf_internals.tf_variable(w)): rewriter for table, rewriter in compact.items() for w in table.weights
        }
        by_variable: dict[int, list[Gradient]] = {}  # the tables of a bundle share a variable
        for gradient in self._step.updates[marker]:
            by_variable.setdefault(id(self.variables.target(gradient.weight)), []).append(gradient)

        variables, gradients = [], list[Output | Override]()
        for shared in by_variable.values():
            weight = shared[0].weight
            if (rewriter := rewriters.get(id(tf_internals.tf_variable(weight)))) and shared[0].indices is not None:
                pieces = [
                    piece
                    for table, values, indices in shared
                    if indices is not None
                    for piece in (values, rewriters[id(tf_internals.tf_variable(table))].ids(indices))
                ]
                variables.append(self.variables.target(weight))
                gradients.append(Override.call(functools.partial(_slices, weight.shape, rewriter), *pieces))
                continue
            for _, values, indices in shared:
                variables.append(self.variables.target(weight))
                sliced = functools.partial(_slices, weight.shape, None)
                gradients.append(values if indices is None else Override.call(sliced, values, indices))

        def take_step(*tensors: Any) -> list[tf.Tensor]:
            apply(list(zip(tensors, variables, strict=True)))
            return []

        return Override.call(take_step, *gradients)

    def _apply(self, size: Any, pairs: Pairs) -> None:
        optimizer = self.variables.optimizer
        self.variables.transform.step(optimizer, optimizer.apply_gradients, pairs, size)


def _slices(shape: Any, compact: CompactRows | None, *pieces: tf.Tensor) -> tf.IndexedSlices:
    """Joins sparse gradients into one. In `pieces`, values and their indices alternate."""
    dense_shape = tf.constant(list(shape), tf.int64) if compact is None else compact.shape_like(shape)
    values, indices = pieces[:2]
    if pieces[2:]:
        values, indices = tf.concat(pieces[::2], 0), tf.concat([tf.cast(i, indices.dtype) for i in pieces[1::2]], 0)
    values.set_shape([None, *shape[1:]])
    return tf.IndexedSlices(values, indices, tf.cast(dense_shape, indices.dtype))
