"""Counts, from clients' ids alone, who reads each row."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from keras_fed.aggregation import Heat
from keras_fed.client.trainer import Reading


def count(population: Iterable[Reading], weightings: Iterable[str]) -> dict[str, Heat]:
    heats = {weighting: Heat() for weighting in weightings}
    for examples, tables, _ in population:
        for weighting, heat in heats.items():
            weights = examples.astype(np.float64) if weighting == "examples" else np.ones(len(examples))
            heat.everyone += weights.sum()
            for table in tables:
                first, *others = table.positions
                readers = heat.rows.setdefault(first, np.zeros(table.size))
                np.add.at(readers, table.rows, weights[table.readers])
                heat.rows.update(dict.fromkeys(others, readers))
    return heats
