"""A worker's result as a message, and all that the server checks of one before it counts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from keras_fed import _backend
from keras_fed.client.trainer import ClientTrainer, Demands, Reading, TableReading
from keras_fed.client.updates import RowChanges, Updates
from keras_fed.compiler.analysis import Plan, Weight
from keras_fed.engines.http.limits import Limits
from keras_fed.engines.http.wire import Message, Refusal, malformed


def of_updates(updates: Updates) -> Message:
    """For one client."""
    tensors = {"metrics": updates.metrics[0], **{str(i): change[0, ...] for i, change in updates.dense.items()}}
    for i, table in updates.tables.items():
        tensors |= {f"{i}.rows": table.rows.astype(np.int64), f"{i}.values": table.values}
        tensors |= {} if table.real is None else {f"{i}.real": table.real}
        tensors |= {} if table.shrink is None else {f"{i}.shrink": table.shrink.astype(np.float64)}
    return Message({"examples": int(updates.examples[0])}, tensors)


def of_reading(reading: Reading) -> Message:
    tensors = {f"{table.positions[0]}.rows": table.rows.astype(np.int64) for table in reading.tables}
    return Message({"examples": int(reading.examples[0])}, tensors)


def largest(worker: ClientTrainer) -> int:
    """The bytes of tensors that no valid result goes beyond."""
    sizes = (
        np.prod(w.shape, dtype=int) * _dtype(w).itemsize + 9 * w.shape[0] * bool(w.table) if w.shape else 8
        for w in worker.plan.weights
    )
    return int(sum(sizes)) + 8 * worker.loop.metrics.size


def examples(message: Message, limits: Limits) -> int:
    count = message.field("examples", int)
    if not 0 <= count <= limits.examples:
        raise Refusal(
            422,
            "implausible",
            f"It claims {count!r:.30} examples, and the store's `max_examples` is {limits.examples:,}.",
        )
    return count


def updates(
    client: str, message: Message, worker: ClientTrainer, demands: Demands, limits: Limits, served: Mapping[Any, int]
) -> Updates:
    plan, dense, tables = worker.plan, {}, {}
    metrics, names = message.tensor("metrics", np.float64, (worker.loop.metrics.size,)), {"metrics"}
    for i, weight in enumerate(plan.weights):
        if weight.returns and (weight.sparse or (i in demands.by_readers and weight.table is not None)):
            tables[i] = _table(message, i, weight, limits)
            names |= {f"{i}.rows", f"{i}.values", f"{i}.real", *[f"{i}.shrink"] * weight.shrinks}
        elif weight.returns:
            dense[i] = message.tensor(str(i), _dtype(weight), weight.shape)[None]
            names.add(str(i))
    _only(message, names)
    for name, value in message.tensors.items():
        if (plan.training or name != "metrics") and not np.isfinite(value).all():
            raise Refusal(
                422,
                "not_finite",
                f"Its update is not finite, in {name!r}. Look for NaN in its data, or lower the learning rate.",
            )
    read = {weight.table: len(tables[i].rows) for i, weight in enumerate(plan.weights) if i in tables}
    counts = {table: np.array([read.get(table, served.get(table, 0))]) for table in plan.sparse_tables()}
    traffic = worker.traffic(counts, 1, demands, may_send_whole=False)
    return Updates([client], np.array([examples(message, limits)]), dense, tables, metrics[None], *traffic, [{}])


def _table(message: Message, i: int, weight: Weight, limits: Limits) -> RowChanges:
    rows = message.rows(f"{i}.rows", weight.shape[0], limits.rows)
    return RowChanges(
        rows,
        message.tensor(f"{i}.values", _dtype(weight), (len(rows), *weight.shape[1:])),
        np.array([0, len(rows)]),
        message.tensor(f"{i}.real", bool, (len(rows),)).view(np.uint8) != 0 if f"{i}.real" in message.tensors else None,
        message.tensor(f"{i}.shrink", np.float64, (1,)) if weight.shrinks else None,
    )


def reading(message: Message, plan: Plan, limits: Limits) -> Reading:
    tables = []
    for table in plan.tables:
        if not table.hidden_ids:
            rows = message.rows(f"{plan.positions(table)[0]}.rows", table.rows, limits.rows)
            tables.append(TableReading(plan.positions(table), table.rows, rows, np.zeros(len(rows), np.int64)))
    _only(message, {f"{table.positions[0]}.rows" for table in tables})
    return Reading(np.array([examples(message, limits)]), tables)


def _only(message: Message, names: Collection[str]) -> None:
    for name in message.tensors:
        if name not in names:
            raise malformed(f"the tensor {name!r:.60} was not asked for")


def _dtype(weight: Weight) -> Any:
    """That of its changes."""
    dtype = _backend.tf_variable(weight.variable).dtype
    return np.dtype(np.float32 if dtype.is_floating and dtype.size <= 4 else np.float64)
