"""Counts, from clients' ids alone, who reads each row."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from keras_fed.client.worker import Worker
from keras_fed.data.batching import Schedule


@dataclasses.dataclass
class Heat:
    """For one weighting of clients: everyone's weight, and by the position of each table that of each row's readers."""

    everyone: float = 0.0
    rows: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


def count(population: Iterable[tuple[Worker, Sequence[Schedule]]], weightings: Iterable[str]) -> dict[str, Heat]:
    heats = {weighting: Heat() for weighting in weightings}
    for worker, schedules in population:
        reads = worker.reads(schedules)
        for weighting, heat in heats.items():
            weights = np.array([schedule.size if weighting == "examples" else 1 for schedule in schedules], np.float64)
            heat.everyone += weights.sum()
            for table, own in reads.items():
                first, *others = worker.plan.positions(table)
                readers = heat.rows.setdefault(first, np.zeros(table.rows))
                np.add.at(readers, own.rows, weights[own.owners()] * (True if own.real is None else own.real))
                heat.rows.update(dict.fromkeys(others, readers))
    return heats
