"""`keras_fed.tff` and `Clients.from_tff`."""

import collections
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import keras_fed as kf
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.plumbing import parallel
from keras_fed.tff import _internals
from tests import reference
from tests.models import QUIET, first_weight, lookup, scalar
from tests.tff.test_parity import Pair, table

pytestmark = pytest.mark.usefixtures("executor")
WEIGHTS = tff.FederatedType(np.float32, tff.CLIENTS)


def at_clients(*specs):
    return tff.FederatedType(tff.types.tensorflow_to_type(specs), tff.CLIENTS)


def test_rows_with_repeats_and_an_empty_client():
    @tff.federated_computation(at_clients(tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1])), WEIGHTS)
    def all_three(rows, weight):
        return (
            kf.tff.sparse_sum(rows),
            kf.tff.sparse_mean(rows, weight, dense_shape=[4, 1]),
            kf.tff.sparse_row_mean(rows, weight),
        )

    rows = [([3, 1, 3], [[1], [8], [3]]), ([3], [[8]]), ([], np.zeros((0, 1)))]
    total, mean, row_mean = all_three([(np.int32(i), np.float32(v)) for i, v in rows], [1.0, 3.0, 4.0])
    assert [part.tolist() for part in total] == [[1, 3], [[8], [12]]] and mean.tolist() == [[0], [1], [0], [3.5]]
    assert [part.tolist() for part in row_mean] == [[1, 3], [[8], [7]]]


def test_sparse_tensors_cross_as_tuples():
    @tff.federated_computation(
        at_clients(tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([None]), tf.TensorSpec([2], tf.int64))
    )
    def row_mean(value):
        return kf.tff.sparse_row_mean((value[0], value[1], value[2]))

    values = [tf.sparse.from_dense(np.float32(dense)) for dense in ([[0, 2], [4, 0], [0, 0]], [[6, 2], [0, 0], [0, 0]])]
    result = kf.sparse.from_tensors(row_mean([kf.sparse.to_tensors(value) for value in values]))
    assert tf.sparse.to_dense(result).numpy().tolist() == [[3, 2], [4, 0], [0, 0]]
    with pytest.raises(ArgumentTypeError, match=r"takes \(indices, values\).*\{float32\}@CLIENTS"):
        tff.federated_computation(lambda value: kf.tff.sparse_sum(value), WEIGHTS)


@pytest.mark.parametrize("rule, tables", [("mean", None), ("row_mean", [0])])
def test_the_factory_and_the_transform_in_fed_avg(rule, tables):
    pair = Pair(table)
    process = tff.learning.algorithms.build_weighted_fed_avg(
        pair.model_fn,
        tff.learning.optimizers.build_sgdm(0.5),
        model_aggregator=kf.tff.sparse_mean_factory(rule, tables=tables),
        metrics_aggregator=kf.tff.with_metrics_transform(
            tff.learning.metrics.sum_then_finalize, lambda m: {**m, "rmse": m["loss"] ** 0.5}
        ),
    )
    pair.compare(process, client_optimizer=keras.optimizers.SGD(0.5), aggregation=rule)
    metrics = process.next(pair.start(process), pair.datasets()).metrics
    read = sum(len(np.unique(x)) for x, _ in pair.clients)
    assert metrics["aggregator"]["rows_sent"] == read + 3 * 4 * (tables is None)
    assert metrics["client_work"]["train"]["rmse"] ** 2 == pytest.approx(metrics["client_work"]["train"]["loss"])


def test_the_factory_says_what_it_needs():
    with pytest.raises(ArgumentError, match=r"`tables=\[0\]`"):
        kf.tff.sparse_mean_factory("row_mean")
    with pytest.raises(ArgumentError, match="`tables` has 1"):
        kf.tff.sparse_mean_factory(tables=[1]).create(tff.TensorType(np.float32, [3, 2]), tff.TensorType(np.float32))


def test_client_data_is_read_lazily_as_features_or_as_batches():
    features = {"a": ([1, 2], [4.0, 6.0]), "b": ([3], [8.0]), "c": (np.zeros(0, "int32"), np.zeros(0, "float32"))}
    source = tff.simulation.datasets.TestClientData(
        {
            key: collections.OrderedDict(id=np.int32(ids), stars=np.float32(stars))
            for key, (ids, stars) in features.items()
        }
    )
    read, create = [], source.create_tf_dataset_for_client
    source.create_tf_dataset_for_client = lambda client: read.append(client) or create(client)
    clients = kf.Clients.from_tff(source, label="stars")
    assert list(clients) == ["a", "b", "c"] and read == []
    fed = kf.FederatedModel.from_keras(lookup(4), aggregation="sum")
    fed.fit(clients, client_sampler=lambda *_: ["a", "c"], batch_size=1, **QUIET)
    assert first_weight(fed.model).tolist() == [0, 4, 6, 0] and read == ["a", "c"]

    def prepare(data):
        return (
            data.map(lambda e: collections.OrderedDict(x=tf.ones([1]), y=e["stars"]))
            .batch(1, drop_remainder=True)
            .prefetch(1)
        )

    fed = kf.FederatedModel.from_keras(scalar())
    fed.fit(kf.Clients.from_tff(source.preprocess(prepare)), **QUIET)  # each ends at its last label
    reference.assert_close([first_weight(fed.model)], [(2 * 6 + 8) / 3])


def test_the_private_names_by_which_the_executor_is_ended_are_there():
    factory = _internals.local_context(parallel.cores()).executor_factory
    manager = inspect.getclosurevars(factory._executor_stack_fn).nonlocals["service_manager"]
    assert manager._process is None or callable(manager._process.kill)
