"""A table whose ids the model draws stays sparse, and trains as it does when it travels whole."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.data.batches import client_batches
from tests import reference
from tests.backends.tables import ROWS, against, check_draws_as_when_dense, ops, sampled, take, users
from tests.frameworks import BACKEND, tf
from tests.models import keras3_only


def draw(model, shape):
    if BACKEND == "tensorflow":
        return tf.random.uniform(shape, 0, ROWS, tf.int32)
    return keras.random.randint(shape, 0, ROWS, seed=model.seeds)


def by_keras(model, query, item):
    query = keras.random.dropout(query, 0.25, seed=model.seeds)  # which moves the same generator
    return against(model, query, keras.random.randint((ops.shape(item)[0], 3), 0, ROWS, seed=model.seeds))


def uniformly(model, query, item):
    return against(model, query, draw(model, (ops.shape(query)[0], 3)))


def by_hardest(model, query, item):
    candidates = draw(model, (8,))
    scores = ops.matmul(query, ops.transpose(model.items(candidates)))
    return against(model, query, take(candidates, ops.argmax(scores, -1))[:, None])


@keras3_only
def test_drawn_negatives_stay_sparse_and_equal_dense():
    check_draws_as_when_dense(by_keras)


@keras3_only
@pytest.mark.slow
def test_draws_go_on_from_piece_to_piece(monkeypatch):
    def trained():
        fed = kf.FederatedModel.from_keras(sampled(by_keras))
        fed.fit(users((19, 6)), local_epochs=3, batch_size=4, verbose=0)
        return reference.weights(fed.model)

    whole = trained()
    monkeypatch.setattr(client_batches, "PIECE_BYTES", 1)
    reference.assert_close(trained(), whole)


def test_a_client_that_draws_a_row_is_its_reader():
    """With two clients of one size, the mean halves the change of a row that has one reader."""

    def change(rule):
        model = sampled(uniformly, 5.0)
        before = model.items.get_weights()[0]
        kf.FederatedModel.from_keras(model, aggregation=rule).fit(users((4, 4)), verbose=0)
        return (model.items.get_weights()[0] - before)[30:]  # rows that are only ever drawn

    mean, row_mean = change("mean"), change("row_mean")
    assert 10 <= mean.any(axis=1).sum() <= 24
    np.testing.assert_allclose(row_mean, 2 * mean, atol=1e-7)


def test_negatives_that_are_chosen_by_their_scores_make_the_table_travel_whole():
    fed = kf.FederatedModel.from_keras(sampled(by_hardest))
    fed.fit(users(), batch_size=4, verbose=0)
    (entry,) = (entry for entry in fed.plan if entry.shape == (ROWS, 4))
    assert not entry.sparse and "depend on weights that training changes" in entry.reason
