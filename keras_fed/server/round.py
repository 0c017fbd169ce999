"""One round of federated training."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras_fed.backends.contract import Program
from keras_fed.data.clients import Clients
from keras_fed.engines.round_result import Details, RoundResult
from keras_fed.server import algorithm_step, payload_means, reports
from keras_fed.server.payload_means import PayloadMeans
from keras_fed.server.reports import Report
from keras_fed.server.server import Server
from keras_fed.server.setup.local_work import LocalWork
from keras_fed.server.state import RunState


@dataclasses.dataclass(frozen=True)
class RoundSettings:
    """The arguments of one call of `fit` that each of its rounds needs."""

    sample: Callable[[int], tuple[Clients, Sequence[Any]]]  # for a round: all clients, and the ids of its cohort
    work: LocalWork
    min_clients: int
    details: Details
    repeats: Callable[[RoundResult], bool] = lambda _: False  # whether a round that nobody finished is run again
    means: PayloadMeans = dataclasses.field(default_factory=PayloadMeans)


def run_round(server: Server, state: RunState, fit: RoundSettings) -> tuple[RunState, Report]:
    """Moves the global weights by one round, and returns the next state of the run with the round's report."""
    # 1. Sample a cohort of clients. A private run may first have to choose, once, the rows that it trains.
    clients, cohort = fit.sample(state.round)
    server.select_rows(clients, fit.work.batching)

    # 2. Run them. Each starts from the global weights, takes its local steps, and transforms its update.
    payloads = fit.means.before_round(server, state.payloads, clients, fit.work.batching)
    task = server.training_task(dataclasses.replace(state, payloads=payloads), fit.work.in_round(state.round, cohort))
    result = server.run(task, clients, cohort, fit.details)
    state = dataclasses.replace(state, clients=server.state.clients)  # a sampler may have set local weights
    reports.require_enough(result, len(cohort), fit.min_clients, state.round)
    program = result.program or server.program()
    plan = program.plan
    if not result.examples and server.config.privacy is None:  # a private round adds its noise all the same
        return run_round(server, state, fit) if fit.repeats(result) else _empty_round(state, program, result)

    # 3. Aggregate their updates into one change, which the algorithm may then alter.
    # The updates were folded into `result.partial` as the clients finished, so this only completes the sum.
    context = server.aggregation_context(plan, result)
    aggregate = result.aggregate(server.aggregator(plan), state.aggregator, context)
    change, payloads = algorithm_step.run(plan, aggregate.update, payloads, result, context, len(clients))
    payloads = payload_means.after_round(plan, state.payloads, payloads, result, cohort)
    statistics = reports.UpdateStatistics(result, aggregate.update, context)

    # 4. Apply the change through the server optimizer.
    server.weights.apply(plan, change)

    # 5. Report.
    traffic = state.traffic.after(plan, result)
    counts = {**reports.counts(result, state.traffic, traffic), **aggregate.metrics}
    after = RunState(state.round + 1, payloads, aggregate.state, state.clients.updated(result.states), traffic)
    return after, Report(program, result, counts, statistics)


def _empty_round(state: RunState, program: Program, result: RoundResult) -> tuple[RunState, Report]:
    """Ends a round that no client has finished. No weight moves, not even by the server's momentum."""
    after = dataclasses.replace(state, round=state.round + 1, traffic=state.traffic.after(program.plan, result))
    return after, Report(program, result, reports.counts(result, state.traffic, after.traffic), reports.NoUpdates())
