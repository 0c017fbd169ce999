"""The driver's answers to what its actors ask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation import Aggregator
from keras_fed.backends.config import Config
from keras_fed.backends.contract import Program
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.data.batches.signature import Signature
from keras_fed.engines import remote
from keras_fed.engines.contract import Job, PlanChanged, layout
from keras_fed.engines.ray import cluster
from keras_fed.engines.ray.actor import Question
from keras_fed.errors import DataError, gist


class Answers:
    """What actors can ask of the driver during one job.

    Args:
        config: The one that the actors were sent.

    Attributes:
        program: The driver's own, for the data that the actors have seen.
        names: The names of columns and classes that the actors were sent.
    """

    def __init__(self, cache: TrainerCache, config: Config, job: Job, versions: remote.Versions) -> None:
        self._cache, self._config, self._job, self._versions = cache, config, job, versions
        self.program: Program | None = None
        self.names = cache.adapter.names

    def to(self, question: Question) -> Any:
        return getattr(self, question.method)(*question.arguments)

    def population(self) -> bytes:
        try:
            return cluster.library().cloudpickle.dumps(self._job.clients)
        except Exception as error:
            raise not_portable(error) from error

    def agree(self, signature: Signature, theirs: Mapping[str, Any], adapter: Mapping[str, Any]) -> Aggregator:
        """The job starts again if an actor went by less than the driver now knows, from this or another actor."""
        cache, job = self._cache, self._job
        names, settled = adapter["names"], cache.adapter.names
        if names != self.names and settled not in (self.names, names):
            raise PlanChanged(f"client {signature.source!r} has other columns or classes than another")
        cache.adapter.restore({**adapter, "names": settled if names == self.names else names})
        program = cache.program_for(signature, job.task)
        if cache.config.for_clients(cache.model) != self._config:
            raise PlanChanged("the model has only now been built")
        if theirs != layout(program) or theirs != layout(self.program or program):
            raise PlanChanged(f"for client {signature.source!r}, where {signature}, other weights are sparse")
        self.program = program
        return job.aggregator(program.plan).collector()

    def whole(self, held: Mapping[int, str | None]) -> remote.Whole:
        return self._versions.serve(self._variables(), held)

    def rows(self, position: int, rows: np.ndarray) -> np.ndarray:
        return self._job.source.rows(self._variables()[position], rows)

    def squared_norm(self, position: int) -> float:
        return self._job.source.squared_norm(self._variables()[position])

    def _variables(self) -> list[Any]:
        assert self.program is not None
        return self.program.plan.variables


def not_portable(error: Exception) -> DataError:
    return DataError(
        f"The clients, or a sampler, transform, algorithm or aggregator, cannot be sent to Ray's actors "
        f"({gist(error)}). Open files, connections and datasets inside the function that needs them, not outside it."
    )
