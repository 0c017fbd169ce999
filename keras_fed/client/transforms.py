"""Runs the chain of update transforms: on the client from an update to a message, and on the server back."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.backends.common.plan import ModelPlan
from keras_fed.client import named_arrays, packing, validation
from keras_fed.client.named_arrays import InvalidUpdate
from keras_fed.client.packing import Packed
from keras_fed.client.results import ClientResults
from keras_fed.client.state import NO_STATE
from keras_fed.client.validation import ExpectedEntry
from keras_fed.core import seeds, settings
from keras_fed.core.rows import Rows
from keras_fed.core.task import Task
from keras_fed.core.update import GlobalTables, Key, RowBatch, Update, UpdateBatch, values_of
from keras_fed.errors import ArgumentError, Error, gist
from keras_fed.updates.transform import Transform, TransformContext, as_transform


class _SiteContext(TransformContext):
    """The context of a site's own transform. Its generator uses all the bits of the site's secret seed."""

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([*self._seed, seeds.stable_hash(self.round, self.client)])


@dataclasses.dataclass(frozen=True)
class TransformChain:
    """The update transforms of a task, and then a site's own. Each sees what the last one's message decodes to."""

    plan: ModelPlan
    task: Task
    expected: Mapping[Key, ExpectedEntry]
    tables: GlobalTables

    @functools.cached_property
    def _all(self) -> list[Any]:
        return [*self.task.transforms, *self.task.site_transforms]

    def apply(self, results: ClientResults, asked: Sequence[Mapping[int, np.ndarray]]) -> ClientResults:
        """Returns the results with each update as the server will decode it. `asked` has each client's rows."""
        updates, messages, states, reals = results.updates.split(self.tables), [], [], []
        for number, (client, update) in enumerate(updates.items()):
            state, padding = results.states[number], _padding(results.updates, number)
            arrays, updates[client], kept = self._encode(client, update, state.transforms)
            reals.append({i: ~np.isin(_rows(updates[client], i), rows) for i, rows in padding.items()})
            arrays |= {f"{i}.real": real for i, real in reals[-1].items()}
            if self.task.transforms:
                messages.append(packing.pack(arrays, known_rows(asked[number])))
            after = dataclasses.replace(state, transforms=kept)
            states.append(after if after or state else NO_STATE)  # an emptied state must replace the last one
        batch = with_real(UpdateBatch.of(updates, results.updates.examples), reals)
        sent = results.upload_bytes
        if messages:
            sent = np.array([upload_bytes(self.plan, *pair) for pair in zip(messages, asked, strict=True)])
        return dataclasses.replace(results, updates=batch, upload_bytes=sent, states=states, messages=messages)

    def decode(self, client: Any, arrays: Mapping[str, np.ndarray], number: int = -1) -> Update:
        """Decodes the update from the message of one transform, by default the last."""
        context = self._context(client, number % len(self._all))
        decoded = as_transform(self._all[number]).decode(named_arrays.unflatten(arrays), context)
        arrays = validation.converted(named_arrays.flatten(decoded), self.expected)
        return Update(validation.read_update(arrays, self.expected), self.tables)

    def _encode(
        self, client: Any, update: Update, before: Sequence[dict[Key, Any]]
    ) -> tuple[dict[str, np.ndarray], Update, tuple[dict[Key, Any], ...]]:
        """Returns the last message, what it decodes to, and the new state of each transform."""
        states = []
        for number, given in enumerate(self._all):
            transform = as_transform(given)
            state = before[number] if number < len(before) and transform.keeps_state else {}
            try:
                message, state = _pair(transform, transform.encode(update, dict(state), self._context(client, number)))
                arrays = named_arrays.flatten(message)
                update = self.decode(client, arrays, number)
            except InvalidUpdate as error:
                raise ArgumentError(
                    f"The update transform {_name(given)} must return an update with the keys and shapes that it was "
                    f"given, or a message that decodes to one, but {error}."
                ) from None
            except Error:
                raise
            except Exception as error:
                raise RuntimeError(f"the update transform {_name(given)} raised {gist(error)}") from error
            is_plain = type(transform).decode is Transform.decode and not _is_narrower(message, update)
            if is_plain or number >= len(self.task.transforms):  # the server cannot decode a site's own message
                arrays = named_arrays.flatten(update)
            states.append(state)
        return arrays, update, tuple(states)

    def _context(self, client: Any, number: int) -> TransformContext:
        """Returns a transform's context. A worker's seed is secret, unless a custom `decode` may need its draws."""
        task, transform = self.task, as_transform(self._all[number])
        decodes = not settings.is_stock(transform) and type(transform).decode is not Transform.decode
        seed = task.shared_seed if decodes and number == len(task.transforms) - 1 else None
        kind = TransformContext if number < len(task.transforms) else _SiteContext
        return kind(client, task.round, self.plan.weights, (task.seed if seed is None else seed, number))


def known_rows(asked: Mapping[int, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{i}.rows": rows for i, rows in asked.items()}


def upload_bytes(plan: ModelPlan, message: Packed, asked: Mapping[int, np.ndarray]) -> int:
    """Counts the bytes of the message, the packed ids of each request for rows, and the algorithm's payloads."""
    requests = sum(len(packing.pack({"rows": rows}).content) for rows in asked.values())
    return len(message.content) + requests + plan.payload_bytes("up")


def with_real(batch: UpdateBatch, reals: Sequence[Mapping[int, np.ndarray]]) -> UpdateBatch:
    """Marks the rows that only padding read. For each client and some tables, `reals` is False at those rows."""
    changes = dict(batch.changes)
    for i in reals[0]:
        if isinstance(change := changes[i], RowBatch):
            changes[i] = dataclasses.replace(change, real=np.concatenate([real[i] for real in reals]))
    return dataclasses.replace(batch, changes=changes)


def _name(transform: Any) -> str:
    return settings.name_of(transform).removeprefix(settings.CUSTOM)


def _padding(batch: UpdateBatch, number: int) -> dict[int, np.ndarray]:
    """Returns, by table, the rows that only this client's padding read."""
    return {
        i: change.rows[change.span(number)][~change.real[change.span(number)]]
        for i, change in batch.changes.items()
        if isinstance(i, int) and isinstance(change, RowBatch) and change.real is not None
    }


def _rows(update: Update, position: int) -> np.ndarray:
    change = update[position]
    assert isinstance(change, Rows)
    return change.rows


def _is_narrower(message: Any, update: Update) -> bool:
    """Whether a transform has chosen smaller types, such as float16, which are then what travels."""
    return sum(values_of(v).nbytes for v in message.values()) < sum(values_of(v).nbytes for v in update.values())


def _pair(transform: Transform, result: Any) -> tuple[Any, dict[Key, Any]]:
    name = type(transform).__name__
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ArgumentError(f"{name}.encode must return (message, state), where the state is a dict, such as {{}}.")
    if result[1] and not transform.keeps_state:
        raise ArgumentError(f"{name}.encode returned a state, but its `keeps_state` is False. Set that to True.")
    return result
