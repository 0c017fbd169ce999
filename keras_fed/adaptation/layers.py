"""Reads and sets what preprocessing layers have learnt, and refuses to train with layers that have learnt nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.probes_contract import LayerInputs
from keras_fed.data.batches.signature import Signature
from keras_fed.errors import ModelError, gist
from keras_fed.keras_internals import preprocessing
from keras_fed.keras_internals.preprocessing import (
    LOOKUPS,
    WRITTEN_IN_TENSORFLOW,
    adaptable,
    feature_spaces,
    is_adapted,
    is_fixed,
)

Learnt = dict[str, Any]  # one layer's vocabulary, moments or boundaries, as JSON data


def described(layer: Any) -> str:
    """Returns the layer's class and name, for messages."""
    return f"{type(layer).__name__} {layer.name!r}"


def id_count(layer: Any) -> int | None:
    """Returns the number of ids that an adapted layer gives out, or None if its output is not ids."""
    if isinstance(layer, keras.layers.Normalization) or preprocessing.lookup_of(layer).output_mode != "int":
        return None
    return layer.vocabulary_size() if isinstance(layer, LOOKUPS) else len(layer.bin_boundaries) + 1


def learnt(model: Any) -> list[Learnt | None]:
    """Returns what each adaptable layer has learnt, with None for one that is unadapted or fixed."""
    return [_learnt(layer) if is_adapted(layer) and not is_fixed(layer) else None for layer in adaptable(model)]


def _learnt(layer: Any) -> Learnt:
    if isinstance(layer, keras.layers.Discretization):
        return {"boundaries": [float(boundary) for boundary in layer.bin_boundaries]}
    if isinstance(layer, keras.layers.Normalization):
        mean, variance, count = (np.asarray(weight.numpy()).tolist() for weight in preprocessing.moment_weights(layer))
        return {"mean": mean, "variance": variance, "count": count, "rank": len(layer.mean.shape)}
    lookup = preprocessing.lookup_of(layer)
    words = [word.item() if isinstance(word, np.generic) else word for word in lookup.get_vocabulary(False)]
    start = preprocessing.special_count(lookup)
    has_idf = lookup.output_mode == "tf_idf"
    idf = np.asarray(lookup.idf_weights_const)[start : start + len(words)].tolist() if has_idf else None
    return {"vocabulary": words, "idf": idf}


def apply(model: Any, given: Sequence[Learnt | None]) -> None:
    """Gives the model what `learnt` returned for a copy of it, or raises a `ModelError` and changes nothing."""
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
    """Gives one layer its vocabulary, moments or boundaries."""
    try:
        if isinstance(layer, keras.layers.Discretization):
            preprocessing.set_boundaries(layer, [float(boundary) for boundary in what["boundaries"]])
        elif isinstance(layer, keras.layers.Normalization):
            _set_moments(layer, what)
        else:
            _set_vocabulary(preprocessing.lookup_of(layer), what)
    except (ValueError, RuntimeError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ModelError(
            f"{described(layer)} cannot take the result of adapt ({gist(error)}). Make it anew."
        ) from error


def _set_vocabulary(lookup: Any, what: Learnt) -> None:
    if isinstance(lookup, keras.layers.StringLookup):  # in a string array, each would be as long as the longest
        tokens = np.array([word.encode(lookup.encoding) for word in what["vocabulary"]], object)
    else:
        tokens = np.array(what["vocabulary"], np.int64)
    preprocessing.set_vocabulary(lookup, tokens, None if what["idf"] is None else np.array(what["idf"], np.float32))


def _set_moments(layer: keras.layers.Normalization, what: Learnt) -> None:
    mean, variance = np.array(what["mean"], float), np.array(what["variance"], float)
    if not layer.built:
        shape: list[int | None] = [None] * what["rank"]
        for axis, size in zip(sorted(axis % len(shape) for axis in layer.axis), mean.shape, strict=True):
            shape[axis] = size
        layer.build(tuple(shape))
    # Keras 3's own adapt leaves the count at 0. Only the count can tell moments of exactly 0 and 1 from none at all.
    needs_count = not keras_internals.KERAS3 or (np.all(mean == 0) and np.all(variance.astype(np.float32) == 1))
    _assign_moments(layer, [mean, variance, np.array(what["count"] if needs_count else 0)])


def _assign_moments(layer: keras.layers.Normalization, values: Sequence[Any]) -> None:
    for weight, value in zip(preprocessing.moment_weights(layer), values, strict=True):
        keras_internals.storage(weight).assign(np.asarray(value, keras_internals.dtype_of(weight)))
        backends.active().devices.mirror([weight])
    layer.finalize_state()


def complete_spaces(model: Any, changed: Sequence[Any]) -> None:
    """Makes the encoders of each `FeatureSpace` that holds a changed layer, once all of its layers are adapted."""
    for space in feature_spaces(model):
        inside = adaptable(space)
        if all(map(is_adapted, inside)) and (
            not preprocessing.is_complete(space) or set(map(id, inside)) & set(map(id, changed))
        ):
            preprocessing.complete(space)


@contextlib.contextmanager
def undone_on_error(model: Any) -> Iterator[None]:
    """Returns a scope that, if its block raises, gives every layer back what it had learnt before."""
    with contextlib.ExitStack() as undo:
        for space in feature_spaces(model):
            if not preprocessing.is_complete(space):
                undo.callback(preprocessing.reopen, space)
        for layer in adaptable(model):
            if not is_fixed(layer):
                undo.callback(_restorer(layer))
        yield
        undo.pop_all()


def _restorer(layer: Any) -> Callable[[], None]:
    if isinstance(layer, LOOKUPS):
        return preprocessing.lookup_restorer(preprocessing.lookup_of(layer))
    if isinstance(layer, keras.layers.Discretization):
        return functools.partial(preprocessing.set_boundaries, layer, layer.bin_boundaries)
    before = [weight.numpy() for weight in preprocessing.moment_weights(layer)] if layer.built else [0, 1, 0]

    def restore() -> None:
        if layer.built:
            pairs = zip(before, preprocessing.moment_weights(layer), strict=True)
            _assign_moments(layer, [np.broadcast_to(value, tuple(weight.shape)) for value, weight in pairs])

    return restore


def _unusable(model: keras.Model) -> list[Any]:
    """Returns the lookups without a vocabulary, and the discretizations without boundaries."""
    found = [layer for layer in adaptable(model) if not isinstance(layer, keras.layers.Normalization)]
    return [layer for layer in found if not is_adapted(layer)]


def hinders_calls(model: keras.Model) -> bool:
    """Returns whether the model has unadapted layers that cannot even be called."""
    return bool(_unusable(model)) or not all(map(preprocessing.is_complete, feature_spaces(model)))


def check_adapted(model: keras.Model, signature: Signature) -> None:
    """Raises if the model calls a lookup, a `Discretization` or a `FeatureSpace` that has not been adapted."""
    if preprocessing.has_unbuilt_normalization(model):
        backends.active().probes.trace_layers(model, signature)  # this builds it outside of any trace
    _check_backend(model, signature)
    found = _called(model, signature, _unusable(model))
    for space in feature_spaces(model):
        if not preprocessing.is_complete(space):
            found += [layer for layer in adaptable(space) if not is_adapted(layer) and layer not in found]
    if found:
        raise unadapted_error(found)


def _check_backend(model: keras.Model, signature: Signature) -> None:
    """Raises if a model on JAX calls a layer that computes in TensorFlow. Keras cannot train that either."""
    found = [layer for layer in keras_internals.layers(model) if isinstance(layer, WRITTEN_IN_TENSORFLOW)]
    if found and keras.backend.backend() == "jax":
        refuse_on_jax(found, backends.active().probes.trace_layers(model, signature))


def refuse_on_jax(candidates: Sequence[Any], traced: LayerInputs) -> None:
    """Raises if the backend is JAX, and one of these layers is called in the trace and computes in TensorFlow."""
    found = [layer for layer in candidates if isinstance(layer, WRITTEN_IN_TENSORFLOW)]
    found = [layer for layer in found if traced.calls_of([layer]) or layer in traced.hidden]
    if found and keras.backend.backend() == "jax":
        raise ModelError(
            f"{_listed(found)} TensorFlow's ops inside, which Keras cannot train through on the jax backend. Take such "
            "layers out of the model and apply them to the data in clients.map, after kf.adapt(layer, clients, "
            "column=...) if they need it. Or set KERAS_BACKEND=tensorflow."
        )


def unadapted_error(found: list[Any]) -> ModelError:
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
    """Raises if the model calls a `Normalization` without moments. A model may be built before it gets them.

    Args:
        local: The positions of the local weights. Clients may set such moments for themselves.
    """
    weights = keras_internals.weights(model)
    own = {id(weights[i]) for i in local}
    built = [layer for layer in adaptable(model) if isinstance(layer, keras.layers.Normalization) and layer.built]
    bare = [layer for layer in built if not is_adapted(layer) and id(layer.adapt_mean) not in own]
    if found := _called(model, signature, bare):
        raise ModelError(
            f"{_listed(found)} not been adapted, so values would pass through unscaled. Call fed.adapt(clients) "
            "first, or make the layer with `mean=` and `variance=`, as a private run must."
        )


def _called(model: keras.Model, signature: Signature, found: list[Any]) -> list[Any]:
    """Returns these layers, without those that the model is known never to call."""
    if found and not keras_internals.overrides(model, "train_step"):
        traced = backends.active().probes.trace_layers(model, signature)
        if traced.error is None and not traced.blocking:
            return [layer for layer in found if traced.calls_of([layer]) or layer in traced.hidden]
    return found


def _listed(found: list[Any]) -> str:
    more = f" and {len(found) - 10} more layers" * (len(found) > 10)
    return f"{', '.join(map(described, found[:10]))}{more} {'has' if len(found) == 1 else 'have'}"
