"""What an engine returns for a cohort."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from keras_fed.aggregation.totals import Totals
from keras_fed.client.own import Own
from keras_fed.client.worker import Worker


class Failure(NamedTuple):
    client: Any
    error: BaseException


class Record(NamedTuple):
    examples: int
    metrics: np.ndarray


@dataclasses.dataclass
class Outcome:
    worker: Worker | None = None  # None, like `totals`, until a client has finished
    totals: Totals | None = None
    finished: list[Any] = dataclasses.field(default_factory=list)
    failures: list[Failure] = dataclasses.field(default_factory=list)
    own: dict[Any, Own] = dataclasses.field(default_factory=dict)  # local weights after the round, by client
    records: dict[Any, Record] = dataclasses.field(default_factory=dict)  # by client, if they were asked for
