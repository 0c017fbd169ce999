"""Two logical CPU devices, which only a new process can have."""

import collections
import contextlib

import keras
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed import keras_internals
from keras_fed.backends.tensorflow import tf_internals
from tests import processes, reference
from tests.models import QUIET, id_clients, pooled, sgd


def scenario(folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, clients = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), id_clients((3, 8, 9, 6))
    used, call = collections.Counter(), tf_internals.call_with_captures

    def noting(function, arguments, captures):
        results = call(function, arguments, captures)
        if len(results) > 3:  # clients' steps
            used[results[0].backing_device[-5:]] += 1
        return results

    tf_internals.call_with_captures = noting

    def run(scope, host_table, inside, server):
        keras.utils.set_random_seed(0)
        table = keras.layers.Embedding(30, 4)
        if host_table:
            table.build((None,))
        with scope():
            middle = (
                keras.layers.Dense(4, trainable=False),
                keras.layers.BatchNormalization(),
                keras.layers.Dropout(0.2),
            )
            model = pooled(
                *middle, table=table, optimizer=sgd(momentum=0.5), metrics=[keras.metrics.MeanAbsoluteError()]
            )
        used.clear()
        with scope() if inside else contextlib.nullcontext():
            fed = kf.FederatedModel.from_keras(
                model, server_optimizer=server(), **({} if inside else {"metrics": ["mae"]})
            )
            halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
            history = fed.fit(
                clients, rounds=2, batch_size=4, validation_data=clients, callbacks=[halve], **QUIET
            ).history
        return fed, [reference.weights(model), list(history.values()), [fed.predict(clients[0][0])]]

    for case in (
        (False, False, lambda: None),
        (keras_internals.KERAS3, True, lambda: keras.optimizers.Adam(0.01, epsilon=1e-3)),
    ):
        expected, (fed, results) = run(contextlib.nullcontext, *case)[1], run(strategy.scope, *case)
        for ours, theirs in zip(results, expected, strict=True):
            reference.assert_close(ours, theirs)
        assert used["CPU:0"] and used["CPU:1"] and fed.plan[0].sparse, used
        fed.summary()
        fed.save(f"{folder}/a.kfed")
        fed.fit(clients, **QUIET)
        kf.FederatedModel.load(f"{folder}/a.kfed", model=fed.model)
        for weight, saved in zip(fed.model.weights, results[0], strict=True):
            replicas = keras_internals.mirrored_copies(weight)
            assert len(replicas) == 2 - (case[0] and weight is fed.model.weights[0])
            reference.assert_same_bits([own.numpy() for own in replicas], [saved] * len(replicas))


@pytest.mark.slow
def test_clients_are_spread_over_a_mirrored_strategy(tmp_path):
    assert "device:CPU:1." in processes.run(scenario, tmp_path)
