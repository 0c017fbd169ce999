"""Describes a model in plain values, so that a store, a worker or a checkpoint can tell if another is the same.

Nothing is ever built from these values. They are stored in checkpoints and sent to stores, so their names and digests
must not change.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.backends.common import optimizers
from keras_fed.inspection import fingerprint
from keras_fed.inspection.fingerprint import Plain
from keras_fed.plumbing import nests
from keras_fed.plumbing.muting import muted

# The keys of a config that are not compared.
_IGNORED = {
    # These can differ between two builds of one model.
    *("name", "trainable", "seed", "module", "registered_name", "shared_object_id"),
    *("build_config", "output_shape", "shape"),
    # These come from the server.
    *("vocabulary", "vocabulary_size", "idf_weights", "bin_boundaries"),
    # These are code.
    *("function", "code", "defaults", "closure"),
}
_WIRING = re.compile(r"\.(wiring|outputs|inbound_nodes|input_layers|output_layers)\b")  # where text names a layer
_COUNT = "int64"  # the type of Keras's own counters on TensorFlow, which stands for int32 on other backends
_COMPILED = ("loss", "loss_weights", "metrics", "weighted_metrics")


def of(model: keras.Model) -> dict[str, Any]:
    """Returns what a worker's model must share with the server's."""
    counts = {id(vars(layer).get("count")) for layer in _layers(model) if isinstance(layer, keras.layers.Normalization)}
    weights = keras_internals.weights(model)
    return {
        "weights": [f"{_COUNT if id(w) in counts else _type_name(w)} of shape {tuple(w.shape)}" for w in weights],
        "vocabularies": [_digest(words) for words in layer_state.capture(model)],
        "layers": [type(layer).__name__ for layer in _layers(model)],
        "settings": {**_layer_settings(model), **{k: v for key in _COMPILED for k, v in _argument(model, key).items()}},
    }


def architecture(model: keras.Model) -> dict[str, Plain]:
    """Returns the class and the settings of each layer."""
    kinds = {f"layer {i}": type(layer).__name__ for i, layer in enumerate(_layers(model))}
    return {"the number of layers": len(kinds), **kinds, **_layer_settings(model)}


def making(model: keras.Model) -> dict[str, Plain]:
    """Returns what a resumed script must repeat, but a worker need not: initializers, precision and own code."""
    found: dict[str, Plain] = {}
    for i, layer in enumerate(_layers(model)):
        found |= fingerprint.of(layer, f"layer {i}") | {f"layer {i}.compute_dtype": str(layer.compute_dtype)}
        for name, value in vars(layer).items():
            found |= fingerprint.of(value, f"layer {i}.{name}") if name.endswith("initializer") else {}
    return found


def training(model: keras.Model) -> dict[str, dict[str, Plain]]:
    """Returns each argument of `compile` if the model has been compiled, and which of its parts are frozen."""
    layers = [i for i, layer in enumerate(_layers(model)) if not layer.trainable]
    found: dict[str, dict[str, Plain]] = {"frozen": {"the list of frozen layers": str(layers)}}
    if keras_internals.is_compiled(model):
        given = keras_internals.compile_arguments(model)
        found["optimizer"] = optimizer(model.optimizer, keras_internals.weights(model), "client_optimizer")
        found |= {key: _argument(model, key) | _own_code(given.get(key), key) for key in _COMPILED}
    return found


def optimizer(given: Any, weights: list[Any], path: str) -> dict[str, Plain]:
    """Returns the class, the rate and the other settings of each optimizer inside any wrappers."""
    stepping = optimizers.all_stepping(given, weights)
    found: dict[str, Plain] = {}
    for i, inner in enumerate(stepping):
        at, rate = f"{path}.{i}" if i else path, keras_internals.rate_setting(inner)
        found |= fingerprint.of(inner, at)
        found |= fingerprint.of(rate.numpy()[()] if keras_internals.is_variable(rate) else rate, f"{at}.learning_rate")
        for name, value in keras_internals.plain_attributes(inner).items():
            found |= {} if name.startswith("_") else fingerprint.of(value, f"{at}.{name}")
    return found


def of_config(config: Any, path: str) -> dict[str, Plain]:
    """Returns the settings in a serialized Keras object, without the names of layers."""
    found = ((at.replace(".config.", "."), value) for at, value in _flat(config, path, {}))
    return {at: value for at, value in found if not _WIRING.search(at) and not at.endswith(".jit_compile")}


def holders(model: keras.Model) -> dict[str, Any]:
    """Returns the layers and the client optimizers, by the names that a description gives them."""
    stepping = optimizers.all_stepping(getattr(model, "optimizer", None), keras_internals.weights(model))
    found = {f"client_optimizer.{i}" if i else "client_optimizer": inner for i, inner in enumerate(stepping)}
    return found | {f"layer {i}": layer for i, layer in enumerate(_layers(model))}


def _own_code(given: Any, path: str) -> dict[str, Plain]:
    """Returns what `_argument` leaves out of a loss or metric that the user has written."""
    items = [item for item in nests.leaves(given) if not isinstance(item, str | int | float | None)]
    own = [item for item in items if not getattr(item, "__module__", "").startswith("keras.")]
    return {k: v for i, item in enumerate(own) for k, v in fingerprint.of(item, f"{path}.own.{i}").items()}


def _type_name(weight: Any) -> str:
    dtype = keras_internals.dtype_of(weight)
    return "string" if dtype.hasobject else dtype.name


def _layers(model: keras.Model) -> list[Any]:
    return [layer for layer in keras_internals.layers(model) if not isinstance(layer, keras.layers.InputLayer)]


def _names(model: keras.Model) -> dict[str, str]:
    """Returns a name by position for each layer, since Keras's own differ from one making to the next."""
    names = {layer.name: f"layer {i}" for i, layer in enumerate(_layers(model))}
    return names | {layer.name: "input" for layer in keras_internals.layers(model) if layer.name not in names}


def _layer_settings(model: keras.Model) -> dict[str, Plain]:
    names = _names(model)
    return {k: v for i, layer in enumerate(_layers(model)) for k, v in _settings(layer, f"layer {i}", names)}


def _argument(model: keras.Model, key: str) -> dict[str, Plain]:
    return dict(_compiled(keras_internals.compile_arguments(model).get(key), key, _names(model)))


def _digest(words: Mapping[str, Any]) -> str:
    """Returns the digest of one layer's vocabulary, or other adapted state."""
    return fingerprint.digest(words).removeprefix(fingerprint.DIGEST)


_UNADAPTED = [_digest({"vocabulary": None, "idf": None}), _digest({"boundaries": None})]


def _settings(layer: Any, path: str, names: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Returns the config of a layer, loss or metric as pairs of a path and a value, or none if it has no config."""
    with contextlib.suppress(Exception), muted():  # a config is not required
        if not isinstance(layer, keras.Sequential):
            config = {name: value for name, value in layer.get_config().items() if name not in _IGNORED}
            if isinstance(layer, keras.metrics.IoU) and keras.backend.backend() != "tensorflow":
                config["dtype"] = _COUNT if config["dtype"] == "int32" else config["dtype"]
            config = keras.saving.serialize_keras_object(config)
            if isinstance(layer, keras.Model) and "layers" in config:  # its layers are described on their own
                numbers = {part["name"]: f"part {i}" for i, part in enumerate(config["layers"])}
                parts = [[part["class_name"], part["inbound_nodes"]] for part in config["layers"]]
                return list(_flat({"wiring": parts, "outputs": config["output_layers"]}, path, numbers))
            return list(_flat(config, path, names))
    return []


def _compiled(value: Any, path: str, names: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Yields the settings of one argument of `compile`, alike for a loss that is a name, a function or an object."""
    given = [] if value is None else value if isinstance(value, list | tuple | Mapping) else [value]
    items = {names.get(k, k): v for k, v in given.items()} if isinstance(given, Mapping) else dict(enumerate(given))
    yield f"{path}.keys", " ".join(sorted(map(str, items)))
    for key, item in items.items():
        if isinstance(item, list | tuple | Mapping):
            yield from _compiled(item, f"{path}.{key}", names)
            continue
        with contextlib.suppress(Exception):
            item = (
                (keras.losses if path.startswith("loss") else keras.metrics).get(item)
                if isinstance(item, str)
                else item
            )
        kind = item if isinstance(item, str | int | float | None) else getattr(item, "__name__", type(item).__name__)
        yield f"{path}.{key}", kind.replace("_", "").lower() if isinstance(kind, str) else kind
        if hasattr(item, "get_config"):
            config = dict(_settings(item, f"{path}.{key}", names))
            yield from ((at, "sum_over_batch_size" if setting == "auto" else setting) for at, setting in config.items())
        elif inspect.isfunction(item):
            defaults = {name: parameter.default for name, parameter in inspect.signature(item).parameters.items()}
            plain = {
                name: default
                for name, default in defaults.items()
                if isinstance(default, bool | int | float | str | None)
            }
            yield from _flat({**plain, "reduction": "sum_over_batch_size"}, f"{path}.{key}", names)


def _flat(value: Any, path: str, names: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Yields a config as pairs of a path and a value.

    A list or an object gets a pair for its own path too, so that it differs from a None in the other model.
    """
    if isinstance(value, Mapping):
        if "class_name" in value:
            yield path, value["class_name"]
        for key, item in value.items() if value.get("class_name") != "__lambda__" else ():
            if key not in _IGNORED and not key.endswith(("initializer", "input_shape", "batch_shape")):
                yield from _flat(item, f"{path}.{key}", names)
    elif isinstance(value, list | tuple):
        long = len(value) > 8 and not any(isinstance(item, Mapping | list | tuple) for item in value)
        yield path, fingerprint.digest(value) if long else f"{len(value)} items"
        yield from (pair for i, item in enumerate(() if long else value) for pair in _flat(item, f"{path}.{i}", names))
    elif isinstance(value, str):
        yield path, names.get(value, value) if _WIRING.search(path) else value
    else:
        yield path, json.loads(json.dumps(value), parse_constant=str)


def refusal_text(difference: str) -> str:
    """Returns the message for a worker whose model has this difference from the server's."""
    return f"The worker's model differs: {difference}. Make and compile it as the server's, with the same vocabularies."


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Returns the first difference between two results of `of` in words, or None.

    A setting that only one side has does not count, since new versions of Keras add settings.
    """
    for key, one in ("layers", "layer"), ("weights", "weight"), ("vocabularies", "vocabulary"):
        expected, other = ours[key], theirs.get(key, ours[key] if key == "layers" else [])
        for i, (a, b) in enumerate(zip(expected, other, strict=False)):
            if a != b and key == "vocabularies" and b in _UNADAPTED:
                return (
                    f"its vocabulary {i} is not adapted. It can come from the server only if it was adapted there, "
                    "not passed to the layer"
                )
            if a != b and key == "vocabularies":
                return f"its vocabulary {i} has other words than the server's, or the same in another order"
            if a != b and str(a).replace("int32", _COUNT) != str(b).replace("int32", _COUNT):  # as for `dtype="int"`
                return f"its {one} {i} is {b!s:.100}, and the server's is {a}"
        if len(expected) != len(other):
            return f"it has {len(other)} {key}, and the server's has {len(expected)}"
    for path, value in ours["settings"].items():
        if (other := theirs.get("settings", {}).get(path, value)) != value:
            return f"its setting {path!r} is {other!r:.100}, and the server's is {value!r}"
    return None
