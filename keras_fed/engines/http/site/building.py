"""Builds the model of an offer, from its checked config or with one of the site's own builders."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.engines.http.protocol import offers, tasks
from keras_fed.engines.http.site import stock_config
from keras_fed.engines.http.site.stock_config import NotStock
from keras_fed.errors import gist


def from_config(described: Mapping[str, Any], max_weights: int) -> keras.Model:
    """Returns the compiled model of an offer, or raises `NotStock`. Its optimizer comes with the first task."""
    config, compiled = described["model"], described["compile"]
    if config is None or compiled is None:
        raise NotStock("it has no config that rebuilds it, as when two of its parts share a layer")
    if not isinstance(compiled, dict) or list(compiled) != list(offers.COMPILED):
        raise NotStock("its config is malformed")
    for part in config, list(compiled.values()):
        stock_config.check(part, max_weights)
    try:
        with bounded(max_weights):
            model = keras.saving.deserialize_keras_object(config, safe_mode=True)
            model.compile(optimizer="sgd", **keras.saving.deserialize_keras_object(compiled, safe_mode=True))
        tasks.freeze_layers(described["settings"]["frozen_layers"], model)
    except Exception as error:
        raise _cause(error) or NotStock(f"Keras cannot build it at the site ({gist(error):.300})") from None
    check_sizes(model, max_weights)
    return model


def check_sizes(model: keras.Model, max_weights: int) -> None:
    """Raises if a model has too many weights, or a layer whose output for one example is huge."""
    if (size := sum(math.prod(weight.shape) for weight in keras_internals.weights(model))) > max_weights:
        raise stock_config.too_large(size, max_weights)
    for step in (step for layer in keras_internals.layers(model) for step in getattr(layer, "operations", [layer])):
        for shape in output_shapes(step):
            if math.prod(filter(None, shape)) > stock_config.MAX_EXAMPLE:
                raise NotStock(f"its layer {step.name!r:.60} has the huge shape {shape}")


def output_shapes(layer: Any) -> list[tuple[int | None, ...]]:
    """Returns the shapes that a layer gives, or none if it has not been called."""
    try:
        return [tuple(output.shape) for output in keras.tree.flatten(layer.output) if output is not None]
    except (AttributeError, ValueError):
        return []


@contextlib.contextmanager
def bounded(max_weights: int) -> Iterator[None]:
    """Refuses a variable, before it takes any memory, if those of the block would have too many values together."""
    total = 0

    def count(variable: Any, shape: tuple[int, ...], dtype: Any, initializer: Any) -> Any:
        nonlocal total
        if (total := total + math.prod(shape)) > max_weights + 2**20:  # metrics and seeds have variables too
            raise stock_config.too_large(total, max_weights)
        return initializer

    with keras_internals.replacing_initializers(count):
        yield


def _cause(error: BaseException | None) -> NotStock | None:
    """Returns our own refusal, if this error is one, or Keras has wrapped one in it."""
    return error if error is None or isinstance(error, NotStock) else _cause(error.__context__)
