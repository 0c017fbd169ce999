"""`kf.adapt`: fits one layer or `FeatureSpace` to clients whose data is in this process."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.adaptation import column_moments, layers, request
from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.data import columns, datasets, examples, names
from keras_fed.data.clients import Clients, as_clients
from keras_fed.data.columns import Column, Dense, Ragged, Sparse
from keras_fed.data.matching import matrices
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, Error, gist, suggestion
from keras_fed.keras_internals.preprocessing import KINDS, LayerBatch, RaggedBatch, SparseBatch, is_fixed
from keras_fed.plumbing import checks

_BATCH_VALUES = 2**22  # in one batch, were it dense
_TAKING_TEXT = keras.layers.StringLookup, keras.layers.TextVectorization


def adapt(layer_or_feature_space: Any, clients: Any, column: Any = None, min_clients: int = 1) -> None:
    """Fits a preprocessing layer as its own `adapt` would on all clients' data, without pooling that data.

    Args:
        layer_or_feature_space: A `Normalization`, `StringLookup`, `IntegerLookup`, `TextVectorization`,
            `Discretization` or `keras.utils.FeatureSpace`.
        clients: A `kf.Clients`, a dict or a list. They need no labels.
        column: Which part of each client's `x` the layer gets: the name of a column, a list of names for a matrix, or
            the index of one of several inputs. By default, all of `x`. A `FeatureSpace` takes its features by name.
        min_clients: A vocabulary keeps only tokens that at least so many clients have.
    """
    keras_internals.require_supported_keras()
    target, population = layer_or_feature_space, as_clients(clients)
    min_clients = checks.whole_number("min_clients", min_clients)
    if population._is_elsewhere:
        raise ArgumentError(
            "kf.adapt reads clients in this process, and these keep their data on workers. Put the layer into the "
            "model, and call fed.adapt(clients)."
        )
    reader = _ColumnReader(population, _columns_of(target, column), isinstance(target, keras.utils.FeatureSpace))
    with layers.undone_on_error(target):
        if reader.layers:
            reader.build_layers()
            request.fit(reader.layers, range(len(reader.layers)), reader.gather, min_clients)
        layers.complete_spaces(target, reader.layers)
    if reader.order and isinstance(target, keras.layers.Normalization):
        column_moments.note_columns(target, reader.order)


def _columns_of(target: Any, column: Any) -> list[tuple[Any, Any]]:
    """Returns each layer that is to be adapted, with the column that it gets."""
    if isinstance(target, keras.utils.FeatureSpace):
        if column is not None:
            raise ArgumentError("A FeatureSpace takes the columns that its features name. Leave `column` out.")
        for name, layer in target.preprocessors.items():
            if not isinstance(layer, KINDS) and (hasattr(layer, "adapt") or layers.adaptable(layer)):
                raise ArgumentError(
                    f"The feature {name!r} has a {type(layer).__name__}, which kf.adapt cannot fit. Use one of Keras's "
                    "preprocessing layers there, or put the FeatureSpace into the model and call fed.adapt(clients)."
                )
        found = [(layer, name) for name, layer in target.preprocessors.items() if isinstance(layer, KINDS)]
        return [(layer, name) for layer, name in found if not is_fixed(layer)]
    if not isinstance(target, KINDS):
        hint = " For the layers inside a model, call fed.adapt(clients)." * isinstance(target, keras.Model)
        raise ArgumentTypeError(
            "kf.adapt takes a Normalization, StringLookup, IntegerLookup, TextVectorization, Discretization or "
            f"FeatureSpace. Received: {target!r}.{hint}"
        )
    if is_fixed(target):
        raise ArgumentError(
            f"{layers.described(target)} was given its vocabulary, moments or boundaries when it was made, so it "
            "cannot be adapted. Make it without them."
        )
    return [(target, column)]


class _ColumnReader:
    """Reads, one client at a time, the batches that some layers get."""

    def __init__(self, clients: Clients, wanted: Sequence[tuple[Any, Any]], in_space: bool) -> None:
        self._clients, self._in_space = clients, in_space
        self.layers = list({id(layer): layer for layer, _ in wanted}.values())  # features may share one
        self._wanted = [(self.layers.index(layer), column) for layer, column in wanted]
        self.order: tuple[str, ...] | None = None  # of the first client's columns, where they form a matrix

    def build_layers(self) -> None:
        """Builds each `Normalization`, which takes the shape of its features from the first batch."""
        unbuilt = [
            i
            for i, layer in enumerate(self.layers)
            if isinstance(layer, keras.layers.Normalization) and not layer.built
        ]
        for client in self._clients._sorted_ids if unbuilt else ():
            with _naming(client):
                for i, batch in self._batches(client, unbuilt):
                    if not self.layers[i].built:
                        self.layers[i].build((None, *_example_shape(batch)))
            if all(self.layers[i].built for i in unbuilt):
                return
        if unbuilt:
            raise DataError(f"adapt needs examples, but none of the {len(self._clients)} clients has any.")

    def gather(self, asked: StatisticsRequest) -> Statistics:
        total = Statistics(self.layers, asked)
        for client in self._clients._sorted_ids:
            own = Statistics(self.layers, asked)
            with _naming(client):
                for i, batch in self._batches(client, asked.positions):
                    own.add(i, batch, client)
            total.merge(own.arrays(client))
        return total

    def _batches(self, client: Any, positions: Sequence[int]) -> Iterator[tuple[int, Any]]:
        for data in self._parts(client):
            for i, name in self._wanted:
                layer = self.layers[i]
                if i in positions and len(column := self._column(client, data, name, isinstance(layer, _TAKING_TEXT))):
                    needs_axis = self._in_space or (isinstance(layer, keras.layers.Normalization) and layer.axis)
                    if isinstance(column, Dense) and column.values.ndim == 1 and needs_axis:
                        column = Dense(column.values[:, None])
                    yield from ((i, batch) for batch in _in_batches(column))

    def _parts(self, client: Any) -> Iterator[Any]:
        """Yields the client's data in pieces that each have columns."""
        data, collation = self._clients[client], self._clients._collation
        if datasets.is_dataset(data):
            yield from datasets.batches(client, data)
        elif collation.collate is not None:  # one at a time, so that it has nothing to pad
            yield from (collation.collate([example]) for example in collation.single_examples(client, data))
        else:
            is_values = isinstance(data, list) and all(map(np.isscalar, data))
            yield (data,) if is_values else data

    def _column(self, client: Any, data: Any, name: Any, takes_text: bool) -> Column:
        is_asked_by_key = isinstance(data, Mapping) and isinstance(name, str) and name in data
        x, y, _ = examples.unpack(client, data if is_asked_by_key else examples.with_labels(data))
        x = x.as_text() if takes_text and isinstance(x, examples.NamedColumns) else x
        try:
            if isinstance(name, list | tuple):
                self.order = names.keys_of(tuple(name))
                return matrices.join("x", {key: _pick(client, x, y, key) for key in name}, None)[0]
            value: Any = x if name is None else _pick(client, x, y, name)
            if isinstance(value, examples.NamedColumns) or examples.is_frame(value):
                column, matrix = matrices.join("x", matrices.features(value, None), self.order)
                if len(column) and names.replace(self.order, keys := names.keys_of(matrix.names)):
                    self.order = keys
                return column
            if isinstance(value, Mapping | tuple):
                parts: list[Any] = list(value) if isinstance(value, Mapping) else list(range(len(value)))
                if len(parts) != 1:
                    raise DataError(f"Client {client!r}: x has the parts {parts}. Choose the layer's with `column=`.")
                value = value[parts[0]]
            return columns.to_column(value)
        except DataError:
            raise
        except ValueError as error:
            what = "x" if name is None else f"column {name!r}"
            raise DataError(f"Client {client!r}: {what} {error}.") from None


def _pick(client: Any, x: Any, y: Any, name: Any) -> Any:
    if isinstance(x, tuple | list) and isinstance(name, int) and -len(x) <= name < len(x):
        return x[name]
    if not (isinstance(x, Mapping) or examples.is_frame(x)):
        raise DataError(f"Client {client!r}: x has no column {name!r}. Give x as a dict or DataFrame that has one.")
    if name in x:
        return x[name]
    if isinstance(y, columns.NamedArray) and name in y.names:
        return y.by_name()[name]
    raise DataError(f"Client {client!r}: x has no column {name!r}; it has {list(x)}.{suggestion(name, x)}")


def _example_shape(batch: LayerBatch) -> tuple[int | None, ...]:
    if isinstance(batch, RaggedBatch):
        return *[None] * len(batch.splits), *batch.values.shape[1:]
    return batch.shape[1:]


def _in_batches(column: Column) -> Iterator[LayerBatch]:
    """Yields the column in dense, sparse or ragged batches, so that nothing is padded."""
    if isinstance(column, Dense | Sparse):
        size = max(
            _BATCH_VALUES // math.prod(filter(None, column.spec().shape)), 256 if isinstance(column, Sparse) else 1
        )
        for start in range(0, len(column), size):
            if isinstance(column, Dense):
                yield column.values[start : start + size]
            else:
                part = column.take(np.arange(start, min(start + size, len(column))))
                indices, values, shape = part.pack(np.array([len(part)]))
                yield SparseBatch(
                    indices.values.reshape(indices.shapes[0]), values.values, tuple(shape.values.tolist())
                )
    elif not isinstance(column, Ragged) and len(set(column.lengths().tolist())) == 1 and len(column.values):
        yield column.values.reshape(len(column), -1, *column.values.shape[1:])  # vectors, in a column of lists
    else:
        splits = [column.starts, *(column.inner_starts if isinstance(column, Ragged) else ())]
        yield RaggedBatch(column.values, splits)


@contextlib.contextmanager
def _naming(client: Any) -> Iterator[None]:
    """Turns an error from reading a client's data into a `DataError` that names the client."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise DataError(f"Client {client!r}: its data cannot be read for adapt ({gist(error)}).") from error
