"""What a site builds from a config, and what it refuses before Keras sees it."""

import copy
import inspect
import json

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_fed.backends.config import Config
from keras_fed.engines.http.protocol.offers import OfferWriter
from keras_fed.engines.http.site import building, stock_config
from keras_fed.engines.http.site.stock_config import NotStock
from keras_fed.inspection import description
from tests.frameworks import only_on
from tests.models import keras3_only
from tests.tiers import slow

pytestmark = keras3_only


def described(model, **settings):
    model.compile("sgd", **{"loss": "mse", **settings})
    return json.loads(OfferWriter(model, Config()).offer(Config()).content)


def chain(shape, *steps, dtype="float32"):
    x = inputs = keras.Input(shape, dtype=dtype, name="a b.c")
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x)


def shared():
    dense = layers.Dense(2, kernel_constraint="max_norm", kernel_regularizer="l2")
    inner = keras.Sequential([layers.Dense(2, keras.activations.gelu)])
    return chain((2,), dense, inner, dense, inner)


def attending():
    attention = layers.MultiHeadAttention(2, 2)
    table = layers.Embedding(100_000, 4, mask_zero=True)
    steps = table, lambda x: attention(x, x, use_causal_mask=True), layers.LayerNormalization(), layers.Dropout(0.1)
    return chain((None,), *steps, layers.Bidirectional(layers.LSTM(2)), dtype="int32")


def convolving():
    first = layers.Rescaling(1 / 255), layers.Conv2D(2, 3, padding="same"), layers.BatchNormalization(), layers.ReLU(6)
    second = layers.MaxPooling2D(), layers.SeparableConv2D(2, 1), layers.ZeroPadding2D(), layers.GroupNormalization(1)
    return chain((6, 6, 1), *first, *second, layers.Reshape((-1, 2)), layers.GRU(2), layers.PReLU())


def computing():
    def step(x):
        x = ops.log1p(abs(x)) * 100_000 + np.ones(3, "float32") - ops.mean(x, axis=-1, keepdims=True) / 2
        return ops.cast(ops.where(ops.isnan(x), 0.0, ops.clip(x, 0, 1))[..., :2] ** 2, "float32")

    return chain((3,), layers.Normalization(mean=100_000, variance=2), step, ops.sigmoid)


def encoding():
    bins = layers.Discretization([0.0, 100_000.0])
    return chain((1,), bins, layers.CategoryEncoding(3, "count"), layers.EinsumDense("ab,bc->ac", 2, bias_axes="c"))


def reading():
    words = layers.TextVectorization(vocabulary=["a/b", "os.system"], output_sequence_length=2)
    return chain((1,), words, layers.IntegerLookup(vocabulary=[2, 10**12]), layers.Hashing(10**6), dtype="string")


@pytest.mark.parametrize(
    "build",
    [
        shared,
        computing,
        *map(slow, [attending, convolving, encoding]),
        pytest.param(reading, marks=only_on("tensorflow")),
    ],
)
def test_a_stock_model_is_rebuilt_as_it_was(build):
    metrics = ["mae", keras.metrics.AUC(), keras.metrics.binary_accuracy, keras.metrics.F1Score("macro", 0.5)]
    offer = described(model := build(), loss=keras.losses.Huber(2.0), metrics=metrics)
    rebuilt = building.from_config(copy.deepcopy(offer), 10**6)
    assert description.of(rebuilt) == description.of(model)
    if build is not reading:
        rebuilt.set_weights(model.get_weights())
        x = np.ones([size or 2 for size in model.input.shape], model.input.dtype)
        np.testing.assert_allclose(rebuilt.predict_on_batch(x), model.predict_on_batch(x), atol=1e-6)
    keras.backend.clear_session()
    assert described(build())["model"] == offer["model"]


@only_on("tensorflow")
@pytest.mark.parametrize("module", ["layers", "losses", "metrics", "regularizers", "constraints", "initializers"])
def test_each_listed_class_passes_with_the_config_that_keras_gives_it(module):
    given = {
        "activation": "relu",
        "equation": "ab,bc->ac",
        "dims": (1,),
        "target_shape": (1,),
        "fn": keras.losses.huber,
    }
    given |= dict.fromkeys(["rate", "factor", "height_factor", "width_factor", "recall", "precision"], 0.5)
    given |= {"stddev": 0.5, "sensitivity": 0.5, "specificity": 0.5, "target_class_ids": [0], "layer": layers.GRU(1)}
    given |= {"cell": layers.GRUCell(1), "cells": [layers.GRUCell(1)]}
    home = getattr(keras, module)
    for name in sorted(
        stock_config._CLASSES[f"keras.{module}"].intersection(dir(home)) - {"InputLayer", module.title()[:-1], "Loss"}
    ):
        parameters = inspect.signature(getattr(home, name).__init__).parameters.values()
        needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        arguments = {key: given.get(key, 2) for key in needed} | {
            "CategoryEncoding": {"num_tokens": 2},
            "Discretization": {"num_bins": 2},
        }.get(name, {})
        stock_config.check(
            json.loads(json.dumps(keras.saving.serialize_keras_object(getattr(home, name)(**arguments)))), 99
        )


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


LOOKUP = {"module": "keras.layers", "class_name": "StringLookup", "registered_name": None}
CHANGES = {
    "a Lambda": ({"class_name": "Lambda"}, {}, "'Lambda', which is not on the list"),
    "a saved model": ({"class_name": "TFSMLayer", "config": {"filepath": "model"}}, {}, "'TFSMLayer'"),
    "a pickle": ({"class_name": "TorchModuleWrapper"}, {}, "'TorchModuleWrapper'"),
    "a module": ({"module": "my_layers"}, {}, "'Dense' from 'my_layers'"),
    "a registered name": ({"registered_name": "Mine>Dense"}, {}, "not on the list"),
    "a function": ({}, {"activation": function("math", "sqrt")}, "the function 'sqrt'"),
    "a tool of Keras's": ({}, {"activation": function("keras.utils", "get_file")}, "the function 'get_file'"),
    "Keras's loader": ({}, {"activation": function("keras.activations", "deserialize")}, "the function"),
    "bytecode": ({}, {"activation": {"class_name": "__lambda__", "config": {"value": []}}}, "'__lambda__'"),
    "a module path": ({}, {"activation": "math.sqrt"}, "could name a file or a module"),
    "a file path": ({**LOOKUP, "config": {"vocabulary": "words"}}, {}, "vocabulary from a file"),
    "another file path": ({**LOOKUP, "config": {"idf_weights": "a/b.npy"}}, {}, "could name a file"),
    "an object as a name": ({}, {"name": function("math", "sqrt")}, "the function"),
    "an object in a call": ({"inbound_nodes": [{"args": [function("math", "sqrt")]}]}, {}, "the function"),
    "another argument": ({}, {"filepath": "x"}, "the argument 'filepath'"),
    "a compile config": ({"compile_config": {}}, {}, "the argument 'compile_config'"),
    "a huge type": ({}, {"dtype": "V1000000000"}, "the type"),
    "huge units": ({}, {"units": 10**12}, "`units` is 1000000000000"),
    "a huge input": ({"build_config": {"input_shape": [None, 10**5, 10**5]}}, {}, "huge shape"),
    "a huge table": ({"class_name": "Embedding", "config": {"input_dim": 10**9, "output_dim": 64}}, {}, "max_weights"),
    "a huge setting": ({"class_name": "RepeatVector", "config": {"n": 10**9}}, {}, "`n` is"),
    "many calls": ({"inbound_nodes": [{}] * 6000}, {}, "more than 5,000 times"),
    "deep nesting": ({}, {"units": nested(60)}, "nested more than"),
    "no config": ({"config": 3}, {}, "malformed"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_not_stock_is_refused_before_keras_sees_it(change, monkeypatch):
    offer, (of_layer, of_config, said) = described(chain((2,), layers.Dense(1))), copy.deepcopy(CHANGES[change])
    offer["model"]["config"]["layers"][1]["config"] |= of_config
    offer["model"]["config"]["layers"][1] |= of_layer
    monkeypatch.setattr(keras.saving, "deserialize_keras_object", lambda *_, **__: pytest.fail("Keras saw it"))
    with pytest.raises(NotStock, match=said):
        building.from_config(offer, 10**6)


def test_a_loss_or_a_layer_of_ones_own_is_refused():
    class Dense(layers.Dense):
        pass

    for offer in described(chain((2,), Dense(1))), described(chain((2,), layers.Dense(1)), loss=lambda a, b: a - b):
        with pytest.raises(NotStock, match="not on the list"):
            building.from_config(offer, 10**6)


def test_a_layer_that_two_models_share_is_not_made_into_two():
    dense = layers.Dense(2)
    with pytest.raises(NotStock, match="share a layer"):
        building.from_config(described(chain((2,), chain((2,), dense), chain((2,), dense))), 10**6)


def test_sizes_that_only_building_shows_are_refused():
    offer = described(chain((60_000,), layers.Dense(1)))
    offer["model"]["config"]["layers"][1]["config"]["units"] = 10**7
    with pytest.raises(NotStock, match="600,000,000,000 weights or more"):
        building.from_config(offer, 10**6)
    with pytest.raises(NotStock, match="huge shape"):
        building.from_config(described(chain((60_000,), layers.RepeatVector(60_000))), 10**6)
