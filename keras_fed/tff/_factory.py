"""A `model_aggregator` for TFF's own algorithms that uploads only the rows that moved."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_fed.errors import ArgumentError
from keras_fed.tff import _internals as tff_backend
from keras_fed.tff._sums import sparse_mean, sparse_row_mean

_RULES = {"mean": sparse_mean, "row_mean": sparse_row_mean}


def sparse_mean_factory(rule: str = "mean", *, tables: Sequence[int] | None = None) -> Any:
    """Returns a `WeightedAggregationFactory` in which a client sends only the table rows that it changed.

    Its measurements have `rows_sent`, summed over clients and tables.

    Args:
        rule: `"mean"` gives what TFF's `MeanFactory` gives. `"row_mean"` averages each row over the clients that
            changed it.
        tables: The positions of the tables among the trainable weights. By default, with `"mean"`, all matrices.
    """
    tff = tff_backend.library("sparse_mean_factory")
    if rule not in _RULES:
        raise ArgumentError(f"`rule` must be one of {list(_RULES)}. Received: {rule!r}.")
    if rule != "mean" and tables is None:
        raise ArgumentError(f"The rule {rule!r} changes the result, so say which weights it is for, as `tables=[0]`.")

    class SparseMeanFactory(tff.aggregators.WeightedAggregationFactory):  # type: ignore[name-defined]
        def create(self, value_type: Any, weight_type: Any) -> Any:
            return _process(tff, rule, tables, value_type, weight_type)

    return SparseMeanFactory()


def _process(tff: Any, rule: str, tables: Sequence[int] | None, value_type: Any, weight_type: Any) -> Any:
    shapes = [tuple(leaf.shape) for leaf in tff.structure.flatten(value_type)]
    tables = [i for i, shape in enumerate(shapes) if len(shape) == 2] if tables is None else list(tables)
    for i in tables:
        if i not in range(len(shapes)) or not shapes[i]:
            raise ArgumentError(f"`tables` has {i!r}, which is no table among weights of the shapes {shapes}.")

    @tff.tensorflow.computation(value_type)
    def compress(value: Any) -> Any:
        leaves = tff.structure.flatten(_struct(tff, value))
        rows = {
            i: tf.where(tf.reduce_any(tf.not_equal(leaves[i], 0), list(range(1, len(shapes[i])))))[:, 0] for i in tables
        }
        parts = [(rows[i], tf.gather(leaf, rows[i])) if i in rows else leaf for i, leaf in enumerate(leaves)]
        return parts, sum((tf.size(moved, tf.int64) for moved in rows.values()), tf.constant(0, tf.int64))

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_value((), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(value_type, tff.CLIENTS),
        tff.FederatedType(weight_type, tff.CLIENTS),
    )
    def step(state: Any, value: Any, weight: Any) -> Any:
        sent = tff.federated_map(compress, value)
        means = tff.federated_zip(
            [
                _RULES[rule](sent[0][i], weight, dense_shape=shape) if i in tables else _mean(tff, sent[0][i], weight)
                for i, shape in enumerate(shapes)
            ]
        )
        pack = tff.tensorflow.computation(lambda flat: _like(tff, value_type, iter(flat)), means.type_signature.member)
        measurements = tff.federated_zip(collections.OrderedDict(rows_sent=tff.federated_sum(sent[1])))
        return tff.templates.MeasuredProcessOutput(state, tff.federated_map(pack, means), measurements)

    return tff.templates.AggregationProcess(initialize, step)


def _mean(tff: Any, value: Any, weight: Any) -> Any:
    """Returns the weighted mean, or 0 where `federated_mean` gives NaN: TFF gives failed clients the weight 0."""
    weighted = tff.federated_map(tff.tensorflow.computation(lambda v, w: v * tf.cast(w, v.dtype)), (value, weight))
    divide = tff.tensorflow.computation(lambda total, w: tf.math.divide_no_nan(total, tf.cast(w, total.dtype)))
    return tff.federated_map(divide, (tff.federated_sum(weighted), tff.federated_sum(weight)))


def _struct(tff: Any, value: Any) -> Any:
    return value if tf.is_tensor(value) else tff.structure.from_container(value, recursive=True)


def _like(tff: Any, kind: Any, leaves: Any) -> Any:
    """Packs the next leaves into the Python containers of a TFF type."""
    if not isinstance(kind, tff.StructType):
        return next(leaves)
    items = [(name, _like(tff, element, leaves)) for name, element in tff.structure.iter_elements(kind)]
    container = kind.python_container
    if container is None:
        return tff.structure.Struct(items)
    return container(**dict(items)) if items and items[0][0] is not None else container(element for _, element in items)
