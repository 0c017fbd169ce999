"""Models with unadapted layers, and a check that an engine adapts them as Keras would."""

import importlib.util

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import keras_fed as kf
from tests.frameworks import BACKEND, tf

HAS_TEXT = BACKEND == "tensorflow"  # else a model takes no strings, so the films are numbered and need no lookup
needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="Keras's layer needs it")


def ratings(size=48):
    rng = np.random.default_rng(2)
    columns = {"user": rng.integers(0, 4, size), "film": rng.choice([*"abcdefg"] if HAS_TEXT else range(7), size)}
    return pd.DataFrame(columns | {"age": rng.normal(40, 9, size).astype("float32"), "stars": rng.random(size)})


def clients(label="stars"):
    return kf.Clients.from_dataframe(ratings(), client="user", label=label)


def functional(rows=8):
    """Its bins come after a Normalization and a Dense layer."""
    film, age = keras.Input((), dtype="string" if HAS_TEXT else "int32", name="film"), keras.Input((1,), name="age")
    scaled = layers.Normalization(name="scale")(age)
    doubled = layers.Dense(1, kernel_initializer=keras.initializers.Constant(2.0))(scaled)
    bins = layers.Flatten()(layers.Embedding(4, 2)(layers.Discretization(num_bins=4, name="bins")(doubled)))
    films = layers.Embedding(rows, 2, name="table")(layers.StringLookup(name="films")(film) if HAS_TEXT else film)
    model = keras.Model({"film": film, "age": age}, layers.Dense(1)(layers.Concatenate()([films, bins, scaled])))
    model.compile("sgd", "mse")
    return model


def film_vocabulary():
    counts = ratings()["film"].value_counts()
    return ["[UNK]", *sorted(counts.index, key=lambda film: (counts[film], film), reverse=True)]


def adapts_in_order(engine):
    fed, age = kf.FederatedModel.from_keras(functional(), engine=engine), ratings()["age"].to_numpy()
    fed.adapt(clients())
    assert not HAS_TEXT or fed.model.get_layer("films").get_vocabulary() == film_vocabulary()
    np.testing.assert_allclose(np.ravel(fed.model.get_layer("scale").get_weights()[:2]), [age.mean(), age.var()], 1e-5)
    doubled = np.sort(2 * (age - age.mean()) / age.std())
    np.testing.assert_allclose(fed.model.get_layer("bins").bin_boundaries, doubled[[11, 23, 35]], atol=1e-5)
    films = ratings()["film"].tolist()
    x = {"film": tf.constant(films) if HAS_TEXT else np.int32(films), "age": age[:, None]}
    expected = np.mean((np.ravel(fed.model.predict_on_batch(x)) - ratings()["stars"]) ** 2)
    np.testing.assert_allclose(fed.evaluate(clients(), verbose=0)["loss"], expected, rtol=1e-5)
    fed.fit(clients(), verbose=0)
    return fed


class OneHot(keras.Model):
    """The size of its first kernel depends on the vocabulary."""

    def __init__(self):
        super().__init__()
        self.films, self.scale = layers.StringLookup(output_mode="one_hot"), layers.Normalization(axis=None)
        self.hidden, self.out = layers.Dense(2), layers.Dense(1)

    def call(self, x):
        hidden = self.hidden(tf.cast(self.films(x["film"]), tf.float32))
        return self.out(tf.concat([hidden, self.scale(x["age"])[:, None]], 1))


class Spaced(keras.Model):
    def __init__(self):
        super().__init__()
        self.space = keras.utils.FeatureSpace({"film": "string_categorical", "age": "float_normalized"})
        self.out = layers.Dense(1)

    def call(self, x):
        return self.out(self.space({name: x[name] for name in ("film", "age")}))
