"""Messages, refusals and limits. A message is a safetensors file with JSON in its metadata, and holds no code."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from keras_fed.client import validation
from keras_fed.client.named_arrays import InvalidUpdate
from keras_fed.errors import require

VERSION = 2
FIELD_BYTES = 2**23  # the most that a message's header may take, which holds its JSON


@dataclasses.dataclass(frozen=True)
class Limits:
    """The arguments of `TaskStore` that bound what a worker can make it do."""

    deadline: float
    body_bytes: int
    rows: int
    examples: int
    requests_per_second: float
    approval_deadline: float = math.inf


class Refusal(Exception):
    """An error response of the store. Its `code` is for programs, and its text for people."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def again(self) -> Refusal:
        """Returns a copy to raise. An exception that is raised many times would keep every traceback."""
        return Refusal(self.status, self.code, str(self))


class Declined(Exception):
    """A site does not take a task. Its worker raises this, and the store records it as that client's failure.

    The text goes to the server, so it must say nothing about the data.

    Attributes:
        detail: Further text that only the site sees.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


def malformed(problem: str) -> Refusal:
    return Refusal(400, "malformed", f"The message is malformed: {problem}.")


def other_version(store: int, worker: int) -> Refusal:
    """Returns the refusal for a worker of another protocol version. `version_in` relies on its first words."""
    side = "the server" if store < worker else "the worker (for a page, run `keras-fed browser` again)"
    return Refusal(
        404,
        "no_route",
        f"This store speaks version {store} of the keras_fed protocol, and the worker version {worker}. Upgrade "
        f"keras_fed on {side}.",
    )


def version_in(refusal: Refusal) -> int:
    """Returns the protocol version that a store's refusal names, or ours if it names none."""
    found = re.match(r"This store speaks version (\d{1,9}) ", str(refusal))
    return int(found[1]) if found else VERSION


@dataclasses.dataclass(frozen=True)
class Message:
    """The body of a request or of an answer."""

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tensors: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        tensors = {name: np.asarray(value, portable(value.dtype), "C") for name, value in self.tensors.items()}
        return _library().save(tensors, {"json": json.dumps(self.fields, allow_nan=False)})

    @classmethod
    def decode(cls, content: bytes) -> Message:
        size, library = int.from_bytes(content[:8], "little"), _library()
        if size > min(FIELD_BYTES, len(content) - 8):
            raise malformed(f"its header declares {size:,} bytes, of {len(content):,} and at most {FIELD_BYTES:,}")
        try:
            tensors = library.load(content)
            fields = json.loads(json.loads(content[8 : 8 + size])["__metadata__"]["json"], parse_constant=_no_constant)
        except Exception as error:
            raise malformed(f"it is not a safetensors file with JSON under the key 'json' ({error!r:.200})") from None
        if not isinstance(fields, dict):
            raise malformed("its JSON is no object")
        return cls(fields, tensors)

    def field(self, name: str, *kinds: type | None) -> Any:
        """Returns a field, and refuses the message unless it has one of these types. None allows it to be absent."""
        value = self.fields.get(name)
        if (None if value is None else type(value)) not in kinds:
            raise malformed(
                f"{name!r} must be {' or '.join(getattr(k, '__name__', 'null') for k in kinds)}, but is {value!r:.60}"
            )
        return value


@contextlib.contextmanager
def refusing_invalid() -> Iterator[None]:
    """Turns an `InvalidUpdate` into the refusal of a malformed message."""
    try:
        yield
    except InvalidUpdate as error:
        raise malformed(str(error)) from None


def read_rows(arrays: Mapping[str, np.ndarray], name: str, num_rows: int, limit: int) -> np.ndarray:
    """Returns a tensor of row ids, after checking that they are valid for the table and within the limit."""
    with refusing_invalid():
        limit_rows(name, validation.read_array(arrays, name, np.int64, (None,)), limit)
        return validation.read_rows(arrays, name, num_rows)


def limit_rows(name: str, rows: Sized, limit: int) -> None:
    if len(rows) > limit:
        raise Refusal(413, "too_large", f"{name!r} has {len(rows):,} rows, and the store's `max_rows` is {limit:,}.")


def portable(dtype: np.dtype) -> np.dtype:
    """Returns the type in which an array is sent. NumPy lacks bfloat16, which float32 holds exactly."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _library() -> Any:
    return require("safetensors.numpy", "deploy", "Training with real clients")
