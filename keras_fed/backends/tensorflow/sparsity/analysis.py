"""What a client receives and returns: the outcome of analysing a model for one kind of batch."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.algorithms import payloads
from keras_fed.algorithms.algorithm import HOOKS, Algorithm, overrides
from keras_fed.backends.common.plan import ModelPlan, ModelWeight
from keras_fed.backends.config import Config
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.sparsity import table_analysis
from keras_fed.backends.tensorflow.tracing.trace import TracedStep
from keras_fed.core.plan import Weight
from keras_fed.data.batches.signature import Signature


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
