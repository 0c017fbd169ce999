"""The part of the backend contract that answers questions about a model's forward pass."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, ColumnSpec
from keras_fed.keras_internals.preprocessing import LayerBatch

# Hashable handles, which mean something only to the `IdReads` that gave them out.
Read = Any  # a tensor of row numbers
Lookup = Any  # a hash table from words to numbers

NO_ROW = -(2**30)  # what an id gets from a constant list of rows that is too short for it
_MAX_ID_WIDTH = 8  # values per example, above which a column is taken for a sequence


class Probes(Protocol):
    """Answers questions about a model's forward pass, without training it."""

    def trace_ids(
        self, model: keras.Model, signature: Signature | None, weights: Sequence[Any], training: bool = False
    ) -> IdReads | None:
        """Traces the model's call, or with `training` its whole step. Returns None if that is not possible."""

    def rows_for_prediction(self, model: keras.Model, x: Any, table: Any, unknown: Sequence[Any]) -> np.ndarray | None:
        """Returns the sorted rows of an embedding table that a prediction on `x` will read, without running it.

        Returns None if it may read any row, or if the ids depend on one of the `unknown` weights.
        """

    def made_up_call(self, model: keras.Model, signature: Signature) -> MadeUpCall | None:
        """Returns the model's call with made-up weights, or None if the model cannot take such batches."""

    def can_trace_step(self, model: keras.Model, signature: Signature, training: bool) -> bool:
        """Returns whether the whole step, with its loss, takes such batches."""

    def output_lengths(
        self, model: keras.Model, signature: Signature, lengths: Mapping[str, int]
    ) -> set[int | None] | None:
        """Returns the first dimensions of the model's outputs, given those of its dense inputs by column.

        Returns None if the model cannot take inputs of these lengths.
        """

    def trace_layers(self, model: keras.Model, signature: Signature) -> LayerInputs:
        """Traces the model as far as its unadapted layers allow. It builds the layers on the way, and runs nothing."""

    def standing_in(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        """Returns a scope in which the model can be traced, because its unadapted layers give placeholder results."""


class MadeUpCall(Protocol):
    """A model's call on one form of inputs. Its weights are replaced by positive numbers that differ by row."""

    recurrent: set[str]  # the inputs that reach a loop, such as that of a recurrent layer

    def __call__(self, parts: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Returns the outputs for the arrays that make up a batch, or None if the model fails on their values."""


class Vocabulary(NamedTuple):
    """The contents of a hash table, in the order of the numbers that it gives its words."""

    words: np.ndarray
    numbers: np.ndarray


class WordRows(NamedTuple):
    """Words, each with a row that it reads and the row that it would read as an unknown word."""

    words: np.ndarray
    rows: np.ndarray
    unknown_rows: np.ndarray


class IdReads(Protocol):
    """The part of a model that turns a batch into the numbers of the rows that it reads.

    Weights go by their position among those that were passed to `Probes.trace_ids`.
    """

    signature: Signature
    reads: dict[int, list[Read]]  # for each weight that is read by rows, the row numbers that `rows` can compute
    hidden: set[int]  # the weights that are also read by other row numbers, such as those inside a loop
    unused: set[int]  # the weights that are not read at all

    def columns(self, reads: Iterable[Read], /) -> list[str]:
        """Returns the columns of the batch that these row numbers are computed from."""

    def lookups(self, reads: Iterable[Read], /) -> list[Lookup]:
        """Returns the lookups that these row numbers pass through, in the order of their first use."""

    def columns_of(self, lookup: Lookup) -> list[str]:
        """Returns the columns whose values the lookup gets."""

    def vocabulary(self, lookup: Lookup) -> Vocabulary:
        """Returns the lookup's words and their numbers."""

    def is_table(self, lookup: Lookup, table: Any) -> bool:
        """Returns whether the lookup is this `lookup_table` of a Keras layer."""

    def rows(
        self,
        reads: Sequence[Read],
        batch: Mapping[str, np.ndarray],
        *,
        highest: Mapping[Lookup, int] | None = None,
        fixed: Mapping[Lookup, int] | None = None,
    ) -> list[np.ndarray | None]:
        """Returns the row numbers of each read on a batch, or None where the model cannot take the batch's values.

        Args:
            batch: By column, examples as `made_up_column` gives them.
            highest: These lookups treat a word as unknown if its number is above the one given.
            fixed: These lookups return the number given, for every word.
        """

    def word_rows(self, position: int, lookup: Lookup, words: np.ndarray) -> WordRows:
        """Returns the rows of one weight that these words of a lookup lead to. Words in sequences get none."""
        specs, found = self.signature.specs, [WordRows(words[:0], np.zeros(0, np.int64), np.zeros(0, np.int64))]
        reads = [ids for ids in self.reads.get(position, ()) if lookup in self.lookups([ids])]
        columns = self.columns(reads)
        if reads and len(words) and all(math.prod(example_shape(specs[name])) <= _MAX_ID_WIDTH for name in columns):
            given = {
                name: words
                for name in self.columns_of(lookup)
                if (specs[name].dtype == STRING) == words.dtype.hasobject
            }
            batch = {name: made_up_column(specs[name], given.get(name, np.zeros(len(words), int))) for name in columns}
            pairs = zip(self.rows(reads, batch), self.rows(reads, batch, highest={lookup: -1}), strict=True)
            for own, unknown in pairs:
                if own is not None and unknown is not None and len(own) == len(unknown) and len(own) % len(words) == 0:
                    at = np.flatnonzero(own != unknown)
                    found.append(WordRows(words[at // (len(own) // len(words))], own[at], unknown[at]))
        return WordRows(*map(np.concatenate, zip(*found, strict=True)))


class LayerCall(Protocol):
    """One call of a preprocessing layer or an `Embedding` in a traced model."""

    @property
    def layer(self) -> Any: ...

    @property
    def dense_shape(self) -> tuple[int | None, ...]:
        """The shape of the layer's input. It is empty if that is sparse, ragged or of unknown rank."""


class LayerInputs(Protocol):
    """What a model's preprocessing layers get during inference, and which of them feed others."""

    signature: Signature
    hidden: list[Any]  # layers that are called in a branch, a loop or a nested function, where nothing can be read
    blocking: list[Any]  # if the trace ended early, the layers that must be adapted for it to go on
    error: Exception | None  # what ended the trace, if those layers did not

    def calls_of(self, layers: Sequence[Any]) -> Sequence[LayerCall]:
        """Returns the calls of these layers, in the model's order."""

    def is_fed_by(self, layer: Any, others: Sequence[Any]) -> bool:
        """Returns whether the layer's input depends on the output of one of the others."""

    def embeddings_of(self, layer: Any) -> list[keras.layers.Embedding]:
        """Returns the embeddings that take this layer's output as their ids."""

    def columns(self, calls: Sequence[Any]) -> list[str]:
        """Returns the columns of the batch that the inputs of these calls depend on."""

    def weights(self, calls: Sequence[Any]) -> list[Any]:
        """Returns the variables that their inputs depend on, in the order in which the model first reads them."""

    def reader(self, calls: Sequence[Any]) -> Callable[[Sequence[np.ndarray]], list[LayerBatch]]:
        """Returns a function from the arrays of `columns(calls)` to the input of each call. It runs nothing else."""


def example_shape(spec: ColumnSpec) -> tuple[int, ...]:
    """Returns the shape of one made-up example of a column. A sparse one is a column number and a value."""
    return (2,) if spec.kind == "sparse" else tuple(size or 1 for size in spec.shape)


def made_up_column(spec: ColumnSpec, values: np.ndarray) -> np.ndarray:
    """Returns examples of a column for `IdReads.rows`, from one value for each example or for each of its entries."""
    shape = example_shape(spec)
    entries = np.broadcast_to(values.reshape(len(values), -1), (len(values), math.prod(shape))).reshape(-1, *shape)
    if spec.dtype == STRING:
        return entries if entries.dtype.hasobject else entries.astype(np.int64).astype(bytes).astype(object)
    if spec.kind == "sparse" and spec.shape and spec.shape[-1]:
        return np.stack([entries[:, 0] % spec.shape[-1], entries[:, 1]], axis=1)
    return entries.astype(spec.dtype) if spec.kind != "sparse" else entries


def made_up_arrays(spec: ColumnSpec, values: np.ndarray) -> list[np.ndarray]:
    """Returns the arrays that make up a batch of made-up examples of a column."""
    count = len(values)
    if spec.kind == "sparse":
        indices = np.zeros((count, 1 + len(spec.shape)), np.int64)
        if spec.dtype != STRING and spec.shape[-1]:
            indices[:, -1] = values[:, 0]
        indices[:, 0] = np.arange(count)
        return [indices, values[:, 1].astype(spec.dtype), np.array([count, *(size or 1 for size in spec.shape)])]
    lengths = [np.full(math.prod(values.shape[: i + 1]), values.shape[i + 1]) for i in range(spec.ragged_rank)]
    return [*lengths, values.reshape(-1, *values.shape[1 + spec.ragged_rank :])]
