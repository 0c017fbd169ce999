"""What a worker says of itself when it joins: its model's description, and the form of its data."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_fed.core import serializer
from keras_fed.data import examples
from keras_fed.data.signature import Signature
from keras_fed.engines.http.wire import Message, malformed

_DTYPES = {
    "string",
    "bool",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
}
_EXAMPLE_SIZE = 2**27  # elements of one dense example, of which the server makes one of zeros


def describe(signature: Signature | None) -> Any:
    return signature and serializer.encode(signature.plain(), [])


def matrix_columns(data: Any, signature: Signature | None) -> list[str] | None:
    """The columns of a table, in their order, if the model takes them as one matrix."""
    x = data[0] if isinstance(data, tuple | list) and data else data
    if signature is None or not (isinstance(x, examples.Table) or examples.is_frame(x)):
        return None
    names = [str(examples.folded(name)) for name in x if name != (x.client if isinstance(x, examples.Table) else None)]
    first, *others = tf.nest.flatten(signature.structure[0])
    return names if not others and signature.specs[first].shape == (len(names),) and len(names) > 1 else None


def joining(message: Message) -> tuple[Mapping[str, Any], dict[str, Signature | None], list[str] | None]:
    model = Message(message.field("model", dict))
    for name in "weights", "vocabularies":
        model.field(name, list)
    given = {
        name: value for name, kind in (("layers", list), ("settings", dict)) if (value := model.field(name, kind, None))
    }
    forms = {name: _signature(message.field(name, dict, None)) for name in ("data", "validation_data")}
    columns = message.field("columns", list, None)
    if not all(isinstance(name, str) for name in columns or ()):
        raise malformed("'columns' must be names")
    return {"weights": model.fields["weights"], "vocabularies": model.fields["vocabularies"], **given}, forms, columns


def _signature(described: Any) -> Signature | None:
    if described is None:
        return None
    try:
        plain = serializer.decode(described, _no_array)
        size = 0
        for spec in plain["specs"].values():
            shape = spec["shape"] = tuple(spec["shape"])
            sizes = all(n is None or (type(n) is int and 0 <= n < 2**63) for n in shape) and len(shape) <= 16
            ragged = spec["ragged_rank"] in (range(1, len(shape) + 1) if spec["kind"] == "ragged" else [0])
            if not (sizes and ragged and spec["dtype"] in _DTYPES and spec["kind"] in ("dense", "sparse", "ragged")):
                raise ValueError(f"{spec} is no type of data")
            size += 1 if spec["kind"] == "sparse" else math.prod(n or 1 for n in shape)
        x, y, weight = plain["structure"]
        if size > _EXAMPLE_SIZE or set(filter(None, tf.nest.flatten([x, y, weight]))) != set(plain["specs"]):
            raise ValueError("its examples are too large, or its structure names other columns than its specs")
        return Signature.from_plain({**plain, "structure": (x, y, weight)})
    except Exception as error:
        raise malformed(f"the form of the data is not valid ({error!r:.200})") from None


def _no_array(_: int) -> Any:
    raise ValueError("it refers to an array")
