"""Converts the state that clients keep, such as their local weights, to and from a checkpoint's entries."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.client.state import NO_STATE, AddedRows, ClientState, LocalRows
from keras_fed.data.columns import starts_of


def pack(states: Mapping[Any, ClientState]) -> dict[str, Any]:
    """Returns the entries `local`, `held` and `clients` of a checkpoint."""
    return {
        "local": pack_weights(states),
        "held": {client: state.version for client, state in states.items() if state.version},
        "clients": {
            client: {"payloads": state.payloads, "transforms": state.transforms}
            for client, state in states.items()
            if state.payloads or any(state.transforms)
        },
    }


def unpack(stored: Mapping[str, Any]) -> dict[Any, ClientState]:
    states = {client: ClientState(**rest) for client, rest in stored["clients"].items()}
    for client, weights in unpack_weights(stored["local"]).items():
        states[client] = dataclasses.replace(states.get(client, NO_STATE), weights=weights)
    return states | {client: ClientState(version=version) for client, version in stored["held"].items()}


def pack_weights(states: Mapping[Any, ClientState]) -> list[dict[str, Any]]:
    """Returns all clients' local weights as a few large arrays per weight, however many clients there are."""
    packed = []
    for position in sorted({position for state in states.values() for position in state.weights}):
        held = {client: state.weights[position] for client, state in states.items() if position in state.weights}
        if whole := {client: value for client, value in held.items() if not isinstance(value, LocalRows)}:
            packed.append({"weight": position, "clients": list(whole), "values": np.stack(list(whole.values()))})
        if tables := {client: value for client, value in held.items() if isinstance(value, LocalRows)}:
            packed.append(
                {
                    "weight": position,
                    "clients": list(tables),
                    "starts": starts_of([len(table.rows) for table in tables.values()]),
                    "rows": np.concatenate([table.rows for table in tables.values()]),
                    "values": np.concatenate([table.values for table in tables.values()]),
                    "scales": np.array([table.scale for table in tables.values()], np.float64),
                    **_pack_spans(list(tables.values())),
                }
            )
    return packed


def _pack_spans(tables: list[LocalRows]) -> dict[str, np.ndarray]:
    spans = [(i, span) for i, table in enumerate(tables) for span in table.spans]
    if not spans:
        return {}
    return {
        "spans": np.array([[i, span.start, span.end, span.vector is not None] for i, span in spans], np.int64),
        "span_scales": np.array([span.scale for _, span in spans], np.float64),
        "span_vectors": np.array([span.vector for _, span in spans if span.vector is not None]),
    }


def _unpack_spans(part: Mapping[str, Any]) -> dict[int, list[AddedRows]]:
    spans: dict[int, list[AddedRows]] = {}
    if "spans" in part:
        vectors = iter(part["span_vectors"])
        for (i, start, end, has_vector), scale in zip(part["spans"].tolist(), part["span_scales"], strict=True):
            spans.setdefault(i, []).append(AddedRows(start, end, float(scale), next(vectors) if has_vector else None))
    return spans


def unpack_weights(packed: list[Mapping[str, Any]]) -> dict[Any, dict[int, Any]]:
    weights: dict[Any, dict[int, Any]] = {}
    for part in packed:
        spans = _unpack_spans(part)
        for i, client in enumerate(part["clients"]):
            if "rows" in part:
                at = slice(*part["starts"][i : i + 2])
                scale = float(part["scales"][i])
                value: Any = LocalRows(part["rows"][at], part["values"][at], scale, tuple(spans.get(i, ())))
            else:
                value = np.asarray(part["values"][i])
            weights.setdefault(client, {})[part["weight"]] = value
    return weights
