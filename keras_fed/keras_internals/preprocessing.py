"""Finds a model's preprocessing layers, and reads and changes the state that Keras keeps private in them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fed.keras_internals.models import layers, weights
from keras_fed.keras_internals.variables import attributes
from keras_fed.keras_internals.version import KERAS3, ON_TENSORFLOW
from keras_fed.plumbing.frameworks import loaded_tensorflow

if not KERAS3:
    from keras_fed.keras_internals import keras2

LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization
KINDS = *LOOKUPS, keras.layers.Normalization, keras.layers.Discretization
WRITTEN_IN_TENSORFLOW = *LOOKUPS, keras.layers.Hashing, keras.layers.HashedCrossing  # on every backend


class SparseBatch(NamedTuple):
    """The arrays of a sparse tensor."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]


class RaggedBatch(NamedTuple):
    """The arrays of a ragged tensor."""

    values: np.ndarray
    splits: Sequence[np.ndarray]  # for each ragged axis, outermost first: where each list starts, and the end


LayerBatch = np.ndarray | SparseBatch | RaggedBatch  # what a layer gets; in a masked array, the mask marks padding


def adaptable(model: Any) -> list[Any]:
    """Returns the layers that learn from data, in the model's order. A layer's *position* is its index here."""
    found = [layer for layer in layers(model) if isinstance(layer, KINDS)]
    inner = {id(lookup_of(layer)) for layer in found if isinstance(layer, keras.layers.TextVectorization)}
    return [layer for layer in found if id(layer) not in inner]


def feature_spaces(model: Any) -> list[keras.utils.FeatureSpace]:
    return [layer for layer in layers(model) if isinstance(layer, keras.utils.FeatureSpace)]


def is_fixed(layer: Any) -> bool:
    """Returns whether the layer was made with its vocabulary, moments or boundaries, so that it cannot be adapted."""
    if isinstance(layer, keras.layers.Normalization):
        return layer.input_mean is not None
    if isinstance(layer, keras.layers.Discretization):
        return layer.num_bins is None
    return bool(lookup_of(layer)._has_input_vocabulary)


def is_adapted(layer: Any) -> bool:
    """Returns whether the layer has a vocabulary, moments or boundaries, whether learnt or given."""
    if isinstance(layer, LOOKUPS):
        return bool(lookup_of(layer).lookup_table.size())
    if is_fixed(layer):
        return True
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is not None and len(layer.bin_boundaries) >= min(layer.num_bins - 1, 1)
    if not layer.built:
        return False
    mean, variance, count = (weight.numpy() for weight in moment_weights(layer))
    return bool(count or np.any(mean != 0) or np.any(variance != 1))


def has_unbuilt_normalization(model: Any) -> bool:
    """Returns whether a trace would build a `Normalization`, which would then keep tensors of that trace."""
    return any(isinstance(layer, keras.layers.Normalization) and not layer.built for layer in layers(model))


def width_is_open(layer: Any) -> bool:
    """Returns whether the shape of the layer's output depends on the vocabulary."""
    lookup = lookup_of(layer)
    return isinstance(layer, LOOKUPS) and lookup.output_mode != "int" and not lookup.pad_to_max_tokens


def moment_weights(layer: keras.layers.Normalization) -> list[Any]:
    return [layer.adapt_mean, layer.adapt_variance, layer.count]


def lookup_of(layer: Any) -> Any:
    """Returns the lookup that holds the vocabulary of a `TextVectorization`, or else the layer itself."""
    return layer._lookup_layer if isinstance(layer, keras.layers.TextVectorization) else layer


def as_arrays(tensor: Any) -> LayerBatch:
    """Converts a dense, sparse or ragged tensor to NumPy."""
    tf = loaded_tensorflow()
    if tf and isinstance(tensor, tf.SparseTensor):
        return SparseBatch(tensor.indices.numpy(), tensor.values.numpy(), tuple(tensor.dense_shape.numpy().tolist()))
    if tf and isinstance(tensor, tf.RaggedTensor):
        return RaggedBatch(tensor.flat_values.numpy(), [splits.numpy() for splits in tensor.nested_row_splits])
    return np.asarray(tensor)


def tokenize(layer: keras.layers.TextVectorization, text: LayerBatch) -> LayerBatch:
    """Standardizes and splits the text, and forms its n-grams."""
    import tensorflow as tf  # this layer needs it on every backend

    if isinstance(text, SparseBatch):
        tensor = tf.SparseTensor(text.indices, tf.constant(text.values, tf.string), text.shape)
    elif isinstance(text, RaggedBatch):
        tensor = tf.RaggedTensor.from_nested_row_splits(
            tf.constant(text.values, tf.string), text.splits, validate=False
        )
    elif np.ma.isMaskedArray(text):
        tensor = tf.ragged.boolean_mask(tf.constant(text.data, tf.string), ~np.ma.getmaskarray(text))
    else:
        tensor = tf.constant(text, tf.string)
    return as_arrays(layer._preprocess(tensor))


def special_count(lookup: Any) -> int:
    """Returns the number of ids that stand for the mask and for unknown tokens."""
    return int(lookup.mask_token is not None and lookup.output_mode == "int") + lookup.num_oov_indices


def set_vocabulary(lookup: Any, tokens: np.ndarray, idf: np.ndarray | None) -> None:
    if not lookup.lookup_table.size():
        lookup._frozen_vocab_size = None  # a config notes the size even of an empty vocabulary
    lookup.set_vocabulary(tokens, idf)


def lookup_restorer(lookup: Any) -> Callable[[], None]:
    """Returns a function that gives the lookup back its present vocabulary, even if it has none yet."""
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
    """Returns a scope in which a lookup without a vocabulary can be called in any output mode."""
    size = special_count(lookup) + 1
    idf = np.ones(lookup.max_tokens if lookup.pad_to_max_tokens else size, keras.backend.floatx())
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
    """Returns a scope in which the layer's inputs are not cast, even under mixed precision."""
    return attributes(layer, **{"autocast" if KERAS3 else "_autocast": False})


@contextlib.contextmanager
def local_moments(model: keras.Model, local: Callable[[keras.Model], Collection[int]]) -> Iterator[None]:
    """Returns a scope in which a `Normalization` with local weights uses each client's own moments.

    Args:
        local: Gives the positions of the model's local weights. It is falsy if there are none.
    """

    def is_local(layer: Any) -> bool:  # asked during the call, which may be the one that builds the layer
        listed = weights(model)
        return any(listed[i] is weight for i in local(model) for weight in (layer.adapt_mean, layer.adapt_variance))

    with contextlib.ExitStack() as stack:
        for layer in layers(model) if bool(local) else ():
            if isinstance(layer, keras.layers.Normalization):
                stack.enter_context(_reading_moments(layer, functools.partial(is_local, layer)))
        yield


def _reading_moments(
    layer: keras.layers.Normalization, is_wanted: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Makes the layer compute with its weights. By itself it uses copies, which a trace would hold as constants."""
    original = layer.call

    @unconverted
    def call(*args: Any, **kwargs: Any) -> Any:
        if layer.input_mean is not None or not is_wanted():
            return original(*args, **kwargs)
        with attributes(layer, mean=None, variance=None):
            layer.finalize_state()
            return original(*args, **kwargs)

    return attributes(layer, call=call)


def is_complete(space: keras.utils.FeatureSpace) -> bool:
    """Returns whether the space can be called, because it has been adapted or has nothing to adapt."""
    return bool(space._is_adapted) or not space._list_adaptable_preprocessors()


def complete(space: keras.utils.FeatureSpace) -> None:
    """Makes the space's encoders, as `FeatureSpace.adapt` does once the preprocessors are adapted."""
    reopen(space)
    space._is_adapted = True
    space.get_encoded_features()
    space.built = space._sublayers_built = True


def reopen(space: keras.utils.FeatureSpace) -> None:
    """Undoes `complete`."""
    space._is_adapted = space.built = space._sublayers_built = False
    space.encoded_features = None


def until_encoding(space: keras.utils.FeatureSpace, stop: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which a call of an incomplete space runs its preprocessors, and then calls `stop`."""
    return attributes(space, _check_if_built=lambda: None, _cross_features=stop)


@contextlib.contextmanager
def building_late(layer: Any, has_layers: bool, around: Callable[[], Any]) -> Iterator[None]:
    """Returns a scope in which an unbuilt layer is built only when a call reaches it, inside the scope `around()`.

    Keras would build a container by calling all of its layers symbolically. Here a container stays unbuilt.
    """
    build = layer._maybe_build

    @unconverted
    def maybe_build(*args: Any) -> None:
        if not layer.built:
            with around():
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


@contextlib.contextmanager
def creating_variables() -> Iterator[None]:
    """Returns a scope in which Keras 3 gives new variables their values at once, even while it infers shapes."""
    from keras.src.backend.common import global_state

    before = {name: global_state.get_global_attribute(name) for name in ("stateless_scope", "symbolic_scope")}
    if global_state.get_global_attribute("torch_device") == "meta":
        before["torch_device"] = "meta"
    for name in before:
        global_state.set_global_attribute(name, None)
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


def own_loss(model: keras.Model, batch: Any, training: bool) -> Any:
    """Calls a Keras 3 model and its `compute_loss`, but not its regularizers, which would pass over whole tables."""
    x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
    with attributes(model, _get_regularization_losses=list):
        return model._compute_loss(x, y, model(x, training=training), weight, training=training)


def converted(call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a model's `call` with its Python control flow converted, if this Keras does that."""
    return call if KERAS3 else keras2.converted(call)


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks one of our functions so that TensorFlow's AutoGraph leaves it alone when a layer calls it."""
    return loaded_tensorflow().autograph.experimental.do_not_convert(function) if ON_TENSORFLOW else function
