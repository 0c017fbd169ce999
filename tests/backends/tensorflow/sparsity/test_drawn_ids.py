"""A table whose ids the model draws stays sparse, and trains as it does when it travels whole."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_fed as kf
from tests import reference
from tests.models import compiled, keras3_only, sgd
from tests.tiers import slow

layers, ROWS = keras.layers, 5000


class Sampled(keras.Model):
    """`loss_of(model, query, item)` draws the negatives."""

    def __init__(self, loss_of):
        super().__init__()
        self.users, self.tower, self.items = layers.Embedding(10, 4), layers.Dense(4), layers.Embedding(ROWS, 4)
        if loss_of is by_sampled_softmax:
            self.bias = self.add_weight(name="bias", shape=(ROWS,), initializer="zeros")
        self.seeds = keras.random.SeedGenerator(3) if hasattr(keras, "random") else None
        self.loss_of = loss_of

    def call(self, pairs):
        query, positive = self.tower(self.users(pairs[:, 0])), self.items(pairs[:, 1])
        self.add_loss(tf.reduce_mean(self.loss_of(self, query, pairs[:, 1:])))
        return tf.reduce_sum(query * positive, 1, keepdims=True)


def against(model, query, negatives):
    """The drawn ids also count as numbers, so the step must draw those that were looked up."""
    scores = tf.einsum("bd,bkd->bk", query, model.items(negatives))
    return tf.nn.softplus(scores) * tf.cast(negatives % 3, tf.float32)


def by_keras(model, query, item):
    query = keras.random.dropout(query, 0.25, seed=model.seeds)  # which moves the same generator
    return against(model, query, keras.random.randint((tf.shape(item)[0], 3), 0, ROWS, seed=model.seeds))


def by_tensorflow(model, query, item):
    return against(model, query, tf.random.uniform((tf.shape(query)[0], 3), 0, ROWS, tf.int32))


def by_sampled_softmax(model, query, item):
    return tf.nn.sampled_softmax_loss(model.items.embeddings, model.bias, item, query, 5, ROWS)


def by_hardest(model, query, item):
    candidates = tf.random.uniform((8,), 0, ROWS, tf.int32)
    scores = tf.matmul(query, model.items(candidates), transpose_b=True)
    return against(model, query, tf.gather(candidates, tf.math.top_k(scores, 2).indices))


def users(sizes=(9, 4, 6)):
    rng = np.random.default_rng(0)
    return [(np.c_[np.full(n, i), rng.integers(0, 30, n)], np.ones((n, 1), "float32")) for i, n in enumerate(sizes)]


def trained(loss_of, clients=None, **options):
    keras.utils.set_random_seed(0)
    model = Sampled(loss_of)
    model(np.zeros((1, 2), "int64"))
    fed = kf.FederatedModel.from_keras(compiled(model, sgd(0.1)), **options)
    history = fed.fit(clients or users(), rounds=2, local_epochs=2, batch_size=4, verbose=0).history
    return fed, history


@pytest.mark.parametrize(
    "loss_of", [pytest.param(by_keras, marks=keras3_only), slow(by_tensorflow), slow(by_sampled_softmax)]
)
def test_drawn_negatives_stay_sparse_and_equal_dense(loss_of):
    (sparse, ours), (dense, theirs) = trained(loss_of), trained(loss_of, aggregation="dense")
    assert all(entry.sparse for entry in sparse.plan if entry.shape == (ROWS, 4))
    assert ours["download_bytes"][0] < theirs["download_bytes"][0] / 20
    reference.assert_close(reference.weights(sparse.model), reference.weights(dense.model))
    reference.assert_close(ours["loss"], theirs["loss"])
    reference.assert_close(*([fed.evaluate(users(), verbose=0)["loss"]] for fed in (sparse, dense)))


def test_a_client_that_draws_a_row_is_its_reader():
    """With two clients of one size, the mean halves the change of a row that has one reader."""

    def change(rule):
        keras.utils.set_random_seed(0)
        model = Sampled(by_tensorflow)
        model(np.zeros((1, 2), "int64"))
        before = model.items.get_weights()[0]
        kf.FederatedModel.from_keras(compiled(model, sgd(5.0)), aggregation=rule).fit(users((4, 4)), verbose=0)
        return (model.items.get_weights()[0] - before)[30:]  # rows that are only ever drawn

    mean, row_mean = change("mean"), change("row_mean")
    assert 10 <= mean.any(axis=1).sum() <= 24
    np.testing.assert_allclose(row_mean, 2 * mean, atol=1e-7)


def test_negatives_that_are_chosen_by_their_scores_make_the_table_travel_whole():
    (entry,) = (entry for entry in trained(by_hardest)[0].plan if entry.shape == (ROWS, 4))
    assert not entry.sparse and "depend on weights that training changes" in entry.reason
