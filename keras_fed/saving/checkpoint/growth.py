"""Loads a run into a model that has rows for more ids: which weights may grow, and what grows with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.adaptation import layer_state
from keras_fed.backends.probes_contract import WordRows
from keras_fed.client.state import AddedRows, ClientState, LocalRows, trained_rows
from keras_fed.core.update import position_of
from keras_fed.data.batches.signature import Signature
from keras_fed.plumbing import stored_array
from keras_fed.plumbing.layered import LayeredDict
from keras_fed.server.ownership import spelling
from keras_fed.server.state import RunState
from keras_fed.server.weights.store import WeightStore

Shape = tuple[int, ...]


def obstacle(model: keras.Model, weight: Any, old: Shape, id_counts: set[int]) -> str | None:
    """Returns why the stored values would not mean the same in the larger weight, or None if they would.

    Args:
        old: The stored shape.
        id_counts: The sizes of the run's vocabularies, and the widths of its sparse inputs.
    """
    new = tuple(weight.shape)
    if len(new) != len(old) or any(now < before for now, before in zip(new, old, strict=True)):
        return "A weight can only grow"
    layers = keras_internals.layers(model)
    grown = {axis for axis in range(len(new)) if new[axis] > old[axis]}
    holder = next(
        layer for layer in reversed(layers) if any(held is weight for held in keras_internals.weights_of(layer))
    )
    is_kernel = len(new) > 1 and "kernel" in keras_internals.path(weight).rpartition("/")[2]
    may_grow = {0} if not is_kernel or old[0] in id_counts else set()
    if isinstance(holder, keras.layers.Dense):  # which may have an output for each id
        may_grow.add(len(new) - 1)
    if grown - may_grow:
        return "Only rows for new ids can be added to a table, and outputs to the last Dense layer"
    return None


def id_counts(vocabularies: Sequence[Mapping[str, Any]], signature: Signature | None) -> set[int]:
    """Returns the sizes of the run's vocabularies, and the widths of its sparse inputs."""
    specs = signature.specs.values() if signature else ()
    widths = {spec.shape[-1] or 0 for spec in specs if spec.kind == "sparse" and spec.shape}
    return {len(learnt["vocabulary"]) for learnt in vocabularies if learnt.get("vocabulary")} | widths


def grown_signature(
    signature: Signature | None, weights: Sequence[Any], old_shapes: Sequence[Shape]
) -> Signature | None:
    """Returns the signature with each sparse input widened that had a column for every row of a table that grew."""
    if signature is None:
        return None
    rows = {
        old[0]: weight.shape[0]
        for weight, old in zip(weights, old_shapes, strict=True)
        if old and old[0] != weight.shape[0]
    }
    specs = dict(signature.specs)
    for name, spec in specs.items():
        if spec.kind == "sparse" and spec.shape and spec.shape[-1] in rows:
            specs[name] = spec._replace(shape=(*spec.shape[:-1], rows[spec.shape[-1]]))
    return Signature(signature.structure, specs)


def carried_over(
    store: WeightStore, state: Mapping[str, Any], run: RunState, signature: Signature | None
) -> tuple[RunState, Signature | None]:
    """Fits a stored run and its signature to a model that may have more rows or longer vocabularies.

    Args:
        state: The model's entry in the checkpoint.
    """
    model = store.model
    weights, stored = keras_internals.stored_weights(model), [weight["value"] for weight in state["weights"]]
    shapes = [value.shape for value in stored]
    signature, before = grown_signature(signature, weights, shapes), run.clients
    if [tuple(weight.shape) for weight in weights] != shapes:
        run = _grown_run(store, run, weights, shapes)
    local = {i for kept in before.values() for i in kept.weights}
    longer = layer_state.extended(model, state["adapted"]) if local else []
    if not longer or (traced := backends.active().probes.trace_ids(model, signature, weights)) is None:
        return run, signature
    for i in sorted(local):
        for lookup in traced.lookups(traced.reads.get(i, ())):
            for size in (size for table, size in longer if traced.is_table(lookup, table)):
                words, numbers = traced.vocabulary(lookup)
                if len((new := traced.word_rows(i, lookup, words[numbers >= size])).rows):
                    run = _with_newcomers(run, before, i, new, stored[i])
    return run, signature


def _with_newcomers(
    run: RunState, before: Mapping[Any, ClientState], position: int, new: WordRows, stored: Any
) -> RunState:
    """Moves clients that have trained as unknown words into the rows that a longer vocabulary gives them.

    Such a client has trained a local table's row for unknown words. That vector is copied to the row of the new word
    that spells the client's id. If no word does, and the client has trained no other row, any new word may be its own,
    so all new rows get the vector.
    """
    initial = np.concatenate([block for _, block in stored_array.blocks(stored)])
    by_spelling = {spelling(word): at for at, word in enumerate(new.words.tolist())}
    unknown_rows, changed = np.unique(new.unknown_rows), {}
    for client, kept in before.items():
        old = kept.weights.get(position)
        if old is None or (isinstance(old, LocalRows) and not np.isin(unknown_rows, old.rows).any()):
            continue
        trained, at = trained_rows(old, initial), by_spelling.get(spelling(client))
        if at is not None and new.unknown_rows[at] in trained:
            source, start, end = new.unknown_rows[at], new.rows[at], new.rows[at] + 1
        elif len(trained) == 1 and trained[0] in unknown_rows:
            source, start, end = trained[0], new.rows.min(), new.rows.max() + 1
        else:
            continue
        table = run.clients[client].weights[position]
        if not isinstance(table, LocalRows):
            table = table.copy()
            table[start:end] = table[source]
        elif end - start == 1:
            table = table.updated(np.array([start]), table.values[table.rows == source], 0.0)
        else:
            table = table.with_span(AddedRows(int(start), int(end), 1.0, table.values[table.rows == source][0]))
        changed[client] = dataclasses.replace(
            run.clients[client], weights={**run.clients[client].weights, position: table}
        )
    return dataclasses.replace(run, clients=run.clients.updated(changed))


def _grown_run(store: WeightStore, run: RunState, weights: Sequence[Any], old_shapes: Sequence[Shape]) -> RunState:
    """Adds new rows to all of a run's state that is shaped like a weight: initial values if local, else zeros."""
    grown = {i: weight for i, weight in enumerate(weights) if tuple(weight.shape) != old_shapes[i]}

    def padded(state: Any, initial: bool = False) -> Any:
        """Pads each array in nested containers that is under the key of a grown weight, and has its old shape."""
        if isinstance(state, list | tuple):
            return type(state)(map(padded, state))
        if not isinstance(state, dict):
            return state
        result = type(state)(state)
        for key, value in state.items():
            i = position_of(key) if isinstance(key, int) or (isinstance(key, tuple) and len(key) == 2) else None
            if i in grown and isinstance(value, np.ndarray) and value.shape == old_shapes[i]:
                widths = [(0, new - old) for new, old in zip(grown[i].shape, value.shape, strict=True)]
                result[key] = store.grown(grown[i], value) if initial else np.pad(value, widths)
            elif i in grown and isinstance(value, LocalRows):  # weight decay has not shrunk the new rows yet
                result[key] = value.with_span(AddedRows(old_shapes[i][0], grown[i].shape[0]))
            else:
                result[key] = padded(value)
        return result

    clients = {
        client: ClientState(padded(kept.weights, True), padded(kept.payloads), padded(kept.transforms), kept.version)
        for client, kept in run.clients.items()
    }
    return dataclasses.replace(
        run, payloads=padded(run.payloads), aggregator=padded(run.aggregator), clients=LayeredDict(clients)
    )
