"""Matches a client's data to the inputs of a model, and says what is wrong where it does not match."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed.data import examples, names, trees
from keras_fed.data.batches.signature import WEIGHT, Signature
from keras_fed.data.columns import STRING, Column, ColumnSpec, Dense, NamedArray
from keras_fed.data.examples import NamedColumns, Nests
from keras_fed.data.matching import matrices, shared
from keras_fed.data.matching.conversion import ColumnCollector
from keras_fed.data.matching.matrices import Matrix
from keras_fed.data.names import Names
from keras_fed.errors import DataError, suggestion

AS_IN_KERAS = Nests(True, True)  # to Keras, every list holds several arrays


@dataclasses.dataclass(frozen=True)
class Input:
    """The name and spec of a `keras.Input`."""

    name: str
    spec: ColumnSpec
    optional: bool


class Examples(NamedTuple):
    """A client's data, or one batch of it, as named columns that match a model."""

    columns: dict[str, Column]
    signature: Signature
    size: int
    matrices: Mapping[str, Matrix] = types.MappingProxyType({})  # for columns that were joined from named ones

    def labels(self) -> list[Column]:
        """Returns the columns of labels, one for each output."""
        return [self.columns[name] for name in trees.flatten(self.signature.structure[1]) if name]


SizeHint = Callable[[Examples], Collection[int]]  # the numbers of examples that a batch without labels may have


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What is known of the inputs of a model."""

    declared: Any  # a nest of `Input`, or None if the model declares none
    single: bool  # it takes one tensor
    nests: Nests = AS_IN_KERAS
    own_step: bool = False  # the model has a step or loss of its own, which may use the data in any way
    has_text: bool = True  # the backend has tensors of text
    fixed: Names = dataclasses.field(default_factory=dict)  # the names that the first data has fixed
    _unconverted: dict[Any, Examples] = dataclasses.field(default_factory=dict, init=False, compare=False)  # by form

    def signature(self) -> Signature | None:
        """Returns the signature of data without labels, or None unless all inputs are declared and dense."""
        inputs = trees.flatten(self.declared)
        if not all(item is not None and item.spec.kind == "dense" for item in inputs):
            return None
        structure = trees.map_leaves(lambda item: item.name, self.declared)
        return Signature((structure, None, None), {item.name: item.spec for item in inputs})

    def takes_y_as_label(self, model: Any) -> bool:
        """Returns whether the `y` of `{"x": ..., "y": ...}` is a label, and not meant for an input or a custom step."""
        if self.own_step or getattr(model, "loss", None) is None:
            return False
        if isinstance(self.declared, Mapping):
            return "y" not in self.declared
        return all(item is None or item.name != "y" for item in trees.flatten(self.declared))

    def match(self, client: Any, data: Any, from_dataset: bool = False, hint: SizeHint | None = None) -> Examples:
        """Checks in-memory data, or one batch of a dataset, and converts it to columns.

        With a `hint`, the data is one ready-made batch, which may have inputs that its examples share.
        """
        arrays, form = _plain_arrays(data)
        known = self._unconverted.get(form)
        if known is not None and len({len(array) for array in arrays}) == 1:
            specs = known.signature.specs
            taken: dict[str, Column] = dict(zip(specs, map(Dense, arrays), strict=True))
            return Examples(taken, Signature(known.signature.structure, specs, client), len(arrays[0]), known.matrices)
        matched = self._match(client, data, from_dataset, hint)
        if hint is not None and any(spec.shared for spec in matched.signature.specs.values()):
            return matched
        used = [column.values if isinstance(column, Dense) else None for column in matched.columns.values()]
        unchanged = list(map(id, used)) == list(dict.fromkeys(map(id, arrays))) and len(used) == len(arrays)
        if matched.size and unchanged and len(self._unconverted) < 100:
            self._unconverted[form] = matched._replace(columns={})
        return matched

    def _match(self, client: Any, data: Any, from_dataset: bool, hint: SizeHint | None) -> Examples:
        x, y, weight = examples.unpack(client, data)
        # Keras converts arrays to floatx, and not datasets.
        found = ColumnCollector(client, self.fixed, keep_floats=from_dataset)
        if self.declared is None or (self.own_step and self._differs_in_form(x)):
            x = self._undeclared(x, examples.likely_count((x, y, weight), self.nests), found)
        else:
            x = self._declared(self.declared, x, None, "x", found)
        inputs = {name: len(column) for name, column in found.columns.items()}
        count, nests = next(iter(inputs.values()), 0), bool(self.nests.y)
        if hint is not None and isinstance(y, list) and len(set(inputs.values())) > 1:
            count = examples.likely_count((None, y, weight), self.nests) or count
        one_output = self.single if self.declared is None else not nests
        y = examples.map_arrays(found.add, y, "y", count, nests, tables=one_output or not isinstance(y, NamedColumns))
        weight = examples.map_arrays(found.add if self.own_step else found.add_weight, weight, WEIGHT, count, nests)
        lengths = {name: len(column) for name, column in found.columns.items()}
        specs = {name: column.spec() for name, column in found.columns.items()}
        if hint is None or len(set(inputs.values())) < 2:
            size = examples.common_length(client, lengths)
        else:
            uncounted = Examples(found.columns, Signature((x, y, weight), specs, client), 0)
            targets = {name: length for name, length in lengths.items() if name not in inputs}
            size = shared.batch_size(client, inputs, targets, functools.partial(hint, uncounted))
            specs = {name: spec if lengths[name] == size else spec.as_shared() for name, spec in specs.items()}
        return Examples(found.columns, Signature((x, y, weight), specs, client), size, found.matrices)

    def _differs_in_form(self, x: Any) -> bool:
        """Returns whether `x` has another number of arrays than the model has declared inputs."""
        if isinstance(x, NamedColumns | list) or examples.is_frame(x):
            return False
        return (len(x) if isinstance(x, Mapping | tuple) else 1) != len(trees.flatten(self.declared))

    def _undeclared(self, x: Any, count: int | None, found: ColumnCollector) -> Any:
        """Adds the arrays of `x` to `found` as they are nested, and returns that nest with their names."""
        if self.single and isinstance(x, NamedColumns | list):
            return found.add(x, "input x")
        if isinstance(x, NamedColumns):
            return found.add_each(x, self.has_text)
        if isinstance(x, Mapping):
            x = {key: value for key, value in x.items() if not matrices.holds_dates(value)}
        if x is None:
            raise DataError(f"Client {found.client!r}: x is None. Give the client's inputs as the first item.")
        return examples.map_arrays(found.add, x, "input x", count, bool(self.nests.x))

    def _declared(self, wanted: Any, x: Any, key: Any, place: str, found: ColumnCollector) -> Any:
        """Adds the part of `x` for each `wanted` input to `found`, and returns the nest of their names.

        `place` names an input by its position, since Keras makes up other names for each copy of a model.
        """
        if isinstance(wanted, Input):
            named = isinstance(x, Mapping) or examples.is_frame(x)
            if named and (wanted.name in x or not (isinstance(x, NamedColumns) or examples.is_frame(x))):
                x = _pick(found.client, x, wanted.name, wanted, only=True)
            elif isinstance(x, tuple | list) and len(x) == 1 and _rank(x[0]) > len(wanted.spec.shape):
                x = x[0]
            name = f"input {wanted.name if key is None else key!r}"
            if x is None and not wanted.optional:
                raise DataError(f"Client {found.client!r}: {name} is None, but the model needs it.")
            return None if x is None else found.add(x, name, wanted.spec, place)
        items = dict(wanted) if isinstance(wanted, Mapping) else dict(enumerate(wanted))
        titles = {k: k if isinstance(wanted, Mapping) else getattr(item, "name", k) for k, item in items.items()}
        named = isinstance(x, Mapping) or examples.is_frame(x)
        if len(items) == 1 and not (isinstance(x, Mapping) and set(titles.values()) <= set(x)):
            given = dict.fromkeys(items, x)
        elif named:
            given = {k: _pick(found.client, x, titles[k], items[k]) for k in items}
        elif isinstance(x, tuple | list) and len(x) == len(items) and list(items) == sorted(items):
            given = dict(zip(items, x, strict=True))
        else:
            got = f"a {type(x).__name__} of {len(x)}" if isinstance(x, tuple | list) else f"one {type(x).__name__}"
            raise DataError(
                f"Client {found.client!r}: the model takes the {len(items)} inputs {list(titles.values())}, "
                f"but x is {got}. Pass a dict with these keys."
            )
        matched = {
            k: self._declared(items[k], given[k], titles[k], place if len(items) == 1 else f"{place}[{k!r}]", found)
            for k in items
        }
        return matched if isinstance(wanted, Mapping) else type(wanted)(matched.values())


def _plain_arrays(data: Any) -> tuple[list[np.ndarray], Any]:
    """Returns the arrays of the usual kind of data, a tuple of numeric arrays or dicts of them, and a key for its form.

    The key covers everything but the number of examples, and is None for other data. Most clients' arrays need no
    conversion, so once one client has been matched, others with the same key can skip the checks.
    """
    if type(data) is not tuple:
        return [], None
    label = None
    if len(data) > 1 and type(y := data[1]) is NamedArray and len(y.names) == 1:
        label, data = y.names, (data[0], y.plain, *data[2:])
    arrays = [array for item in data for array in (item.values() if isinstance(item, dict) else [item])]
    if not all(type(array) is np.ndarray and array.ndim and array.dtype.kind in "fiub" for array in arrays):
        return [], None
    keys = [(type(item), getattr(item, "client", None), *item) if isinstance(item, dict) else None for item in data]
    return arrays, (label, *keys, *((array.dtype, array.shape[1:]) for array in arrays))


def _rank(value: Any) -> int:
    return len(getattr(value, "shape", ()))


def _pick(client: Any, x: Any, key: Any, wanted: Any, only: bool = False) -> Any:
    """Returns the column of `x` for the input `key`. With `only`, a lone column is taken whatever its name."""
    if isinstance(x, NamedColumns):
        alike = [key] if key in x else [name for name in x if names.folded(name) == names.folded(key)]
        key = alike[0] if len(alike) == 1 else key
        numeric = isinstance(wanted, Input) and wanted.spec.dtype != STRING
        if isinstance(wanted, Input) and not numeric and key in x:
            return x.text_of(key)
        # From a text file, the client's id is a string. It is a number to the model only if no other id spells it.
        if (
            key == x.client
            and numeric
            and len(x[key])
            and re.fullmatch("0|[1-9][0-9]{0,17}", str(first := next(iter(x[key]))))
        ):
            return np.full(len(x[key]), int(first)) if isinstance(first, str) else x[key]
    if key in x:
        return x[key]
    if only and len(x) == 1:
        return next(iter(x.values()))
    if getattr(wanted, "optional", False):
        return None
    has_no_features = isinstance(x, NamedColumns) and x.keys() <= {x.client}
    fix = matrices.ALL_LABELS if has_no_features else "Add it to the data, or rename the column or the keras.Input"
    raise DataError(
        f"Client {client!r}: the model's input {key!r} is missing; the data has {list(x)}.{suggestion(key, x)} {fix}."
    )
