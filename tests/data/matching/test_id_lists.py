"""Lists of ids reach a subclassed model without padding where it would compute with that."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.keras_internals import ops
from tests.frameworks import BACKEND, only_on, tf

LISTS = [np.array(ids, "int64") for ids in ([3], [1, 2, 4, 5], [], [6, 6], [2, 7, 1], [5])]
Y = np.arange(6, dtype="float32")[:, None]
TABLE = np.arange(1, 9, dtype="float32")[:, None] / 8


class Bag(keras.Model):
    def __init__(self, reduce=None):
        super().__init__()
        reduce = reduce or (tf.reduce_sum if BACKEND == "tensorflow" else ops.sum)
        self.table, self.reduce = self.add_weight(name="table", shape=(8, 1), initializer="zeros"), reduce

    def call(self, ids):
        take = tf.gather if BACKEND == "tensorflow" else ops.take  # only the first takes ragged ids
        return self.reduce(take(ops.convert_to_tensor(self.table), ids, axis=0), axis=1)


class Layers(keras.Model):
    def __init__(self, *parts):
        super().__init__()
        self.parts = list(parts)

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def federated(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return kf.FederatedModel.from_keras(model, aggregation="mean")


@pytest.mark.parametrize("reduce", [pytest.param("sum", marks=pytest.mark.slow), "mean"])
def test_the_loss_predictions_and_exports_have_no_padding_in_them(reduce, tmp_path):
    """A mean of nothing is not finite, so there an empty list is one step of padding, whatever the batch."""
    fed = federated(Bag(getattr(tf, f"reduce_{reduce}")))
    fed.build([(LISTS, Y)])  # while the table is all zeros, which hides the padding
    fed.model.table.assign(TABLE)
    lists = [ids if len(ids) or reduce == "sum" else [0] for ids in LISTS]
    expected = np.array([getattr(np, reduce)(TABLE[ids], axis=0) for ids in lists])
    for batch_size in 1, 6:
        loss = fed.evaluate([(LISTS, Y)], batch_size=batch_size, verbose=0)["loss"]
        assert loss == pytest.approx(np.mean((expected - Y) ** 2), rel=1e-5)
    np.testing.assert_allclose(fed.predict(LISTS), expected, rtol=1e-6)
    fed.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    lengths, values = tf.constant([*map(len, LISTS)], tf.int64), tf.constant(np.concatenate(LISTS))
    np.testing.assert_allclose(served(inputs_lengths=lengths, inputs_values=values)["output_0"], expected, rtol=1e-6)


@pytest.mark.slow
@only_on("tensorflow")
def test_a_step_leaves_row_0_alone_also_beside_a_client_with_one_array():
    fed = federated(Bag())
    fed.fit([(np.array([[1, 2]]), Y[1:2]), ([np.array([1]), np.array([2, 3, 4])], Y[1:3])], verbose=0)
    # From zeros, each id of an example gets 0.1 * 2 * y / (size of the batch).
    expected = (np.array([0, 0.2, 0.2, 0, 0, 0, 0, 0]) + 2 * np.array([0, 0.1, 0.2, 0.2, 0.2, 0, 0, 0])) / 3
    np.testing.assert_allclose(fed.model.table.numpy()[:, 0], expected, atol=1e-7)
    assert fed.plan[0].sparse


@pytest.mark.parametrize("kind", ["masked", pytest.param("recurrent", marks=pytest.mark.slow)])
def test_masks_and_recurrent_layers_keep_their_padding(kind):
    last = keras.layers.GlobalAveragePooling1D() if kind == "masked" else keras.layers.SimpleRNN(1)
    fed = federated(Layers(keras.layers.Embedding(8, 1, mask_zero=kind == "masked"), last))
    lists = [ids for ids in LISTS if len(ids)]
    fed.build([(lists, Y[:5])])
    loss = fed.evaluate([(lists, Y[:5])], verbose=0)["loss"]
    predicted = fed.model.predict(keras.utils.pad_sequences(lists, padding="post"), verbose=0)
    assert loss == pytest.approx(np.mean((predicted - Y[:5]) ** 2))
    assert fed._server.signature.specs["input x"].kind == "dense"


@only_on("jax", "torch")
@pytest.mark.parametrize("rows", [8, 2**22 + 1])
def test_without_ragged_tensors_padding_that_counts_is_refused_although_a_table_of_zeros_hides_it(rows):
    model = Layers(
        keras.layers.Embedding(rows, 1, embeddings_initializer="zeros"), keras.layers.GlobalAveragePooling1D()
    )
    with pytest.raises(kf.errors.ModelError, match=r"input x would be padded with 0.*mask_zero=True, or pad"):
        federated(model).fit([(LISTS, Y)], verbose=0)


def test_padding_that_the_user_chose_stays():
    fed = federated(Bag())
    fed.model.table.assign(TABLE)
    loss = fed.evaluate(kf.Clients([(LISTS[:2], Y[:2])], pad_value=7), verbose=0)["loss"]
    assert loss == pytest.approx(((0.5 + 3 - 0) ** 2 + (2 - 1) ** 2) / 2)


def test_a_loss_that_needs_the_padded_tensor_gets_it_only_if_that_is_asked_for():
    class Penalized(Bag):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2) + ops.cast(ops.sum(x[:, 0]), "float32")

    fed = federated(Penalized())
    with pytest.raises(kf.errors.ModelError, match=r"input x would be padded with 0.*on the batch.*pad_value=0"):
        fed.fit([(LISTS, Y)], verbose=0)
    fed.fit(kf.Clients([(LISTS, Y)], pad_value=0), verbose=0)
    assert fed._server.signature.specs["input x"].kind == "dense"
