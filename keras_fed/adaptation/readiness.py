"""Keeps a model from being trained with preprocessing layers that have learnt nothing yet."""

from collections.abc import Collection
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.adaptation import layers
from keras_fed.backends.tensorflow.probes import layer_inputs
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import ModelError
from keras_fed.keras_internals import preprocessing as backend


def unusable(model: keras.Model) -> list[Any]:
    """The lookups without a vocabulary, and the discretizations without boundaries."""
    found = [layer for layer in layers.adaptable(model) if not isinstance(layer, keras.layers.Normalization)]
    return [layer for layer in found if not layers.is_adapted(layer)]


def hinders_calls(model: keras.Model) -> bool:
    return bool(unusable(model)) or not all(map(backend.is_complete, layers.feature_spaces(model)))


def check(model: keras.Model, signature: Signature) -> None:
    """Raises unless the model can be traced as it will run."""
    if any(isinstance(layer, keras.layers.Normalization) and not layer.built for layer in layers.adaptable(model)):
        layer_inputs.trace(model, signature)  # built inside the step, it would keep tensors of that one trace
    found = _called(model, signature, unusable(model))
    for space in layers.feature_spaces(model):
        if not backend.is_complete(space):
            found += [layer for layer in layers.adaptable(space) if not layers.is_adapted(layer) and layer not in found]
    if found:
        raise error(found)


def error(found: list[Any]) -> ModelError:
    inverted = [layer for layer in found if getattr(layer, "invert", False)]
    if inverted:
        return ModelError(
            f"{_listed(inverted)} no vocabulary, and an inverted lookup gets ids, from which it can learn none. Call "
            "kf.adapt(layer, clients, column=...) on the tokens, or layer.set_vocabulary(...)."
        )
    return ModelError(
        f"{_listed(found)} not been adapted, so all values would look alike to the model. Call fed.adapt(clients) "
        "first, or kf.adapt(layer, clients, column=...) before you build the model."
    )


def check_moments(model: keras.Model, signature: Signature, local: Collection[int]) -> None:
    """Raises if a `Normalization` has no moments. Those are weights, so a model may be built before it gets them.

    `local` has the positions of local weights, which clients may set for themselves.
    """
    weights = keras_internals.weights(model)
    own = {id(weights[i]) for i in local}
    built = [
        layer for layer in layers.adaptable(model) if isinstance(layer, keras.layers.Normalization) and layer.built
    ]
    bare = [layer for layer in built if not layers.is_adapted(layer) and id(layer.adapt_mean) not in own]
    if found := _called(model, signature, bare):
        raise ModelError(
            f"{_listed(found)} not been adapted, so values would pass through unscaled. Call fed.adapt(clients) "
            "first, or make the layer with `mean=` and `variance=`, as a private run must."
        )


def _called(model: keras.Model, signature: Signature, found: list[Any]) -> list[Any]:
    """Without the layers that the model is known to hold and never call, which do no harm."""
    if found and not keras_internals.overrides(model, "train_step"):
        traced = layer_inputs.trace(model, signature)
        if traced.error is None and not traced.blocking:
            return [layer for layer in found if traced.of([layer]) or layer in traced.hidden]
    return found


def _listed(found: list[Any]) -> str:
    more = f" and {len(found) - 10} more layers" * (len(found) > 10)
    return f"{', '.join(map(layers.described, found[:10]))}{more} {'has' if len(found) == 1 else 'have'}"
