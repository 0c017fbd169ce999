"""The mean and the variance, for `Normalization`."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.adaptation.statistic import Arrays, BatchValues, Learnt, Statistic, Unfit, check_layout, numbers

_MAX_CANCELLATION = 1e6  # of the 16 digits of the sums, the variance may lose this many
_MAX_SUM = 1e100  # beyond the squares of float32, and far from overflow however many clients there are


class Moments(Statistic):
    """For each feature: the count of its values, and the sums of their distances from `center` and of their squares.

    These merge by plain addition. Where the mean is far from the center, the variance is the small difference of two
    large numbers, and then `better_center` asks for a second pass.
    """

    def __init__(self, layer: keras.layers.Normalization, center: Any = None) -> None:
        self._axes, self._shape = tuple(layer.axis), tuple(layer.adapt_mean.shape)
        self._is_centered = center is not None
        self._center = np.zeros(self._shape) if center is None else np.reshape(np.array(center, float), self._shape)
        self._sums = {name: np.zeros(self._shape) for name in ("count", "sum", "squares")}

    def add(self, batch: Any) -> None:
        if isinstance(batch, tf.SparseTensor):  # the layer shifts the zeros too
            batch = tf.sparse.to_dense(tf.sparse.reorder(batch))
        values = BatchValues.of(batch)
        array, real = numbers(values.array), np.broadcast_to(values.real, values.array.shape)
        kept = sorted(axis % array.ndim for axis in self._axes)
        if tuple(array.shape[axis] for axis in kept) != self._shape or 0 in kept:
            raise Unfit(
                f"has axis={self._axes} and features of shape {self._shape}, but gets a batch of shape {array.shape}. "
                "Give every client the same features, or use axis=None for one mean over all values"
            )
        others = tuple(axis for axis in range(array.ndim) if axis not in kept)
        distances = np.where(real, array.astype(np.float64) - np.expand_dims(self._center, others), 0)
        self.merge({"count": real.sum(others), "sum": distances.sum(others), "squares": (distances**2).sum(others)})

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self._sums)

    def merge(self, arrays: Arrays) -> None:
        for name, total in self._sums.items():
            total += arrays[name]

    def check(self, arrays: Arrays) -> None:
        check_layout(arrays, dict.fromkeys(self._sums, ("float64", self._shape)))
        if not all((np.abs(array) < _MAX_SUM).all() for array in arrays.values()):
            raise Unfit("has sums that are not finite")
        count = arrays["count"]
        is_count = (count >= 0) & (count < 2**40) & (count == np.round(count))
        if not is_count.all() or (arrays["squares"] < 0).any():
            raise Unfit("has a count or a sum of squares that no data has")

    def max_bytes(self) -> int:
        return sum(total.nbytes for total in self._sums.values())

    def better_center(self) -> list[float] | None:
        """The mean, if the sums must be taken again around it to give an accurate variance."""
        offset, variance = self._offset_and_variance()
        if self._is_centered or (offset**2 <= _MAX_CANCELLATION * variance).all():
            return None
        return np.ravel(offset).tolist()

    def learnt(self, min_clients: int) -> Learnt:
        if not self._sums["count"].any():
            raise Unfit("gets no values from any client")
        offset, variance = self._offset_and_variance()
        mean, count = self._center + offset, int(self._sums["count"].max())
        if max(np.abs(mean).max(), variance.max()) > np.finfo(np.float32).max:
            raise Unfit("would get a mean or a variance that is too large for float32. Scale the data down")
        return {"mean": mean.tolist(), "variance": variance.tolist(), "count": count}

    def _offset_and_variance(self) -> tuple[np.ndarray, np.ndarray]:
        """A feature that is padding in every example keeps the variance 1."""
        count = np.maximum(self._sums["count"], 1)
        offset = self._sums["sum"] / count
        variance = np.maximum(self._sums["squares"] / count - offset**2, 0)
        return np.asarray(offset), np.where(self._sums["count"] > 0, variance, 1.0)
