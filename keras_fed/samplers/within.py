"""Samplers within a client: `(examples, batch_size, rng) -> batches of indices`, called for each local epoch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed.core import settings
from keras_fed.data.batches.batching import SamplerError
from keras_fed.data.info import class_numbers
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks

Batches = list[np.ndarray]


def _cut(indices: np.ndarray, batch_size: int) -> Batches:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


@settings.stores(max_examples="max_examples")
@dataclasses.dataclass(frozen=True)
class _Capped:
    """A sampler that gives at most `max_examples` examples an epoch."""

    max_examples: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.max_examples is not None:
            checks.whole_number("max_examples", self.max_examples)

    def _count(self, examples: Any) -> int:
        return min(len(examples), self.max_examples or len(examples))


@dataclasses.dataclass(frozen=True)
class Sequential(_Capped):
    """Takes the examples in their order, up to `max_examples`."""

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        return _cut(np.arange(self._count(examples)), batch_size)


@settings.stores(replace="replace")
@dataclasses.dataclass(frozen=True)
class Random(_Capped):
    """Draws as many examples as the client has, up to `max_examples`. With `replace`, an example can recur."""

    replace: bool = dataclasses.field(default=False, kw_only=True)

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        return _cut(rng.choice(len(examples), self._count(examples), self.replace), batch_size)


@settings.stores(indices="indices", shuffle="shuffle")
@dataclasses.dataclass(frozen=True)
class Subset:
    """Takes only some examples, and shuffles them unless `shuffle` is False.

    Args:
        indices: A list or slice of them, or a function from `examples` to indices or to a mask, such as
            `lambda examples: examples.lengths < 100`.
    """

    indices: Sequence[int] | slice | Callable[[Any], Any]
    shuffle: bool = dataclasses.field(default=True, kw_only=True)

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        given = self.indices(examples) if callable(self.indices) else self.indices
        chosen = np.arange(len(examples))[given] if isinstance(given, slice) else np.asarray(given)
        if chosen.ndim != 1 or (chosen.dtype == bool and len(chosen) != len(examples)):
            raise SamplerError(f"Subset needs indices or a mask of {len(examples)}, but got the shape {chosen.shape}")
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return _cut(rng.permutation(chosen) if self.shuffle else chosen, batch_size)


@settings.stores(weights="weights", replace="replace")
@dataclasses.dataclass(frozen=True)
class Weighted(_Capped):
    """Draws examples with chances in proportion to their weights.

    Args:
        weights: A function from `examples` to one weight each, or those weights if all clients have the same size.
        replace: If False, an example is drawn at most once, so `max_examples` is what makes the weights matter.
    """

    weights: Sequence[float] | Callable[[Any], Any]
    replace: bool = dataclasses.field(default=True, kw_only=True)

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        weights = np.asarray(self.weights(examples) if callable(self.weights) else self.weights, np.float64)
        if weights.shape != (len(examples),):
            raise SamplerError(
                f"Weighted needs one weight for each of {len(examples)} examples, but got the shape {weights.shape}"
            )
        for index in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise SamplerError(f"Weighted got {weights[index]} for example {index}. Give finite weights of 0 or more")
        if not weights.any():
            return []
        count = self._count(examples) if self.replace else min(self._count(examples), int(np.count_nonzero(weights)))
        return _cut(rng.choice(len(examples), count, self.replace, weights / weights.sum()), batch_size)


@dataclasses.dataclass(frozen=True)
class ClassBalanced(_Capped):
    """Takes the client's classes in turn, so that every batch has them evenly. Examples of rare classes recur."""

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        if examples.labels is None or examples.labels.ndim > 2:
            raise SamplerError("ClassBalanced needs one class per example as the labels. Use Weighted for other labels")
        classes, numbers = class_numbers(examples.labels)
        chosen = np.empty(self._count(examples), np.int64)
        for turn, number in enumerate(rng.permutation(len(classes))):
            places = chosen[turn :: len(classes)]
            places[:] = np.resize(rng.permutation(np.flatnonzero(numbers == number)), len(places))
        return _cut(chosen, batch_size)


@settings.stores(boundaries="boundaries")
@dataclasses.dataclass(frozen=True)
class BucketByLength:
    """Batches examples of similar length, so that little is padded. Each is used once, and batches come at random.

    Args:
        boundaries: Rising lengths at which a new bucket starts; a batch never mixes buckets. By default they are taken
            from each client's lengths, so that a bucket holds one batch and there are no more steps than without.
    """

    boundaries: Sequence[int] | None = None

    def __post_init__(self) -> None:
        given = np.asarray([1] if self.boundaries is None else self.boundaries)
        if given.ndim != 1 or given.dtype.kind not in "iu" or (np.diff(given.astype(np.int64), prepend=0) <= 0).any():
            raise ArgumentError(
                f"`boundaries` must be rising lengths above 0, such as [10, 50]. Received: {self.boundaries!r}."
            )

    def __call__(self, examples: Any, batch_size: int, rng: np.random.Generator) -> Batches:
        shuffled = rng.permutation(len(examples))
        lengths = np.asarray(examples.lengths)[shuffled]
        if self.boundaries is None:  # the short batch gets the longest examples, where it saves the most
            batches = _cut(shuffled[np.argsort(lengths, kind="stable")], batch_size)
        else:
            buckets = np.searchsorted(self.boundaries, lengths, side="right")
            batches = [
                batch for bucket in np.unique(buckets) for batch in _cut(shuffled[buckets == bucket], batch_size)
            ]
        return [batches[i] for i in rng.permutation(len(batches))]
