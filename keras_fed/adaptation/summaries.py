"""Summaries of what a layer gets, which merge across clients: moments, quantiles and token counts."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fed.adaptation.layers import Learnt
from keras_fed.data.columns import starts_of
from keras_fed.keras_internals import preprocessing
from keras_fed.keras_internals.preprocessing import LayerBatch, RaggedBatch, SparseBatch

Arrays = Mapping[str, np.ndarray]
Points = tuple[np.ndarray, np.ndarray]  # values, and for each the number of data points that it stands for

_MAX_CANCELLATION = 1e6  # the variance may lose 6 of the 16 digits of the sums
_MAX_SUM = 1e100  # beyond the squares of float32, and far from overflow however many clients there are
_MAX_TOKEN_BYTES = 2**28  # some eight million tokens on one client
_MAX_COUNT = 2**40


class Unfit(Exception):
    """Data or statistics do not suit a layer. The message continues the layer's name, and quotes no data."""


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
    def of(cls, batch: LayerBatch) -> BatchValues:
        if isinstance(batch, SparseBatch):
            array = batch.values.reshape(-1, *[1] * (len(batch.shape) - 1))
            return cls(array, batch.indices[:, 0], batch.shape[0], np.array(True))
        if isinstance(batch, RaggedBatch):
            examples = np.arange(count := len(batch.splits[0]) - 1)
            for splits in batch.splits:
                examples = np.repeat(examples, np.diff(splits))
            array = np.expand_dims(batch.values, tuple(range(1, len(batch.splits) + 1)))
            return cls(array, examples, count, np.array(True))
        array = np.atleast_1d(np.asanyarray(batch))
        return cls(np.ma.getdata(array), np.arange(len(array)), len(array), ~np.asarray(np.ma.getmask(array)))

    def flat(self) -> np.ndarray:
        """Returns the values that are not padding, as a vector."""
        return self.array[np.broadcast_to(self.real, self.array.shape)] if self.real.ndim else self.array.reshape(-1)

    def flat_examples(self) -> np.ndarray:
        """Returns the example that each value of `flat()` belongs to."""
        spread = np.broadcast_to(self.examples.reshape(-1, *[1] * (self.array.ndim - 1)), self.array.shape)
        return self._replace(array=spread).flat()


class Summary:
    """A summary of the data that one layer gets. A client fills it with `add`, and the server with `merge`."""

    def add(self, batch: LayerBatch) -> None:
        """Takes in a batch of the layer's input."""
        raise NotImplementedError

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the summary as a client sends it."""
        raise NotImplementedError

    def merge(self, arrays: Arrays) -> None:
        """Takes in the `arrays` of another summary."""
        raise NotImplementedError

    def check(self, arrays: Arrays) -> None:
        """Raises `Unfit` unless these could be the `arrays` of one client."""
        raise NotImplementedError

    def max_bytes(self) -> int:
        """Returns the most bytes that the `arrays` of one client can take."""
        raise NotImplementedError

    def learnt(self, min_clients: int) -> Learnt:
        """Returns the result for `layers.teach`."""
        raise NotImplementedError


class Moments(Summary):
    """The summary for a `Normalization`.

    For each feature it has the count of values, and the sums of their distances from `center` and of the squares of
    those. They merge by plain addition. Where the mean is far from the center, the variance is the small difference of
    two large numbers, and then `better_center` asks for a second pass.
    """

    def __init__(self, layer: keras.layers.Normalization, center: Any = None) -> None:
        self._axes, self._shape = tuple(layer.axis), tuple(layer.adapt_mean.shape)
        self._is_centered = center is not None
        self._center = np.zeros(self._shape) if center is None else np.reshape(np.array(center, float), self._shape)
        self._sums = {name: np.zeros(self._shape) for name in ("count", "sum", "squares")}

    def add(self, batch: LayerBatch) -> None:
        if isinstance(batch, SparseBatch):  # the layer shifts the zeros too
            positions = np.ravel_multi_index(tuple(batch.indices.T), batch.shape)
            if len(np.unique(positions)) < len(positions):
                raise Unfit("gets a sparse tensor that has an index twice. Sum its values, or keep one of them")
            dense = np.zeros(batch.shape, batch.values.dtype)
            dense.flat[positions] = batch.values
            batch = dense
        values = BatchValues.of(batch)
        array, real = _numbers(values.array), np.broadcast_to(values.real, values.array.shape)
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
        _check_layout(arrays, dict.fromkeys(self._sums, ("float64", self._shape)))
        if not all((np.abs(array) < _MAX_SUM).all() for array in arrays.values()):
            raise Unfit("has sums that are not finite")
        count = arrays["count"]
        is_count = (count >= 0) & (count < 2**40) & (count == np.round(count))
        if not is_count.all() or (arrays["squares"] < 0).any():
            raise Unfit("has a count or a sum of squares that no data has")

    def max_bytes(self) -> int:
        return sum(total.nbytes for total in self._sums.values())

    def better_center(self) -> list[float] | None:
        """Returns the mean if the sums must be taken again around it to give an accurate variance, or else None."""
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
        """Returns the mean's distance from the center, and the variance. That is 1 for a feature without values."""
        count = np.maximum(self._sums["count"], 1)
        offset = self._sums["sum"] / count
        variance = np.maximum(self._sums["squares"] / count - offset**2, 0)
        return np.asarray(offset), np.where(self._sums["count"] > 0, variance, 1.0)


class Quantiles(Summary):
    """The summary for a `Discretization`: weighted points, among which a value has nearly its rank in the data.

    Thinning to `n` points moves a rank by at most `1 / 2n` of the total. Points are thinned together only with others
    that have been thinned as often, so the error grows with the logarithm of the amount of data, and stays well below
    the layer's `epsilon`.
    """

    def __init__(self, layer: keras.layers.Discretization) -> None:
        self._bins = layer.num_bins
        self._sent = math.ceil(max(4 / layer.epsilon, 4 * self._bins))
        self._kept = 8 * self._sent
        self._waiting: list[Points] = []
        self._waiting_size = 0
        self._levels: dict[int, Points] = {}  # by how often they have been thinned

    def add(self, batch: LayerBatch) -> None:
        with np.errstate(over="ignore"):
            values = _numbers(_numbers(BatchValues.of(batch).flat()).astype(np.float32))
        self.merge({"values": values, "weights": np.ones(len(values), np.int64)})

    def arrays(self) -> dict[str, np.ndarray]:
        values, weights = _thinned([*self._waiting, *self._levels.values()], self._sent)
        return {"values": values, "weights": weights}

    def merge(self, arrays: Arrays) -> None:
        self._waiting.append((arrays["values"], arrays["weights"]))
        self._waiting_size += len(arrays["values"]) + 1
        if self._waiting_size < 2 * self._kept:
            return
        points, level = _thinned(self._waiting, self._kept), 0
        while level in self._levels:
            points = _thinned([points, self._levels.pop(level)], self._kept)
            level += 1
        self._levels[level], self._waiting, self._waiting_size = points, [], 0

    def check(self, arrays: Arrays) -> None:
        _check_layout(arrays, {"values": ("float32", (None,)), "weights": ("int64", (None,))})
        values, weights = _numbers(arrays["values"]), arrays["weights"]
        if len(values) != len(weights) or len(values) > self._sent or ((weights < 1) | (weights > 2**32)).any():
            raise Unfit(f"needs at most {self._sent} values, each with a positive weight")

    def max_bytes(self) -> int:
        return 12 * self._sent

    def learnt(self, min_clients: int) -> Learnt:
        values, weights = _thinned([*self._waiting, *self._levels.values()], 4 * self._kept)
        if not len(values):
            raise Unfit("gets no values from any client")
        last = np.cumsum(weights)
        ranks = np.stack([last - weights + 1, last], 1).ravel()  # the first and the last that each value has
        boundaries = np.interp(np.arange(1, self._bins) * float(last[-1]) / self._bins, ranks, np.repeat(values, 2))
        return {"boundaries": boundaries.astype(np.float32).tolist()}


def _thinned(parts: list[Points], size: int) -> Points:
    """Returns at most `size` sorted points. More are cut into shares of equal weight, each kept as its median."""
    values, at = np.unique(np.concatenate([np.zeros(0, np.float32), *(v for v, _ in parts)]), return_inverse=True)
    weights = np.zeros(len(values), np.int64)
    np.add.at(weights, at, np.concatenate([np.zeros(0, np.int64), *(w for _, w in parts)]))
    if len(values) <= size:
        return values, weights
    last = np.cumsum(weights)
    edges = np.linspace(0, last[-1], size + 1).round().astype(np.int64)
    return values[np.searchsorted(last, (edges[:-1] + edges[1:]) / 2)], np.diff(edges)


class TokenCounts(Summary):
    """The summary for a vocabulary: how often each token occurs, on how many clients, and in how many examples."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._lookup = layer, preprocessing.lookup_of(layer)
        self._is_text = isinstance(self._lookup, keras.layers.StringLookup)
        self._has_idf = self._lookup.output_mode == "tf_idf"
        names = ["counts", "clients", *["documents"] * self._has_idf]
        self._counters = {name: collections.Counter[Any]() for name in names}
        self._examples = 0

    def add(self, batch: LayerBatch) -> None:
        if self._layer is not self._lookup:
            self._read(BatchValues.of(batch).flat()[:1])  # raises if it is not text
            batch = preprocessing.tokenize(self._layer, batch)
        values = BatchValues.of(batch)
        tokens = self._read(values.flat())
        self._counters["counts"].update(tokens)
        if self._has_idf:
            pairs = set(zip(values.flat_examples().tolist(), tokens, strict=True))
            self._counters["documents"].update(token for _, token in pairs)
            self._examples += values.size

    def _read(self, array: np.ndarray) -> list[Any]:
        if not self._is_text:
            return _numbers(array).astype(np.int64).tolist()
        if array.size and array.dtype.kind not in "OSU":
            raise Unfit("takes text, but gets numbers. Convert the data with astype(str), or use an IntegerLookup")
        return [token.encode() if isinstance(token, str) else token for token in array.tolist()]

    def arrays(self) -> dict[str, np.ndarray]:
        tokens = sorted(self._counters["counts"])  # so that the server does not learn their order in the data
        arrays = {  # a token that came from `add` has no count of clients yet, and belongs to one
            name: np.array([counter.get(token, 1) for token in tokens], np.int64)
            for name, counter in self._counters.items()
        }
        if self._has_idf:
            arrays["examples"] = np.array(self._examples, np.int64)
        if not self._is_text:
            return arrays | {"tokens": np.array(tokens, np.int64)}
        self._check_encoding(tokens)
        lengths = np.array([len(token) for token in tokens], np.int64)
        return arrays | {"tokens": np.frombuffer(b"".join(tokens), np.uint8), "lengths": lengths}

    def merge(self, arrays: Arrays) -> None:
        tokens = self._tokens_in(arrays)
        for name, counter in self._counters.items():
            for token, count in zip(tokens, arrays[name].tolist(), strict=True):
                counter[token] = counter.get(token, 0) + count
        if self._has_idf:
            self._examples += int(arrays["examples"])

    def _tokens_in(self, arrays: Arrays) -> list[Any]:
        if not self._is_text:
            return arrays["tokens"].tolist()
        text = arrays["tokens"].tobytes()
        return [text[start:end] for start, end in itertools.pairwise(starts_of(arrays["lengths"]).tolist())]

    def check(self, arrays: Arrays) -> None:
        size = arrays["counts"].size if "counts" in arrays else 0
        layout: dict[str, Any] = dict.fromkeys([*self._counters, "tokens"], ("int64", (size,)))
        if self._is_text:
            layout |= {"tokens": ("uint8", (None,)), "lengths": ("int64", (size,))}
        if self._has_idf:
            layout["examples"] = "int64", ()
        _check_layout(arrays, layout)
        if self._is_text:
            lengths, total = arrays["lengths"], len(arrays["tokens"])
            if ((lengths < 0) | (lengths > total)).any() or lengths.sum() != total:
                raise Unfit("has tokens whose lengths do not add up")
        tokens, counts = self._tokens_in(arrays), arrays["counts"]
        if len(set(tokens)) < size or (arrays["clients"] != 1).any() or ((counts < 1) | (counts > _MAX_COUNT)).any():
            raise Unfit("needs each token once, with a positive count, for one client")
        if self._has_idf:
            documents, examples = arrays["documents"], arrays["examples"]
            if not 0 <= examples <= _MAX_COUNT or ((documents < 1) | (documents > np.minimum(counts, examples))).any():
                raise Unfit("has counts of examples that no data has")
        if self._is_text:
            self._check_encoding(tokens)

    def _check_encoding(self, tokens: list[bytes]) -> None:
        """Refuses tokens that are not in the layer's encoding, since Keras could not list or store them."""
        try:
            for token in tokens:
                token.decode(self._lookup.encoding)
        except UnicodeDecodeError:
            raise Unfit(f"gets bytes that are not {self._lookup.encoding}. Decode the data as text first") from None

    def max_bytes(self) -> int:
        return _MAX_TOKEN_BYTES

    def learnt(self, min_clients: int) -> Learnt:
        lookup, counts, clients = self._lookup, self._counters["counts"], self._counters["clients"]
        special = [t.encode() if isinstance(t, str) else t for t in (lookup.mask_token, lookup.oov_token)]
        tokens = [token for token in counts if clients[token] >= min_clients and token not in special]
        if not tokens:
            raise Unfit(
                f"gets no token that {min_clients} clients have. Lower `min_clients`"
                if counts and min_clients > 1
                else "gets no tokens from any client"
            )
        tokens.sort(key=lambda token: (counts[token], token), reverse=True)  # Keras's order, also among ties
        if lookup.max_tokens:
            tokens = tokens[: max(lookup.max_tokens - preprocessing.special_count(lookup), 0)]
        if not tokens:
            raise Unfit("has no room for any token besides its mask and unknown ones. Raise its max_tokens")
        idf = None
        if self._has_idf:
            documents = np.array([self._counters["documents"][token] for token in tokens], float)
            idf = np.log(1 + self._examples / (1 + documents)).astype(np.float32).tolist()
        words = [token.decode(lookup.encoding) for token in tokens] if self._is_text else tokens
        return {"vocabulary": words, "idf": idf}


def _check_layout(arrays: Arrays, expected: Mapping[str, tuple[str, tuple[int | None, ...]]]) -> None:
    """Raises `Unfit` unless each array has the `expected` dtype and shape, in which None allows any size."""
    if arrays.keys() != expected.keys():
        raise Unfit(f"needs the arrays {sorted(expected)}")
    for name, (dtype, shape) in expected.items():
        array = arrays[name]
        fits = array.ndim == len(shape) and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
        if array.dtype != dtype or not fits:
            raise Unfit(f"needs {name!r} as {dtype} of shape {shape}, but it is {array.dtype} of shape {array.shape}")


def _numbers(array: np.ndarray) -> np.ndarray:
    """Returns the array, or raises `Unfit` unless it holds only finite numbers."""
    if not array.size:
        return np.zeros(array.shape)
    if array.dtype.kind in "OSU":
        raise Unfit("takes numbers, but gets text. Convert the data, or use a StringLookup")
    if not np.isfinite(array).all():
        raise Unfit("gets NaN or infinity. Fill in those values, or drop those examples")
    return array
