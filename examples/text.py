"""Trains a recurrent text model on examples of very unequal length, batched by length so that little is padded.

The texts are the docstrings of Python's standard library, with each module as a client. The task is to tell whether
one describes a class or a function.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import ast
import pathlib
import re
import warnings
import zlib

import keras
import numpy as np

import keras_fed as kf

WORDS = 2**16


def docstrings(path):
    """As (word ids, labels). Id 0 is left for padding."""
    nodes = [n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ClassDef | ast.FunctionDef)]
    texts = [(re.findall(r"[a-z]+", (ast.get_docstring(node) or "").lower())[:200], node) for node in nodes]
    texts = [(words, node) for words, node in texts if words]
    x = [np.array([1 + zlib.crc32(word.encode()) % (WORDS - 1) for word in words]) for words, _ in texts]
    return x, np.array([isinstance(node, ast.ClassDef) for _, node in texts], "float32")


def main():
    warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask")  # no layer after the GRU needs it
    keras.utils.set_random_seed(0)
    modules = kf.Clients({path.stem: docstrings(path) for path in pathlib.Path(ast.__file__).parent.glob("*.py")})
    modules = modules.filter(lambda _, data: len(data[1]) >= 10)
    print(modules.describe().to_string(), "\n")
    train, test = modules.split_clients(0.2)

    words = keras.Input((None,), dtype="int32", name="words")
    state = keras.layers.GRU(16, go_backwards=True)(keras.layers.Embedding(WORDS, 16, mask_zero=True)(words))
    model = keras.Model(words, keras.layers.Dense(1, activation="sigmoid")(state))
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])

    fed = kf.FederatedModel.from_keras(model, aggregation="row_mean")
    fed.fit(train, rounds=30, clients_per_round=15, batch_size=8, sampler=kf.samplers.BucketByLength())
    print(f"\nAUC for {len(test)} modules that took no part: {fed.evaluate(test, verbose=0)['auc']:.4f}")


if __name__ == "__main__":
    main()
