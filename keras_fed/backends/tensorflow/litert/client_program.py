"""Writes a client's whole task as four stateless functions, which a page calls in turn. See docs/protocol.md."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.algorithms import means
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.litert import stateless
from keras_fed.backends.tensorflow.litert.stateless import StatelessFunction, Tensors
from keras_fed.backends.tensorflow.loops import bundles
from keras_fed.backends.tensorflow.loops.step import LocalStep
from keras_fed.backends.tensorflow.sparsity import drawn_ids
from keras_fed.backends.tensorflow.tracing import metrics, randomness
from keras_fed.backends.tensorflow.tracing.graph import Output
from keras_fed.core.task import Task
from keras_fed.core.update import Key


class ClientProgram:
    """Writes the functions of one plan. Tensors and variables have names, and a page keeps the latest value of each.

    Args:
        payload_name: Returns the name under which one of the algorithm's payloads goes in and comes out.

    Attributes:
        tables: The embedding tables whose ids are known, each with the names of its lookups.
        metric_state: The names of the variables that are reset in each epoch.
    """

    def __init__(self, plan: ModelPlan, payload_name: Callable[[Key], str]) -> None:
        assert plan.step is not None
        self._plan, self._step, self._payload_name = plan, plan.step, payload_name
        self._metrics, self._plain = metrics.of_step(plan.model, plan.step)
        self._local = LocalStep(plan, self._plain, bundles.singles(plan))
        self._client = self._local.variables
        known = [table for table in plan.tables if not table.hidden_ids]
        lookups = dict.fromkeys(ids for table in known for ids in table.space.ids())
        self._lookups = {ids: f"ids.{n}" for n, ids in enumerate(lookups)}
        self.tables = {table: [self._lookups[ids] for ids in table.space.ids()] for table in known}
        self._parts = _part_names(plan)
        self._step_inputs = [self._parts[value] for value in self._local.data]
        self._step_inputs += [self._lookups[ids] for _, ids in self._local.lookups]
        self._sums = [tf.Variable(tf.zeros(value.shape)) for value in self._plain]
        self._name_variables()

    def _name_variables(self) -> None:
        plan, local, used = self._plan, self._client, list(self._step.variables.values())
        groups = {
            "metric": [*self._metrics.variables, *self._sums],
            "seed": self._client.seed_states,
            "rate": [keras_internals.rate_setting(copy) for _, copy in self._client.optimizer_pairs],
            "weight": [local.compact.get(i, variable) for i, variable in enumerate(plan.variables)],
            "slot": [variable for variable, _ in local.slots],
            "carry": local.transform.carry,
            "state": [*local.optimizer_state, *filter(self._step.assigns, used)],
        }
        named = {id(local.transform.round): ("round", local.transform.round)}
        for group, variables in groups.items():
            for n, variable in enumerate(map(tf_internals.tf_variable, variables)):
                named.setdefault(id(variable), (f"{group}.{n}", variable))
        self._variables = dict(named.values())
        self.metric_state = [name for name in self._variables if name.startswith("metric.")]

    def compile(self) -> dict[str, StatelessFunction]:
        """Returns the functions `ids`, `start`, `step` and `end` as LiteRT models, or raises `Unconvertible`."""
        specs = {name: tf.TensorSpec(value.shape, value.dtype) for value, name in self._parts.items()}
        specs |= dict(zip(self._step_inputs, self._local.specs, strict=True))
        specs |= {name: tf.TensorSpec((), tf.int64) for name in ("seed", "batch", "examples")}
        specs |= {"scale": tf.TensorSpec(())}
        for key, spec in self._plan.payloads_by("down", "client").items():
            specs[self._payload_name(key)] = tf.TensorSpec(spec.shape, spec.dtype)
        for i in self._changing():
            specs[f"start.{i}"] = tf.TensorSpec(self._variables[f"weight.{i}"].shape)
        functions = {"ids": self._ids} if self.tables else {}
        functions |= {"start": self._start, "step": self._take_step, "end": self._end}
        return {name: stateless.of(function, specs, self._variables) for name, function in functions.items()}

    def scalars(self, task: Task) -> dict[str, np.ndarray]:
        """Returns the inputs that differ from task to task, besides weights, data and seeds."""
        rates = [optimizers.rate_in_round(original, task.round) for original, _ in self._client.optimizer_pairs]
        return {
            "round": np.array(task.round, np.float32),
            **{f"rate.{n}": np.array(rate, np.float32) for n, rate in enumerate(rates)},
        }

    def seed_forms(self) -> dict[str, tuple[list[int], int]]:
        """Returns the shape of each seed, and how many random bits each of its entries has."""
        return {"seed": ([], 63)} | {
            f"seed.{n}": (list(state.shape), 30) for n, state in enumerate(self._client.seed_states)
        }

    def seeds(self, seed: int) -> dict[str, np.ndarray]:
        """Returns the seeds that the local engine derives from a client's seed."""
        values = [seed, *randomness.first_states(self._client.seed_states, seed)]
        return {name: np.array(value, np.int64) for name, value in zip(self.seed_forms(), values, strict=True)}

    def _changing(self) -> list[int]:
        return [i for i, weight in enumerate(self._plan.weights) if weight.changes]

    def _ids(self, given: Tensors) -> Tensors:
        """Computes the ids that each lookup gets for one batch."""
        step, values = self._step, [ids.value for ids in self._lookups]
        feeds = step.captured | {value: given[name] for value, name in self._parts.items()}
        advances = drawn_ids.advances(step, drawn_ids.sources(step, values))
        draws = randomness.stateless_draws(step.graph, given["seed"], given["batch"])
        found = zip(self._lookups.items(), step.graph.emit(feeds, values, advances, draws), strict=True)
        return {name: tensor[:, 1] if ids.of_sparse_matrix else tensor for (ids, name), tensor in found}

    def _start(self, given: Tensors) -> Tensors:
        """Resets the metrics, the optimizer and the algorithm's state for a new client."""
        with tf.init_scope():
            firsts = [*self._metrics.initial, *(total.numpy() for total in self._sums)]
            values = dict(zip(self.metric_state, map(np.asarray, firsts), strict=True))
            values |= {name: v.numpy() for name, v in self._variables.items() if name.startswith("state.")}
        for name, value in values.items():
            self._variables[name].assign(value, read_value=False)
        self._client.start_slots(lambda table: tf.shape(self._client.rows_of(table))[0])
        self._client.start_training(self._payloads(given))
        return {}

    def _take_step(self, given: Tensors) -> Tensors:
        batch = _OneBatch([given[name] for name in self._step_inputs])
        numbers = self._local.emit(batch, given["examples"], given["seed"], given["batch"])
        for total, number in zip(self._sums, numbers, strict=True):
            total.assign_add(tf.cast(number, tf.float32) * tf.cast(given["examples"], tf.float32), read_value=False)
        return {}

    def _end(self, given: Tensors) -> Tensors:
        """Computes the client's result: its metrics, its loss, the weights' changes and the payloads."""
        self._client.finish_training()
        starts = {i: given[f"start.{i}"] for i in self._changing()}
        held = self._payloads(given) | {means.EXAMPLES: tf.cast(given["examples"], tf.float32)}
        changes, payloads = self._client.transform.end(self._client.optimizer, starts, held)
        changes = {i: self._variables[f"weight.{i}"] - start for i, start in starts.items()} | changes
        with tf.init_scope():
            firsts = [np.asarray(value, np.float32) for value in self._metrics.initial]
        added = [tf.cast(v, tf.float32) - first for v, first in zip(self._metrics.variables, firsts, strict=True)]
        added += [total * given["scale"] for total in self._sums]
        return {
            "metrics": tf.concat([tf.zeros([0]), *(tf.reshape(piece, [-1]) for piece in added)], 0),
            **self._loss(given),
            **{f"change.{i}": change for i, change in changes.items()},
            **{self._payload_name(key): value for key, value in payloads.items()},
        }

    def _loss(self, given: Tensors) -> Tensors:
        """Returns the loss that the page shows, if the step reports a scalar one."""
        loss = self._step.logs.get("loss")
        if loss is None or loss.shape != ():
            return {}
        if loss in self._plain:
            total = self._sums[self._plain.index(loss)] * given["scale"]
            return {"loss": total / tf.cast(given["examples"], tf.float32)}
        return {"loss": self._step.graph.emit(self._step.captured, [loss])[0]}

    def _payloads(self, given: Tensors) -> dict[Any, tf.Tensor]:
        return {key: given[self._payload_name(key)] for key in self._plan.payloads_by("down", "client")}


def _part_names(plan: ModelPlan) -> dict[Output, str]:
    """Names the step's data inputs "data.<column>.<part>", both by number. A sparse column has three parts."""
    assert plan.step is not None
    numbers, counts = {name: n for n, name in enumerate(plan.signature.specs)}, collections.Counter[str]()
    names = {}
    for value, column in plan.step.batch.items():
        names[value] = f"data.{numbers[column]}.{counts[column]}"
        counts[column] += 1
    return names


class _OneBatch:
    """Gives the step its inputs, as `feeds.Parts` does, in a function that takes a single batch."""

    def __init__(self, parts: Sequence[tf.Tensor]) -> None:
        self._parts = parts

    def part(self, position: int) -> tf.Tensor:
        return self._parts[position]

    def shape(self, position: int, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.shape(self._parts[position]), dtype)
