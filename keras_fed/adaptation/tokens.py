"""Vocabularies, for `StringLookup`, `IntegerLookup` and `TextVectorization`."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fed.adaptation.statistic import Arrays, BatchValues, Learnt, Statistic, Unfit, check_layout, numbers
from keras_fed.data.columns import starts_of
from keras_fed.keras_internals import preprocessing as backend

_MAX_BYTES = 2**28  # some eight million tokens on one client
_MAX_COUNT = 2**40


class TokenCounts(Statistic):
    """For each token: how often it occurs, on how many clients, and for tf-idf in how many examples."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._lookup = layer, backend.lookup_of(layer)
        self._is_text = isinstance(self._lookup, keras.layers.StringLookup)
        self._has_idf = self._lookup.output_mode == "tf_idf"
        names = ["counts", "clients", *["documents"] * self._has_idf]
        self._counters = {name: collections.Counter[Any]() for name in names}
        self._examples = 0

    def add(self, batch: Any) -> None:
        if self._layer is not self._lookup:
            self._read(BatchValues.of(batch).flat()[:1])
            batch = backend.tokenize(self._layer, _text_tensor(batch))
        values = BatchValues.of(batch)
        tokens = self._read(values.flat())
        self._counters["counts"].update(tokens)
        if self._has_idf:
            pairs = set(zip(values.flat_examples().tolist(), tokens, strict=True))
            self._counters["documents"].update(token for _, token in pairs)
            self._examples += values.size

    def _read(self, array: np.ndarray) -> list[Any]:
        if not self._is_text:
            return numbers(array).astype(np.int64).tolist()
        if array.size and array.dtype.kind not in "OSU":
            raise Unfit("takes text, but gets numbers. Convert the data with astype(str), or use an IntegerLookup")
        return [token.encode() if isinstance(token, str) else token for token in array.tolist()]

    def arrays(self) -> dict[str, np.ndarray]:
        """Tokens are sorted, since their order in the data is no business of the server's."""
        tokens = sorted(self._counters["counts"])
        arrays = {  # whatever has been added here, and not merged, is one client's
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
        check_layout(arrays, layout)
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
        """Keras could not list or store such a vocabulary."""
        try:
            for token in tokens:
                token.decode(self._lookup.encoding)
        except UnicodeDecodeError:
            raise Unfit(f"gets bytes that are not {self._lookup.encoding}. Decode the data as text first") from None

    def max_bytes(self) -> int:
        return _MAX_BYTES

    def learnt(self, min_clients: int) -> Learnt:
        lookup, counts, clients = self._lookup, self._counters["counts"], self._counters["clients"]
        special = [tf.compat.as_bytes(t) if isinstance(t, str) else t for t in (lookup.mask_token, lookup.oov_token)]
        tokens = [token for token in counts if clients[token] >= min_clients and token not in special]
        if not tokens:
            raise Unfit(
                f"gets no token that {min_clients} clients have. Lower `min_clients`"
                if counts and min_clients > 1
                else "gets no tokens from any client"
            )
        tokens.sort(key=lambda token: (counts[token], token), reverse=True)  # Keras's order, also among ties
        if lookup.max_tokens:
            tokens = tokens[: max(lookup.max_tokens - backend.special_count(lookup), 0)]
        if not tokens:
            raise Unfit("has no room for any token besides its mask and unknown ones. Raise its max_tokens")
        idf = None
        if self._has_idf:
            documents = np.array([self._counters["documents"][token] for token in tokens], float)
            idf = np.log(1 + self._examples / (1 + documents)).astype(np.float32).tolist()
        words = [token.decode(lookup.encoding) for token in tokens] if self._is_text else tokens
        return {"vocabulary": words, "idf": idf}


def _text_tensor(batch: Any) -> Any:
    if np.ma.isMaskedArray(batch):
        return tf.ragged.boolean_mask(tf.constant(batch.data, tf.string), ~np.ma.getmaskarray(batch))
    return tf.constant(batch, tf.string) if isinstance(batch, np.ndarray) else batch
