"""Models as teams write them for production. The data is synthetic, and only its shapes and skew matter.

Keras is imported where a model is built, since some peers' environments do not have it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from workload import Workload

_BINARY, _CLASSES = "binary_crossentropy", "sparse_categorical_crossentropy"


def ranking(tables: int = 26) -> Workload:
    """A click-through ranker: 26 tables, 13 numbers, dropout, Adagrad and AUC."""
    rng, rows = np.random.default_rng(0), [10 ** (2 + i % 4) for i in range(tables)]

    def build() -> Any:
        import keras
        from keras import layers

        inputs = {f"c{i}": keras.Input((), dtype="int32", name=f"c{i}") for i in range(tables)}
        parts = [layers.Embedding(n, 16)(inputs[f"c{i}"]) for i, n in enumerate(rows)]
        inputs["numbers"] = keras.Input((13,), name="numbers")
        x = layers.Concatenate()([*parts, layers.Dense(16, activation="relu")(inputs["numbers"])])
        for width in (128, 64):
            x = layers.Dropout(0.1)(layers.Dense(width, activation="relu")(x))
        return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))

    def client(n: int) -> tuple[Any, np.ndarray]:
        x = {f"c{i}": _skewed(rng, r, (n,)) for i, r in enumerate(rows)} | {"numbers": rng.random((n, 13), "float32")}
        return x, _labels(rng, n, 0.2)

    clients = [client(n) for n in _sizes(rng, 500, 60)]
    return Workload("ranking", build, _BINARY, 0.05, 32, 50, clients, "Adagrad", metrics=("AUC",))


def tiny_clients() -> Workload:
    """Phones: 1,000 clients a round, most with fewer examples than one batch."""
    rng = np.random.default_rng(0)
    clients = [(_skewed(rng, 200_000, (n, 8)), _labels(rng, n)) for n in _sizes(rng, 5000, 6)]
    return Workload(
        "tiny_clients", lambda: _pooled(8, 200_000, 16, 32), _BINARY, 0.1, 32, 1000, clients, metrics=("accuracy",)
    )


def attention() -> Workload:
    """A two-block transformer over item histories, with dropout and Adam."""
    rng = np.random.default_rng(0)

    def build() -> Any:
        import keras
        from keras import layers

        items = keras.Input((32,), dtype="int32")
        x = layers.Embedding(100_000, 32)(items)
        for _ in range(2):
            attended = layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x, use_causal_mask=True)
            x = layers.LayerNormalization()(x + attended)
            x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, activation="gelu")(x)))
        return keras.Model(items, layers.Dense(1, activation="sigmoid")(x[:, -1]))

    clients = [(_skewed(rng, 100_000, (n, 32)), _labels(rng, n)) for n in _sizes(rng, 300, 40)]
    return Workload("attention", build, _BINARY, 1e-3, 16, 20, clients, "Adam")


def residual() -> Workload:
    """A small residual network with BatchNorm and momentum, on 32 x 32 colour images."""
    rng = np.random.default_rng(0)

    def build() -> Any:
        import keras
        from keras import layers

        x = image = keras.Input((32, 32, 3))
        for width in (16, 32, 64):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, 2, padding="same")(x)))
            x = layers.ReLU()(x + layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
        return keras.Model(image, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x)))

    clients = [(rng.random((100, 32, 32, 3), "float32"), rng.integers(10, size=100)) for _ in range(50)]
    return Workload("residual", build, _CLASSES, 0.05, 20, 10, clients, "SGD", {"momentum": 0.9}, ("accuracy",))


def next_character() -> Workload:
    """An LSTM that predicts each next character, on batches of four."""
    rng = np.random.default_rng(0)

    def build() -> Any:
        import keras
        from keras import layers

        text = keras.Input((80,), dtype="int32")
        states = layers.LSTM(64, return_sequences=True)(layers.Embedding(90, 8)(text))
        return keras.Model(text, layers.Dense(90, activation="softmax")(states))

    lines = [rng.integers(90, size=(n, 81), dtype="int32") for n in _sizes(rng, 200, 16)]
    clients = [(line[:, :-1], line[:, 1:]) for line in lines]
    return Workload("next_character", build, _CLASSES, 1.0, 4, 10, clients, metrics=("accuracy",))


def adaptive_server() -> Workload:
    """A table of a million rows, with Adam on the server, as in FedAdam."""
    rng = np.random.default_rng(0)
    clients = [(_skewed(rng, 10**6, (64, 20)), _labels(rng, 64)) for _ in range(500)]
    return Workload(
        "adaptive_server", lambda: _pooled(20, 10**6, 32, 64), _BINARY, 0.5, 16, 100, clients, server=("Adam", 0.01)
    )


WORKLOADS = (ranking, tiny_clients, attention, residual, next_character, adaptive_server)


def _pooled(ids_per_example: int, rows: int, width: int, hidden: int) -> Any:
    import keras
    from keras import layers

    ids = keras.Input((ids_per_example,), dtype="int32")
    mean = layers.GlobalAveragePooling1D()(layers.Embedding(rows, width)(ids))
    return keras.Model(ids, layers.Dense(1, activation="sigmoid")(layers.Dense(hidden, activation="relu")(mean)))


def _skewed(rng: np.random.Generator, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    return (((rows ** rng.random(shape)).astype("int64") - 1) * 7919 % rows).astype("int32")


def _labels(rng: np.random.Generator, count: int, share: float = 0.5) -> np.ndarray:
    return (rng.random((count, 1)) < share).astype("float32")


def _sizes(rng: np.random.Generator, count: int, median: int) -> np.ndarray:
    return np.clip(rng.lognormal(np.log(median), 0.8, count), 2, 20 * median).astype(int)
