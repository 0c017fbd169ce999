"""Converts plain Python values to strict JSON and back, with their arrays set aside. Decoding never runs code."""

import collections
import datetime
import decimal
import math
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_fed.core.rows import Rows
from keras_fed.core.update import Update

# Types that client ids have, by their tags. Each is written with `str`.
_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "$float": (float, float),
    "$datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "$date": (datetime.date, datetime.date.fromisoformat),
    "$decimal": (decimal.Decimal, decimal.Decimal),
    "$uuid": (uuid.UUID, uuid.UUID),
}
_SEQUENCES = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a `defaultdict`
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


class Unsupported(TypeError):
    """A value has a type that cannot be encoded."""


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Returns the value in a form that JSON can write. Its arrays are appended to `arrays`, and named by position."""
    if isinstance(value, Rows):
        return {"$rows": encode([value.rows, value.values], arrays)}
    if isinstance(value, Update):
        return {"$update": encode(dict(value), arrays)}
    if isinstance(value, np.str_ | np.bytes_):
        value = value.item()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        array = np.asarray(value)
        foreign = array.dtype.type.__module__ != "numpy"  # such as bfloat16
        arrays.append(array.view(f"u{array.itemsize}") if foreign else array)
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: [len(arrays) - 1, array.dtype.name if foreign else None]}
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, collections.deque):
        return {"$deque": encode([list(value), value.maxlen], arrays)}
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
        return {"$defaultdict": encode([getattr(value.default_factory, "__name__", ""), dict(value)], arrays)}
    if type(value) is collections.Counter:
        return {"$counter": encode(dict(value), arrays)}
    if isinstance(value, np.random.Generator) and type(value.bit_generator) in _BIT_GENERATORS.values():
        return {"$generator": encode(value.bit_generator.state, arrays)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, arrays) for key, item in value.items()}
        return {"$items": encode([[key, item] for key, item in value.items()], arrays)}
    for tag, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {tag: [encode(item, arrays) for item in value]}
    if isinstance(value, datetime.datetime) and type(value).__module__.startswith("pandas"):
        return {"$timestamp": value.isoformat()}
    for tag, (kind, _) in _TEXT.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    raise Unsupported(f"{value!r:.60} is a {type(value).__name__}")


def decode(value: Any, array: Callable[[int], np.ndarray]) -> Any:
    """Returns the value that `encode` was given. `array` returns the array at a position."""
    if isinstance(value, list):
        return [decode(item, array) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key.startswith("$") for key in value):
        return {key: decode(item, array) for key, item in value.items()}
    ((tag, content),) = value.items()
    if tag in ("$array", "$scalar"):
        found = array(content[0])
        found = found.view(_extension_type(content[1])) if content[1] else found
        return found if tag == "$array" else found[()]
    if tag == "$rows":
        return Rows(*decode(content, array))
    if tag == "$update":
        return Update(decode(content, array))
    if tag == "$deque":
        return collections.deque(*decode(content, array))
    if tag == "$defaultdict":
        return collections.defaultdict(_FACTORIES[content[0]], decode(content[1], array))
    if tag == "$counter":
        return collections.Counter(decode(content, array))
    if tag == "$generator":
        bits = _BIT_GENERATORS[content["bit_generator"]]()
        bits.state = decode(content, array)
        return np.random.Generator(bits)
    if tag == "$bytes":
        return bytes.fromhex(content)
    if tag == "$timestamp":
        import pandas as pd

        return pd.Timestamp(content)
    if tag in _TEXT:
        return _TEXT[tag][1](content)
    return (dict if tag == "$items" else _SEQUENCES[tag])(decode(content, array))


def _extension_type(name: str) -> type[np.generic]:
    """Returns a number type that NumPy itself lacks, such as bfloat16. All of Keras's backends take it from here."""
    import ml_dtypes

    kind = getattr(ml_dtypes, name, None)
    if not (isinstance(kind, type) and issubclass(kind, np.generic)):
        raise TypeError(f"{name!r:.60} is not a number type")
    return kind


def survives(value: Any) -> bool:
    """Returns whether the value can be encoded, and is decoded with the same types throughout."""
    if isinstance(value, Mapping):
        has_default = type(value) is collections.defaultdict and value.default_factory in _FACTORIES.values()
        is_known = has_default or type(value) in (dict, Update, collections.Counter)
        return is_known and all(map(survives, [*value, *value.values()]))
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return type(value) in (list, collections.deque, *_SEQUENCES.values()) and all(map(survives, value))
    try:
        encode(value, [])
    except Unsupported:
        return False
    return True
