"""The model's traced step, joined to a real optimizer and to compact tables."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler import conv_rewrite, feeds, randomness, trace
from keras_fed.compiler.analysis import TracedPlan
from keras_fed.compiler.gradient_transform import GradientTransform
from keras_fed.compiler.graph import Node, Override, Value
from keras_fed.compiler.optimizers import FreshOptimizer
from keras_fed.compiler.row_analysis import Ids
from keras_fed.compiler.row_finder import ids_spec
from keras_fed.compiler.table_analysis import Table
from keras_fed.compiler.table_rewrite import CompactRows


class LocalStep:
    """Writes the step as a client runs it.

    Attributes:
        specs: The parts of a batch: those of the data that the step uses, then the local ids of every lookup.
        compact: By the position of each sparse weight, the variable that holds a client's rows of it.
        slots: The optimizer's variables that have a row per row of a compact table, each with that table.
    """

    def __init__(self, plan: TracedPlan, fetches: Sequence[Value]) -> None:
        assert plan.step is not None
        self._plan, self._step, self._fetches = plan, plan.step, fetches
        self.tables = plan.sparse_tables()
        roots = [*(value.node for value in fetches), *self._step.graph.effects()]
        self.columns = self._step.columns(self._step.graph.needed(roots))
        self._data = [value for value, name in self._step.batch.items() if name in self.columns]
        self._lookups = [(table, ids) for table in self.tables for ids in table.space.ids()]
        self.specs = [tf.TensorSpec(v.shape, v.dtype) for v in self._data] + [ids_spec(ids) for _, ids in self._lookups]
        self._make_variables()

    def _make_variables(self) -> None:
        plan, step = self._plan, self._step
        # Each table's stand-in gets a row count that nothing else has, by which its slots are then known.
        taken = {size for weight in plan.weights for size in weight.shape}
        marks = dict(zip(self.tables, (n for n in itertools.count(2) if n not in taken), strict=False))
        self.optimizer = None
        with _backend.resizable(list(marks.values())) as made:
            stand_ins = {
                i: _backend.stand_in(w.variable, marks[w.table]) for i, w in enumerate(plan.weights) if w.table in marks
            }
            pairs = [
                (stand_ins.get(i, w.variable), w.variable)
                for i, w in enumerate(plan.weights)
                if step.gradients(w.variable)
            ]
            self.trained = [variable for variable, _ in pairs]
            if pairs:
                self.optimizer = FreshOptimizer(plan.model.optimizer, pairs, plan.config.algorithm.plain_sgd)
                self.optimizer.build(self.trained)
        self.compact = {i: _backend.tf_variable(variable) for i, variable in stand_ins.items()}
        given = {i: stand_ins.get(i, w.variable) for i, w in enumerate(plan.weights) if w.in_algorithm}
        self.transform = GradientTransform(plan, given)
        self._targets = {id(_backend.tf_variable(weight)): variable for variable, weight in pairs}
        state = (
            [_backend.tf_variable(v) for v in _backend.optimizer_variables(self.optimizer.optimizer)]
            if self.optimizer
            else []
        )
        by_mark = {mark: table for table, mark in marks.items()}
        self.slots = [(variable, by_mark[made[id(variable)]]) for variable in state if id(variable) in made]
        self.optimizer_state = [variable for variable in state if id(variable) not in made]

        self._handles = dict(step.captured)
        for i, variable in self.compact.items():
            if (handle := step.handle(plan.weights[i].variable)) is not None:
                self._handles[handle] = variable.handle
        if self.optimizer and step.optimizer:  # the step may have read the loss scale, the rate or the step count
            ours = _backend.scalar_state(self.optimizer.optimizer)
            for name, variable in _backend.scalar_state(step.optimizer.optimizer).items():
                if (handle := step.handle(variable)) is not None:
                    self._handles[handle] = _backend.tf_variable(ours[name]).handle

    def fixed_specs(self, size: int) -> list[tf.TensorSpec] | None:
        """The parts of a batch of `size` examples, if that decides all their shapes."""
        columns = [self._plan.signature.specs[name] for name in self.columns]
        if any(spec.kind != "dense" or None in spec.shape for spec in columns):
            return None
        if any(ids.of_sparse_matrix for _, ids in self._lookups):
            return None
        specs = [tf.TensorSpec([size, *spec.shape[1:]], spec.dtype) for spec in self.specs[: len(self._data)]]

        def all_ids(*parts: tf.Tensor) -> list[tf.Tensor]:
            inputs = self._step.captured | dict(zip(self._data, parts, strict=True))
            return self._step.graph.emit(inputs, [ids.value for _, ids in self._lookups])

        outputs = tf.function(all_ids, autograph=False).get_concrete_function(*specs).outputs
        specs += [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in outputs]
        return specs if all(spec.shape.is_fully_defined() for spec in specs) else None

    def ids_per_batch(self, fixed_specs: Sequence[tf.TensorSpec]) -> dict[Table, int]:
        counts = dict.fromkeys(self.tables, 0)
        for (table, _), spec in zip(self._lookups, fixed_specs[len(self._data) :], strict=True):
            counts[table] += spec.shape.num_elements()
        return counts

    def nodes(self) -> list[Node]:
        """Those of the model's step that run on a client once its ids are known."""
        graph = self._step.graph
        return graph.needed([*(value.node for value in self._fetches), *graph.effects()], self._overrides(None, None))

    def emit(
        self, batch: feeds.Parts, size: Any, seed: tf.Tensor, number: tf.Tensor, for_xla: bool = False
    ) -> list[tf.Tensor]:
        """Writes one step into the function that is being traced, and returns the fetches.

        Args:
            size: The batch's number of examples.
            number: How many batches the client has been through.
        """
        graph, needed = self._step.graph, set(self.nodes())
        inputs = self._handles | {value: batch.part(i) for i, value in enumerate(self._data) if value.node in needed}
        overrides = randomness.stateless_draws(graph, seed, number) | self._overrides(batch, size)
        if for_xla and not trace.has_accelerator():
            overrides |= {node: form for node in needed if (form := conv_rewrite.restated(node))}
        resized = {value for table in self.tables for value in table.space.members}
        return graph.emit(inputs, self._fetches, graph.effects(), overrides, resized)

    def _overrides(self, batch: feeds.Parts | None, size: Any) -> dict[Node, Override]:
        step = self._step

        @functools.cache
        def local(table: Table, ids: Ids) -> tf.Tensor:
            assert batch is not None
            return batch.part(len(self._data) + self._lookups.index((table, ids)))

        def count(table: Table) -> tf.Tensor:
            handle = self.compact[self._plan.positions(table)[0]].handle
            return tf.raw_ops.VariableShape(input=handle, out_type=tf.int64)[0]

        def shape(position: int, dtype: tf.DType) -> tf.Tensor:
            assert batch is not None
            return batch.shape(position, dtype)

        # A step may need no more of an input than its shape, and XLA cannot be handed strings.
        overrides = {
            node: Override([], functools.partial(shape, i, node.outputs[0].dtype))
            for i, value in enumerate(self._data)
            for node in value.users
            if node.type == "Shape"
        }
        compact = {}
        for table in self.tables:
            compact[table] = CompactRows(
                step.graph, table.space, functools.partial(count, table), functools.partial(local, table)
            )
            overrides |= compact[table].overrides({h: w for w in table.weights if (h := step.handle(w)) is not None})
        return overrides | {marker: self._update(marker, compact, size) for marker in step.updates}

    def _update(self, marker: Node, compact: Mapping[Table, CompactRows], size: Any) -> Override:
        """The optimizer's step, in place of its marker."""
        rewriters = {
            id(_backend.tf_variable(w)): rewriter for table, rewriter in compact.items() for w in table.weights
        }
        gradients: list[Value | Override] = []
        for weight, values, indices in self._step.updates[marker]:
            rewriter = rewriters.get(id(_backend.tf_variable(weight)))
            if indices is None:
                gradients.append(values)
            else:
                sliced = functools.partial(_slices, weight.shape, rewriter)
                gradients.append(Override.call(sliced, values, rewriter.ids(indices) if rewriter else indices))
        variables = [self._targets[id(_backend.tf_variable(g.weight))] for g in self._step.updates[marker]]

        def apply(*tensors: Any) -> list[tf.Tensor]:
            assert self.optimizer is not None
            optimizer = self.optimizer.optimizer
            self.transform.step(optimizer, optimizer.apply_gradients, list(zip(tensors, variables, strict=True)), size)
            return []

        return Override.call(apply, *gradients)


def _slices(shape: Any, compact: CompactRows | None, values: tf.Tensor, indices: tf.Tensor) -> tf.IndexedSlices:
    dense_shape = tf.constant(list(shape), tf.int64) if compact is None else compact.shape_like(shape)
    values.set_shape([None, *shape[1:]])
    return tf.IndexedSlices(values, indices, tf.cast(dense_shape, indices.dtype))
