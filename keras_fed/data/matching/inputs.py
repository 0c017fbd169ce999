"""Matches a client's data to the inputs of a model, and says what is wrong where it does not match."""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_fed import keras_internals
from keras_fed.data import columns, examples, names
from keras_fed.data.batches.signature import WEIGHT, Signature
from keras_fed.data.columns import STRING, Column, ColumnSpec, Dense, NamedArray, Ragged, Sequences, Sparse
from keras_fed.data.examples import NamedColumns, Nests
from keras_fed.data.matching import matrices as tables
from keras_fed.data.matching import shared
from keras_fed.data.matching.matrices import Matrix
from keras_fed.data.names import Names
from keras_fed.errors import DataError, suggestion

_AS_IN_KERAS = Nests(True, True)
_BUILT_HERE: weakref.WeakSet[Any] = weakref.WeakSet()  # a Sequential makes up an Input for the first batch that it sees


@dataclasses.dataclass(frozen=True)
class Input:
    """A `keras.Input`."""

    name: str
    spec: ColumnSpec
    optional: bool

    @classmethod
    def of(cls, tensor: Any) -> Input:
        dtype = tf.as_dtype(tensor.dtype)
        numpy_dtype = STRING if dtype == tf.string else np.dtype(dtype.as_numpy_dtype)
        spec = ColumnSpec(keras_internals.input_kind(tensor), numpy_dtype, tuple(tensor.shape[1:]))
        return cls(tensor.name, spec, keras_internals.is_optional(tensor))


class Examples(NamedTuple):
    """Examples that have been matched to a model."""

    columns: dict[str, Column]
    signature: Signature
    size: int
    matrices: Mapping[str, Matrix] = types.MappingProxyType({})  # for the columns that were made of tables

    def labels(self) -> list[Column]:
        return [self.columns[name] for name in tf.nest.flatten(self.signature.structure[1]) if name]


SizeHint = Callable[[Examples], Collection[int]]  # the numbers of examples that a batch without labels may have


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What is known of the inputs of a model."""

    declared: Any  # a nest of `Input`, or None if the model declares none
    single: bool  # it takes one tensor
    nests: Nests = _AS_IN_KERAS
    own_step: bool = False  # the model has a step or loss of its own, which may use the data in any way
    fixed: Names = dataclasses.field(default_factory=dict)  # what later data is reordered to
    _as_they_are: dict[Any, Examples] = dataclasses.field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, model: keras.Model) -> Inputs:
        own_step = any(keras_internals.overrides(model, name) for name in ("train_step", "test_step", "compute_loss"))
        tensors = None if model in _BUILT_HERE else keras_internals.declared_inputs(model)
        if tensors is None:
            single = isinstance(model, keras.Sequential)
            _BUILT_HERE.add(model)
            return cls(None, single, Nests() if single else _AS_IN_KERAS, own_step)
        declared = tf.nest.map_structure(Input.of, tensors)
        several = len(tf.nest.flatten(declared)) > 1
        return cls(declared, not several, Nests(several, len(model.outputs) > 1), own_step)

    def signature(self) -> Signature | None:
        """That of data without labels, if the model declares its inputs and all are dense."""
        inputs = tf.nest.flatten(self.declared)
        if not all(item is not None and item.spec.kind == "dense" for item in inputs):
            return None
        structure = tf.nest.map_structure(lambda item: item.name, self.declared)
        return Signature((structure, None, None), {item.name: item.spec for item in inputs})

    def takes_y_as_label(self, model: keras.Model) -> bool:
        """Whether the `y` of `{"x": ..., "y": ...}` is a label, and not an input or a matter for the model's step."""
        if self.own_step or getattr(model, "loss", None) is None:
            return False
        if isinstance(self.declared, Mapping):
            return "y" not in self.declared
        return all(item is None or item.name != "y" for item in tf.nest.flatten(self.declared))

    def match(self, client: Any, data: Any, from_dataset: bool = False, hint: SizeHint | None = None) -> Examples:
        """Checks in-memory data, or one batch of a dataset, and converts it to columns.

        With a `hint`, the data is one ready-made batch, which may have inputs that its examples share.
        """
        arrays, form = _plain_arrays(data)
        known = self._as_they_are.get(form)
        if known is not None and len({len(array) for array in arrays}) == 1:
            specs = known.signature.specs
            taken: dict[str, Column] = dict(zip(specs, map(Dense, arrays), strict=True))
            return Examples(taken, Signature(known.signature.structure, specs, client), len(arrays[0]), known.matrices)
        matched = self._match(client, data, from_dataset, hint)
        if hint is not None and any(spec.shared for spec in matched.signature.specs.values()):
            return matched
        used = [column.values if isinstance(column, Dense) else None for column in matched.columns.values()]
        unchanged = list(map(id, used)) == list(dict.fromkeys(map(id, arrays))) and len(used) == len(arrays)
        if matched.size and unchanged and len(self._as_they_are) < 100:
            self._as_they_are[form] = matched._replace(columns={})
        return matched

    def _match(self, client: Any, data: Any, from_dataset: bool, hint: SizeHint | None) -> Examples:
        x, y, weight = examples.unpack(client, data)
        # Keras converts arrays to floatx, and not datasets.
        found = _Found(client, self.fixed, keep_floats=from_dataset)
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
        if isinstance(x, NamedColumns | list) or examples.is_frame(x):
            return False
        return (len(x) if isinstance(x, Mapping | tuple) else 1) != len(tf.nest.flatten(self.declared))

    def _undeclared(self, x: Any, count: int | None, found: _Found) -> Any:
        if self.single and isinstance(x, NamedColumns | list):
            return found.add(x, "input x")
        if isinstance(x, NamedColumns):
            return found.add_each(x)
        if isinstance(x, Mapping):
            x = {key: value for key, value in x.items() if not tables.holds_dates(value)}
        if x is None:
            raise DataError(f"Client {found.client!r}: x is None. Give the client's inputs as the first item.")
        return examples.map_arrays(found.add, x, "input x", count, bool(self.nests.x))

    def _declared(self, wanted: Any, x: Any, key: Any, place: str, found: _Found) -> Any:
        """`place` names the input by its position, since Keras makes up other names for each copy of a model."""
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
    """For the usual tuple of numeric arrays or dicts of them: those arrays, and all of their form but their length.

    Most clients' arrays need no conversion, and then matching one of a form settles it for all of that form.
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
    fix = tables.ALL_LABELS if has_no_features else "Add it to the data, or rename the column or the keras.Input"
    raise DataError(
        f"Client {client!r}: the model's input {key!r} is missing; the data has {list(x)}.{suggestion(key, x)} {fix}."
    )


class _Found:
    """Collects one client's columns under their names."""

    def __init__(self, client: Any, fixed: Names, keep_floats: bool) -> None:
        self.client, self._fixed, self._keep_floats = client, fixed, keep_floats
        self.columns: dict[str, Column] = {}
        self.matrices: dict[str, Matrix] = {}
        self._orders: dict[tuple[Any, ...], tuple[str, ...]] = {}  # what each list of columns has been reordered to

    def add(self, value: Any, name: str, declared: ColumnSpec | None = None, place: str | None = None) -> str:
        while name in self.columns:
            name += "'"
        try:
            if type(value) is np.ndarray and value.ndim and value.dtype.kind in "fiub":
                column: Column = Dense(value)
            elif isinstance(value, NamedArray) and len(value.names) == 1:
                column = columns.to_column(value.plain)
                self._note_name(name, value.names[0], len(column))
            elif tables.has_names(value):
                column = self._join(value, name, declared, place or name.removeprefix("input "))
            else:
                column = columns.to_column(value)
                if isinstance(column, Dense) and columns.is_instance(value, "pandas", "Series"):
                    column = Dense(column.values[:, None])  # as Keras does
                    if value.name is not None:
                        self._note_name(name, value.name, len(column))
            if declared is not None:
                column = _conform(column, declared) if len(column) else column
            elif column.values.dtype.kind == "f" and not self._keep_floats:
                column = columns.cast(column, columns.floatx())
        except ValueError as error:
            raise DataError(f"Client {self.client!r}: {name} {error}.") from None
        self.columns[name] = column
        return name

    def _note_name(self, name: str, title: Any, count: int) -> None:
        """A label goes by the title of its column. For any other lone column, the title only serves messages."""
        place = name if name.startswith("y") and isinstance(title, str) else None
        if place and count:
            names.in_order((title,), self._fixed.get(place))
        self.matrices[name] = Matrix(place, (title,), (1,))

    def add_each(self, table: NamedColumns) -> dict[Any, str]:
        """For a model that takes a dict. Dates cannot be tensors, and need not be where the model ignores them."""
        keys = tuple(key for key in table if not tables.holds_dates(table[key]))
        if names.KEYS in self._fixed:
            keys = names.known_first(keys, self._fixed[names.KEYS])
        else:
            self.matrices[names.KEYS] = Matrix(names.KEYS, keys, ())
        return {key: self.add(table[key], f"input {key!r}") for key in keys}

    def _join(self, value: Any, name: str, declared: ColumnSpec | None, place: str) -> Column:
        table = tables.features(value, declared)
        given = tuple(table)
        fixed = self._fixed.get(place) or self._orders.get(given)  # an autoencoder's label follows its input
        column, self.matrices[name] = tables.join(place, table, fixed)
        self._orders[given] = names.keys_of(self.matrices[name].names)
        return column

    def add_weight(self, value: Any, name: str) -> str:
        name = self.add(value, name)
        try:
            self.columns[name] = columns.cast(self.columns[name], columns.floatx())
        except ValueError as error:
            raise DataError(f"Client {self.client!r}: {name} {error}.") from None
        return name


def _conform(column: Column, declared: ColumnSpec) -> Column:
    """The column in the dtype, layout and shape of a declared input."""
    column = columns.cast(column, declared.dtype)
    if column.spec() == declared:
        return column
    if isinstance(column, Sequences):
        if declared.kind == "ragged":
            column = Ragged(column.values, column.starts)
        elif declared.shape and declared.shape[0] is not None:
            column = _fixed_length(column, declared.shape[0])
    if isinstance(column, Dense):
        if column.values.shape[1:] == (*declared.shape, 1):
            column = Dense(column.values[..., 0])
        elif declared.shape[-1:] == (1,) and column.values.ndim == len(declared.shape):
            column = Dense(column.values[..., None])
    shape = column.spec().shape
    if len(shape) != len(declared.shape) or any(
        None not in (a, b) and a != b for a, b in zip(shape, declared.shape, strict=True)
    ):
        raise ValueError(
            f"has shape {(len(column), *shape)}, but the model takes {(None, *declared.shape)}. "
            "Reshape the data, or change the shape of the keras.Input"
        )
    return to_kind(column, "sparse") if declared.kind == "sparse" else column


def _fixed_length(column: Sequences, length: int) -> Column:
    lengths = column.lengths()
    if (lengths == length).all():
        return Dense(column.values.reshape(len(column), length, *column.values.shape[1:]))
    if lengths.max() > length:
        raise ValueError(
            f"has an example of length {lengths.max()}, but the model takes {length}. "
            "Cut the sequences, or declare the keras.Input with a length of None"
        )
    return dataclasses.replace(column, length=length)


def to_kind(column: Column, kind: str) -> Column:
    """Converts between dense and sparse, or to ragged, where the column is not already of that kind."""
    if kind == "ragged" and isinstance(column, Sequences):
        return Ragged(column.values, column.starts)
    if kind == "ragged" and isinstance(column, Dense):
        count, length, *rest = column.values.shape
        return Ragged(column.values.reshape(count * length, *rest), np.arange(count + 1) * length)
    if kind == "sparse" and isinstance(column, Sequences):
        padded = column.pack(np.array([len(column)]))[0]
        column = Dense(padded.values.reshape(padded.shapes[0]))
    if kind == "sparse" and isinstance(column, Dense):
        present = column.values.astype(bool)
        return Sparse.from_indices(np.argwhere(present), column.values[present], column.values.shape)
    return column.to_dense() if kind == "dense" and isinstance(column, Sparse) else column
