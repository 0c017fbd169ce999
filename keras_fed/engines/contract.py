"""What every engine is given, and what it does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from keras_fed.aggregation.choice import Rules
from keras_fed.client.own import Own
from keras_fed.client.trainer import ClientTrainer, Reading, RowSource
from keras_fed.client.trainer_cache import Sites
from keras_fed.compiler.analysis import Plan
from keras_fed.core.task import Task
from keras_fed.data.clients import Clients
from keras_fed.engines.outcome import Failure, Outcome


@dataclasses.dataclass(frozen=True)
class Federation:
    """The server as an engine sees it. The model in `sites` has the global weights."""

    sites: Sites
    rules: Callable[[Plan], Rules]
    own: Mapping[Any, Own]  # local weights by client, as the last complete round left them
    saved: Iterable[Mapping[Any, Own]] = ()  # the same, as the last few checkpoints have it

    def rules_for(self, task: Task, plan: Plan) -> Rules:
        return Rules() if task.reconstructing else self.rules(plan)

    def own_of(self, task: Task, client: Any) -> Own:
        return {} if task.reconstructing else self.own.get(client, {})


class Runner(Protocol):
    """An engine at work for one federation."""

    loads_here: bool  # whether clients' data is loaded in this process
    may_drop: bool  # whether clients can be out of reach, so that even an evaluation must go on without them

    def run(self, task: Task, clients: Clients, cohort: Sequence[Any], source: RowSource, records: bool) -> Outcome:
        """Runs the cohort and merges its results. With `records`, each client's metrics are kept as well."""

    def prepare(
        self, task: Task, clients: Clients, ids: Iterable[Any], source: RowSource, failures: list[Failure]
    ) -> ClientTrainer | None:
        """Builds and analyses the model for the first of these clients that has examples."""

    def readings(self, task: Task, clients: Clients, source: RowSource, failures: list[Failure]) -> Iterator[Reading]:
        """The rows that each of all the clients reads."""

    def describe(self, worker: ClientTrainer) -> str:
        """A sentence for the summary, on how clients run."""


class Engine:
    """Where clients run. The classes in `kf.engines` are engines."""

    def _start(self, federation: Federation) -> Runner:
        raise NotImplementedError
