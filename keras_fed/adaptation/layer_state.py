"""What preprocessing layers have learnt from data and keep outside their weights: vocabularies and bin boundaries."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.adaptation import layers
from keras_fed.backends.config import Selection
from keras_fed.keras_internals import preprocessing as backend


def _layers(model: keras.Model) -> list[Any]:
    kinds = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.Discretization
    return [layer for layer in keras_internals.layers(model) if isinstance(layer, kinds)]


def _of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, keras.layers.Discretization):
        return {"boundaries": None if layer.bin_boundaries is None else list(map(float, layer.bin_boundaries))}
    if not layer.lookup_table.size():
        return {"vocabulary": None, "idf": None}
    words = [word.item() if isinstance(word, np.generic) else word for word in layer.get_vocabulary()]
    idf = np.asarray(layer.idf_weights_const).tolist() if layer.output_mode == "tf_idf" else None
    return {"vocabulary": words, "idf": idf}


def capture(model: keras.Model) -> list[dict[str, Any]]:
    """Plain lists, for each such layer in the model's order."""
    return [_of(layer) for layer in _layers(model)]


def fits(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> bool:
    ours = [isinstance(layer, keras.layers.Discretization) for layer in _layers(model)]
    return ours == ["boundaries" in learnt for learnt in stored]


def restore(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> None:
    for layer, learnt in zip(_layers(model), stored, strict=False):
        if "boundaries" in learnt:
            layer.bin_boundaries = learnt["boundaries"]
        elif learnt["vocabulary"] is not None and learnt != _of(layer):
            words = learnt["vocabulary"]
            layer.set_vocabulary(words, learnt["idf"] and learnt["idf"][: len(words)])
    for space in layers.feature_spaces(model):  # its moments are weights, which come once it is built
        inside = [layer for layer in layers.adaptable(space) if not isinstance(layer, keras.layers.Normalization)]
        if not backend.is_complete(space) and all(map(layers.is_adapted, inside)):
            backend.complete(space)


def for_resuming(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], list[str]]:
    """What to restore so that a vocabulary which extends the stored one stays, and what that overrules, in words."""
    chosen: list[Mapping[str, Any]] = []
    overruled = []
    for layer, theirs in zip(_layers(model), stored, strict=True):
        ours = _of(layer)
        if not any(theirs.values()) or _extends(layer, ours, theirs):
            chosen.append(ours)
            continue
        chosen.append(theirs)
        if any(ours.values()) and ours != theirs:
            overruled.append(f"layer {layer.name!r} has {_difference(ours, theirs)}")
    return chosen, overruled


def extended(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> list[tuple[Any, int]]:
    """The hash table of each vocabulary that is longer than the stored one, with the stored size."""
    sizes = [len(learnt.get("vocabulary") or ()) for learnt in stored]
    pairs = zip(_layers(model), sizes, strict=True)
    return [(layer.lookup_table, size) for layer, size in pairs if size and layer.vocabulary_size() > size]


def _extends(layer: Any, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether every stored word keeps its id and its idf weight."""
    words = theirs.get("vocabulary")
    if not words or (ours["vocabulary"] or [])[: len(words)] != words:
        return False
    known = slice(layer.num_oov_indices, len(words))  # unknown words get the mean weight of the others
    return (ours["idf"] or [])[known] == (theirs["idf"] or [])[known]


def _difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    key = next(key for key in ours if ours[key] != theirs[key])
    what = {"vocabulary": "word", "idf": "idf weight", "boundaries": "bin boundary"}[key]
    for index, (our, their) in enumerate(zip(ours[key] or (), theirs[key] or (), strict=False)):
        if our != their:
            return f"the {what} {our!r} at position {index}, where the checkpoint has {their!r}"
    return f"{len(ours[key] or ())} entries in its {key}, where the checkpoint has {len(theirs[key] or ())}"


def copies(model: keras.Model, weight: Any) -> bool:
    """Whether a layer computes with a copy of this weight, which `refresh` makes anew."""
    if keras_internals.path(weight).rpartition("/")[2] not in ("mean", "variance"):
        return False
    holders = [layer for layer in keras_internals.layers(model) if isinstance(layer, keras.layers.Normalization)]
    return any(held is weight for layer in holders for held in layer.weights)


@contextlib.contextmanager
def local_moments(model: keras.Model, local: Selection) -> Iterator[None]:
    """While a step is traced or run, a `Normalization` among the `local` weights uses each client's own moments."""

    def is_local(layer: Any) -> bool:  # asked during the call, which may be the one that builds the layer
        weights = keras_internals.weights(model)
        return any(weights[i] is weight for i in local(model) for weight in (layer.adapt_mean, layer.adapt_variance))

    with contextlib.ExitStack() as stack:
        for layer in keras_internals.layers(model) if local else ():
            if isinstance(layer, keras.layers.Normalization):
                stack.enter_context(backend.reading_moments(layer, functools.partial(is_local, layer)))
        yield


def refresh(model: keras.Model) -> None:
    """To be called after weights have been assigned."""
    for layer in keras_internals.layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def refresh_stale(model: keras.Model) -> None:
    """Under Keras 3, a `Normalization` goes on with its old moments after `set_weights`."""
    for layer in keras_internals.layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built and layer.input_mean is None:
            for copy, weight in (layer.mean, layer.adapt_mean), (layer.variance, layer.adapt_variance):
                values = np.ravel(weight.numpy()).astype(copy.dtype.as_numpy_dtype)
                if keras_internals.is_symbolic(copy) or not np.array_equal(np.ravel(copy), values, equal_nan=True):
                    layer.finalize_state()
