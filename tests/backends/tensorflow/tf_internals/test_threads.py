"""The limit on an op's threads, which is a C++ function of TensorFlow that is reached by its symbol."""

import sys

import numpy as np
import pytest
import tensorflow as tf

from keras_fed.backends.tensorflow.tf_internals import threads
from keras_fed.backends.tensorflow.tracing import replicas

GETTER = "_ZN10tensorflow26GetPerThreadMaxParallelismEv"


@pytest.mark.skipif(sys.platform != "linux", reason="only the builds for Linux export it")
def test_tensorflow_exports_set_per_thread_max_parallelism_and_the_limit_ends_with_the_call():
    assert threads._symbol(threads._SETTER), f"{threads._LIBRARY} no longer exports {threads._SETTER}"

    def limit():
        return tf.numpy_function(lambda: np.int32(threads._symbol(GETTER)()), [], tf.int32, name=threads.LIMIT_OP)

    limited = replicas.ReplicatedFunction(lambda _: [limit()], [], limits_threads=True)
    assert [int(limited([], one_thread=one)[0]) for one in (True, False)] == [1, threads.NO_LIMIT]

    def afterwards(_):
        threads.with_thread_limit(tf.constant(1), lambda: [limit()])
        return [limit()]

    assert int(replicas.ReplicatedFunction(afterwards, [])([])[0]) == threads.NO_LIMIT


@pytest.mark.parametrize("name", ["_SETTER", "_LIBRARY"])
def test_a_function_runs_without_the_limit_when_the_symbol_or_its_library_is_gone(name, monkeypatch):
    monkeypatch.setattr(threads, "_symbol", threads._symbol.__wrapped__)
    monkeypatch.setattr(threads, name, "gone")
    doubled = replicas.ReplicatedFunction(lambda given: [2 * given[0]], [tf.TensorSpec(())], limits_threads=True)
    assert float(doubled([tf.constant(3.0)], one_thread=True)[0]) == 6
    assert not any(threads.LIMIT_OP in op.name for op in doubled.traced.graph.get_operations())
