"""Every form of the same data gives the same weights."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.errors import ArgumentTypeError
from keras_fed.keras_internals import ops
from tests import reference
from tests.data.forms import dataset, sparse_tensor
from tests.frameworks import BACKEND, tf
from tests.models import QUIET, compiled, first_weight, id_clients, pooled, scalar, sgd, towards

layers = keras.layers


def trained(build, clients, **fit):
    keras.utils.set_random_seed(0)
    fed = kf.FederatedModel.from_keras(build(), jit_compile=False)
    fed.fit(clients, **{"batch_size": 4, **QUIET, **fit})
    return fed.model.get_weights()


def unbuilt():
    return compiled(keras.Sequential([layers.Embedding(30, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)]))


FORMS = {
    "tensors": lambda x, y: (ops.convert_to_tensor(x), ops.convert_to_tensor(y)),
    "other dtypes": lambda x, y: (x.astype("float64"), y.astype("float64")[:, 0]),
    "pandas": lambda x, y: (pd.DataFrame(x), pd.Series(y[:, 0])),
    "lists": lambda x, y: [x.tolist(), y[:, 0].tolist()],
    "dataset": lambda x, y: dataset([(x[i : i + 4], y[i : i + 4]) for i in range(0, len(y), 4)]),
    "weights of one": lambda x, y: (x, y, np.ones(len(y), int)),
}


@pytest.mark.parametrize("build", [pooled, pytest.param(unbuilt, marks=pytest.mark.slow)])
def test_dense_forms_even_mixed_among_clients(build):
    clients = id_clients((3, 8, 9, 2, 5, 6))
    mixed = [form(*data) for form, data in zip(FORMS.values(), clients, strict=True)]
    reference.assert_close(trained(build, mixed), trained(build, clients), 1e-7)


def test_sparse_forms():
    def build():
        x = keras.Input((12,), sparse=BACKEND != "torch")  # which has no sparse inputs
        return compiled(keras.Model(x, layers.Dense(1)(x)))

    def unordered(x):
        if BACKEND != "tensorflow":
            return sparse_tensor(x)
        ordered = tf.sparse.from_dense(x)
        return tf.SparseTensor(ordered.indices[::-1], ordered.values[::-1], ordered.dense_shape)

    rng = np.random.default_rng(0)
    clients = [(rng.random((n, 12)) * (rng.random((n, 12)) < 0.2), rng.normal(size=n)) for n in (5, 7, 3, 6, 2)]
    forms = [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.csc_matrix, unordered, np.asarray]
    ours = trained(build, [(form(x), y) for form, (x, y) in zip(forms, clients, strict=True)], shuffle=True)
    dense = trained(lambda: compiled(keras.Sequential([keras.Input((12,)), layers.Dense(1)])), clients, shuffle=True)
    reference.assert_close(ours, dense, 1e-6)


@pytest.mark.parametrize("build", [lambda: pooled(length=None), pytest.param(unbuilt, marks=pytest.mark.slow)])
def test_sequences_are_padded_to_the_longest_of_their_batch(build):
    sequences, y = [np.array([1, 2, 3]), np.array([4]), [5], [6, 7], []], np.arange(5.0)
    batches = [([[1, 2, 3], [4, 0, 0]], [0.0, 1.0]), ([[5, 0], [6, 7]], [2.0, 3.0]), ([[0]], [4.0])]
    padded = dataset([(np.int32(x), np.float32(y)) for x, y in batches])
    reference.assert_close(trained(build, [(sequences, y)], batch_size=2), trained(build, [padded]), 1e-7)


@pytest.mark.slow
def test_clients_may_be_padded_to_different_lengths():
    clients = [id_clients([5], length)[0] for length in (2, 6, 3)]
    ours = trained(lambda: pooled(length=None), clients)
    keras.utils.set_random_seed(0)
    reference.assert_close(
        ours, reference.fedavg(pooled(length=None), clients, lambda: keras.optimizers.SGD(0.1), batch_size=4)
    )


def two_inputs():
    a, b = keras.Input((2,), name="a"), keras.Input((2,), name="b")
    return compiled(keras.Model([a, b], layers.Dense(1)(layers.Concatenate()([a, b]))))


class TwoInputs(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)

    def call(self, inputs):
        return self.dense(ops.concatenate(list(inputs), 1))


@pytest.mark.parametrize("build", [pytest.param(two_inputs, marks=pytest.mark.slow), lambda: compiled(TwoInputs())])
def test_a_list_is_several_inputs_if_the_model_takes_several(build):
    """The first client's list could as well be its two examples."""
    rng = np.random.default_rng(0)
    clients = [((rng.normal(size=(n, 2)), rng.normal(size=(n, 2))), rng.normal(size=n)) for n in (2, 5)]
    reference.assert_close(trained(build, [(list(x), y) for x, y in clients]), trained(build, clients), 0)


def test_a_dataset_is_read_once_per_round_whatever_the_local_epochs():
    reads = []

    def batches():
        reads.append(1)
        yield towards(1, 2)

    dataset = tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((None, 1)),) * 2)
    history = kf.FederatedModel.from_keras(scalar()).fit([dataset], rounds=2, local_epochs=3, verbose=0).history
    assert len(reads) == 2 and history["num_examples"] == [2, 2]


def test_a_sampler_orders_and_groups_the_examples():
    def largest_last(examples, batch_size, rng):
        assert (len(examples), batch_size, list(examples.lengths)) == (3, 7, [1, 1, 1])
        return np.argsort(examples.labels)[1:, None]

    fed = kf.FederatedModel.from_keras(scalar())
    history = fed.fit([towards(2, 9, 4)], sampler=largest_last, batch_size=7, verbose=0).history
    assert first_weight(fed.model) == [9] and history["num_examples"] == [2]


def test_predict_takes_what_a_client_may_hold():
    fed = kf.FederatedModel.from_keras(pooled(length=None))
    np.testing.assert_allclose(fed.predict([[1, 2], [3]]), fed.model.predict(np.array([[1, 2], [3, 0]]), verbose=0))


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(9, 1)

    def call(self, words):
        return self.table(words)[..., 0]


@pytest.mark.slow
def test_lists_of_label_sequences_of_equal_length_are_no_outputs():
    """One sentence, three of length three, and four of length two."""
    sentences = [[np.arange(length) + i for i in range(count)] for count, length in [(1, 5), (3, 3), (4, 2)]]
    clients = kf.Clients([(x, [words / 9 for words in x]) for x in sentences])
    stacked = [(np.stack(x), np.stack(y)) for x, y in clients.values()]
    results = [trained(lambda: compiled(Tagger()), data) for data in (clients, stacked)]
    reference.assert_close(*results, 1e-7)  # clients are grouped by cost, so the two sum in another order
    for half in clients.split_examples(0.5):
        assert [np.shape(part) for part in half[2]] == [(2, 2), (2, 2)]
    with pytest.raises(kf.Error, match="Use a tuple"):
        kf.Clients([clients[2]]).split_examples(0.5)


@pytest.mark.slow
def test_one_array_for_two_inputs_does_not_mix_up_those_of_later_clients():
    z, y = np.float32([[1, 2]]), np.float32([1])
    by_name = [({"b": z, "a": z}, y), ({"b": z + 5, "a": z}, y)]
    reference.assert_close(trained(two_inputs, by_name), trained(two_inputs, [((z, z), y), ((z, z + 5), y)]), 0)


def test_a_step_of_ones_own_gets_the_data_as_it_was_given():
    class Triplets(keras.Model):
        def test_step(self, *state_and_data):
            *state, (x, positive, negative) = state_and_data
            logs = {"gap": ops.mean(x["extra"] + ops.take(np.float32([0, 10]), negative) - positive)}
            return (logs, *state) if state else logs

    inputs = {"a": keras.Input((1,))}
    fed = kf.FederatedModel.from_keras(compiled(Triplets(inputs, layers.Dense(1)(inputs["a"]))))
    assert (
        fed.evaluate([({"a": np.ones(1), "extra": np.ones(1)}, np.full(1, 3.0), np.array([1]))], verbose=0)["gap"] == 8
    )


def test_labels_may_be_padded_per_batch_and_a_dataset_keeps_its_floats():
    class Late(keras.Model):
        def call(self, x):
            return tf.cast(x - 2e9, "float32")

    batches = [(np.array([[2e9 + 1]]), np.ones((1, width), "float32")) for width in (3, 1, 2)]
    spec = tf.TensorSpec((None, 1), "float64"), tf.TensorSpec((None, None))
    dataset = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    assert kf.FederatedModel.from_keras(compiled(Late(dtype="float64"))).evaluate([dataset], verbose=0)["loss"] == 0


def test_a_dict_of_x_and_y_is_one_clients_data_and_not_two_clients():
    keyed = {"x": np.float32([[1], [1]]), "y": np.float32([[3], [5]])}
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.0)))  # which goes on predicting 0
    history = fed.fit([keyed], validation_data=keyed, **QUIET).history
    assert history["val_loss"] == [(9 + 25) / 2] and history["val_num_examples"] == [2]
    with pytest.raises(ArgumentTypeError, match=r"`clients` must have one entry per client.*\[data\]"):
        fed.evaluate(keyed)
    named_so = {"x": keyed, "y": (keyed["x"][:1], keyed["y"][:1])}
    assert fed.evaluate_clients(named_so)["loss"].to_dict() == {"x": (9 + 25) / 2, "y": 9}
