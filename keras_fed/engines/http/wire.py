"""A message is a safetensors file, with its other fields as JSON in the metadata. Decoding one runs no code."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.errors import require

VERSION = 1
FIELD_BYTES = 2**23  # of a message's header, which has its JSON


class Refusal(Exception):
    """An answer of the store other than success. The `code` is for programs."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def again(self) -> Refusal:
        """A copy to raise, since one that is raised many times keeps every traceback."""
        return Refusal(self.status, self.code, str(self))


def malformed(problem: str) -> Refusal:
    return Refusal(400, "malformed", f"The message is malformed: {problem}.")


@dataclasses.dataclass(frozen=True)
class Message:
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
        value = self.fields.get(name)
        if (None if value is None else type(value)) not in kinds:
            raise malformed(
                f"{name!r} must be {' or '.join(getattr(k, '__name__', 'null') for k in kinds)}, but is {value!r:.60}"
            )
        return value

    def tensor(self, name: str, dtype: Any, shape: tuple[int | None, ...]) -> np.ndarray:
        value, dtype = self.tensors.get(name), portable(np.dtype(dtype))
        if value is None:
            raise malformed(f"the tensor {name!r} is missing")
        fits = value.ndim == len(shape) and all(n in (None, own) for n, own in zip(shape, value.shape, strict=True))
        if value.dtype != dtype or not fits:
            raise malformed(f"{name!r} must be {dtype} of shape {shape}, but is {value.dtype} of shape {value.shape}")
        return value

    def rows(self, name: str, table_rows: int, limit: int) -> np.ndarray:
        """Ids of rows, each once and in order."""
        rows = self.tensor(name, np.int64, (None,))
        if len(rows) > limit:
            raise Refusal(
                413, "too_large", f"{name!r} has {len(rows):,} rows, and the store's `max_rows` is {limit:,}."
            )
        if len(rows) and (rows[0] < 0 or rows[-1] >= table_rows or (rows[1:] <= rows[:-1]).any()):
            raise malformed(f"{name!r} must be rising row numbers from 0 to {table_rows - 1}")
        return rows


def portable(dtype: np.dtype) -> np.dtype:
    """NumPy itself has no bfloat16, which float32 holds exactly."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _library() -> Any:
    return require("safetensors.numpy", "deploy", "Training with real clients")
