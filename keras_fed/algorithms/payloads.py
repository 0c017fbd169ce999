"""Converts an algorithm's payloads between its own form, dicts by name, and single arrays by key for sending."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.algorithms import means
from keras_fed.algorithms.algorithm import Algorithm, Payload, overrides
from keras_fed.core.plan import PayloadSpec, Weight
from keras_fed.core.update import Key
from keras_fed.errors import ArgumentError, ArgumentTypeError


def declared(algorithm: Algorithm) -> Mapping[str, Payload]:
    """Returns the payloads that the algorithm declares, or raises if they are not valid."""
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
        if payload.mean_of is not None:
            _check_mean(algorithm, name, payloads)
    return payloads


def _check_mean(algorithm: Algorithm, name: str, payloads: Mapping[str, Payload]) -> None:
    mean, said = payloads[name], f"{type(algorithm).__name__} has the payload {name!r} as a mean"
    term = payloads.get(str(mean.mean_of))
    if term is None or (term.route, term.shape) != ("client", mean.shape) or not overrides(algorithm, "end"):
        raise ArgumentError(
            f'{said} of {mean.mean_of!r}. Declare that as a "client" payload of that shape, and return it from `end`.'
        )
    if any(other.mean_of and other.weighting != mean.weighting for other in payloads.values()):
        raise ArgumentError(f"{said}, and another with another `weighting`. Give all its means the same.")
    for taken in payloads.keys() & {means.change_of(str(mean.mean_of)), *means.BOOKKEEPING}:
        raise ArgumentError(f"{said}, which needs the name {taken!r}. Give that payload another name.")


def uploaded(algorithm: Algorithm) -> dict[str, Payload]:
    """Returns the payloads that clients influence, and that reach the server beside their updates."""
    is_read = overrides(algorithm, "server_update")
    return {name: p for name, p in declared(algorithm).items() if p.mean_of or (p.route == "up" and is_read)}


def sent_down(algorithm: Algorithm, arrays: Mapping[Key, Any]) -> dict[Key, Any]:
    """Returns those of the server's arrays that clients get."""
    names = {means.TERMS, *by_name(algorithm, ["down"], {})}
    return {key: array for key, array in arrays.items() if name_of(key) in names}


def own(algorithm: Algorithm, arrays: Mapping[Key, Any]) -> dict[Key, Any]:
    """Returns the algorithm's own arrays, without those that the library adds to keep its means."""
    names = declared(algorithm)
    return {key: array for key, array in arrays.items() if name_of(key) in names}


def specs(algorithm: Algorithm, weights: Mapping[int, Weight]) -> dict[Key, PayloadSpec]:
    """Returns the form of each array, for an algorithm that applies to these weights.

    An array that belongs to a local weight never leaves its client.
    """
    found: dict[Key, PayloadSpec] = {}
    for name, payload in declared(algorithm).items():
        forms: dict[int | None, tuple[tuple[int, ...], np.dtype]]
        if payload.shape is None:
            forms = {i: (w.shape, w.dtype) for i, w in weights.items() if payload.route == "client" or not w.local}
        else:
            forms = {None: (payload.shape, np.dtype(np.float32))}
        for i, form in forms.items():
            term = None if payload.mean_of is None else _key(payload.mean_of, i)
            found[_key(name, i)] = PayloadSpec(payload.route, *form, payload.weighting or "examples", term)
            if term is not None:
                found |= {means.change_of(term): PayloadSpec("up", *form, "uniform"), **means.BOOKKEEPING}
    return found


def _key(name: str, position: int | None) -> Key:
    return name if position is None else (name, position)


def name_of(key: Key) -> str:
    return key[0] if isinstance(key, tuple) else str(key)


def by_name(algorithm: Algorithm, routes: Sequence[str], arrays: Mapping[Key, Any]) -> dict[str, Any]:
    """Returns the payloads on these routes as the algorithm sees them: by name, and then by weight."""
    named: dict[str, Any] = {name: {} for name, payload in declared(algorithm).items() if payload.route in routes}
    for key, array in own(algorithm, arrays).items():
        if isinstance(key, tuple):
            named[key[0]][key[1]] = array
        else:
            named[str(key)] = array
    return named


def by_key(
    method: str, named: Any, wanted: Mapping[Key, PayloadSpec], before: Mapping[Key, Any], allowed: Sequence[str]
) -> dict[Key, Any]:
    """Returns the `wanted` arrays from the payloads that a method returned. A missing one stays as it was `before`."""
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
    """Returns a method's result, after checking that it is (change, payloads) with a change for just these keys."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise ArgumentTypeError(f"{method} must return (change, payloads), such as (change, {{}}).")
    if set(result[0]) != set(keys):
        raise ArgumentError(
            f"{method} must return a change with the keys that it was given, {list(keys)}. It has {list(result[0])}."
        )
    return result
