"""Each pattern that sorts TensorFlow's errors matches an error that TensorFlow really raises."""

import re

import pytest
import tensorflow as tf

from keras_fed.backends.tensorflow import misfits
from keras_fed.backends.tensorflow.tracing import replicas


def kernel(x):
    return tf.gather(x, [tf.size(x)])


def assertion(x):
    tf.debugging.Assert(x[0] < 0, ["too large"])
    return x


def fail(values):
    raise ValueError("too large")


def in_a_function(op):
    tf.function(op, autograph=False)(tf.ones(1))


def in_the_client_loop(op):
    def body(given):
        return replicas.repeat(0, 1, lambda _, state: [tf.ensure_shape(op(state[0]), [1])], given)

    replicas.ReplicatedFunction(body, [tf.TensorSpec([1])])([tf.ones(1)])


def eagerly(op):
    op(tf.ones(1))


def error_of(run, op):
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        run(op)
    return caught.value


def matches(pattern, error):
    return re.search(pattern, str(error), re.MULTILINE)


@pytest.mark.parametrize("pattern", misfits._FROM_AN_OP)
def test_each_pattern_for_an_op_matches_a_kernels_error(pattern):
    assert any(matches(pattern, error_of(run, kernel)) for run in (eagerly, in_a_function, in_the_client_loop))


@pytest.mark.parametrize("run", [eagerly, in_a_function, in_the_client_loop])
def test_a_kernels_error_is_a_misfit_wherever_the_kernel_runs(run):
    assert misfits.is_misfit(error_of(run, kernel))


# By a word of the pattern that must match.
OWN_FAILURES = [
    ("assertion", assertion),
    ("NaN", lambda x: tf.debugging.check_numerics(tf.sqrt(-x), "too large")),
    ("Inf", lambda x: tf.debugging.check_numerics(x / 0, "too large")),
    ("Traceback", lambda x: tf.numpy_function(fail, [x], tf.float32)),
    ("Traceback", lambda x: tf.py_function(fail, [x], tf.float32)),
]


@pytest.mark.parametrize("run", [in_a_function, in_the_client_loop])
@pytest.mark.parametrize("word, op", OWN_FAILURES)
def test_an_assertion_or_python_code_matches_its_pattern_and_is_no_misfit(word, op, run):
    (pattern,), error = [p for p in misfits._FROM_AN_ASSERTION_OR_PYTHON if word in p], error_of(run, op)
    assert matches(pattern, error) and not misfits.is_misfit(error)


def test_every_pattern_for_a_clients_own_failure_has_a_case():
    assert all(any(word in p for word, _ in OWN_FAILURES) for p in misfits._FROM_AN_ASSERTION_OR_PYTHON)


def test_an_error_that_the_users_code_makes_up_is_no_misfit():
    assert not misfits.is_misfit(tf.errors.InvalidArgumentError(None, None, "indices[0] = 1 is not in [0, 1)"))
