"""Makes sure that a `Normalization` applies each column's moments to that column, whatever the data's order."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_fed import backends
from keras_fed.adaptation import layers
from keras_fed.data import names
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING
from keras_fed.data.names import Names
from keras_fed.errors import DataError

# For each `Normalization`, the columns that it was adapted to, and its means then. Other means void the entry.
_COLUMNS: weakref.WeakKeyDictionary[Any, tuple[tuple[str, ...], np.ndarray]] = weakref.WeakKeyDictionary()


def note_columns(layer: Any, columns: Sequence[Any]) -> None:
    """Records which column each feature of a newly adapted `Normalization` was, if there are several with names."""
    keys = names.keys_of(tuple(columns))
    has_features = isinstance(layer, keras.layers.Normalization) and tuple(layer.adapt_mean.shape) == (len(keys),)
    if has_features and len(keys) > 1 and not names.are_positions(keys):
        _COLUMNS[layer] = keys, layer.adapt_mean.numpy()


def _noted_columns(model: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """Returns the layers whose moments are those of named columns, each with those names."""
    noted = [(layer, *_COLUMNS[layer]) for layer in layers.adaptable(model) if layer in _COLUMNS] if _COLUMNS else []
    return [(layer, keys) for layer, keys, mean in noted if np.array_equal(layer.adapt_mean.numpy(), mean)]


class _ColumnValue(NamedTuple):
    """The one value of an example that a feature of a layer is computed from."""

    place: str  # of its input: "x", "x['numbers']", ...
    key: Any  # of its input, if that is in a dict
    position: int
    width: int  # of its input

    def column(self, fixed: Names) -> str | None:
        """Returns the name of the value's column, if it has one."""
        columns = fixed.get(self.place, ())
        if len(columns) == self.width and not names.are_positions(columns):
            return columns[self.position]
        return names.folded(self.key) if self.width == 1 and isinstance(self.key, str) else None


class AdaptedColumns:
    """Follows the features of a model's `Normalization` layers back to the columns of its data."""

    def __init__(self, model: keras.Model, declares_inputs: bool) -> None:
        self._model, self._declares_inputs = model, declares_inputs
        self._sources: dict[tuple[int, str], list[_ColumnValue]] = {}  # by layer and signature

    def note(self, adapted: Sequence[Any], signature: Signature, fixed: Names) -> None:
        """Records the columns that these layers have just been adapted to."""
        for layer in adapted:
            if isinstance(layer, keras.layers.Normalization) and layer.axis:
                columns = [source.column(fixed) for source in self._sources_of(layer, signature)]
                if None not in columns:
                    note_columns(layer, columns)

    def orders(self, signature: Signature, fixed: Names, given: Names) -> dict[str, tuple[str, ...]]:
        """Returns, by input, the column order that the moments require of a matrix whose order is still open.

        Raises if moments would be applied to other columns than they came from.

        Args:
            fixed: The column orders that the run has settled.
            given: The columns of the data at hand, which count for the other inputs.
        """
        found: dict[str, tuple[str, ...]] = {}
        for layer, adapted in _noted_columns(self._model):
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

    def _sources_of(self, layer: Any, signature: Signature) -> list[_ColumnValue]:
        if (key := (id(layer), str(signature))) not in self._sources:
            self._sources[key] = self._traced(layer, signature)
        return self._sources[key]

    def _traced(self, layer: Any, signature: Signature) -> list[_ColumnValue]:
        """Returns the value behind each of the layer's features, or none at all if a feature depends on several."""
        traced = backends.active().probes.trace_layers(self._model, signature)
        calls = traced.calls_of([layer])[:1]
        specs = {name: signature.specs[name] for name in traced.columns(calls)}
        places = {name: (place, key) for name, place, key in self._places(signature.structure[0], "x", None)}
        plain = (spec.kind == "dense" and spec.dtype != STRING and not spec.shared for spec in specs.values())
        if not specs or not all(plain) or specs.keys() - places.keys():
            return []
        shapes = {name: [size or 1 for size in spec.shape] for name, spec in specs.items()}
        widths = {name: math.prod(shape) for name, shape in shapes.items()}
        every = [_ColumnValue(*places[name], at, width) for name, width in widths.items() for at in range(width)]
        # Number the values. For each bit, one example changes the values whose number has that bit, and another the
        # rest. The examples in which a feature changes then spell out the number of its value.
        bits = np.arange(len(every)) >> np.arange(len(every).bit_length())[:, None] & 1
        values = 1 + np.concatenate([np.zeros_like(bits[:1]), bits, 1 - bits])
        pieces = zip(specs, np.split(values, np.cumsum([*widths.values()])[:-1], axis=1), strict=True)
        parts = [piece.reshape(-1, *shapes[name]).astype(specs[name].dtype) for name, piece in pieces]
        read = traced.reader(calls)
        try:
            (got,) = read(parts)
        except Exception:  # the model fails on these made-up values, with an error of its framework
            return []
        if not isinstance(got, np.ndarray) or got.shape != (len(values), *layer.adapt_mean.shape):
            return []
        features = got.reshape(len(values), -1)
        with_bit, without = np.split(features[1:] != features[0], 2)
        numbers = 2 ** np.arange(len(bits)) @ with_bit
        return [] if (with_bit == without).any() or numbers.max() >= len(every) else [every[at] for at in numbers]

    def _places(self, nest: Any, place: str, key: Any) -> Iterator[tuple[str, str, Any]]:
        """Yields each input's name in the signature, its place, and its key."""
        if isinstance(nest, str):
            yield nest, place, key
        elif nest is not None:
            is_alone = self._declares_inputs and len(nest) == 1
            for at, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
                yield from self._places(item, place if is_alone else f"{place}[{at!r}]", at)
