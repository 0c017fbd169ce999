"""Moves the global weights by the aggregated changes, through the server's optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import compat
from keras_fed.aggregation.totals import Change
from keras_fed.analysis import optimizers
from keras_fed.analysis.plan import Plan
from keras_fed.server.rows import read

_UNDO_BYTES = 2**26  # of tables that move as a whole and may be copied, to be able to take a round back


class Undo:
    """What it takes to return to the weights before a step."""

    def __init__(self) -> None:
        self.complete = True
        self._actions: list[Callable[[], Any]] = []

    def keep(self, variable: tf.Variable) -> None:
        self._actions.append(functools.partial(variable.assign, read(variable)))

    def keep_rows(self, variable: tf.Variable, rows: tf.Tensor) -> None:
        old = tf.IndexedSlices(tf.gather(read(variable), rows), rows)
        self._actions.append(functools.partial(variable.scatter_update, old))

    def __call__(self) -> None:
        for action in reversed(self._actions):
            action()


class ServerOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self.given = optimizer
        self._working = optimizer  # differs from `given` once that was built for other weights
        self._built_for: list[Any] = []
        self._steps: dict[Any, Any] = {}

    def is_average(self) -> bool:
        """Whether this is plain FedAvg, which needs no optimizer."""
        rate = compat.rate_setting(self.given)
        return self._keeps_to_rows("SGD") and not self._has_extras() and compat.is_variable(rate) and rate.numpy() == 1

    def _has_extras(self) -> bool:
        names = ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor")
        return any(getattr(self.given, name, None) for name in names)

    def _keeps_to_rows(self, *names: str) -> bool:
        spreading = ("momentum", "weight_decay", "use_ema", "gradient_accumulation_steps", "clipvalue")
        return optimizers.is_stock(self.given, *names) and not any(getattr(self.given, n, None) for n in spreading)

    def moves_only_changed_rows(self) -> bool:
        return self._keeps_to_rows("SGD", "Adagrad")

    def apply(self, plan: Plan, changes: Mapping[int, Change], undo: Undo | None) -> None:
        average = self.is_average()
        direct = {i: change for i, change in changes.items() if average or not plan.weights[i].trained}
        stepped = {i: change for i, change in changes.items() if i not in direct}
        variables = [plan.weights[i].variable for i in stepped]
        if stepped:
            self._build(variables)
        by_rows = self.moves_only_changed_rows()
        if undo is not None:
            self._prepare(undo, plan, changes, stepped, by_rows)
        for i, change in direct.items():
            _add(compat.tf_variable(plan.weights[i].variable), change)
        if stepped:
            self._step(variables, list(stepped.values()), by_rows)
        else:
            compat.iterations(self._working).assign_add(1)

    def _prepare(
        self, undo: Undo, plan: Plan, changes: Mapping[int, Change], stepped: Mapping[int, Change], by_rows: bool
    ) -> None:
        whole = [i for i, c in changes.items() if c.rows is None or c.shrink or (i in stepped and not by_rows)]
        if sum(plan.weights[i].bytes for i in whole if changes[i].rows is not None) > _UNDO_BYTES:
            undo.complete = False
            return
        rows_of: dict[Any, list[np.ndarray]] = {plan.weights[i].shape: [] for i in changes if i not in whole}
        for i, change in changes.items():
            variable = compat.tf_variable(plan.weights[i].variable)
            if i in whole or change.rows is None:
                undo.keep(variable)
            else:
                undo.keep_rows(variable, tf.constant(change.rows))
                rows_of[plan.weights[i].shape].append(change.rows)
        shapes_kept_whole = {plan.weights[i].shape for i in whole}
        for variable in map(compat.tf_variable, compat.optimizer_variables(self._working)):
            shape = tuple(variable.shape)
            if shape in rows_of and shape not in shapes_kept_whole:
                undo.keep_rows(variable, tf.constant(np.concatenate(rows_of[shape])))
            else:
                undo.keep(variable)

    def _build(self, variables: list[Any]) -> None:
        known = {id(variable) for variable in self._built_for}
        missing = [variable for variable in variables if id(variable) not in known]
        if not missing:
            return
        everything = self._built_for + missing
        if compat.is_built(self._working):  # Keras builds an optimizer once, and layers have been unfrozen since
            old, self._working = self._working, self._copy(everything)
            if self._built_for:
                _carry_over(old, self._working)
        else:
            compat.build_optimizer(self._working, everything)
        self._built_for, self._steps = everything, {}

    def _copy(self, variables: Sequence[Any]) -> Any:
        fresh = optimizers.FreshOptimizer(self.given, [(variable, variable) for variable in variables])
        fresh.build(variables)
        for original, copy in fresh.pairs:
            compat.share_rate(original, copy)
        return fresh.optimizer

    def _step(self, variables: list[Any], changes: list[Change], by_rows: bool) -> None:
        key = tuple((id(v), c.rows is None, by_rows and not c.shrink) for v, c in zip(variables, changes, strict=True))
        arguments = [
            [tf.constant(array) for array in (c.values, np.zeros(0, np.int64) if c.rows is None else c.rows, c.shrink)]
            for c in changes
        ]

        def step(arguments: list[list[tf.Tensor]]) -> None:
            gradients = [_gradient(v, *a, *k[1:]) for v, a, k in zip(variables, arguments, key, strict=True)]
            self._working.apply_gradients(list(zip(gradients, variables, strict=True)))

        if key not in self._steps:
            specs = [[tf.TensorSpec(_any_length(t.shape), t.dtype) for t in tensors] for tensors in arguments]
            self._steps[key] = tf.function(step, autograph=False).get_concrete_function(specs)
        self._steps[key](arguments)


def _any_length(shape: tf.TensorShape) -> list[int | None]:
    return [None, *shape[1:]] if shape.rank else []


def _gradient(weight: Any, values: tf.Tensor, rows: tf.Tensor, shrink: tf.Tensor, dense: bool, sliced: bool) -> Any:
    variable = compat.tf_variable(weight)
    values = -tf.cast(values, variable.dtype)
    if dense:
        return tf.ensure_shape(values, variable.shape)
    if sliced:
        return tf.IndexedSlices(values, rows, tf.constant(list(variable.shape), tf.int64))
    return tf.tensor_scatter_nd_add(-tf.cast(shrink, variable.dtype) * variable, rows[:, None], values)


def _add(variable: tf.Variable, change: Change) -> None:
    values, dtype = np.asarray(change.values), variable.dtype
    if not dtype.is_floating:  # such as a counter
        variable.assign(np.rint(variable.numpy() + values).astype(dtype.as_numpy_dtype))
    elif change.rows is None:
        tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=tf.constant(values, dtype))
    else:
        if change.shrink:  # in place, where a product would be a second table
            everything = tf.range(variable.shape[0])
            tf.raw_ops.ResourceScatterMul(
                resource=variable.handle, indices=everything, updates=tf.constant(1 + change.shrink, dtype)
            )
        tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=change.rows, updates=tf.constant(values, dtype))
        compat.allow_cheap_reads(variable)


def _carry_over(old: Any, new: Any) -> None:
    """`new` was built for the weights of `old` and some more, so each of its lists of slots starts with those."""
    for name, value in vars(old).items():
        ours = vars(new).get(name)
        pairs = (
            zip(value, ours, strict=False) if isinstance(value, list) and isinstance(ours, list) else [(value, ours)]
        )
        for source, target in () if name in ("_variables", "_trainable_variables") else pairs:
            if compat.is_variable(source) and source is not target:
                target.assign(source)
