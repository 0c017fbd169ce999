"""What a client receives and returns: the outcome of analysing a model for one kind of batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import HOOKS, Algorithm, overrides
from keras_fed.backends.config import Config
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.sparsity import table_analysis
from keras_fed.backends.tensorflow.sparsity.table_analysis import Table
from keras_fed.backends.tensorflow.tracing.trace import TracedStep
from keras_fed.core.plan import Plan, Weight
from keras_fed.data.batches.signature import Signature


@dataclasses.dataclass(eq=False, repr=False)
class ModelWeight(Weight):
    """A weight with its variable, and with what the analysis found out about it."""

    variable: Any
    table: Table | None = None
    why_dense: str | None = None
    in_algorithm: bool = False  # whether the algorithm's methods get it

    @property
    def sparse(self) -> bool:
        return self.why_dense is None

    @property
    def shrinks(self) -> bool:
        return self.table is not None and id(self.variable) in self.table.shrinks

    @functools.cached_property
    def bytes(self) -> int:
        variable = tf_internals.tf_variable(self.variable)
        return variable.shape.num_elements() * variable.dtype.size


@dataclasses.dataclass(eq=False)
class ModelPlan(Plan):
    """The plan of one model for one kind of batch, with the trace that it was made from."""

    weights: Sequence[ModelWeight]
    model: keras.Model
    signature: Signature
    training: bool
    config: Config
    step: TracedStep | None = None
    tables: list[Table] = dataclasses.field(default_factory=list)
    why_plain: str | None = None  # why clients run the step on the model itself, batch by batch

    def positions(self, table: Table) -> list[int]:
        return self._positions[table]

    @functools.cached_property
    def _positions(self) -> dict[Table, list[int]]:
        return {table: [i for i, weight in enumerate(self.weights) if weight.table is table] for table in self.tables}

    @functools.cached_property
    def variables(self) -> list[Any]:
        """Those of the weights, then others that the step only reads, such as a factor that a callback anneals."""
        optimizers = [self.model.optimizer, *keras_internals.other_optimizers(self.model).values()]
        optimizers += [self.step.optimizer.optimizer] if self.step and self.step.optimizer else []
        weights = [weight.variable for weight in self.weights]
        apart = [
            *weights,
            *(
                v
                for optimizer in optimizers
                if optimizer is not None
                for v in keras_internals.optimizer_variables(optimizer)
            ),
        ]
        if self.step is None:
            losses = tf.nest.flatten(keras_internals.compile_arguments(self.model).get("loss"))
            others = [
                *keras_internals.held_variables(self.model),
                *(v for loss in losses for v in getattr(loss, "__dict__", {}).values()),
            ]
        else:
            others = [v for v in self.step.variables.values() if not self.step.assigns(v)]
        return weights + keras_internals.distinct([*apart, *others])[len(keras_internals.distinct(apart)) :]

    def sparse_tables(self) -> list[Table]:
        return [table for table in self.tables if not table.why_dense]

    def id_columns(self, table: Table) -> list[str]:
        """The columns of the data that a table's ids come from."""
        assert self.step is not None
        return self.step.columns(self.step.graph.ancestors(ids.value for ids in table.space.ids()))


def owner(model: keras.Model, variable: Any) -> str:
    """The name of the innermost layer that holds a weight."""
    holders = [layer for layer in keras_internals.layers(model) if any(v is variable for v in layer.weights)]
    return min(holders, key=lambda layer: len(keras_internals.layers(layer))).name if holders else model.name


def from_step(
    model: keras.Model,
    signature: Signature,
    step: TracedStep,
    training: bool,
    config: Config,
    why_plain: str | None = None,
) -> ModelPlan:
    trained = [gradient.weight for update in step.updates.values() for gradient in update]
    variables = keras_internals.distinct([*keras_internals.weights(model), *trained])
    local, dense = config.local(model), config.dense(model)
    weights = {
        id(v): _weight(v, bool(step.gradients(v)) or v.trainable, training and step.changes(v), i in local)
        for i, v in enumerate(variables)
    }

    def in_algorithm(variable: Any, is_table: bool) -> bool:
        weight = dataclasses.replace(weights[id(variable)], is_table=is_table)
        return bool(step.gradients(variable)) and _applies(config.algorithm, weight)

    training_facts = table_analysis.TrainingFacts(
        model.optimizer,
        config.algorithm,
        functools.partial(in_algorithm, is_table=True),
        {id(tf_internals.tf_variable(variables[i])) for i in local},
    )
    tables, reasons = table_analysis.find_tables(step, variables, training_facts)
    asked_dense = {id(variables[i]) for i in dense}
    for table in tables:
        if why_plain or not asked_dense.isdisjoint(map(id, table.weights)):
            table.could_be_sparse = not table.why_dense
            table.dense = why_plain or 'aggregation="dense" asks for it'
        for weight in (weights[id(variable)] for variable in table.weights):
            weight.table, weight.is_table, weight.why_dense = table, True, table.why_dense
    for key, weight in weights.items():
        weight.why_dense = reasons.get(key) if weight.table is None else weight.why_dense
        weight.in_algorithm = in_algorithm(weight.variable, weight.is_table)
    return _plan(list(weights.values()), model, signature, training, config, step, tables, why_plain)


def without_step(model: keras.Model, signature: Signature, training: bool, config: Config, why_plain: str) -> ModelPlan:
    """For a step that cannot be seen into: whatever a trainable layer holds may change."""
    frozen = {
        id(v) for layer in keras_internals.layers(model) if not layer.trainable for v in layer.non_trainable_weights
    }
    trainable = {id(v) for v in [*model.trainable_weights, *keras_internals.held_variables(model)] if v.trainable}
    local = config.local(model)
    weights = [
        _weight(v, id(v) in trainable, training and id(v) not in frozen, i in local)
        for i, v in enumerate(keras_internals.weights(model))
    ]
    for weight in weights:
        weight.why_dense, weight.in_algorithm = why_plain, _applies(config.algorithm, weight)
    return _plan(weights, model, signature, training, config, None, [], why_plain)


def _plan(
    weights: list[ModelWeight], model: keras.Model, signature: Signature, training: bool, config: Config, *rest: Any
) -> ModelPlan:
    given = {i: weight for i, weight in enumerate(weights) if weight.in_algorithm}
    specs = payloads.specs(config.algorithm, given) if given else {}
    return ModelPlan(weights, specs, model, signature, training, config, *rest)


def _weight(variable: Any, optimized: bool, changes: bool, local: bool) -> ModelWeight:
    dtype = tf_internals.tf_variable(variable).dtype
    # Float8 training passes new values of its scales in place of their gradients.
    trained = optimized and not getattr(variable, "overwrite_with_gradient", False)
    of_changes = np.dtype(np.float32 if dtype.is_floating and dtype.size <= 4 else np.float64)
    shape = tuple(variable.shape)
    return ModelWeight(keras_internals.path(variable), shape, of_changes, False, trained, changes, local, variable)


def _applies(algorithm: Algorithm, weight: Weight) -> bool:
    return weight.trained and weight.changes and overrides(algorithm, *HOOKS) and bool(algorithm.applies_to(weight))
