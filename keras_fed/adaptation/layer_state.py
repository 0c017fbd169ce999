"""Saves and restores what preprocessing layers keep outside their weights.

That is vocabularies, bin boundaries, and the copies of its moments that a `Normalization` computes with.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.keras_internals import preprocessing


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
    """Returns the vocabulary or the boundaries of each layer that has them, as plain lists in the model's order."""
    return [_of(layer) for layer in _layers(model)]


def fits(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether the model has the kinds of layers that `stored` was captured from, in that order."""
    ours = [isinstance(layer, keras.layers.Discretization) for layer in _layers(model)]
    return ours == ["boundaries" in learnt for learnt in stored]


def restore(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> None:
    """Gives the model's layers what `capture` returned."""
    for layer, learnt in zip(_layers(model), stored, strict=False):
        if "boundaries" in learnt:
            layer.bin_boundaries = learnt["boundaries"]
        elif learnt["vocabulary"] is not None and learnt != _of(layer):
            words = learnt["vocabulary"]
            layer.set_vocabulary(words, learnt["idf"] and learnt["idf"][: len(words)])
    for space in preprocessing.feature_spaces(model):  # its moments are weights, and are loaded later
        inside = [
            layer for layer in preprocessing.adaptable(space) if not isinstance(layer, keras.layers.Normalization)
        ]
        if not preprocessing.is_complete(space) and all(map(preprocessing.is_adapted, inside)):
            preprocessing.complete(space)


def for_resuming(model: keras.Model, stored: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], list[str]]:
    """Returns what to `restore` when a run is resumed, and a description of each layer whose own state is overruled.

    A layer keeps its own vocabulary if that only appends words to the stored one.
    """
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
    """Returns the hash table of each vocabulary that is longer than the stored one, with the stored size."""
    sizes = [len(learnt.get("vocabulary") or ()) for learnt in stored]
    pairs = zip(_layers(model), sizes, strict=True)
    return [(layer.lookup_table, size) for layer, size in pairs if size and layer.vocabulary_size() > size]


def _extends(layer: Any, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Returns whether every stored word keeps its id and its idf weight."""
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
    """Returns whether a layer computes with a copy of this weight, which `refresh` makes anew."""
    if keras_internals.path(weight).rpartition("/")[2] not in ("mean", "variance"):
        return False
    holders = [layer for layer in keras_internals.layers(model) if isinstance(layer, keras.layers.Normalization)]
    return any(held is weight for layer in holders for held in layer.weights)


def refresh(model: keras.Model) -> None:
    """Makes each `Normalization` copy its moments again. Call it after assigning weights."""
    for layer in keras_internals.layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def refresh_stale(model: keras.Model) -> None:
    """Refreshes each `Normalization` whose copies differ from its weights, as after Keras 3's `set_weights`."""
    for layer in keras_internals.layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built and layer.input_mean is None:
            for copy, weight in (layer.mean, layer.adapt_mean), (layer.variance, layer.adapt_variance):
                if keras_internals.is_symbolic(copy) or _is_stale(copy, np.ravel(weight.numpy())):
                    layer.finalize_state()


def _is_stale(tensor: Any, values: np.ndarray) -> bool:
    copy = np.ravel(keras.ops.convert_to_numpy(tensor) if keras_internals.KERAS3 else tensor)
    return not np.array_equal(copy, values.astype(copy.dtype), equal_nan=True)
