"""The model's traced step, joined to a real optimizer and to compact tables."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.optimizers import FreshOptimizer
from keras_fed.backends.common.plan import ModelPlan, Table
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.loops.bundles import Bundles
from keras_fed.backends.tensorflow.loops.gradient_transform import GradientTransform, Pairs
from keras_fed.backends.tensorflow.rewrites import conv_rewrite
from keras_fed.backends.tensorflow.rewrites.table_rewrite import CompactRows
from keras_fed.backends.tensorflow.sparsity.row_analysis import Ids
from keras_fed.backends.tensorflow.sparsity.row_finder import ids_spec
from keras_fed.backends.tensorflow.tracing import feeds, randomness, trace
from keras_fed.backends.tensorflow.tracing.graph import Node, Override, Value
from keras_fed.backends.tensorflow.tracing.trace import Gradient


class LocalStep:
    """Writes the step as a client runs it.

    Args:
        stacked: Whether the optimizer moves the weights of several clients at once.

    Attributes:
        tables: The first table of each bundle, which stands for it.
        specs: The parts of a batch: the `data` that the step uses, then the local ids of each of the `lookups`.
        compact: By the position of each weight of `tables`, the variable that holds a client's rows of its bundle.
        stacked: If so, by the position of each dense weight that it moves, a variable with a row per client.
        slots: The optimizer's variables that have as many rows as one of those, each with its table or with None.
    """

    def __init__(self, plan: ModelPlan, fetches: Sequence[Value], bundles: Bundles, stacked: bool = False) -> None:
        assert plan.step is not None
        self._plan, self._step, self._fetches = plan, plan.step, fetches
        self.bundles, self.tables = bundles, list(bundles)
        self._first = {table: first for first, bundle in bundles.items() for table in bundle}
        roots = [*(value.node for value in fetches), *self._step.graph.effects()]
        self.columns = self._step.columns(self._step.graph.needed(roots))
        self.data = [value for value, name in self._step.batch.items() if name in self.columns]
        self.lookups = [(table, ids) for table in self._first for ids in table.space.ids()]
        self._places = {lookup: i for i, lookup in enumerate(self.lookups, len(self.data))}
        self.specs = [tf.TensorSpec(v.shape, v.dtype) for v in self.data] + [ids_spec(ids) for _, ids in self.lookups]
        self._make_variables(stacked)

    def _make_variables(self, stacked: bool) -> None:
        plan, step = self._plan, self._step
        # Each table's stand-in gets a row count that nothing else has, by which its slots are then known.
        taken = {size for weight in plan.weights for size in weight.shape}
        marks = dict(zip([*self.tables, None], (n for n in itertools.count(2) if n not in taken), strict=False))
        self.optimizer = None
        with keras_internals.resizable(list(marks.values())) as made:
            compact = {
                i: keras_internals.stand_in(w.variable, (marks[w.table], *w.shape[1:]))
                for i, w in enumerate(plan.weights)
                if w.table in self.bundles
            }
            per_client = {
                i: keras_internals.stand_in(w.variable, (marks[None], *w.shape))
                for i, w in enumerate(plan.weights)
                if stacked and not w.sparse and step.gradients(w.variable)
            }
            stand_ins = compact | per_client
            pairs = [
                (stand_ins.get(i, w.variable), w.variable)
                for i, w in enumerate(plan.weights)
                if step.gradients(w.variable) and (i in stand_ins or not w.sparse)
            ]
            self.trained = [variable for variable, _ in pairs]
            if pairs:
                self.optimizer = FreshOptimizer(
                    plan.model.optimizer, pairs, plan.config.algorithm.plain_sgd, fused=True
                )
                self.optimizer.build(self.trained)
        self.compact = {i: tf_internals.tf_variable(variable) for i, variable in compact.items()}
        self.stacked = {i: tf_internals.tf_variable(variable) for i, variable in per_client.items()}
        given = {i: stand_ins.get(i, w.variable) for i, w in enumerate(plan.weights) if w.in_algorithm}
        self.transform = GradientTransform(plan, given)
        held = {i: stand_ins.get(self._stand_in_of(i), w.variable) for i, w in enumerate(plan.weights)}
        self._targets = {id(tf_internals.tf_variable(w.variable)): held[i] for i, w in enumerate(plan.weights)}
        state = (
            [tf_internals.tf_variable(v) for v in keras_internals.optimizer_variables(self.optimizer.optimizer)]
            if self.optimizer
            else []
        )
        by_mark = {mark: table for table, mark in marks.items()}
        self.slots = [(variable, by_mark[made[id(variable)]]) for variable in state if id(variable) in made]
        self.optimizer_state = [variable for variable in state if id(variable) not in made]

        self._handles = dict(step.captured)
        for i, weight in enumerate(plan.weights):
            if weight.sparse and (handle := step.handle(weight.variable)) is not None:
                self._handles[handle] = tf_internals.tf_variable(held[i]).handle
        if self.optimizer and step.optimizer:  # the step may have read the loss scale, the rate or the step count
            ours = keras_internals.scalar_state(self.optimizer.optimizer)
            for name, variable in keras_internals.scalar_state(step.optimizer.optimizer).items():
                if (handle := step.handle(variable)) is not None:
                    self._handles[handle] = tf_internals.tf_variable(ours[name]).handle

    def _stand_in_of(self, position: int) -> int:
        """The position of the weight whose stand-in holds this one too."""
        table = self._plan.weights[position].table
        return (
            position
            if table is None or self._first.get(table, table) is table
            else self._plan.positions(self._first[table])[0]
        )

    def fixed_specs(self, size: int) -> list[tf.TensorSpec] | None:
        """The parts of a batch of `size` examples, if that decides all their shapes."""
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
        except ValueError:  # the model takes no batch of this size, which a client that has one will learn
            return None
        specs += [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in outputs]
        return specs if all(spec.shape.is_fully_defined() for spec in specs) else None

    def activation_bytes(self, fixed_specs: Sequence[tf.TensorSpec]) -> int:
        """What all tensors take that the step computes from one batch, which is more than it holds at any time."""
        made = [value for node in self.nodes() if not node.stateful and node.inputs for value in node.outputs]

        def activations(*parts: tf.Tensor) -> list[tf.Tensor]:
            return self._step.graph.emit(self._step.captured | dict(zip(self.data, parts, strict=True)), made)

        traced = tf.function(activations, autograph=False).get_concrete_function(*fixed_specs[: len(self.data)])
        return sum(t.dtype.size * math.prod(filter(None, t.shape if t.shape.rank else ())) for t in traced.outputs)

    def ids_per_batch(self, fixed_specs: Sequence[tf.TensorSpec]) -> dict[Table, int]:
        counts = dict.fromkeys(self.tables, 0)
        for (table, _), spec in zip(self.lookups, fixed_specs[len(self.data) :], strict=True):
            counts[self._first[table]] += spec.shape.num_elements()
        return counts

    def row_lookups(self) -> dict[Node, tuple[tf.Variable, int]]:
        """For each lookup in a sparse table of one weight: the variable that it reads, and the part with its ids."""
        return {
            node: (self.compact[self._plan.positions(first)[0]], self._places[table, ids])
            for table, first in self._first.items()
            for node, ids in table.space.lookups.items()
        }

    def nodes(self) -> list[Node]:
        """Those of the model's step that run on a client once its ids are known."""
        graph = self._step.graph
        return graph.needed([*(value.node for value in self._fetches), *graph.effects()], self._overrides(None, None))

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
            replaced: Nodes to be written otherwise.
            apply: What gets the gradients, in place of the optimizer.
        """
        graph, needed = self._step.graph, set(self.nodes())
        inputs = self._handles | {value: batch.part(i) for i, value in enumerate(self.data) if value.node in needed}
        overrides = (
            randomness.stateless_draws(graph, seed, number) | self._overrides(batch, size, apply) | dict(replaced or {})
        )
        if for_xla and not trace.has_accelerator():
            overrides |= {node: form for node in needed if (form := conv_rewrite.restated(node))}
            overrides |= randomness.for_xla(needed)
        resized = {value for table in self._first for value in table.space.members}
        return graph.emit(inputs, self._fetches, graph.effects(), overrides, resized)

    def _overrides(
        self, batch: feeds.BatchTensors | None, size: Any, apply: Callable[[Pairs], None] | None = None
    ) -> dict[Node, Override]:
        step = self._step

        @functools.cache
        def local(table: Table, ids: Ids) -> tf.Tensor:
            assert batch is not None
            return batch.part(self._places[table, ids])

        def count(table: Table) -> tf.Tensor:
            handle = self.compact[self._plan.positions(table)[0]].handle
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
        """The optimizer's step, in place of its marker."""
        rewriters = {
            id(tf_internals.tf_variable(w)): rewriter for table, rewriter in compact.items() for w in table.weights
        }
        by_variable: dict[int, list[Gradient]] = {}  # the tables of a bundle have one
        for gradient in self._step.updates[marker]:
            by_variable.setdefault(id(self._target(gradient.weight)), []).append(gradient)

        variables, gradients = [], list[Value | Override]()
        for shared in by_variable.values():
            weight = shared[0].weight
            if (rewriter := rewriters.get(id(tf_internals.tf_variable(weight)))) and shared[0].indices is not None:
                pieces = [
                    piece
                    for table, values, indices in shared
                    if indices is not None
                    for piece in (values, rewriters[id(tf_internals.tf_variable(table))].ids(indices))
                ]
                variables.append(self._target(weight))
                gradients.append(Override.call(functools.partial(_slices, weight.shape, rewriter), *pieces))
                continue
            for _, values, indices in shared:
                variables.append(self._target(weight))
                sliced = functools.partial(_slices, weight.shape, None)
                gradients.append(values if indices is None else Override.call(sliced, values, indices))

        def take_step(*tensors: Any) -> list[tf.Tensor]:
            apply(list(zip(tensors, variables, strict=True)))
            return []

        return Override.call(take_step, *gradients)

    def _apply(self, size: Any, pairs: Pairs) -> None:
        assert self.optimizer is not None
        optimizer = self.optimizer.optimizer
        self.transform.step(optimizer, optimizer.apply_gradients, pairs, size)

    def _target(self, weight: Any) -> Any:
        """The variable that the optimizer moves for this weight."""
        return self._targets[id(tf_internals.tf_variable(weight))]


def _slices(shape: Any, compact: CompactRows | None, *pieces: tf.Tensor) -> tf.IndexedSlices:
    """`pieces` are values and their indices, in turn."""
    dense_shape = tf.constant(list(shape), tf.int64) if compact is None else compact.shape_like(shape)
    values, indices = pieces[:2]
    if pieces[2:]:
        values, indices = tf.concat(pieces[::2], 0), tf.concat([tf.cast(i, indices.dtype) for i in pieces[1::2]], 0)
    values.set_shape([None, *shape[1:]])
    return tf.IndexedSlices(values, indices, tf.cast(dense_shape, indices.dtype))
