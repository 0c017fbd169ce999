"""The layers of a model that learn from data: whether they have, what they have learnt, and how they take it in."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.adaptation.statistic import Learnt
from keras_fed.data import names
from keras_fed.errors import ModelError, gist
from keras_fed.keras_internals import preprocessing as backend

LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization
KINDS = *LOOKUPS, keras.layers.Normalization, keras.layers.Discretization
# By `Normalization`: the columns that it was adapted to, and its means then, which show whether that still holds.
_COLUMNS: weakref.WeakKeyDictionary[Any, tuple[tuple[str, ...], np.ndarray]] = weakref.WeakKeyDictionary()


def adaptable(model: Any) -> list[Any]:
    """The layers of these kinds, in the model's order. A layer's *position* is its index here."""
    found = [layer for layer in keras_internals.layers(model) if isinstance(layer, KINDS)]
    inner = {id(backend.lookup_of(layer)) for layer in found if isinstance(layer, keras.layers.TextVectorization)}
    return [layer for layer in found if id(layer) not in inner]


def feature_spaces(model: Any) -> list[keras.utils.FeatureSpace]:
    return [layer for layer in keras_internals.layers(model) if isinstance(layer, keras.utils.FeatureSpace)]


def described(layer: Any) -> str:
    return f"{type(layer).__name__} {layer.name!r}"


def is_fixed(layer: Any) -> bool:
    """Whether it was given its vocabulary, moments or boundaries when it was made, so that Keras will not adapt it."""
    if isinstance(layer, keras.layers.Normalization):
        return layer.input_mean is not None
    if isinstance(layer, keras.layers.Discretization):
        return layer.num_bins is None
    return backend.was_given_vocabulary(backend.lookup_of(layer))


def is_adapted(layer: Any) -> bool:
    if isinstance(layer, LOOKUPS):
        return bool(backend.lookup_of(layer).lookup_table.size())
    if is_fixed(layer):
        return True
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is not None and len(layer.bin_boundaries) >= min(layer.num_bins - 1, 1)
    if not layer.built:
        return False
    mean, variance, count = (weight.numpy() for weight in _moments(layer))
    return bool(count or np.any(mean != 0) or np.any(variance != 1))


def note_columns(layer: Any, columns: Sequence[Any]) -> None:
    """Records which column each feature of a newly adapted `Normalization` was, if there are several with names."""
    keys = names.keys_of(tuple(columns))
    has_features = isinstance(layer, keras.layers.Normalization) and tuple(layer.adapt_mean.shape) == (len(keys),)
    if has_features and len(keys) > 1 and not names.are_positions(keys):
        _COLUMNS[layer] = keys, layer.adapt_mean.numpy()


def noted_columns(model: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """The layers whose moments are those of named columns, each with those names."""
    noted = [(layer, *_COLUMNS[layer]) for layer in adaptable(model) if layer in _COLUMNS] if _COLUMNS else []
    return [(layer, keys) for layer, keys, mean in noted if np.array_equal(layer.adapt_mean.numpy(), mean)]


def width_is_open(layer: Any) -> bool:
    """Whether the shape of its output depends on the vocabulary."""
    lookup = backend.lookup_of(layer)
    return isinstance(layer, LOOKUPS) and lookup.output_mode != "int" and not lookup.pad_to_max_tokens


def id_count(layer: Any) -> int | None:
    """The number of ids that an adapted layer gives out, if its output is ids."""
    if isinstance(layer, keras.layers.Normalization) or backend.lookup_of(layer).output_mode != "int":
        return None
    return layer.vocabulary_size() if isinstance(layer, LOOKUPS) else len(layer.bin_boundaries) + 1


def learnt(model: Any) -> list[Learnt | None]:
    """By position, as JSON data: what each layer has learnt, or None if it has not or was given it when it was made."""
    return [_learnt(layer) if is_adapted(layer) and not is_fixed(layer) else None for layer in adaptable(model)]


def _learnt(layer: Any) -> Learnt:
    if isinstance(layer, keras.layers.Discretization):
        return {"boundaries": [float(boundary) for boundary in layer.bin_boundaries]}
    if isinstance(layer, keras.layers.Normalization):
        mean, variance, count = (np.asarray(weight.numpy()).tolist() for weight in _moments(layer))
        return {"mean": mean, "variance": variance, "count": count, "rank": len(layer.mean.shape)}
    lookup = backend.lookup_of(layer)
    words = [word.item() if isinstance(word, np.generic) else word for word in lookup.get_vocabulary(False)]
    start = backend.special_count(lookup)
    has_idf = lookup.output_mode == "tf_idf"
    idf = np.asarray(lookup.idf_weights_const)[start : start + len(words)].tolist() if has_idf else None
    return {"vocabulary": words, "idf": idf}


def apply(model: Any, given: Sequence[Learnt | None]) -> None:
    """Gives a model what `learnt` says of another like it, or raises a `ModelError` and changes nothing."""
    found = adaptable(model)
    if len(found) != len(given):
        raise ModelError(f"The model has {len(found)} layers that can be adapted, and the adapted one {len(given)}.")
    with undone_on_error(model):
        changed = []
        for layer, ours, theirs in zip(found, learnt(model), given, strict=True):
            if theirs is not None and theirs != ours:
                teach(layer, theirs)
                changed.append(layer)
        complete_spaces(model, changed)


def teach(layer: Any, what: Learnt) -> None:
    try:
        if isinstance(layer, keras.layers.Discretization):
            backend.set_boundaries(layer, [float(boundary) for boundary in what["boundaries"]])
        elif isinstance(layer, keras.layers.Normalization):
            _set_moments(layer, what)
        else:
            _set_vocabulary(backend.lookup_of(layer), what)
    except (ValueError, RuntimeError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ModelError(
            f"{described(layer)} cannot take the result of adapt ({gist(error)}). Make it anew."
        ) from error


def _set_vocabulary(lookup: Any, what: Learnt) -> None:
    if isinstance(lookup, keras.layers.StringLookup):  # as objects, or each would take the room of the longest
        tokens = np.array([word.encode(lookup.encoding) for word in what["vocabulary"]], object)
    else:
        tokens = np.array(what["vocabulary"], np.int64)
    backend.set_vocabulary(lookup, tokens, None if what["idf"] is None else np.array(what["idf"], np.float32))


def _set_moments(layer: keras.layers.Normalization, what: Learnt) -> None:
    mean, variance = np.array(what["mean"], float), np.array(what["variance"], float)
    if not layer.built:
        shape: list[int | None] = [None] * what["rank"]
        for axis, size in zip(sorted(axis % len(shape) for axis in layer.axis), mean.shape, strict=True):
            shape[axis] = size
        layer.build(tuple(shape))
    # Keras 3 leaves the count at 0. It is all that can tell moments of exactly 0 and 1 from none.
    needs_count = not keras_internals.KERAS3 or (np.all(mean == 0) and np.all(variance.astype(np.float32) == 1))
    _assign_moments(layer, [mean, variance, np.array(what["count"] if needs_count else 0)])


def _assign_moments(layer: keras.layers.Normalization, values: Sequence[Any]) -> None:
    for weight, value in zip(_moments(layer), values, strict=True):
        for variable in keras_internals.mirrored_copies(weight):
            variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype))
    layer.finalize_state()


def _moments(layer: keras.layers.Normalization) -> list[Any]:
    return [layer.adapt_mean, layer.adapt_variance, layer.count]


def complete_spaces(model: Any, changed: Sequence[Any]) -> None:
    """Readies each `FeatureSpace` that holds a changed layer, once all of its layers are adapted."""
    for space in feature_spaces(model):
        inside = adaptable(space)
        if all(map(is_adapted, inside)) and (
            not backend.is_complete(space) or set(map(id, inside)) & set(map(id, changed))
        ):
            backend.complete(space)


@contextlib.contextmanager
def undone_on_error(model: Any) -> Iterator[None]:
    """If the block raises, every layer gets back what it had learnt before."""
    with contextlib.ExitStack() as undo:
        for space in feature_spaces(model):
            if not backend.is_complete(space):
                undo.callback(backend.reopen, space)
        for layer in adaptable(model):
            if not is_fixed(layer):
                undo.callback(_restorer(layer))
        yield
        undo.pop_all()


def _restorer(layer: Any) -> Callable[[], None]:
    if isinstance(layer, LOOKUPS):
        return backend.lookup_restorer(backend.lookup_of(layer))
    if isinstance(layer, keras.layers.Discretization):
        return functools.partial(backend.set_boundaries, layer, layer.bin_boundaries)
    before = [weight.numpy() for weight in _moments(layer)] if layer.built else [0, 1, 0]

    def restore() -> None:
        if layer.built:
            pairs = zip(before, _moments(layer), strict=True)
            _assign_moments(layer, [np.broadcast_to(value, tuple(weight.shape)) for value, weight in pairs])

    return restore
