"""Chooses each round's clients."""

import collections
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_fed.core.task import Sampling
from keras_fed.data.clients import Clients, in_order, plain_id
from keras_fed.engines.http.protocol.wire import Declined
from keras_fed.engines.http.store.task_queue import TaskQueue
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import ArgumentError, ArgumentTypeError, RoundError
from keras_fed.plumbing import checks
from keras_fed.samplers.across import ClientSampler, Population, UniformClients
from keras_fed.server import reports

_REDRAWS = 1000  # the most draws to find a cohort with a worker that is present


class Cohorts:
    """Draws the cohort of each round of one `fit`."""

    def __init__(self, clients: Clients, sampling: Sampling, seed: int) -> None:
        sampler, per_round = sampling.client_sampler, sampling.clients_per_round
        self._sampler = UniformClients(1.0 if per_round is None else per_round) if sampler is None else sampler
        checks.function("client_sampler", self._sampler, "(round_index, client_ids) -> ids", arguments=2)
        self.min_clients, self._may_grow, self._seed = sampling.min_clients, sampling.may_grow, seed
        self._count = per_round if isinstance(per_round, int) else None
        # Without a minimum, nothing else would keep a store from spending its rounds while no worker is there.
        waits = clients._is_elsewhere and not self.min_clients
        self._store: TaskQueue | None = clients[clients._ids[0]].store if waits else None
        self._attending: set[Any] = set()  # the workers of the last cohort that were present when it was drawn
        self._prepare(clients)
        while self._store is not None and not (self._store.members() or self._store.refused):
            self._store.idle(time.monotonic())  # all workers have left, and `fit` needs one to make its plan

    def _prepare(self, clients: Clients) -> None:
        sampler = self._sampler
        self._clients, self._draw = clients, None
        if isinstance(sampler, ClientSampler) and type(sampler).__call__ is ClientSampler.__call__:
            self._draw = sampler._prepare(Population(clients._sorted_ids, self._seed, self.min_clients, clients))

    def population(self) -> Clients:
        """Returns the current population. With a task store it can grow between rounds."""
        if self._may_grow and (current := self._clients._current()) is not self._clients:
            if self._count is not None:  # workers may have left
                self._sampler = UniformClients(min(self._count, len(current)))
            self._prepare(current)
        return self._clients

    def sample(self, round_index: int) -> tuple[Clients, Sequence[Any]]:
        """Returns the current population, and the round's cohort. With `min_clients=0`, a store waits for workers."""
        began, store = time.monotonic(), self._store
        if store is None:
            return self.population(), self(round_index)
        while True:
            clients = self.population()
            if present := store.able_to_train().intersection(clients._ids):
                # A built-in sampler depends on the round alone, so in place of absent clients it gives the next ones.
                for ahead in range(_REDRAWS if self.known_ahead else 1):
                    if attending := present.intersection(cohort := self(round_index + ahead)):
                        break
                # A private cohort must not depend on who is present. Other cohorts are awaited until the deadline.
                if attending or not cohort or not self._may_grow or time.monotonic() - began > store.deadline:
                    self._attending = attending
                    return clients, cohort
            store.idle(began)

    def repeats(self, result: RoundResult) -> bool:
        """Returns whether to repeat the last round, which nobody finished, because its workers left while it ran."""
        if self._store is None or not self._attending:
            return False
        present = self._store.able_to_train()
        declined = [failure for failure in result.failures if isinstance(failure.error, Declined)]
        if present and present <= {failure.client for failure in declined} and not self._store.takes_pages:
            raise RoundError(f"Every site has declined, so no round can train: {reports.describe(declined)}.")
        return present.isdisjoint(self._attending)

    @property
    def known_ahead(self) -> bool:
        """Whether later cohorts can be drawn now. Not with a user's sampler, which may depend on results so far."""
        return self._draw is not None

    def __call__(self, round_index: int) -> Sequence[Any]:
        """Returns the ids of a round's cohort, in an order that does not depend on how they were drawn."""
        if self._draw is None:
            return self._checked(self._sampler(round_index, self._clients._ids), round_index)
        ids = self._clients._sorted_ids
        return [ids[i] for i in np.sort(self._draw(round_index)).tolist()]

    def _checked(self, chosen: Any, round_index: int) -> Sequence[Any]:
        said = f"In round {round_index + 1}, `client_sampler` returned"
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise ArgumentTypeError(f"{said} {chosen!r}. Return a list of client ids.")
        ids = list(map(plain_id, chosen))
        for client in ids:
            if not isinstance(client, Hashable) or client not in self._clients:
                raise ArgumentError(
                    f"{said} {client!r}, which is no client's id. Return some of the ids that it is given, "
                    f"such as {self._clients._ids[0]!r}."
                )
        for client, count in collections.Counter(ids).most_common(1):
            if count > 1:
                raise ArgumentError(f"{said} client {client!r} {count} times. Return each id at most once.")
        return in_order(ids)
