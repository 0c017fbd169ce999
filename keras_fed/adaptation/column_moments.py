"""Gives the moments that a `Normalization` took from named columns to those very columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_fed.adaptation import layers
from keras_fed.backends.tensorflow.probes import layer_inputs
from keras_fed.data import names
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING
from keras_fed.data.names import Names
from keras_fed.errors import DataError


class Source(NamedTuple):
    """The one value of an example that a feature of a layer is computed from."""

    place: str  # of its input: "x", "x['numbers']", ...
    key: Any  # of its input, if that is in a dict
    position: int
    width: int  # of its input

    def column(self, fixed: Names) -> str | None:
        """The name of its column, if it has one."""
        columns = fixed.get(self.place, ())
        if len(columns) == self.width and not names.are_positions(columns):
            return columns[self.position]
        return names.folded(self.key) if self.width == 1 and isinstance(self.key, str) else None


class AdaptedColumns:
    """Follows the features of a model's `Normalization` layers back to the columns of its data."""

    def __init__(self, model: keras.Model, declares_inputs: bool) -> None:
        self._model, self._declares_inputs = model, declares_inputs
        self._sources: dict[tuple[int, str], list[Source]] = {}  # by layer and signature

    def note(self, adapted: Sequence[Any], signature: Signature, fixed: Names) -> None:
        """Records the columns that these layers have just been adapted to."""
        for layer in adapted:
            if isinstance(layer, keras.layers.Normalization) and layer.axis:
                columns = [source.column(fixed) for source in self._sources_of(layer, signature)]
                if None not in columns:
                    layers.note_columns(layer, columns)

    def orders(self, signature: Signature, fixed: Names, given: Names) -> dict[str, tuple[str, ...]]:
        """By place, the order to fix for a matrix that has none yet. Raises if moments would go to other columns.

        `given` has the names of the data at hand, which count where none are `fixed`.
        """
        found: dict[str, tuple[str, ...]] = {}
        for layer, adapted in layers.noted_columns(self._model):
            if not (sources := self._sources_of(layer, signature)):
                continue
            place, width = sources[0].place, sources[0].width
            positions = [source.position for source in sources if source.place == place]
            is_whole_matrix = len(sources) == width and sorted(positions) == list(range(width))
            if is_whole_matrix and sources[0].column({**fixed, **found}) is None:
                found[place] = tuple(adapted[at] for at in np.argsort(positions))
            columns = [source.column({**given, **fixed, **found}) or "" for source in sources]
            # A model's inputs may be named otherwise than the columns were, but must not swap those names.
            is_comparable = all(source.width > 1 for source in sources) or sorted(columns) == sorted(adapted)
            if all(columns) and is_comparable and tuple(columns) != adapted:
                raise DataError(
                    f"{layers.described(layer)} has the moments of the columns {names.listed(adapted)}, but in the "
                    f"model it gets {names.listed(columns)}. Adapt it again, with these as `column=` of kf.adapt."
                )
        return found

    def _sources_of(self, layer: Any, signature: Signature) -> list[Source]:
        if (key := (id(layer), str(signature))) not in self._sources:
            self._sources[key] = self._traced(layer, signature)
        return self._sources[key]

    def _traced(self, layer: Any, signature: Signature) -> list[Source]:
        """One for each feature, or none unless each feature depends on a single value."""
        traced = layer_inputs.trace(self._model, signature)
        taps = traced.of([layer])[:1]
        specs = {name: signature.specs[name] for name in traced.columns(taps)}
        places = {name: (place, key) for name, place, key in self._places(signature.structure[0], "x", None)}
        plain = (spec.kind == "dense" and spec.dtype != STRING and not spec.shared for spec in specs.values())
        if not specs or not all(plain) or specs.keys() - places.keys():
            return []
        shapes = {name: [size or 1 for size in spec.shape] for name, spec in specs.items()}
        widths = {name: math.prod(shape) for name, shape in shapes.items()}
        every = [Source(*places[name], at, width) for name, width in widths.items() for at in range(width)]
        # For each bit of a value's number, one example raises the values that have it, and one those that do not.
        bits = np.arange(len(every)) >> np.arange(len(every).bit_length())[:, None] & 1
        values = 1 + np.concatenate([np.zeros_like(bits[:1]), bits, 1 - bits])
        pieces = zip(specs, np.split(values, np.cumsum([*widths.values()])[:-1], axis=1), strict=True)
        parts = [tf.constant(piece.reshape(-1, *shapes[name]).astype(specs[name].dtype)) for name, piece in pieces]
        try:
            (got,) = traced.reader(taps)(parts)
        except tf.errors.OpError:  # the model has no use for these made-up values
            return []
        if not isinstance(got, tf.Tensor) or tuple(got.shape) != (len(values), *layer.adapt_mean.shape):
            return []
        features = got.numpy().reshape(len(values), -1)
        with_bit, without = np.split(features[1:] != features[0], 2)
        numbers = 2 ** np.arange(len(bits)) @ with_bit
        return [] if (with_bit == without).any() or numbers.max() >= len(every) else [every[at] for at in numbers]

    def _places(self, nest: Any, place: str, key: Any) -> Iterator[tuple[str, str, Any]]:
        """Each input's name in the signature, its place, and its key."""
        if isinstance(nest, str):
            yield nest, place, key
        elif nest is not None:
            is_alone = self._declares_inputs and len(nest) == 1
            for at, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
                yield from self._places(item, place if is_alone else f"{place}[{at!r}]", at)
