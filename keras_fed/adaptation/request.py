"""One pass of `adapt`: the request that clients get, how a client answers it, and how the answers merge."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layers
from keras_fed.adaptation.summaries import Arrays, Moments, Quantiles, Summary, TokenCounts, Unfit
from keras_fed.backends.common import diagnostics
from keras_fed.backends.probes_contract import LayerCall, LayerInputs
from keras_fed.data.batches.batching import even_sizes
from keras_fed.data.batches.client_batches import BatchSpan, ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import Sequences
from keras_fed.errors import DataError, ModelError
from keras_fed.keras_internals.preprocessing import LayerBatch


@dataclasses.dataclass(frozen=True)
class StatisticsRequest:
    """The layers whose statistics are wanted. Without any, it asks only for the form of the data.

    Attributes:
        positions: Indices into `layers.adaptable(model)`.
        centers: For the second pass of a `Normalization`, by position: the flat mean to take its sums around.
        only_sums: Whether all statistics are float64 arrays of known shapes, which merge by addition.
    """

    positions: tuple[int, ...] = ()
    centers: Mapping[int, Sequence[float]] = dataclasses.field(default_factory=dict)
    only_sums: bool = False

    def plain(self) -> dict[str, Any]:
        centers = [list(self.centers[i]) if i in self.centers else None for i in self.positions]
        return {"positions": list(self.positions), "centers": centers, "only_sums": self.only_sums}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> StatisticsRequest:
        positions = tuple(map(int, plain["positions"]))
        centers = {i: center for i, center in zip(positions, plain["centers"], strict=True) if center is not None}
        return cls(positions, centers, bool(plain["only_sums"]))


class Statistics:
    """The summaries that a request asks for, of one client or of several. Its arrays have names such as `"0/counts"`.

    Args:
        adaptable: The layers that the request's positions refer to. A `Normalization` must be built.
    """

    def __init__(self, adaptable: Sequence[Any], request: StatisticsRequest) -> None:
        if not all(0 <= i < len(adaptable) for i in request.positions):
            raise DataError(f"The layers {request.positions} are to be adapted, but there are {len(adaptable)}.")
        self._layers = adaptable
        self.parts = {i: _summary(adaptable[i], request.centers.get(i)) for i in request.positions}
        if request.only_sums and not all(isinstance(part, Moments) for part in self.parts.values()):
            raise DataError("The request is for sums only, but it names a layer that is no Normalization.")

    def add(self, position: int, batch: LayerBatch, client: Any) -> None:
        with self._naming(position, client):
            self.parts[position].add(batch)

    def arrays(self, client: Any = None) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for i, part in self.parts.items():
            with self._naming(i, client):
                found |= {f"{i}/{name}": array for name, array in part.arrays().items()}
        return found

    def merge(self, arrays: Arrays) -> None:
        for i, part in self.parts.items():
            part.merge(_of_layer(i, arrays))

    def check(self, arrays: Arrays) -> None:
        """Raises a `DataError` unless these could be the arrays of one client. They are then safe to merge."""
        if sum(len(_of_layer(i, arrays)) for i in self.parts) != len(arrays):
            raise DataError("There are statistics of a layer that was not asked for.")
        if sum(array.nbytes for array in arrays.values()) > self.max_bytes():
            raise DataError(f"The statistics take more than {self.max_bytes():,} bytes.")
        for i, part in self.parts.items():
            with self._naming(i, None):
                part.check(_of_layer(i, arrays))

    def max_bytes(self) -> int:
        """Returns the most bytes that the arrays of one client may take."""
        return sum(part.max_bytes() for part in self.parts.values())

    def learnt(self, position: int, min_clients: int) -> dict[str, Any]:
        with self._naming(position, None):
            return self.parts[position].learnt(min_clients)

    @contextlib.contextmanager
    def _naming(self, position: int, client: Any) -> Iterator[None]:
        """Turns `Unfit` into a `DataError` that names the layer and the client."""
        try:
            yield
        except Unfit as error:
            where = "" if client is None else f"Client {client!r}: "
            raise DataError(f"{where}{layers.described(self._layers[position])} {error}.") from None


def fit(
    adaptable: Sequence[Any],
    positions: Sequence[int],
    gather: Callable[[StatisticsRequest], Statistics],
    min_clients: int,
) -> None:
    """Adapts layers that do not feed one another. `gather` gives the merged statistics of all clients."""

    def ask(wanted: Sequence[int], centers: Mapping[int, Sequence[float]]) -> Statistics:
        only_sums = all(isinstance(adaptable[i], keras.layers.Normalization) for i in wanted)
        return gather(StatisticsRequest(tuple(wanted), centers, only_sums))

    first = ask(positions, {})
    centers = {i: part.better_center() for i, part in first.parts.items() if isinstance(part, Moments)}
    again = {i: center for i, center in centers.items() if center is not None}
    second = ask(list(again), again) if again else first
    results = {i: (second if i in again else first).learnt(i, min_clients) for i in positions}
    for i, result in results.items():
        layers.teach(adaptable[i], result)


def _summary(layer: Any, center: Sequence[float] | None) -> Summary:
    if isinstance(layer, keras.layers.Normalization):
        return Moments(layer, center)
    return Quantiles(layer) if isinstance(layer, keras.layers.Discretization) else TokenCounts(layer)


def _of_layer(position: int, arrays: Arrays) -> Arrays:
    prefix = f"{position}/"
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


class Summarizer:
    """Answers a request on the clients' side: runs their data up to the layers, and summarizes what those get.

    Args:
        weights: The global values of `LayerInputs.weights`, for a copy of the model. None for the model itself.
    """

    def __init__(
        self, model: keras.Model, request: StatisticsRequest, weights: Sequence[np.ndarray] | None = None
    ) -> None:
        self._model, self._request, self._weights = model, request, weights
        self._signature: Signature | None = None

    def arrays(self, batches: ClientBatches) -> dict[str, np.ndarray]:
        """Returns the statistics of one client, which must have examples."""
        signature = self._signature or batches.signatures()[0]
        for form in batches.signatures():
            signature = signature.covering(form)
        if signature is not self._signature:
            self._trace(signature, batches)
        statistics = Statistics(self._layers, self._request)
        for run in self._without_padding(batches.epochs[-1]):
            packed = PackedBatches.pack([ClientBatches(batches.client, [[run]], 0, 0)], signature, self._columns)
            for number in range(len(run.sizes)):
                for (position, column), batch in zip(self._sources, self._read(packed.arrays(number)), strict=True):
                    statistics.add(position, _masked(batch, run, column), batches.client)
        return statistics.arrays(batches.client)

    def _trace(self, signature: Signature, batches: ClientBatches) -> None:
        traced = backends.active().probes.trace_layers(self._model, signature)
        self._layers = layers.adaptable(self._model)
        asked = {id(layer): i for i, layer in enumerate(self._layers) if i in self._request.positions}
        calls = traced.calls_of([self._layers[i] for i in asked.values()])
        if len({id(call.layer) for call in calls}) < len(self._request.positions):
            if traced.error is not None:
                raise diagnostics.explain(batches, traced.error) from traced.error
            raise ModelError("The model does not call every layer that is to be adapted. Make it as on the server.")
        if self._weights is not None:
            variables = traced.weights(calls)
            if [tuple(v.shape) for v in variables] != [value.shape for value in self._weights]:
                raise ModelError("The model has other weights before the adapted layers than the server's.")
            for variable, value in zip(variables, self._weights, strict=True):
                variable.assign(np.asarray(value, keras_internals.dtype_of(variable)))
        self._sources = [(asked[id(call.layer)], _sequence_of(traced, call)) for call in calls]
        self._columns, self._read, self._signature = traced.columns(calls), traced.reader(calls), signature

    def _without_padding(self, runs: Sequence[BatchSpan]) -> Iterator[BatchSpan]:
        """Regroups the examples so that the sequences of a batch are equally long, and need no padding."""
        for run in runs:
            columns = [run.examples.columns.get(name) for name in self._columns]
            lengths = [column.lengths() for column in columns if isinstance(column, Sequences)]
            if not lengths:
                yield run
                continue
            kinds = np.unique(np.stack(lengths, 1), axis=0, return_inverse=True)[1].ravel()
            for order in np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1]):
                yield BatchSpan(run.examples, order, even_sizes(len(order), int(run.sizes.max())))


def _sequence_of(traced: LayerInputs, call: LayerCall) -> str | None:
    """Returns the column whose steps lie along the second axis of what the layer gets, if there is one."""
    if len(call.dense_shape) < 2:
        return None
    specs = traced.signature.specs
    return next((name for name in traced.columns([call]) if specs[name].shape[:1] == (call.dense_shape[1],)), None)


def _masked(batch: Any, run: BatchSpan, name: str | None) -> Any:
    """Masks the padding that remains, which a sequence has if it is empty or the model takes a fixed length."""
    column = run.examples.columns.get(name or "")
    if not isinstance(column, Sequences) or run.order is None:
        return batch
    length, width = int(column.starts[run.order[0] + 1] - column.starts[run.order[0]]), batch.shape[1]
    if length == width or width != (column.length or 1):
        return batch
    padding = np.ones(batch.shape, bool)
    padding[:, slice(width - length, None) if column.pad_left else slice(length)] = False
    return np.ma.masked_array(batch, padding)
