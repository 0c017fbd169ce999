"""Chooses each round's clients."""

import collections
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_fed import _arguments, _seeds
from keras_fed.data.clients import Clients, in_order
from keras_fed.errors import ArgumentError, ArgumentTypeError


class Cohorts:
    def __init__(
        self, clients: Clients, per_round: Any, sampler: Callable[[int, Sequence[Any]], Any] | None, seed: int
    ) -> None:
        if sampler is not None:
            _arguments.function("client_sampler", sampler, "(round_index, client_ids) -> ids")
            if per_round is not None:
                raise ArgumentError("`client_sampler` replaces `clients_per_round`. Pass only one of them.")
        self._clients, self._sampler, self._seed = clients, sampler, seed
        self.size = None if sampler else cohort_size("clients_per_round", per_round, len(clients))

    def __call__(self, round_index: int) -> Sequence[Any]:
        """The ids, in an order that depends only on which they are."""
        if self._sampler is not None:
            return self._checked(self._sampler(round_index, self._clients._ids), round_index)
        ids = self._clients._sorted_ids
        if self.size == len(ids):
            return ids
        chosen = _seeds.generator(self._seed, round_index, "cohort").choice(len(ids), self.size, replace=False)
        return [ids[i] for i in np.sort(chosen).tolist()]

    def _checked(self, chosen: Any, round_index: int) -> Sequence[Any]:
        said = f"In round {round_index}, `client_sampler` returned"
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise ArgumentTypeError(f"{said} {chosen!r}. Return a list of client ids.")
        ids = [client.item() if isinstance(client, np.generic) else client for client in chosen]
        for client in ids:
            if not isinstance(client, collections.abc.Hashable) or client not in self._clients:
                raise ArgumentError(
                    f"{said} {client!r}, which is no client's id. Return some of the ids that it is given, "
                    f"such as {self._clients._ids[0]!r}."
                )
        for client, count in collections.Counter(ids).most_common(1):
            if count > 1:
                raise ArgumentError(f"{said} client {client!r} {count} times. Return each id at most once.")
        return in_order(ids)


def cohort_size(name: str, wanted: Any, population: int) -> int:
    """A count, a fraction of the population, or None for all of it."""
    if wanted is None:
        return population
    if isinstance(wanted, numbers.Real) and not isinstance(wanted, numbers.Integral):
        if not 0 < float(wanted) <= 1:
            raise ArgumentError(f"`{name}` must be a whole count, or a fraction in (0, 1]. Received: {wanted!r}.")
        return max(1, round(float(wanted) * population))
    if _arguments.whole_number(name, wanted) > population:
        raise ArgumentError(
            f"`{name}` is {wanted}, but there are only {population} clients. Lower it, or pass None for all of them."
        )
    return int(wanted)
