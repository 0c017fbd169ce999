"""One round as a federated computation: ids out, rows in by `federated_select`, local steps, and the update out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import LoopResults
from keras_fed.backends.tensorflow.loops.compiled_loop import CompiledLoop
from keras_fed.backends.tensorflow.tracing import replicas
from keras_fed.engines.tff.transplant import Transplant
from keras_fed.tff import _internals as tff_backend

_IDS = tf.TensorSpec([None], tf.int64)


class RoundComputation:
    """The federated computation that runs the clients of one call.

    Args:
        averaged: By position, the dense weights that are averaged inside the computation, with their weighting.
    """

    def __init__(
        self, plan: ModelPlan, loop: CompiledLoop, function: replicas.ReplicatedFunction, averaged: Mapping[int, str]
    ) -> None:
        self._plan, self._loop, self._averaged = plan, loop, averaged
        self._tff, self._steps = tff_backend.library("This"), Transplant(plan.model, function)
        self._tables = [plan.positions(table) for table in plan.sparse_tables()]
        self.captured = self._steps.captured
        self.computation = self._build()

    def pack(self, shared: list[Any], tables: list[Any], clients: list[Any]) -> Any:
        """Returns the argument of `computation`: the values for all clients, the tables, and each client's own."""
        return self._tff.structure.Struct.unnamed(shared, tables, clients)

    def _build(self) -> Any:
        tff, specs = self._tff, self._loop.specs
        rows = dict(zip(self._loop.compact, specs.rows, strict=True))
        shared = [*specs.start, *specs.metric_start, *map(tf.TensorSpec.from_tensor, self.captured())]
        tables = [[_IDS, *(rows[i] for i in positions)] for positions in self._tables]
        data = [*specs.batches, specs.bounds, specs.seeds, *specs.spans]
        client = (tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float64), data, [_IDS] * len(tables))
        kinds = map(tff.types.tensorflow_to_type, (shared, tables, client))

        @tff.federated_computation(*map(tff.FederatedType, kinds, (tff.SERVER, tff.SERVER, tff.CLIENTS)))
        def one_round(shared: Any, tables: Any, clients: Any) -> Any:
            received = [self._select(tables, clients)] if self._tables else []
            train = tff.tensorflow.computation(self._train)
            updates = tff.federated_map(train, (tff.federated_broadcast(shared), clients, *received))
            return _joined(updates[0]), tff.federated_sum(updates[1])

        return one_round

    def _select(self, tables: Any, clients: Any) -> Any:
        """Gives each client its rows of the tables, by `federated_select`.

        TFF runs a graph for each key, and needs the same number of keys from every client. So a client has one key, its
        number, which stands for all its rows.
        """
        tff = self._tff
        ask = tff.tensorflow.computation(
            lambda number, _, __, asked: [part for ids in asked for part in (tf.fill(tf.shape(ids), number), ids)]
        )
        server = tff.federated_zip((tables, _joined(tff.federated_map(ask, clients))))

        @tff.tensorflow.computation(server.type_signature.member, np.int32)
        def rows_of(held: Any, key: tf.Tensor) -> list[tf.Tensor]:
            found, asked = [], list(held[1])
            for (ids, *weights), owners, wanted in zip(held[0], asked[::2], asked[1::2], strict=True):
                at = tf.searchsorted(ids, tf.boolean_mask(wanted, tf.equal(owners, key)))
                found += [tf.gather(values, at) for values in weights]
            return found

        keys = tff.federated_map(tff.tensorflow.computation(lambda number: number[None]), clients[0])
        return tff.federated_select(keys, tff.federated_value(2**31 - 1, tff.SERVER), server, rows_of)

    def _train(self, given: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Trains one client. Returns the tensors that are concatenated over clients, and those that are summed."""
        shared, (number, examples, data, asked), *received = given
        specs, shared, data = self._loop.specs, iter(shared), iter(data)

        def take(source: Any, like: Sequence[Any]) -> list[tf.Tensor]:
            return [next(source) for _ in like]

        positions = [i for table in self._tables for i in table]
        rows = dict(zip(positions, received[0].get_single_element() if received else (), strict=True))
        arguments = dataclasses.replace(
            specs,
            batches=take(data, specs.batches),
            bounds=next(data),
            seeds=next(data),
            spans=take(data, specs.spans),
            rows=[rows[i] for i in self._loop.compact],
            start=take(shared, specs.start),
            metric_start=take(shared, specs.metric_start),
        )
        *after, metrics = self._steps(arguments.flat(), list(shared))
        changes = dict(zip(self._loop.returned, map(_difference, after, self._loop.before(arguments)), strict=True))
        checks = [tf.reduce_sum(tf.square(change)) <= np.finfo(np.float32).max for change in changes.values()]
        if self._plan.training and keras_internals.is_loss_scaled(self._plan.model.optimizer):
            checks.append(~tf.reduce_any(tf.math.is_nan(metrics)))
        good = tf.reduce_all([True, *checks])
        weights = {"examples": examples * tf.cast(good, tf.float64), "uniform": tf.cast(good, tf.float64)}
        sums = [
            tf.where(good, tf.ensure_shape(changes[i][0], self._plan.weights[i].shape), 0)
            * tf.cast(weights[how], changes[i].dtype)
            for i, how in self._averaged.items()
        ]
        joined = [number[None], good[None], metrics]
        joined += [part for ids in asked for part in (tf.fill(tf.shape(ids), number), ids)]
        return [*joined, *(c for i, c in changes.items() if i not in self._averaged)], [*weights.values(), *sums]

    def results(self, joined: list[np.ndarray], sums: list[Any]) -> LoopResults:
        """Converts the computation's output to `LoopResults`, in the order of the clients.

        Of an averaged weight only the mean has come back. Each client that counts gets that mean as its change, so the
        aggregator arrives at the same mean.
        """
        numbers, good, metrics, *rest = joined
        order, remaining = np.argsort(numbers), iter(rest)
        orders: dict[int, np.ndarray] = {}
        for positions in self._tables:
            owners, rows = next(remaining), next(remaining)
            orders |= dict.fromkeys(positions, np.lexsort((rows, owners)))
        changes = {i: next(remaining)[orders.get(i, order)] for i in self._loop.returned if i not in self._averaged}
        weights = dict(zip(("examples", "uniform"), map(float, sums), strict=False))
        for (i, how), total in zip(self._averaged.items(), sums[2:], strict=True):
            changes[i] = np.broadcast_to(
                total / np.asarray(weights[how] or 1, total.dtype), (len(order), *np.shape(total))
            )
            if not good.all():
                changes[i] = changes[i].copy()
                changes[i][~good[order]] = np.nan
        return LoopResults(changes, metrics[order])


def _joined(value: Any) -> Any:
    """Concatenates each tensor of a value at the clients, into a value at the server."""
    specs = [tff_backend.spec_of(part, any_length=True) for part in value.type_signature.member]
    return tff_backend.folded(
        value, specs, lambda one, other: [tf.concat(pair, 0) for pair in zip(one, other, strict=True)]
    )


def _difference(after: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    dtype = tf.float32 if after.dtype.is_floating and after.dtype != tf.float64 else tf.float64
    return tf.cast(after, dtype) - tf.cast(before, dtype)
