"""An algorithm's payloads as single arrays by key, which is how they are sent and stored, and as it sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.algorithms.algorithm import Algorithm, Payload, overrides
from keras_fed.core.plan import PayloadSpec, Weight
from keras_fed.core.update import Key
from keras_fed.errors import ArgumentError, ArgumentTypeError


def declared(algorithm: Algorithm) -> Mapping[str, Payload]:
    payloads = algorithm.payloads()
    if not isinstance(payloads, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and isinstance(payload, Payload)
        for name, payload in payloads.items()
    ):
        raise ArgumentTypeError(
            f"{type(algorithm).__name__}.payloads must return a dict from names to kf.algorithms.Payload objects, such "
            f'as {{"c": Payload("down")}}. It returned {payloads!r:.100}.'
        )
    for name, payload in payloads.items():
        if not name.isascii() or name in ("rows", "values", "real"):
            raise ArgumentError(
                f"{type(algorithm).__name__} has a payload named {name!r}, which cannot travel under that name. "
                'Choose one in ASCII letters other than "rows", "values" and "real".'
            )
        if payload.route == "up" and not overrides(algorithm, "end"):
            raise ArgumentError(
                f'{type(algorithm).__name__} has the "up" payload {name!r}, but no method `end` to return it. Write '
                "end(self, change, carry, payloads, client)."
            )
    return payloads


def specs(algorithm: Algorithm, weights: Mapping[int, Weight]) -> dict[Key, PayloadSpec]:
    """For an algorithm that applies to these weights. Nothing that goes with a local weight leaves its client."""
    found: dict[Key, PayloadSpec] = {}
    for name, payload in declared(algorithm).items():
        if payload.shape is not None:
            found[name] = PayloadSpec(payload.route, payload.shape, np.dtype(np.float32), payload.weighting)
            continue
        for i, weight in weights.items():
            if payload.route == "client" or not weight.local:
                found[name, i] = PayloadSpec(payload.route, weight.shape, weight.dtype, payload.weighting)
    return found


def name_of(key: Key) -> str:
    return key[0] if isinstance(key, tuple) else str(key)


def by_name(algorithm: Algorithm, routes: Sequence[str], arrays: Mapping[Key, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {name: {} for name, payload in declared(algorithm).items() if payload.route in routes}
    for key, array in arrays.items():
        if isinstance(key, tuple):
            named[key[0]][key[1]] = array
        else:
            named[str(key)] = array
    return named


def by_key(
    method: str, named: Any, wanted: Mapping[Key, PayloadSpec], before: Mapping[Key, Any], allowed: Sequence[str]
) -> dict[Key, Any]:
    """The `wanted` arrays among the payloads that a method returned. One that it left out stays as `before`."""
    if not isinstance(named, Mapping) or not set(named) <= set(allowed):
        got = list(named) if isinstance(named, Mapping) else named
        raise ArgumentError(f"{method} must return a dict of payloads among {list(allowed)}. It returned {got!r:.100}.")
    arrays = {}
    for key, spec in wanted.items():
        value = named.get(name_of(key))
        if isinstance(key, tuple) and value is not None:
            if not isinstance(value, Mapping):
                raise ArgumentError(
                    f"{method} must return the payload {key[0]!r} as a dict like the weights. For one array, declare "
                    "it with a `shape`."
                )
            value = value.get(key[1])
        value = before.get(key) if value is None else value
        if value is None:
            raise ArgumentError(f'{method} must return every "up" payload, but {key!r} is missing.')
        shape = tuple(getattr(value, "shape", np.shape(value) if isinstance(value, list | tuple) else ()))
        if len(shape) != len(spec.shape) or any(n not in (None, m) for n, m in zip(shape, spec.shape, strict=True)):
            raise ArgumentError(f"{method} returned the shape {shape} for the payload {key!r}, and not {spec.shape}.")
        arrays[key] = value
    return arrays


def pair(method: str, result: Any, keys: Any) -> tuple[Mapping[Any, Any], Any]:
    """Checks that a method returned a change for just these keys, and payloads."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise ArgumentTypeError(f"{method} must return (change, payloads), such as (change, {{}}).")
    if set(result[0]) != set(keys):
        raise ArgumentError(
            f"{method} must return a change with the keys that it was given, {list(keys)}. It has {list(result[0])}."
        )
    return result
