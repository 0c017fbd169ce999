"""`fed.adapt`, and training without it."""

import contextlib

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import keras_fed as kf
from keras_fed.adaptation import layers as states
from keras_fed.errors import ArgumentError, DataError, ModelError, RoundError, SettingWarning
from tests.adaptation.models import (
    HAS_TEXT,
    OneHot,
    Spaced,
    adapts_in_order,
    clients,
    film_vocabulary,
    functional,
    needs_tensorflow,
    ratings,
)
from tests.frameworks import BACKEND, only_on, tf


def wrapped(model, **options):
    return kf.FederatedModel.from_keras(model, loss="mse", client_optimizer="sgd", **options)


def test_layers_are_adapted_in_order_and_the_result_is_saved_and_exported(tmp_path):
    fed, x = adapts_in_order("local"), ratings()[["film", "age"]]
    fed.save(tmp_path / "run.kfed")
    np.testing.assert_array_equal(kf.FederatedModel.load(tmp_path / "run.kfed").predict(x), fed.predict(x))
    if BACKEND != "tensorflow":
        return
    fed.export(tmp_path / "served")
    serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
    (served,) = serve(film=tf.constant(x["film"].tolist()), age=tf.constant(x[["age"]].to_numpy())).values()
    np.testing.assert_allclose(served, fed.predict(x), atol=1e-6)


@pytest.mark.parametrize("make", [OneHot, pytest.param(Spaced, marks=pytest.mark.slow)])
@only_on("tensorflow")
def test_an_unbuilt_model_is_refused_then_adapted_and_sized_by_the_data(make, tmp_path):
    fed, x = wrapped(make()), ratings()[["film", "age"]]
    with pytest.raises(ModelError, match=r"StringLookup '.*'.* not been adapted.*fed\.adapt\(clients\)"):
        fed.fit(clients(), verbose=0)
    fed.adapt(clients())
    learnt = {key: value for layer in states.learnt(fed.model) for key, value in layer.items()}
    assert learnt["vocabulary"] == film_vocabulary()[1:]
    np.testing.assert_allclose(learnt["mean"], x["age"].mean(), rtol=1e-6)
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed", model=make())
    for each in fed, loaded:
        each.fit(clients(), verbose=0)
    np.testing.assert_array_equal(loaded.predict(x), fed.predict(x))


@pytest.mark.slow
@only_on("tensorflow")
def test_a_sequential_model_without_an_input_takes_raw_text():
    texts = [np.array(["a b", "b c b"]), np.array(["c d b"])]
    ours, theirs = (layers.TextVectorization(output_mode="tf_idf") for _ in range(2))
    fed = wrapped(keras.Sequential([ours, layers.Dense(1)]))
    fed.adapt([(x,) for x in texts])
    theirs.adapt(np.concatenate(texts))
    np.testing.assert_allclose(ours(texts[0]), theirs(texts[0]), rtol=1e-6)
    fed.fit([(x, np.ones(len(x))) for x in texts], verbose=0)
    assert fed.model.layers[-1].kernel.shape == (5, 1)


@pytest.mark.parametrize(("length", "side"), [(None, "right"), (4, "right"), (4, "left")])
@only_on("tensorflow", "torch")
@needs_tensorflow
def test_padding_is_not_counted_and_a_shared_layer_sees_all_its_inputs(length, side):
    past, item = keras.Input((length,), dtype="int64", name="past"), keras.Input((1,), dtype="int64", name="item")
    ids, table, scale = layers.IntegerLookup(), layers.Embedding(9, 1), layers.Normalization(axis=None)
    pool = layers.GlobalAveragePooling1D()
    fed = wrapped(keras.Model([past, item], [pool(table(ids(past))) * pool(table(ids(item))), scale(past)]))
    data = [({"past": [[5, 7, 7], [], [9]], "item": np.array([3, 3, 3])},)]
    fed.adapt(kf.Clients(data, pad_side=side))
    assert ids.get_vocabulary() == [-1, 3, 7, 9, 5] and scale.get_weights()[:2] == [7, 2]


@only_on("tensorflow")
def test_labels_that_the_loss_looks_up_count_too():
    class Retrieval(keras.Model):
        def __init__(self):
            super().__init__()
            self.ids, self.table = layers.StringLookup(), layers.Embedding(5, 2)

        def call(self, x):
            return self.table(self.ids(x))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **kwargs):
            return tf.reduce_sum(y_pred * self.table(self.ids(y)))

    fed = kf.FederatedModel.from_keras(Retrieval(), client_optimizer="sgd")
    fed.adapt([(np.array(["a", "b"]), np.array(["c", "b"]))])
    assert fed.model.ids.get_vocabulary() == ["[UNK]", "b", "c", "a"]


@only_on("tensorflow")
def test_a_table_that_is_too_small_for_the_vocabulary_changes_nothing():
    fed = wrapped(functional(rows=5))
    with pytest.raises(ModelError, match="'films' would give 8 ids, but the Embedding 'table' has 5 rows"):
        fed.adapt(clients())
    assert states.learnt(fed.model) == [None] * 3


def test_a_failure_changes_nothing():
    loads, given = [], clients()

    def load(client):
        loads.append(client)
        return given[client if len(loads) < 10 else "gone"]  # in the second stage

    fed = wrapped(functional())
    with pytest.raises(RoundError, match="adapt covers every client"):
        fed.adapt(kf.Clients.from_function(range(4), load))
    assert states.learnt(fed.model) == [None] * (3 if HAS_TEXT else 2)


@pytest.mark.parametrize(("length", "side"), [(None, "right"), (4, "left")])
def test_padding_is_left_out_of_moments_behind_another_layer(length, side):
    scale = layers.Normalization(axis=None)
    fed = wrapped(keras.Sequential([keras.Input((length,)), layers.Rescaling(2.0), scale]))
    fed.adapt(kf.Clients([([[5, 7, 7], [], [9]],)], pad_side=side))
    assert scale.get_weights()[:2] == [14, 8]


class Binned(keras.Model):
    def __init__(self, rows=4):
        super().__init__()
        self.scale, self.bins = layers.Normalization(axis=None), layers.Discretization(num_bins=4)
        self.table = layers.Embedding(rows, 1)

    def call(self, x):
        return self.table(self.bins(self.scale(x["age"])))


def test_an_unbuilt_model_is_adapted_and_its_step_sees_each_new_state():
    with pytest.raises(ModelError, match=r"would give 4 ids, but the Embedding .* has 3 rows"):
        wrapped(Binned(rows=3)).adapt(clients())
    fed, data = wrapped(Binned()), ratings()
    with pytest.raises(ModelError, match=r"Discretization .* not been adapted"):
        fed.fit(clients(), verbose=0)
    fed.adapt(clients())
    fed.build(clients())
    fed.model.table.set_weights([np.arange(4.0)[:, None]])

    def check(moments_of):
        scaled = (data["age"] - moments_of.mean()) / moments_of.std(ddof=0)
        bins = np.digitize(scaled, fed.model.bins.bin_boundaries)
        assert fed.evaluate(clients(), verbose=0)["loss"] == pytest.approx(np.mean((bins - data["stars"]) ** 2))

    fed.model.bins.bin_boundaries = [-1.0, 0.0, 1.0]
    check(data["age"])
    kf.adapt(fed.model.scale, [(np.float32([10, 50]),)])
    check(pd.Series([10, 50]))
    kf.adapt(fed.model.bins, [(np.float32([0.1, 0.3, 0.5, 0.7]),)])
    check(pd.Series([10, 50]))


class Scaled(keras.Model):
    def __init__(self, **options):
        super().__init__()
        self.scale = layers.Normalization(axis=None, **options)

    def call(self, x):
        return self.scale(x["age"])


@pytest.mark.parametrize("options", [{"mean": 40.0, "variance": 4.0}, {}, {"dtype": "mixed_bfloat16"}], ids=str)
def test_a_normalization_that_a_trial_call_builds_keeps_nothing_of_that_call(options, tmp_path):
    data = kf.Clients.from_dataframe(pd.DataFrame({"site": "a", "age": [38.0, 42], "y": 0}), client="site", label="y")
    fed = wrapped(Scaled(**options))
    fed.build(data)
    fed.adapt(data)
    assert fed.evaluate(data, verbose=0)["loss"] == 1
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed", model=Scaled(**options))
    assert loaded.evaluate(data, verbose=0)["loss"] == 1


@only_on("torch")
@needs_tensorflow
def test_a_lookup_sizes_the_weights_behind_it_on_torch():
    parts = [layers.IntegerLookup(output_mode="one_hot"), layers.Dense(1, kernel_initializer="zeros", use_bias=False)]
    fed, data = wrapped(keras.Sequential(parts)), [(np.array([9, 9, 4]), np.array([1.5, 1.5, 3]))]
    fed.adapt(data)
    fed.fit(data, verbose=0)  # a step of 0.01 * 2 * y / 3 for each example
    np.testing.assert_allclose(np.ravel(parts[1].get_weights()), [0, 0.02, 0.02], rtol=1e-6)


@only_on("jax", "torch")
@needs_tensorflow
def test_what_keras_cannot_train_on_the_backend_is_refused_by_name():
    text = wrapped(keras.Sequential([keras.Input((1,), dtype="string", name="word"), layers.StringLookup()]))
    with pytest.raises(DataError, match="input 'word' is text, which Keras cannot give to a model"):
        text.adapt([(np.array(["a"]),)])
    for layer in layers.Hashing(3, name="ids"), layers.IntegerLookup(vocabulary=[7], name="ids"):
        fed = wrapped(keras.Sequential([keras.Input((), dtype="int32"), layer, layers.Embedding(3, 1)]))
        refused = pytest.raises(ModelError, match=r"'ids' has TensorFlow's ops inside.*jax backend.*clients\.map")
        with refused if BACKEND == "jax" else contextlib.nullcontext():
            fed.fit([(np.array([7]), np.ones(1))], verbose=0)


def test_a_private_run_refuses():
    fed = wrapped(functional(), privacy=kf.privacy.GaussianDP(clip_norm=1.0, noise_multiplier=1.0, delta=1e-5))
    with pytest.raises(ArgumentError, match="would void the guarantee"):
        fed.adapt(clients())


def test_only_a_normalization_without_moments_is_refused_or_adapted():
    given, assigned = layers.Normalization(mean=1.0, variance=4.0), layers.Normalization()
    fed = wrapped(keras.Sequential([keras.Input((1,)), given, assigned, layers.Normalization(name="bare")]))
    assigned.set_weights([np.array([1.0]), np.array([1.0]), np.array(0)])
    fed.model.add(layers.Dense(1))
    data = [(np.array([[1.0], [5.0]]), np.zeros(2))]
    fed.build(data)
    for call in fed.fit, fed.evaluate:
        with pytest.raises(ModelError, match=r"^Normalization 'bare' has not been adapted.*fed\.adapt"):
            call(data, verbose=0)
    fed.adapt(data)  # it gets -1 and 1, whose moments are the initial ones
    assert [learnt and learnt["mean"] for learnt in states.learnt(fed.model)].count([1.0]) == 1
    fed.fit(data, verbose=0)


@needs_tensorflow
def test_a_lookup_that_the_model_never_calls_does_no_harm():
    class Spare(keras.Model):
        def __init__(self):
            super().__init__()
            self.names, self.out = layers.StringLookup(invert=True, name="names"), layers.Dense(1)

        def call(self, x):
            return self.out(x)

    fed, data = wrapped(Spare()), [(np.ones((2, 1)), np.zeros(2))]
    fed.fit(data, verbose=0)
    with pytest.warns(SettingWarning, match="left out StringLookup 'names'"):
        fed.adapt(data)


@pytest.mark.slow
def test_a_normalization_that_the_first_data_builds_scales_it_or_is_refused():
    def fed(**moments):
        parts = [keras.layers.Normalization(**moments), keras.layers.Dense(1, kernel_initializer="ones")]
        model = keras.Sequential(parts)
        return kf.FederatedModel.from_keras(model, loss="mse", client_optimizer="sgd", jit_compile=False)

    clients = [(np.array([[7.0]]), np.zeros(1))]
    assert fed(mean=1.0, variance=4.0).fit(clients, verbose=0).history["loss"] == pytest.approx([9])
    with pytest.raises(kf.errors.ModelError, match="not been adapted"):
        fed().fit(clients, verbose=0)
