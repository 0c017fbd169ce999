"""What every engine is given, and what it does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_fed.adaptation.request import Statistics, StatisticsRequest
from keras_fed.aggregation import Aggregator, PerWeight
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.results import Failure
from keras_fed.client.state import NO_STATE, ClientState
from keras_fed.client.trainer import Reading, RowSource
from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.core.task import Task
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import Details, RoundResult

_NOTHING_TO_AGGREGATE = PerWeight()


def no_aggregator(plan: ModelPlan) -> Aggregator:
    return _NOTHING_TO_AGGREGATE


@dataclasses.dataclass(frozen=True)
class Job:
    """A task, with all that an engine needs to carry it out.

    Attributes:
        source: The global weights that the task starts from.
        aggregator: Gives the aggregator for a plan. Which plan applies is known only once data has been seen.
        states: What stays with each client, as the last complete round left it.
        saved_states: The same, as the last few checkpoints have it.
        loaded: The cohort's batches, if they have been made already.
    """

    task: Task
    clients: Clients
    cohort: Sequence[Any]
    source: RowSource
    aggregator: Callable[[ModelPlan], Aggregator] = no_aggregator
    states: Mapping[Any, ClientState] = dataclasses.field(default_factory=dict)
    saved_states: Iterable[Mapping[Any, ClientState]] = ()
    details: Details = dataclasses.field(default_factory=Details)
    loaded: list[ClientBatches] | None = None

    def state_of(self, client: Any) -> ClientState:
        state = self.states.get(client, NO_STATE)
        if state.version:  # it is on a worker, from a run that has since been loaded with another engine
            return NO_STATE
        return dataclasses.replace(state, weights={}) if self.task.reconstructing else state


class AdaptPass(NamedTuple):
    """One pass of `adapt` over the clients.

    Attributes:
        weights: The global values of the weights that lie before the requested layers. Usually there are none.
    """

    request: StatisticsRequest
    weights: Sequence[np.ndarray] = ()


class AdaptResult(NamedTuple):
    """The outcome of one pass of `adapt`.

    Attributes:
        clients: How many that have examples have answered.
        signature: The form of the first one's data. It is needed only if the request names no layers.
        statistics: Theirs, merged. They are needed only if it names some.
    """

    clients: int = 0
    signature: Signature | None = None
    statistics: Statistics | None = None


class PlanChanged(Exception):
    """A client's data has a form under which other weights are sparse, so the job must start again."""


class Runner(Protocol):
    """An engine at work for one model."""

    loads_here: bool  # whether clients' data is loaded in this process
    has_workers: bool  # whether clients are real, so that they hold their own state and can be out of reach

    def run(self, job: Job) -> RoundResult:
        """Runs the cohort and merges its results."""

    def prepare(self, job: Job, failures: list[Failure]) -> Program | None:
        """Builds and analyses the model for the first client of the cohort that has examples."""

    def readings(self, job: Job, failures: list[Failure]) -> Iterator[Reading]:
        """Yields the rows that each client of the cohort reads."""

    def describe(self, program: Program) -> str:
        """Returns a sentence for the summary, on how clients run."""

    def gather(self, job: Job, survey: AdaptPass, failures: list[Failure]) -> AdaptResult:
        """Merges the cohort's statistics. For a request without layers, the first client with examples is enough."""


class Engine:
    """Where clients run. The classes in `kf.engines` are engines."""

    def _start(self, cache: TrainerCache) -> Runner:
        """Returns a runner for the model. Raises, with the reason, if it cannot do what `cache.config` asks for."""
        raise NotImplementedError


def layout(program: Program) -> dict[str, Any]:
    """Returns the facts about a program that must be the same wherever clients run, for their results to merge."""
    plan = program.plan
    weights = [{"sparse": w.sparse, "table": w.is_table, "returns": w.returns} for w in plan.weights]
    others = [list(variable.shape) for variable in plan.variables[len(weights) :]]
    return {"weights": weights, "others": others, "metrics": program.metrics.size}
