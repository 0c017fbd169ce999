"""Chooses each round's clients."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_fed.core import checks
from keras_fed.data.clients import Clients, in_order, plain_id
from keras_fed.errors import ArgumentError, ArgumentTypeError
from keras_fed.samplers.across import ClientSampler, Population, UniformClients
from keras_fed.server.noise import Noise


class Cohorts:
    def __init__(
        self,
        clients: Clients,
        per_round: Any,
        sampler: Callable[..., Any] | None,
        seed: int,
        min_clients: int,
        noise: Noise | None,
    ) -> None:
        if sampler is not None and per_round is not None:
            raise ArgumentError("`client_sampler` replaces `clients_per_round`. Pass only one of them.")
        self._noise = noise
        if noise is not None:
            noise.sample_at(clients._ids, per_round, sampler, min_clients)
        sampler = UniformClients(1.0 if per_round is None else per_round) if sampler is None else sampler
        checks.function("client_sampler", sampler, "(round_index, client_ids) -> ids", arguments=2)
        self._sampler, self._seed, self._min_clients = sampler, seed, min_clients
        self._prepare(clients)

    def _prepare(self, clients: Clients) -> None:
        sampler = self._sampler
        self._clients, self._draw = clients, None
        if isinstance(sampler, ClientSampler) and type(sampler).__call__ is ClientSampler.__call__:
            self._draw = sampler._prepare(Population(clients._sorted_ids, self._seed, self._min_clients, clients))

    def population(self) -> Clients:
        """Takes in those who have joined, unless the privacy accountant counts on a fixed population."""
        if self._noise is None and (current := self._clients._current()) is not self._clients:
            self._prepare(current)
        return self._clients

    @property
    def known_ahead(self) -> bool:
        """A user's sampler may go by the results so far, so it is asked only when its round begins."""
        return self._draw is not None and self._noise is None

    def __call__(self, round_index: int) -> Sequence[Any]:
        """The ids, in an order that depends only on which they are."""
        if self._draw is None:
            return self._checked(self._sampler(round_index, self._clients._ids), round_index)
        ids = self._clients._sorted_ids
        chosen = self._draw(round_index) if self._noise is None else self._noise.cohort(len(ids))
        return [ids[i] for i in np.sort(chosen).tolist()]

    def _checked(self, chosen: Any, round_index: int) -> Sequence[Any]:
        said = f"In round {round_index}, `client_sampler` returned"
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
