"""Clients' local weights in a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.client.own import Own, OwnRows
from keras_fed.data.columns import starts_of


def pack(own: Mapping[Any, Own], weights: Sequence[Any]) -> list[dict[str, Any]]:
    """A few large arrays per weight, however many clients there are."""
    packed = []
    for position, weight in enumerate(weights):
        held = {client: mine[id(weight)] for client, mine in own.items() if id(weight) in mine}
        if whole := {client: value for client, value in held.items() if not isinstance(value, OwnRows)}:
            packed.append({"weight": position, "clients": list(whole), "values": np.stack(list(whole.values()))})
        if tables := {client: value for client, value in held.items() if isinstance(value, OwnRows)}:
            packed.append(
                {
                    "weight": position,
                    "clients": list(tables),
                    "starts": starts_of([len(table.rows) for table in tables.values()]),
                    "rows": np.concatenate([table.rows for table in tables.values()]),
                    "values": np.concatenate([table.values for table in tables.values()]),
                    "scales": np.array([table.scale for table in tables.values()], np.float64),
                }
            )
    return packed


def unpack(packed: Sequence[Mapping[str, Any]], weights: Sequence[Any]) -> dict[Any, Own]:
    own: dict[Any, Own] = {}
    for part in packed:
        for i, client in enumerate(part["clients"]):
            if "rows" in part:
                at = slice(*part["starts"][i : i + 2])
                value: Any = OwnRows(part["rows"][at], part["values"][at], float(part["scales"][i]))
            else:
                value = np.asarray(part["values"][i])
            own.setdefault(client, {})[id(weights[part["weight"]])] = value
    return own
