"""What a client receives and returns: the outcome of analysing a model for one kind of batch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import HOOKS, Algorithm, overrides
from keras_fed.backends.common import sparsity
from keras_fed.backends.common.sparsity import StepAnalysis, Table
from keras_fed.backends.config import Config
from keras_fed.core.plan import Plan, Weight
from keras_fed.data.batches.signature import Signature


@dataclasses.dataclass(eq=False, repr=False)
class ModelWeight(Weight):
    """A weight with its variable, and with what the analysis found out about it."""

    variable: Any
    table: Table | None = None
    why_dense: str | None = None
    in_algorithm: bool = False  # whether the algorithm's methods are called for it

    @property
    def sparse(self) -> bool:
        return self.why_dense is None

    @property
    def shrinks(self) -> bool:
        """Whether training shrinks the rows that a client does not read, all by one factor."""
        return self.table is not None and id(self.variable) in self.table.shrinks

    @functools.cached_property
    def bytes(self) -> int:
        return num_bytes(self.variable)


@dataclasses.dataclass(eq=False)
class ModelPlan(Plan):
    """The plan of one model for one kind of batch.

    Attributes:
        analysis: The backend's analysis of the step that the plan was made from. None if the step cannot be traced.
        why_plain: Why clients run the step on the model itself, batch by batch, if they do.
    """

    weights: Sequence[ModelWeight]
    model: keras.Model
    signature: Signature
    training: bool
    config: Config
    analysis: StepAnalysis | None = None
    tables: list[Table] = dataclasses.field(default_factory=list)
    why_plain: str | None = None

    @property
    def step(self) -> Any:
        """The backend's trace of the step, or None. Only that backend looks inside it."""
        return None if self.analysis is None else self.analysis.step

    def positions(self, table: Table) -> list[int]:
        """Returns the positions of the table's weights."""
        return self._positions[table]

    @functools.cached_property
    def _positions(self) -> dict[Table, list[int]]:
        return {table: [i for i, weight in enumerate(self.weights) if weight.table is table] for table in self.tables}

    @functools.cached_property
    def variables(self) -> list[Any]:
        """The weights' variables, then others that the step only reads, such as a factor that a callback anneals."""
        optimizers = [self.model.optimizer, *keras_internals.other_optimizers(self.model).values()]
        if self.analysis is None:
            others = [*keras_internals.held_variables(self.model), *keras_internals.loss_variables(self.model)]
        else:
            others = self.analysis.read_only_variables()
        weights = [weight.variable for weight in self.weights]
        state = (v for held in optimizers if held is not None for v in keras_internals.optimizer_variables(held))
        known = keras_internals.distinct([*weights, *state])
        return weights + keras_internals.distinct([*known, *others])[len(known) :]

    def sparse_tables(self) -> list[Table]:
        return [table for table in self.tables if not table.why_dense]


def num_bytes(variable: Any) -> int:
    return math.prod(keras_internals.storage(variable).shape) * keras_internals.dtype_of(variable).itemsize


def owner(model: keras.Model, variable: Any) -> str:
    """Returns the name of the innermost layer that holds a weight."""
    holders = [layer for layer in keras_internals.layers(model) if any(v is variable for v in layer.weights)]
    return min(holders, key=lambda layer: len(keras_internals.layers(layer))).name if holders else model.name


def plan_from_analysis(
    model: keras.Model,
    signature: Signature,
    analysis: StepAnalysis,
    training: bool,
    config: Config,
    why_plain: str | None = None,
) -> ModelPlan:
    """Makes the plan for a step that the backend has traced."""
    variables = keras_internals.distinct([*keras_internals.weights(model), *analysis.optimized_variables()])
    local, dense = config.local(model), config.dense(model)
    weights = {
        id(v): _weight(v, analysis.has_gradient(v) or v.trainable, training and analysis.changes(v), i in local)
        for i, v in enumerate(variables)
    }

    def in_algorithm(variable: Any, is_table: bool) -> bool:
        weight = dataclasses.replace(weights[id(variable)], is_table=is_table)
        return analysis.has_gradient(variable) and _applies(config.algorithm, weight)

    facts = sparsity.TrainingFacts(
        model.optimizer,
        config.algorithm,
        functools.partial(in_algorithm, is_table=True),
        {id(keras_internals.storage(variables[i])) for i in local},
    )
    tables, reasons = sparsity.find_tables(analysis, variables, facts)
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
    return _plan(list(weights.values()), model, signature, training, config, analysis, tables, why_plain)


def plan_without_analysis(
    model: keras.Model, signature: Signature, training: bool, config: Config, why_plain: str
) -> ModelPlan:
    """Makes the plan for a step that cannot be traced. It assumes that whatever a trainable layer holds may change."""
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
    dtype = keras_internals.dtype_of(variable)
    # Float8 training passes new values of its scales in place of their gradients.
    trained = optimized and not getattr(variable, "overwrite_with_gradient", False)
    of_changes = np.dtype(np.float32 if "float" in dtype.name and dtype.itemsize <= 4 else np.float64)
    shape = tuple(variable.shape)
    return ModelWeight(keras_internals.path(variable), shape, of_changes, False, trained, changes, local, variable)


def _applies(algorithm: Algorithm, weight: Weight) -> bool:
    return weight.trained and weight.changes and overrides(algorithm, *HOOKS) and bool(algorithm.applies_to(weight))
