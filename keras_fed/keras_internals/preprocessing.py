"""The private state of Keras's preprocessing layers, and how a layer comes to be built."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.keras_internals.variables import attributes
from keras_fed.keras_internals.version import AUTOGRAPH, KERAS3


def lookup_of(layer: Any) -> Any:
    """The lookup that holds the vocabulary of a `TextVectorization`, or else the layer itself."""
    return layer._lookup_layer if isinstance(layer, keras.layers.TextVectorization) else layer


def tokenize(layer: keras.layers.TextVectorization, text: Any) -> Any:
    """Standardizes and splits the text, and forms its n-grams."""
    return layer._preprocess(text)


def was_given_vocabulary(lookup: Any) -> bool:
    return bool(lookup._has_input_vocabulary)


def special_count(lookup: Any) -> int:
    """The number of ids that stand for the mask and for unknown tokens."""
    return lookup._token_start_index()


def set_vocabulary(lookup: Any, tokens: np.ndarray, idf: np.ndarray | None) -> None:
    if not lookup.lookup_table.size():
        lookup._frozen_vocab_size = None  # a config notes the size even of an empty vocabulary
    lookup.set_vocabulary(tokens, idf)


def lookup_restorer(lookup: Any) -> Callable[[], None]:
    """A function that gives the lookup back its present vocabulary, even if that is none."""
    names = ("lookup_table", "_frozen_vocab_size", "idf_weights", "idf_weights_const")
    before = {name: getattr(lookup, name) for name in names if hasattr(lookup, name)}

    def restore() -> None:
        for name in names:
            if name in before:
                setattr(lookup, name, before[name])
            else:
                vars(lookup).pop(name, None)
        if "idf_weights" in before:
            lookup.idf_weights.assign(before["idf_weights_const"])

    return restore


def any_vocabulary(lookup: Any) -> contextlib.AbstractContextManager[None]:
    """Lets a lookup without a vocabulary be called in any output mode."""
    size = special_count(lookup) + 1
    with tf.init_scope():
        idf = tf.ones(lookup.max_tokens if lookup.pad_to_max_tokens else size, keras.backend.floatx())
    return attributes(lookup, _frozen_vocab_size=size, idf_weights_const=idf)


def set_boundaries(layer: keras.layers.Discretization, boundaries: list[float] | None) -> None:
    layer.bin_boundaries = boundaries
    if KERAS3 or layer.input_bin_boundaries is not None:
        return
    # Keras 2 stores a summary of the data, and derives the boundaries from it whenever weights are set or loaded.
    if not layer.built:
        layer.build(None)
    values = [*boundaries, boundaries[-1]] if boundaries else []
    layer.summary.assign([values, [1.0] * len(values)])


def uncast(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Hands the layer its inputs as they are, even under mixed precision."""
    return attributes(layer, **{"autocast" if KERAS3 else "_autocast": False})


def reading_moments(
    layer: keras.layers.Normalization, is_wanted: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Has the layer compute with its weights, and not with the copies of them that a trace would hold by value."""
    original = layer.call

    @tf.autograph.experimental.do_not_convert
    def call(*args: Any, **kwargs: Any) -> Any:
        if layer.input_mean is not None or not is_wanted():
            return original(*args, **kwargs)
        with attributes(layer, mean=None, variance=None):
            layer.finalize_state()
            return original(*args, **kwargs)

    return attributes(layer, call=call)


def is_complete(space: keras.utils.FeatureSpace) -> bool:
    return bool(space._is_adapted) or not space._list_adaptable_preprocessors()


def complete(space: keras.utils.FeatureSpace) -> None:
    """What `FeatureSpace.adapt` does once its preprocessors are adapted: it makes encoders of their sizes."""
    reopen(space)
    space._is_adapted = True
    space.get_encoded_features()
    space.built = space._sublayers_built = True


def reopen(space: keras.utils.FeatureSpace) -> None:
    space._is_adapted = space.built = space._sublayers_built = False
    space.encoded_features = None


def until_encoding(space: keras.utils.FeatureSpace, stop: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets an incomplete space call its preprocessors, and then `stop`."""
    return attributes(space, _check_if_built=lambda: None, _cross_features=stop)


@contextlib.contextmanager
def building_late(layer: Any, has_layers: bool, around: Callable[[], Any]) -> Iterator[None]:
    """Has an unbuilt layer built only when a call reaches it, inside the context that `around` gives.

    Keras builds a container by a symbolic call of all that is in it. Here it stays unbuilt instead.
    """
    build = layer._maybe_build

    @tf.autograph.experimental.do_not_convert
    def maybe_build(*args: Any) -> None:
        if not layer.built:
            with around(), tf.init_scope():
                build(*args)

    def nothing(*args: Any) -> None:
        pass

    changes: dict[str, Any] = {"_maybe_build": maybe_build}
    if isinstance(layer, keras.Sequential) or (has_layers and getattr(layer.build, "_is_default", False)):
        changes = {"_maybe_build": nothing, "built": False}
    if isinstance(layer, keras.Sequential) and not KERAS3:
        changes["_build_graph_network_for_inferred_shape"] = nothing
    with attributes(layer, **changes):
        yield


def converted(call: Callable[..., Any]) -> Callable[..., Any]:
    """A model's `call` with its Python control flow converted, where Keras does that."""
    if not AUTOGRAPH:
        return call
    from tensorflow.python.autograph.impl import api

    return api.convert(recursive=True, user_requested=False)(call)
