"""`kf.adapt`, against Keras's own `adapt` on the pooled data."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers

import keras_fed as kf
from keras_fed.adaptation import layers as states
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError
from tests.adaptation.models import needs_tensorflow
from tests.frameworks import only_on, tf

RNG = np.random.default_rng(0)
WORDS = np.array([*"abcdefgh", "É", "zoë", "", "[UNK]"], object)
TEXTS = np.array([" ".join(RNG.choice(["The", "cat,", "sat", "on", "a", "Mat!", "é"], n)) for n in range(12)], object)


def dealt(x, cuts=(3, 3, 4, 9)):
    return [(part,) for part in np.split(x, cuts)]


def frame(size=60):
    rng = np.random.default_rng(1)
    columns = {"user": rng.integers(0, 5, size), "film": rng.choice(WORDS[:10], size), "age": rng.normal(40, 9, size)}
    return pd.DataFrame(columns | {"year": rng.integers(1990, 1999, size), "price": rng.random(size)})


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (layers.StringLookup, RNG.choice(WORDS, 30)),
        (lambda: layers.StringLookup(6, num_oov_indices=2, mask_token=""), RNG.choice(WORDS, (30, 2))),
        (lambda: layers.IntegerLookup(mask_token=0, output_mode="multi_hot"), RNG.integers(-3, 9, (20, 3))),
        (layers.IntegerLookup, 2**60 + RNG.integers(0, 9, 20)),
        (lambda: layers.TextVectorization(12, ngrams=2), TEXTS),
        (lambda: layers.TextVectorization(20, output_mode="tf_idf", pad_to_max_tokens=True), TEXTS),
        (
            lambda: layers.TextVectorization(standardize=tf.strings.upper, split=lambda x: tf.strings.split(x, "A")),
            TEXTS,
        ),
    ],
)
@only_on("tensorflow")
def test_a_vocabulary_is_that_of_keras(make, x):
    ours, theirs = make(), make()
    kf.adapt(ours, dealt(x))
    theirs.adapt(tf.constant(x))
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    np.testing.assert_allclose(ours(tf.constant(x)), theirs(tf.constant(x)), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"axis": None}, {"axis": (1, 2)}, {"axis": 1, "invert": True}])
def test_moments_are_those_of_keras(options):
    x = RNG.normal(3, 2, (20, 3, 2)).astype("float32")
    ours, theirs = layers.Normalization(**options), layers.Normalization(**options)
    kf.adapt(ours, dealt(x))
    theirs.adapt(x)
    for our, their in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(our, their, rtol=1e-5)
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)


@needs_tensorflow
@pytest.mark.parametrize("make", [layers.StringLookup, lambda: layers.TextVectorization(output_sequence_length=3)])
def test_a_layer_of_text_is_adapted_alone_and_applied_to_the_data(make):
    clients, ours, theirs = kf.Clients([(x, np.ones(len(x))) for x in np.split(TEXTS, 2)]), make(), make()
    kf.adapt(ours, clients)
    theirs.adapt(TEXTS.astype(str))
    assert ours.get_vocabulary() == theirs.get_vocabulary()
    model = keras.Sequential([layers.Embedding(ours.vocabulary_size(), 1), layers.Flatten(), layers.Dense(1)])
    encoded = clients.map(lambda _, data: (ours(data[0][:, None]), data[1]))
    assert kf.FederatedModel.from_keras(model, loss="mse").fit(encoded, verbose=0).history["num_examples"] == [12]


def test_the_variance_is_accurate_for_a_mean_far_from_zero():
    x = np.stack([1.7e9 + RNG.normal(size=50), np.full(50, 0.1)], 1)
    kf.adapt(layer := layers.Normalization(), dealt(x))
    np.testing.assert_allclose(layer.get_weights()[1], x.var(0), rtol=1e-6, atol=1e-20)


def test_bins_are_within_the_layers_tolerance_for_many_sorted_clients():
    x = np.sort(RNG.lognormal(size=100_000)).astype("float32")
    kf.adapt(layer := layers.Discretization(num_bins=7), dealt(x, np.sort(RNG.integers(0, 60_000, 400))))
    np.testing.assert_allclose(np.searchsorted(x, layer.bin_boundaries) / len(x), np.arange(1, 7) / 7, atol=0.002)


@needs_tensorflow
def test_min_clients_counts_clients_and_not_occurrences_and_comes_before_max_tokens():
    clients = [["a"] * 9 + ["b", "c"], ["b", "c", "c", "d"], ["d", "e"]]
    kf.adapt(layer := layers.StringLookup(max_tokens=3), clients, min_clients=2)
    assert layer.get_vocabulary() == ["[UNK]", "c", "d"]
    with pytest.raises(DataError, match="no token that 3 clients have"):
        kf.adapt(layer, clients, min_clients=3)
    assert layer.get_vocabulary() == ["[UNK]", "c", "d"]


def test_padding_and_absent_values_are_no_tokens():
    lists = [[5, 7, 7], [], [9]]
    for x in lists, tf.ragged.constant(lists), scipy.sparse.csr_matrix([[5, 7, 7], [0, 0, 0], [0, 9, 0]]):
        kf.adapt(layer := layers.IntegerLookup(output_mode="tf_idf"), [(x,)])
        assert layer.get_vocabulary() == [-1, 7, 9, 5]
        np.testing.assert_allclose(layer.idf_weights_const, np.log(1 + 3 / 2), rtol=1e-6)


def test_padding_does_not_count_for_moments():
    kf.adapt(scale := layers.Normalization(axis=None), [([[5, 7, 7], [], [9]],)])
    assert scale.get_weights()[:2] == [7, 2]


@only_on("tensorflow")
def test_columns_of_a_dataframe_without_labels_and_batches_of_a_dataset():
    data = frame()
    clients = kf.Clients.from_dataframe(data, client="user")
    (theirs := layers.StringLookup()).adapt(data["film"].tolist())
    labelled = kf.Clients.from_dataframe(data, client="user", label="film")
    for given in clients, labelled, clients.map(lambda _, d: tf.data.Dataset.from_tensor_slices(dict(d[0])).batch(4)):
        kf.adapt(ours := layers.StringLookup(), given, column="film")
        assert ours.get_vocabulary() == theirs.get_vocabulary()


def test_one_or_several_columns_of_a_dataframe():
    clients = kf.Clients.from_dataframe(data := frame(), client="user")
    for column in "age", ["price", "age"]:
        kf.adapt(scale := layers.Normalization(), clients, column=column)
        np.testing.assert_allclose(scale.get_weights()[0], np.ravel(data[column].mean()), rtol=1e-6)


def space():
    features = {"film": "string_categorical", "year": "integer_categorical", "age": "float_normalized"}
    return keras.utils.FeatureSpace(features | {"price": "float"}, crosses=[("film", "year")], crossing_dim=4)


@only_on("tensorflow")
def test_a_feature_space_encodes_as_after_its_own_adapt():
    data, ours, theirs = frame(), space(), space()
    x = {name: tf.constant(data[name].tolist()) for name in ours.features}
    for part in data[:5], data:  # the second time with larger vocabularies
        kf.adapt(ours, kf.Clients.from_dataframe(part, client="user"))
    theirs.adapt(tf.data.Dataset.from_tensor_slices(x).batch(16))
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)
    assert ours.get_encoded_features().shape[1] == theirs.get_encoded_features().shape[1]


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (layers.StringLookup, {"column": "flim"}, DataError, "Did you mean 'film'"),
        (layers.StringLookup, {"column": "year"}, DataError, "Client 0: StringLookup .* takes text"),
        (layers.IntegerLookup, {"column": "film"}, DataError, "takes numbers"),
        (layers.Normalization, {"column": "price"}, DataError, "Normalization .* NaN"),
        (layers.StringLookup, {"min_clients": 0}, ArgumentError, "min_clients"),
        (lambda: layers.StringLookup(vocabulary=["a"]), {}, ArgumentError, "was given its vocabulary"),
        (lambda: layers.Dense(1), {}, ArgumentTypeError, "takes a Normalization"),
        (space, {"column": "film"}, ArgumentError, "Leave `column` out"),
    ],
)
def test_bad_input_is_named(make, options, error, message):
    data = frame()
    data.loc[7, "price"] = np.nan
    if make is not layers.Normalization and error is not ArgumentTypeError:
        pytest.importorskip("tensorflow")
    with pytest.raises(error, match=message):
        kf.adapt(make(), kf.Clients.from_dataframe(data, client="user"), **options)


@needs_tensorflow
def test_untrusted_statistics_are_checked():
    found = [layers.StringLookup(output_mode="tf_idf"), layers.Normalization(None), layers.Discretization(num_bins=2)]
    found[1].build((None,))
    request = StatisticsRequest.from_plain(json.loads(json.dumps(StatisticsRequest((0, 1, 2), {1: [1.0]}).plain())))
    statistics = Statistics(found, request)
    for position, batch in enumerate([WORDS[:2], np.array([1.0, 4.0]), np.array([1.0, 4.0])]):
        statistics.add(position, batch, "u")
    good = statistics.arrays()
    statistics.check(good)
    assert [good[f"1/{name}"] for name in ("count", "sum", "squares")] == [2, 3, 9]
    changes = [
        {"0/tokens": np.frombuffer(b"aa", np.uint8)},
        {"0/tokens": np.frombuffer(b"a\xff", np.uint8)},
        {"0/clients": np.array([1, 9])},
        {"0/lengths": np.array([3, -1])},
        {"0/documents": np.array([1, 2])},
        {"0/counts": np.array([1.0, 1.0])},
        {"1/sum": np.array(np.nan)},
        {"1/count": np.array(-1.0)},
        {"1/squares": np.zeros(2)},
        {"2/weights": np.array([1, 0])},
        {"2/values": np.array([1, np.inf], np.float32)},
        {"3/sum": np.zeros(1)},
    ]
    for bad in [*(good | change for change in changes), *({k: good[k] for k in good if k != key} for key in good)]:
        with pytest.raises(DataError):
            statistics.check(bad)


@only_on("tensorflow")
def test_what_was_learnt_reaches_another_copy_as_json():
    data, ours, other = frame(), space(), space()
    kf.adapt(ours, kf.Clients.from_dataframe(data, client="user"))
    states.apply(other, json.loads(json.dumps(states.learnt(ours))))
    x = {name: tf.constant(data[name].tolist()) for name in ours.features}
    np.testing.assert_array_equal(other(x), ours(x))


def test_a_sparse_tensor_with_an_index_twice_is_refused():
    twice = tf.SparseTensor([[0, 0], [0, 0], [1, 1]], [1.0, 5.0, 2.0], [2, 2])
    with pytest.raises(kf.errors.DataError, match=r"Client 'a'.*an index twice"):
        kf.adapt(layers.Normalization(), {"a": twice})
