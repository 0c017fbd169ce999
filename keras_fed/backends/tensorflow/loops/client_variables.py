"""The variables that a client changes while it runs a traced step, and how each of them starts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.bundled_tables import Bundles
from keras_fed.backends.common.loops.randomness import seed_states
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.common.sparsity import Table
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.loops.gradient_transform import GraphTransform
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.core.update import Key


class ClientVariables:
    """A client's optimizer and variables, for the compiled loop, the stacked loop and the program of a web page.

    A sparse table is replaced by a stand-in: a variable that holds any number of rows. Weights go by their position in
    the plan.

    Args:
        stacked: Whether the optimizer moves the weights of several clients at once.

    Attributes:
        compact: For the weights of each bundle's first table, the stand-in that holds a client's rows of the bundle.
        stacked: For each dense weight that the optimizer moves in a stack, a stand-in with one row per client.
        optimizer: A fresh copy of the model's optimizer, or None if the step has no gradients.
        trained: The variables that the optimizer moves.
        slots: The optimizer's variables that have as many rows as a stand-in. Each is paired with the stand-in's table,
            or with None if it has one row per client.
        optimizer_state: The optimizer's other variables.
        transform: The algorithm, bound to these variables.
        seed_states: The state of the seed generators.
        local: The positions of the dense weights that stay on the client.
        returned: The positions of the weights that a loop returns. A bundle is returned under its first weight.
    """

    def __init__(self, plan: ModelPlan, bundles: Bundles, stacked: bool = False) -> None:
        assert plan.step is not None
        self._plan, self._step, self.bundles = plan, plan.step, bundles
        # Each kind of stand-in starts with a row count that no weight has. That count then identifies its slots.
        taken = {size for weight in plan.weights for size in weight.shape}
        row_counts = dict(zip([*bundles, None], (n for n in itertools.count(2) if n not in taken), strict=False))
        with keras_internals.resizable(list(row_counts.values())) as resizable:
            compact = {
                i: keras_internals.stand_in(w.variable, (row_counts[w.table], *w.shape[1:]))
                for i, w in enumerate(plan.weights)
                if w.table in bundles
            }
            per_client = {
                i: keras_internals.stand_in(w.variable, (row_counts[None], *w.shape))
                for i, w in enumerate(plan.weights)
                if stacked and not w.sparse and plan.step.gradients(w.variable)
            }
            stand_ins = compact | per_client
            self._build_optimizer(stand_ins)
        self.compact = {i: tf_internals.tf_variable(variable) for i, variable in compact.items()}
        self.stacked = {i: tf_internals.tf_variable(variable) for i, variable in per_client.items()}

        state = keras_internals.optimizer_variables(self.optimizer) if self._fresh else []
        state = [tf_internals.tf_variable(variable) for variable in state]
        table_of = {count: table for table, count in row_counts.items()}
        self.slots = [(variable, table_of[resizable[id(variable)]]) for variable in state if id(variable) in resizable]
        self.optimizer_state = [variable for variable in state if id(variable) not in resizable]
        self._slot_values = [np.asarray(variable).reshape(-1)[0] for variable, _ in self.slots]

        weights = list(enumerate(plan.weights))
        self.transform = GraphTransform(plan, {i: stand_ins.get(i, w.variable) for i, w in weights if w.in_algorithm})
        self.transform.build(self.optimizer)
        self.seed_states = seed_states(plan.model, list(plan.step.variables.values()))
        self.local = [i for i, w in weights if w.local and not w.sparse]
        self.returned = [i for i, w in weights if w.changes and (i in compact or not w.sparse)]

        bundled = {
            plan.positions(table)[0]: plan.positions(first)[0] for first in bundles for table in bundles[first][1:]
        }
        self._targets = {
            id(tf_internals.tf_variable(w.variable)): stand_ins.get(bundled.get(i, i), w.variable) for i, w in weights
        }

    def _build_optimizer(self, stand_ins: Mapping[int, Any]) -> None:
        plan = self._plan
        pairs = [
            (stand_ins.get(i, w.variable), w.variable)
            for i, w in enumerate(plan.weights)
            if self._step.gradients(w.variable) and (i in stand_ins or not w.sparse)
        ]
        self.trained = [variable for variable, _ in pairs]
        self._fresh: optimizers.FreshOptimizer | None = None
        if pairs:
            plain_sgd = plan.config.algorithm.plain_sgd
            self._fresh = optimizers.FreshOptimizer(plan.model.optimizer, pairs, plain_sgd, tf_internals.fuse_steps)
            self._fresh.build(self.trained)
        self.optimizer: Any = self._fresh and self._fresh.optimizer

    @property
    def optimizer_pairs(self) -> list[tuple[Any, Any]]:
        """Each of the user's optimizers that takes steps, with the client's copy of it."""
        return self._fresh.pairs if self._fresh else []

    def of_weight(self, position: int) -> tf.Variable:
        """Returns the variable that holds one client's value of a weight."""
        return self.compact.get(position, tf_internals.tf_variable(self._plan.weights[position].variable))

    def target(self, weight: Any) -> Any:
        """Returns the variable that the optimizer moves in place of one of the model's weights."""
        return self._targets[id(tf_internals.tf_variable(weight))]

    def handles(self) -> dict[Output, tf.Tensor]:
        """Returns what the step has captured, with the client's tables and optimizer in place of the model's."""
        step, handles = self._step, dict(self._step.captured)
        for weight in self._plan.weights:
            if weight.sparse and (handle := step.handle(weight.variable)) is not None:
                handles[handle] = tf_internals.tf_variable(self.target(weight.variable)).handle
        if self._fresh and step.optimizer:  # the step may have read the loss scale, the rate or the step count
            ours = keras_internals.scalar_state(self.optimizer)
            for name, variable in keras_internals.scalar_state(step.optimizer.optimizer).items():
                if (handle := step.handle(variable)) is not None:
                    handles[handle] = tf_internals.tf_variable(ours[name]).handle
        return handles

    def restarted(self, metric_variables: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Returns the model's variables that the step changes and that every client starts from the global value.

        Metrics, seeds, sparse tables and local weights start in other ways. The order is the same in every trace.
        """
        step, weights = self._step, self._plan.weights
        held = [tf_internals.tf_variable(weight.variable) for weight in weights]
        apart = {id(v) for v in (*metric_variables, *self.seed_states)}
        apart |= {id(v) for v, weight in zip(held, weights, strict=True) if weight.sparse or weight.local}
        candidates = keras_internals.distinct([*held, *step.variables.values()])
        return [v for v in candidates if id(v) not in apart and (step.gradients(v) or step.assigns(v))]

    def start_round(self, round_index: int) -> None:
        """Sets the round's learning rate, and the round number that the algorithm sees."""
        if self._fresh:
            self._fresh.set_rates(lambda original: optimizers.rate_in_round(original, round_index))
        self.transform.set_round(round_index)

    def start_slots(self, row_count: Callable[[Any], tf.Tensor]) -> None:
        """Gives each of the `slots` its initial value. `row_count` gets the slot's table, or None."""
        for (variable, table), value in zip(self.slots, self._slot_values, strict=True):
            variable.assign(tf.fill([row_count(table), *variable.shape[1:]], value), read_value=False)

    def start_training(self, payloads: Mapping[Key, tf.Tensor]) -> None:
        """Starts the optimizer and the algorithm. The variables must already hold what the client starts from."""
        if self._fresh:
            self._fresh.start(self.trained)
        self.transform.start(self.optimizer, payloads)

    def finish_training(self) -> None:
        """Takes the algorithm's last step, and lets the optimizer apply its moving average or pending gradients."""
        if self._fresh:
            self.transform.last_step(self.optimizer, self.optimizer.apply_gradients)
            self.optimizer.finalize_variable_values(self.trained)

    def rows_of(self, table: Table) -> tf.Variable:
        """Returns the stand-in of the first weight of a bundle's first table."""
        return self.compact[self._plan.positions(table)[0]]


def current_values(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    return [tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in variables]


def specs_of(arrays: Any, *leading: None) -> list[tf.TensorSpec]:
    """Returns a spec for each of several objects with a shape and a dtype, with `leading` axes of any length."""
    return [tf.TensorSpec((*leading, *like.shape), like.dtype) for like in arrays]
