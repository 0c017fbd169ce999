"""Counts, from clients' ids alone, who reads each row."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from keras_fed.client.trainer import Reading


@dataclasses.dataclass
class Heat:
    """For one weighting of clients: everyone's weight, and by the position of each table that of each row's readers."""

    everyone: float = 0.0
    rows: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


def count(population: Iterable[Reading], weightings: Iterable[str]) -> dict[str, Heat]:
    heats = {weighting: Heat() for weighting in weightings}
    for examples, tables in population:
        for weighting, heat in heats.items():
            weights = examples.astype(np.float64) if weighting == "examples" else np.ones(len(examples))
            heat.everyone += weights.sum()
            for table in tables:
                first, *others = table.positions
                readers = heat.rows.setdefault(first, np.zeros(table.size))
                np.add.at(readers, table.rows, weights[table.readers])
                heat.rows.update(dict.fromkeys(others, readers))
    return heats
