"""What a client receives and returns: the outcome of analysing a model for one kind of batch."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import keras
import tensorflow as tf

from keras_fed import _backend
from keras_fed.compiler import table_analysis
from keras_fed.compiler.config import Recipe
from keras_fed.compiler.table_analysis import Table
from keras_fed.compiler.trace import Step
from keras_fed.data.signature import Signature


@dataclasses.dataclass(eq=False)
class Weight:
    variable: Any
    changes: bool  # on a client
    trained: bool  # by an optimizer, as opposed to moving statistics
    table: Table | None
    why_dense: str | None
    local: bool

    @property
    def returns(self) -> bool:
        """Whether its change travels back to the server."""
        return self.changes and not self.local

    @property
    def path(self) -> str:
        return _backend.path(self.variable)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def sparse(self) -> bool:
        return self.why_dense is None

    @property
    def shrinks(self) -> bool:
        return self.table is not None and id(self.variable) in self.table.shrinks

    @property
    def bytes(self) -> int:
        variable = _backend.tf_variable(self.variable)
        return variable.shape.num_elements() * variable.dtype.size


@dataclasses.dataclass(eq=False)
class Plan:
    """Weights are known everywhere by their position in `weights`."""

    model: keras.Model
    signature: Signature
    training: bool
    recipe: Recipe
    weights: list[Weight]
    step: Step | None = None
    tables: list[Table] = dataclasses.field(default_factory=list)
    why_plain: str | None = None  # why clients run the step on the model itself, batch by batch

    def positions(self, table: Table) -> list[int]:
        return [i for i, weight in enumerate(self.weights) if weight.table is table]

    @functools.cached_property
    def variables(self) -> list[Any]:
        """Those of the weights, then others that the step only reads, such as a factor that a callback anneals."""
        held = [self.model.optimizer, *_backend.other_optimizers(self.model).values()]
        held += [self.step.optimizer.optimizer] if self.step and self.step.optimizer else []
        own = [weight.variable for weight in self.weights]
        apart = [
            *own,
            *(v for optimizer in held if optimizer is not None for v in _backend.optimizer_variables(optimizer)),
        ]
        if self.step is None:
            losses = tf.nest.flatten(_backend.compile_arguments(self.model).get("loss"))
            others = [
                *_backend.held_variables(self.model),
                *(v for loss in losses for v in getattr(loss, "__dict__", {}).values()),
            ]
        else:
            others = [v for v in self.step.variables.values() if not self.step.assigns(v)]
        return own + _backend.distinct([*apart, *others])[len(_backend.distinct(apart)) :]

    def sparse_tables(self) -> list[Table]:
        return [table for table in self.tables if not table.why_dense]

    def id_columns(self, table: Table) -> list[str]:
        """The columns of the data that a table's ids come from."""
        assert self.step is not None
        return self.step.columns(self.step.graph.ancestors(ids.value for ids in table.space.ids()))


def owner(model: keras.Model, variable: Any) -> str:
    """The name of the innermost layer that holds a weight."""
    holders = [layer for layer in _backend.layers(model) if any(v is variable for v in layer.weights)]
    return min(holders, key=lambda layer: len(_backend.layers(layer))).name if holders else model.name


def from_step(
    model: keras.Model,
    signature: Signature,
    step: Step,
    training: bool,
    recipe: Recipe,
    why_plain: str | None = None,
) -> Plan:
    trained = [gradient.weight for update in step.updates.values() for gradient in update]
    known = {id(_backend.tf_variable(variable)) for variable in _backend.weights(model)}
    variables = _backend.weights(model) + _backend.distinct(
        [v for v in trained if id(_backend.tf_variable(v)) not in known]
    )
    found, reasons = table_analysis.find_tables(step, variables, model.optimizer, recipe)
    for table in found:
        if why_plain:
            table.dense = why_plain
        elif any(map(recipe.wants_dense, table.weights)):
            table.dense = 'aggregation="dense" asks for it'
    table_of = {id(variable): table for table in found for variable in table.weights}
    weights = []
    for variable in variables:
        own = table_of.get(id(variable))
        optimized = bool(step.gradients(variable)) or variable.trainable
        reason = reasons[id(variable)] if own is None else own.why_dense
        optimized = optimized and _has_gradient(variable)
        weights.append(
            Weight(variable, training and step.changes(variable), optimized, own, reason, recipe.is_local(variable))
        )
    return Plan(model, signature, training, recipe, weights, step, found, why_plain)


def without_step(model: keras.Model, signature: Signature, training: bool, recipe: Recipe, why_plain: str) -> Plan:
    """For a step that cannot be seen into: whatever a trainable layer holds may change."""
    frozen = {id(v) for layer in _backend.layers(model) if not layer.trainable for v in layer.non_trainable_weights}
    trainable = {id(v) for v in [*model.trainable_weights, *_backend.held_variables(model)] if v.trainable}
    weights = [
        Weight(
            v,
            training and id(v) not in frozen,
            id(v) in trainable and _has_gradient(v),
            None,
            why_plain,
            recipe.is_local(v),
        )
        for v in _backend.weights(model)
    ]
    return Plan(model, signature, training, recipe, weights, why_plain=why_plain)


def _has_gradient(variable: Any) -> bool:
    """Float8 training passes new values of its scales in place of their gradients."""
    return not getattr(variable, "overwrite_with_gradient", False)
