"""What a preprocessing layer needs to know of the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

Arrays = Mapping[str, np.ndarray]
Learnt = dict[str, Any]  # what one layer has learnt, as plain data


class Unfit(Exception):
    """Data or statistics do not suit a layer. The message is worded to follow the layer's name, and quotes no data."""


class BatchValues(NamedTuple):
    """The values in a batch, whether that is dense, sparse or ragged.

    Attributes:
        array: Has the rank of the batch. Sparse and ragged values lie along the first axis, and the other uneven axes
            have size 1.
        examples: For each entry along the first axis, the example that it belongs to.
        size: The number of examples.
        real: Broadcasts to `array`, and is False for padding.
    """

    array: np.ndarray
    examples: np.ndarray
    size: int
    real: np.ndarray

    @classmethod
    def of(cls, batch: Any) -> BatchValues:
        if isinstance(batch, tf.SparseTensor):
            array = batch.values.numpy().reshape(-1, *[1] * (batch.shape.rank - 1))
            return cls(array, batch.indices.numpy()[:, 0], int(batch.dense_shape[0]), np.array(True))
        if isinstance(batch, tf.RaggedTensor):
            examples = np.arange(count := int(batch.nrows()))
            for splits in batch.nested_row_splits:
                examples = np.repeat(examples, np.diff(splits))
            array = np.expand_dims(batch.flat_values.numpy(), tuple(range(1, batch.ragged_rank + 1)))
            return cls(array, examples, count, np.array(True))
        array = np.atleast_1d(np.asanyarray(batch))
        return cls(np.ma.getdata(array), np.arange(len(array)), len(array), ~np.asarray(np.ma.getmask(array)))

    def flat(self) -> np.ndarray:
        return self.array[np.broadcast_to(self.real, self.array.shape)] if self.real.ndim else self.array.reshape(-1)

    def flat_examples(self) -> np.ndarray:
        """The example of each of `flat()`."""
        spread = np.broadcast_to(self.examples.reshape(-1, *[1] * (self.array.ndim - 1)), self.array.shape)
        return self._replace(array=spread).flat()


class Statistic:
    """A summary of the data that one layer gets. A client fills it with `add`, and the server with `merge`."""

    def add(self, batch: Any) -> None:
        """Takes in a batch of the layer's input: an array, a masked array, or a dense, sparse or ragged tensor."""
        raise NotImplementedError

    def arrays(self) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def merge(self, arrays: Arrays) -> None:
        """Takes in the `arrays` of another."""
        raise NotImplementedError

    def check(self, arrays: Arrays) -> None:
        """Raises `Unfit` unless these could be the `arrays` of one client."""
        raise NotImplementedError

    def max_bytes(self) -> int:
        """The most that the `arrays` of one client take."""
        raise NotImplementedError

    def learnt(self, min_clients: int) -> Learnt:
        raise NotImplementedError


def check_layout(arrays: Arrays, expected: Mapping[str, tuple[str, tuple[int | None, ...]]]) -> None:
    """`expected` has the dtype and the shape of each array, with None for any size."""
    if arrays.keys() != expected.keys():
        raise Unfit(f"needs the arrays {sorted(expected)}")
    for name, (dtype, shape) in expected.items():
        array = arrays[name]
        fits = array.ndim == len(shape) and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
        if array.dtype != dtype or not fits:
            raise Unfit(f"needs {name!r} as {dtype} of shape {shape}, but it is {array.dtype} of shape {array.shape}")


def numbers(array: np.ndarray) -> np.ndarray:
    """The array itself, if it holds only finite numbers."""
    if not array.size:
        return np.zeros(array.shape)
    if array.dtype.kind in "OSU":
        raise Unfit("takes numbers, but gets text. Convert the data, or use a StringLookup")
    if not np.isfinite(array).all():
        raise Unfit("gets NaN or infinity. Fill in those values, or drop those examples")
    return array
