"""Keeps clients' examples on the devices, so that a round sends only the order in which they are used.

Nothing tells when a user edits an array, or a loader returns other values. So the host keeps a copy of what a device
holds, and compares a client's examples with it byte for byte before each use. That is one pass over them, where packing
and sending them takes three.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from keras_fed import backends
from keras_fed.backends.accelerators_contract import ExampleBuffer
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.data.batches import packed_batches
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.columns import ColumnSpec, Dense, PackedTensor

_SHARE, _MAX_BYTES = 0.25, 2**32  # of a device's memory. The host needs as much again
_MIN_EXAMPLE_BYTES = 64  # a smaller example costs little more to send than its place
_GROWTH = 4


class ExampleCache:
    """The examples that one model's clients have used, for each replica."""

    def __init__(self) -> None:
        self._shelves: dict[int, dict[tuple[str, ColumnSpec], _Shelf]] = {}
        self._is_on = True

    def pack(
        self, plan: ModelPlan, group: Sequence[ClientBatches], names: Sequence[str], replica: int
    ) -> PackedBatches:
        """Packs the columns `names`, with places in a buffer for the values of those that are worth caching."""
        specs, accelerators = plan.signature.specs, backends.active().accelerators
        assert accelerators is not None
        cached = [name for name in specs if name in names and self._is_on and _is_worthwhile(specs[name])]
        batches = PackedBatches.pack(group, plan.signature, [name for name in names if name not in cached])
        if not cached:
            return batches
        budget = min(_SHARE * accelerators.memory(), _MAX_BYTES)
        room = int(budget // sum(_example_bytes(specs[name]) for name in cached))
        # Shelves of other columns are dropped, so that all together keep to the budget.
        old, keys = self._shelves.pop(replica, {}), [(name, specs[name]) for name in cached]
        shelves = {key: old.get(key) or _Shelf(key[1]) for key in keys}
        del old
        parts, buffers = list(batches.parts), {}
        for (name, _), shelf in shelves.items():
            before = list(specs)[: list(specs).index(name)]
            number = sum(len(specs[other].arrays()) for other in before if other in names)
            places = shelf.places(list(_uses(plan, group, name)), room, plan, replica)
            parts.insert(number, PackedTensor.of(places, batches.sizes))
            buffers[number] = shelf.buffer
        self._shelves[replica] = shelves  # only now, so that a shelf whose write has failed is never used again
        return dataclasses.replace(batches, parts=parts, buffers=buffers)

    def give_up(self) -> bool:
        """Frees the buffers for good, since memory has run out. Returns whether the cache was still in use."""
        was_on, self._is_on = self._is_on, False
        self._shelves.clear()
        return was_on

    @property
    def nbytes(self) -> int:
        """The bytes of examples on all devices together."""
        return sum(shelf.nbytes for shelves in self._shelves.values() for shelf in shelves.values())


def _shape(spec: ColumnSpec) -> tuple[int, ...]:
    """Returns the shape of one example, with 0 for a length that varies."""
    return tuple(size or 0 for size in spec.shape)


def _example_bytes(spec: ColumnSpec) -> int:
    return spec.dtype.itemsize * math.prod(_shape(spec))


def _is_worthwhile(spec: ColumnSpec) -> bool:
    """Returns whether a column is a large array of a type that every framework holds as it is."""
    is_plain = spec.kind == "dense" and not spec.shared and spec.dtype.kind in "fiub" and spec.dtype.itemsize <= 4
    return is_plain and _example_bytes(spec) >= _MIN_EXAMPLE_BYTES


_Use = tuple[Hashable, np.ndarray, np.ndarray]  # a key, some examples, and the order in which a span takes them


def _uses(plan: ModelPlan, group: Sequence[ClientBatches], name: str) -> Iterator[_Use]:
    """Yields a use for each span of the clients, in the order in which they are packed."""
    spec, counts = plan.signature.specs[name], collections.Counter[Hashable]()
    for client_batches in group:
        spans = [span for epoch in client_batches.all_epochs() for span in epoch]
        taken: collections.Counter[int] = collections.Counter()
        for span in spans:
            taken[id(span.examples)] += int(span.sizes.sum())
        found: dict[int, tuple[Hashable, np.ndarray]] = {}
        for span in spans:
            # Of a client that takes a few steps on much data, only the examples of those steps are sent.
            is_whole = span.order is not None and 2 * taken[id(span.examples)] >= span.examples.size
            source = id(span.examples if is_whole or span.order is None else span)
            if source not in found:
                column = packed_batches.column_of(span._replace(order=None) if is_whole else span, name, spec)
                flat = column.values if type(column) is Dense else column.pack(np.array([len(column)]))[0].values
                values = np.ascontiguousarray(flat).reshape(len(column), *_shape(spec))
                counts[client_batches.client] += 1  # so that no two arrays of a call have the same key
                found[source] = (
                    (plan.training, client_batches.client, counts[client_batches.client], len(values)),
                    values,
                )
            key, values = found[source]
            yield key, values, span.order if is_whole and span.order is not None else np.arange(len(values))


class _Shelf:
    """One column's examples on one device, and the host's copy of them. When it is full, it starts again empty."""

    buffer: ExampleBuffer

    def __init__(self, spec: ColumnSpec) -> None:
        self._spec, self._width = spec, _example_bytes(spec)
        self._held: dict[Hashable, tuple[int, bytes]] = {}  # the first place of some examples, and their bytes
        self._end = self._capacity = 0

    @property
    def nbytes(self) -> int:
        return self._end * self._width

    def places(self, uses: Sequence[_Use], room: int, plan: ModelPlan, replica: int) -> np.ndarray:
        """Sends the examples that the buffer lacks, and returns the place of each one that is used, in order.

        The buffer has `room` for examples at most, unless this call alone needs more.
        """
        wanted = {key: values for key, values, _ in uses}
        needed = self._end + sum(len(values) for key, values in wanted.items() if key not in self._held)
        if needed > room or self._capacity > room:
            self._held, self._end, needed = {}, 0, sum(map(len, wanted.values()))
        sent: dict[int, bytes] = {}
        if needed > self._capacity or needed <= room < self._capacity:
            accelerators = backends.active().accelerators
            assert accelerators is not None
            vars(self).pop("buffer", None)  # first, so that the device never holds both
            self._capacity = max(min(_GROWTH * needed, room), needed)
            self.buffer = accelerators.buffer(
                plan.model, replica, (self._capacity, *_shape(self._spec)), self._spec.dtype
            )
            sent = dict(self._held.values())
        for key, values in wanted.items():
            start, held = self._held.get(key, (self._end, b""))
            if not held.startswith(values.data):  # the sizes are equal, and unlike `==` this is a `memcmp`
                sent[start] = values.tobytes()
                self._held[key], self._end = (start, sent[start]), max(self._end, start + len(values))
        if sent:
            places = np.concatenate(
                [np.arange(start, start + len(data) // self._width) for start, data in sent.items()]
            )
            joined = np.frombuffer(b"".join(sent.values()), self._spec.dtype)
            self.buffer.write(places, joined.reshape(-1, *_shape(self._spec)))
        return np.concatenate([self._held[key][0] + order for key, _, order in uses]).astype(np.int32)
