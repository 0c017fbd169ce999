"""Exports predict in LiteRT.js as the model does in Python."""

import json
import pathlib
import shutil

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import keras_fed as kf
from tests.browser import nets
from tests.browser.pages import as_json

pytestmark = pytest.mark.slow
BAGS = [
    nets.bags(np.random.default_rng(0), 6)[0],
    nets.bags(np.random.default_rng(1), 3)[0],
    scipy.sparse.csr_matrix((2, nets.ROWS)),
]


def loaded(site, file):
    """A function from inputs by name to the first output."""
    page = site.open()
    page.evaluate(
        f"import('/keras-fed/keras-fed-predict.js').then(async (m) => (predict = await m.loadModel('{file}')))"
    )
    listed = "({ output_0: { shape, values } }) => [[...values], shape]"
    return lambda **inputs: np.reshape(*page.evaluate(f"predict({json.dumps(as_json(inputs))}).then({listed})"))


def exported(site, model):
    fed = kf.FederatedModel.from_keras(model, loss="mse")
    fed.export(site.folder / "m.tflite", format="litert")
    return fed, loaded(site, "m.tflite")


def bare_product():
    words = keras.Input((nets.ROWS,), sparse=True, name="words")
    return keras.Model(words, layers.Dense(3, use_bias=False)(words)), None


@pytest.mark.parametrize("net", [nets.sparse_input, nets.sparse_lookup, bare_product])
def test_a_sparse_input_in_batches_of_any_size(site, net):
    fed, predict = exported(site, net()[0])
    for bag in BAGS:
        np.testing.assert_allclose(predict(words=bag), fed.predict(bag, verbose=0), atol=1e-5)


def test_int64_ids_and_an_output_that_is_reshaped_last(site):
    inner, sentences = nets.attention()
    fed, predict = exported(site, keras.Model(inner.input, layers.Reshape((3, 1))(inner.output)))
    for size in 5, 2:
        tokens = sentences(np.random.default_rng(0), size)[0]
        np.testing.assert_allclose(predict(tokens=tokens), fed.predict(tokens, verbose=0), atol=1e-5)
    for inputs, message in [
        ({"tokens": tokens + nets.ROWS}, "could not run the model on these inputs.*out of bounds"),
        ({"words": tokens}, "takes tokens, but got words"),
        ({"tokens": tokens[:, :2]}, r"has the shape \[2,2\], but the model takes \[-1,6\]"),
        ({"tokens": tokens + 0.5}, "takes whole numbers"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            predict(**inputs)
    np.testing.assert_allclose(predict(tokens=tokens), fed.predict(tokens, verbose=0), atol=1e-5)


def test_an_export_of_the_first_release_predicts_or_is_refused_but_never_gives_zeros(site):
    """Each is a Dense layer of ones on a sparse input, with and without its bias."""
    shutil.copytree(pathlib.Path(__file__).with_name("fixtures"), site.folder, dirs_exist_ok=True)
    np.testing.assert_allclose(loaded(site, "0.1.0-biased.tflite")(words=BAGS[0]), BAGS[0].sum(1) + 1, atol=1e-5)
    with pytest.raises(RuntimeError, match=r"would lose an output of .*bare\.tflite\. Export it again"):
        loaded(site, "0.1.0-bare.tflite")(words=BAGS[0])
