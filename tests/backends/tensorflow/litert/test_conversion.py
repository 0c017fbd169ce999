"""Functions are converted in silence, and are tried on whichever interpreter is installed."""

import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

from keras_fed.backends.tensorflow.litert import stateless
from tests.models import keras3_only


def converted():
    total = tf.Variable([0.0, 0.0])

    def add(given):
        total.assign_add(2 * given["x"], read_value=False)
        return {}

    return stateless.of(add, {"x": tf.TensorSpec([2])}, {"total": total})


@pytest.fixture(scope="module")
def function():
    return converted()


def tried(function):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return function.try_out({"x": np.array([1, 2]), "total": np.array([10, 20])})


def test_the_converter_neither_prints_nor_swaps_stdout(capsys, monkeypatch):
    seen, convert = [], tf.lite.TFLiteConverter.from_concrete_functions

    def watched(*arguments):
        converter = convert(*arguments)
        run = converter.convert
        converter.convert = lambda: seen.append(sys.stdout) or run()
        return converter

    monkeypatch.setattr(tf.lite.TFLiteConverter, "from_concrete_functions", watched)
    converted()
    assert seen == [sys.stdout] and capsys.readouterr().out == ""


@keras3_only  # the other stack does not have the package
def test_literts_own_package_is_enough(function, monkeypatch):
    monkeypatch.delattr(tf.lite, "Interpreter", raising=False)
    assert tried(function)["total"].tolist() == [12, 24]


def test_without_that_package_tensorflows_interpreter_serves_while_it_exists(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    assert tried(function)["total"].tolist() == [12, 24]
    monkeypatch.delattr(tf.lite, "Interpreter")
    assert tried(function) is None


@keras3_only  # the other stack has an older converter and interpreter
@pytest.mark.parametrize("has_package", [True, False])
def test_a_missing_kernel_is_reported_in_the_words_that_a_store_looks_for(has_package, monkeypatch):
    if not has_package:
        monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    in_half = stateless.of(lambda given: {"y": tf.exp(tf.cast(given["x"], tf.float16))}, {"x": tf.TensorSpec([2])}, {})
    with pytest.raises(RuntimeError, match="support"):
        in_half.try_out({"x": np.ones(2)})
