"""Converts a worker's result to a message and back. The store validates it like any other update."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client import named_arrays, packing, traffic, transforms, validation
from keras_fed.client.named_arrays import InvalidUpdate, name_of
from keras_fed.client.packing import Packed
from keras_fed.client.results import ClientResults
from keras_fed.client.trainer import Reading, TableReading
from keras_fed.client.transforms import TransformChain
from keras_fed.core.rows import Rows
from keras_fed.core.task import Task
from keras_fed.core.update import RowBatch, Update, UpdateBatch
from keras_fed.engines.http.protocol import wire
from keras_fed.engines.http.protocol.wire import Limits, Message, Refusal

_PAYLOAD = "payload."


def of_results(results: ClientResults, task: Task) -> Message:
    """Returns the message for one client's training or evaluation."""
    fields: dict[str, Any] = {"examples": int(results.updates.examples[0])}
    tensors = {"metrics": results.metrics[0]}
    tensors |= {_PAYLOAD + name_of(key): values[0, ...] for key, values in results.payloads.items()}
    if results.messages:
        parts, content = results.messages[0]
        fields |= {"decoded": True} if task.site_transforms else {}
        return Message({**fields, "parts": parts}, {**tensors, "packed": np.frombuffer(content, np.uint8)})
    (update,) = results.updates.split().values()
    tables = {key: change for key, change in results.updates.changes.items() if isinstance(change, RowBatch)}
    tensors |= {f"{key}.real": table.real for key, table in tables.items() if table.real is not None}
    return Message(fields, {**tensors, **named_arrays.flatten(update)})


def of_reading(reading: Reading) -> Message:
    """Returns the message that lists the rows which one client reads."""
    tensors = {f"{table.positions[0]}.rows": table.rows.astype(np.int64) for table in reading.tables}
    return Message({"examples": int(reading.examples[0])}, tensors)


def examples(message: Message, limits: Limits) -> int:
    """Returns the number of examples that a result claims, and refuses one beyond the limit."""
    count = message.field("examples", int)
    if not 0 <= count <= limits.examples:
        raise Refusal(
            422,
            "implausible",
            f"It claims {count!r:.30} examples, and the store's `max_examples` is {limits.examples:,}.",
        )
    return count


@dataclasses.dataclass(frozen=True)
class ResultReader:
    """Validates and decodes the results of one task."""

    program: Program
    chain: TransformChain
    limits: Limits

    @property
    def max_bytes(self) -> int:
        """The most bytes of tensors in a valid result. A transform's output may be larger than the update."""
        plan = self.program.plan
        sizes = (
            math.prod(w.shape) * w.dtype.itemsize + 8 + (9 * w.shape[0] if w.is_table else 0) for w in plan.weights
        )
        update = sum(sizes) * (4 if self.chain.task.transforms else 1)
        return update + plan.payload_bytes("up") + 8 * self.program.metrics.size

    def read(self, client: str, message: Message, asked: Mapping[int, np.ndarray]) -> ClientResults:
        """Returns a client's results, or raises a `Refusal`. `asked` has the rows that it fetched, by weight."""
        with wire.refusing_invalid():
            results = self._decode(client, message, asked)
        for name in validation.faults(results, self.program, trusted=False).values():
            raise Refusal(
                422,
                "not_finite",
                f"Its update is not finite, in {name!r}. Look for NaN in its data, or lower the learning rate.",
            )
        if validation.has_negative_count(results.metrics[0], self.program):
            raise Refusal(422, "implausible", "Its 'metrics' have a count that is negative.")
        return results

    def _decode(self, client: str, message: Message, asked: Mapping[int, np.ndarray]) -> ClientResults:
        plan, arrays = self.program.plan, dict(message.tensors)

        def take(name: str, dtype: np.dtype | type, shape: tuple[int | None, ...]) -> np.ndarray:
            validation.read_array(arrays, name, dtype, shape)
            return arrays.pop(name)

        metrics = take("metrics", np.float64, (self.program.metrics.size,))
        payloads = {k: take(_PAYLOAD + name_of(k), s.dtype, s.shape)[None] for k, s in plan.payloads_by("up").items()}
        packed = None
        if self.chain.task.transforms:
            packed = Packed(message.field("parts", list), take("packed", np.uint8, (None,)).tobytes())
            validation.read_update(arrays, {})  # nothing else may be there
            arrays = packing.unpack(packed, transforms.known_rows(asked), self.max_bytes)
        marks = {name: arrays.pop(name) for key in self.chain.expected if (name := f"{key}.real") in arrays}
        update = self._update(client, arrays, bool(message.field("decoded", bool, None)))

        tables = {i: change for i, change in update.items() if isinstance(i, int) and isinstance(change, Rows)}
        real = {}
        for i, table in tables.items():
            wire.limit_rows(f"{i}.rows", table.rows, self.limits.rows)
            if (name := f"{i}.real") in marks:
                real[i] = validation.read_array(marks, name, bool, (len(table.rows),)).view(np.uint8) != 0
        batch = transforms.with_real(UpdateBatch.of({client: update}, [examples(message, self.limits)]), [real])
        counts = {i: len(table.rows) for i, table in tables.items()} | {i: len(rows) for i, rows in asked.items()}
        read = {t: np.array([max(counts.get(i, 0) for i in plan.positions(t))]) for t in plan.sparse_tables()}
        down, up = traffic.down_and_up(plan, read, 1)
        up = up if packed is None else np.array([transforms.upload_bytes(plan, packed, asked)])
        return ClientResults(batch, metrics[None], payloads, down, up)

    def _update(self, client: str, arrays: Mapping[str, np.ndarray], decoded: bool) -> Update:
        """Returns the update, decoded by the last transform unless the worker has `decoded` it already."""
        if decoded or not self.chain.task.transforms:
            return Update(validation.read_update(arrays, self.chain.expected))
        try:
            with np.errstate(all="ignore"):
                return self.chain.decode(client, arrays)
        except InvalidUpdate:
            raise
        except Exception as error:  # a transform's `decode` counts on what its `encode` gives
            raise InvalidUpdate(f"the last transform cannot decode it ({error!r:.200})") from None


def reading(message: Message, plan: ModelPlan, limits: Limits) -> Reading:
    """Validates and decodes the message of `of_reading`."""
    tables, arrays = [], dict(message.tensors)
    for table in (table for table in plan.tables if not table.hidden_ids):
        rows = wire.read_rows(arrays, name := f"{plan.positions(table)[0]}.rows", table.rows, limits.rows)
        tables.append(TableReading(plan.positions(table), table.rows, rows, np.zeros(len(rows), np.int64)))
        del arrays[name]
    with wire.refusing_invalid():
        validation.read_update(arrays, {})
    return Reading(np.array([examples(message, limits)]), tables)
