"""The ways to read a table, and to draw its ids, that only TensorFlow has."""

import keras
import pytest
import tensorflow as tf

from tests.backends import tables
from tests.models import equals_keras, id_clients, pooled
from tests.tiers import quick


def both(table, ids):
    """Sparse and dense gradients of one table."""
    one_hot = tf.sparse.from_dense(tf.one_hot(ids[:, 0], 30))
    return tf.gather(table, ids) + tf.sparse.sparse_dense_matmul(one_hot, tf.convert_to_tensor(table))[:, None]


def segment_mean(table, ids):
    segments = tf.repeat(tf.range(tf.shape(ids)[0]), 3)
    return tf.reshape(tf.sparse.segment_mean(table, tf.reshape(ids, [-1]), segments), [-1, 1, 4])


SPARSE = {
    "max_norm": lambda table, ids: tf.nn.embedding_lookup(tf.convert_to_tensor(table), ids, max_norm=0.05),
    "nested function": lambda table, ids: tf.function(tf.gather)(tf.convert_to_tensor(table), ids),
    "gather and product": both,
    "gather and segments": lambda table, ids: tf.gather(table, ids) + segment_mean(table, ids),
    "modulo its size": lambda table, ids: tf.gather(table, (ids * 7) % tf.shape(table)[0]),
    "custom gradient": lambda t, ids: tf.custom_gradient(lambda x: (x, lambda g: g * tf.abs(x)))(tf.gather(t, ids) + 0),
}


@pytest.mark.parametrize("name", quick(SPARSE, "gather and segments"))
def test_row_reads_are_sparse(name):
    tables.check_sparse(SPARSE[name])


@pytest.mark.slow
def test_ids_from_python_make_a_table_dense():
    def read(table, ids):
        return tf.gather(table, tf.ensure_shape(tf.numpy_function(abs, [ids], tf.int32), ids.shape))

    tables.check_dense(read, "PyFunc")


@pytest.mark.slow
def test_l2_loss_stays_sparse_and_exact():
    def penalty(w):
        return tf.reduce_mean(tf.square(w)) + 0.1 * tf.nn.l2_loss(w)

    model = pooled(table=keras.layers.Embedding(*tables.TABLE, embeddings_regularizer=penalty))
    entry = equals_keras(model, id_clients())[tables.TABLE]
    assert entry.sparse and "shrink" in entry.reason


@pytest.mark.slow
def test_negatives_from_tf_random_stay_sparse_and_equal_dense():
    def loss_of(model, query, item):
        return tables.against(model, query, tf.random.uniform((tf.shape(query)[0], 3), 0, tables.ROWS, tf.int32))

    tables.check_draws_as_when_dense(loss_of)


@pytest.mark.slow
def test_sampled_softmax_stays_sparse_and_equals_dense():
    def loss_of(model, query, item):
        return tf.nn.sampled_softmax_loss(model.items.embeddings, model.bias, item, query, 5, tables.ROWS)

    tables.check_draws_as_when_dense(loss_of, has_bias=True)
