"""A compact table has rows that the real one lacks: zeros as padding, and one that stands for all the unread."""

import pytest
import tensorflow as tf

from tests.backends.tensorflow.nets import Net
from tests.models import equals_keras, id_clients, sgd


def quotient(ids, a, b):
    return tf.gather(a / b, ids)


def scaled_reciprocal(ids, table, scale):
    """The gradient of `scale` is a sum over all rows."""
    return tf.gather(scale * (1.0 / table), ids)


def penalized_exponential(ids, table):
    """The row that stands for 20,000 others has entries of about 200, and exp(200) is infinite."""
    return tf.gather(tf.exp(table), ids) + 1e-7 * tf.reduce_sum(tf.square(table))


@pytest.mark.parametrize(
    "read, shapes",
    [
        pytest.param(quotient, [(30, 3)] * 2, marks=pytest.mark.slow),
        pytest.param(scaled_reciprocal, [(30, 3), ()], marks=pytest.mark.slow),
        (penalized_exponential, [(20_000, 3)]),
    ],
)
def test_rows_that_are_not_real_may_overflow_and_the_table_stays_sparse(read, shapes):
    plan = equals_keras(Net(read, shapes), id_clients((4,)), lambda: sgd(global_clipnorm=1.0), rounds=1)
    assert plan[shapes[0]].sparse
