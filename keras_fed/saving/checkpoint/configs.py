"""Stores Keras objects as their configs, and rebuilds them in Keras's safe mode."""

import contextlib
import copy
import inspect
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.errors import CheckpointError, MissingExtraError, gist
from keras_fed.plumbing.muting import muted
from keras_fed.plumbing.stored_array import StoredArray

_CODE = ('"__lambda__"', '_type": "lambda"', '"TorchModuleWrapper"')  # where Keras puts bytecode or a pickle
_SPARE_BYTES = 2**26  # for variables that a checkpoint leaves out, such as those of metrics


class NotRebuilt(Exception):
    """Says why an object cannot be made from what was stored."""


def describe(item: Any) -> dict[str, Any]:
    """Returns `{"config": ...}` for a Keras object, or `{"missing": reason}` if it has no usable config.

    A missing config does not stop a save, since whoever loads the checkpoint can pass the object.
    """
    try:
        with muted(), keras_internals.sharing_objects():
            text = json.dumps(keras.saving.serialize_keras_object(item))
    except Exception as error:
        return {"missing": f"it has no config ({_short(error)})"}
    for part in keras_internals.tree.flatten(item):
        if lost := _forgotten(part):
            return {"missing": f"{type(part).__name__} has no get_config() that gives its arguments {lost}"}
    if any(sign in text for sign in _CODE):
        return {"missing": "it holds a lambda or other code, which a checkpoint does not store"}
    return {"config": json.loads(text, object_hook=_portable)}


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    """Names an optimizer by its public class. On PyTorch, Keras names a subclass that no other backend can make."""
    if re.match(r"keras\..*\.torch\.optimizers\.", str(config.get("module"))):
        return {**config, "module": "keras.optimizers", "registered_name": None}
    return config


def other_backend(model: Mapping[str, Any]) -> str | None:
    """Returns the backend of Keras that wrote a checkpoint's entry `model`, or None if it is this one."""
    stored = model.get("backend", "tensorflow")
    return None if stored == keras.backend.backend() else stored


def _forgotten(item: Any) -> list[str]:
    """Returns the constructor arguments of a user's class that are missing from the config it inherits from Keras."""
    kind = type(item)
    if not hasattr(item, "get_config") or not kind.get_config.__module__.startswith("keras."):
        return []
    named = inspect.getfullargspec(kind.__init__)
    arguments = [] if kind.__init__.__module__.startswith("keras.") else named.args[1:] + named.kwonlyargs
    return [name for name in arguments if name not in item.get_config()]


def rebuild(
    stored: Mapping[str, Any],
    custom_objects: Mapping[str, Any],
    weights: Sequence[Any] = (),
    complete: Callable[[Any], None] = lambda _: None,
) -> Any:
    """Makes an object from the result of `describe`, or raises `NotRebuilt`.

    Args:
        weights: The stored values that its variables will get. They limit how large those may be.
        complete: Is called on the new object, to add what its config leaves out.
    """
    if "missing" in stored:
        raise NotRebuilt(stored["missing"])
    try:
        with (
            keras_internals.sharing_objects(),
            _within_size_of(weights),
            muted(".* is unseeded and being called multiple times"),  # measuring traces an initializer once
        ):
            config = copy.deepcopy(stored["config"])  # Keras writes objects into it
            item = keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=True)
            complete(item)
            return item
    except Exception as error:
        cause: BaseException = error
        while not isinstance(cause, CheckpointError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        if isinstance(cause, CheckpointError):
            raise cause from None
        if isinstance(cause, ImportError):
            raise MissingExtraError(
                f"The checkpoint's model needs a package that is not installed ({_short(cause)}). Install it."
            ) from error
        raise NotRebuilt(f"Keras could not make it from its config ({_short(cause)})") from error


def _short(error: BaseException) -> str:
    return gist(error).split(". ")[0]


def _within_size_of(weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope that refuses to make more variables than the stored weights can fill.

    An altered config can ask for weights of any size, so each is measured before it is made. Large ones start as zeros,
    since an initializer needs room for several copies.
    """
    limit = sum(weight.nbytes for weight in weights) + _SPARE_BYTES
    large = [weight.shape for weight in weights if isinstance(weight, StoredArray)]

    def starts_as_zeros(shape: tuple[int, ...]) -> bool:
        nonlocal limit
        limit -= math.prod(shape)  # no element takes less than a byte
        if limit < 0:
            raise CheckpointError(
                f"The checkpoint has been altered: it declares a weight of shape {shape}, which it cannot hold."
            )
        return shape in large

    return backends.active().variables.measuring(starts_as_zeros)


def tuning(optimizer: Any, weights: Sequence[Any]) -> list[dict[str, Any]]:
    """Returns the class, rate and weights exempt from decay of each optimizer inside any wrappers.

    A run can change the rate, and a config leaves out the exemptions.
    """
    return [
        {
            "class": type(inner).__name__,
            "rate": float(rate.numpy())
            if keras_internals.is_variable(rate := keras_internals.rate_setting(inner))
            else None,
            "undecayed": [
                i for i, w in enumerate(weights) if inner.weight_decay and not keras_internals.decays(inner, w)
            ],
        }
        for inner in optimizers.all_stepping(optimizer, weights)
    ]


def set_rates(optimizer: Any, weights: Sequence[Any], stored: Sequence[Mapping[str, Any]]) -> None:
    for inner, saved in zip(optimizers.all_stepping(optimizer, weights), stored, strict=False):
        if saved["rate"] is not None and keras_internals.is_variable(rate := keras_internals.rate_setting(inner)):
            rate.assign(saved["rate"])


def set_exemptions(optimizer: Any, weights: Sequence[Any], stored: Sequence[Mapping[str, Any]]) -> None:
    for inner, saved in zip(optimizers.all_stepping(optimizer, weights), stored, strict=False):
        if not keras_internals.is_built(inner):
            keras_internals.exempt_from_decay(inner, [weights[i] for i in saved["undecayed"]])
