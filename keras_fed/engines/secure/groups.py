"""Deals clients into fixed groups, and samples whole groups for each round."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_fed.core import seeds
from keras_fed.core.task import Sampling
from keras_fed.data.clients import in_order
from keras_fed.errors import ArgumentError
from keras_fed.privacy.cohorts import refuse_min_clients
from keras_fed.privacy.secure_aggregation import SecureAggregation
from keras_fed.samplers.across import Population, UniformClients


class Group(NamedTuple):
    """One group of clients.

    Attributes:
        dealt: The clients that were put into the group when it was formed.
        members: Those of them that are in the present population.
        threshold: How many must finish for a sum to be unmasked. It does not fall when members leave.
    """

    dealt: tuple[Any, ...]
    members: tuple[Any, ...]
    threshold: int


class Groups:
    """A run's groups. They change only if they must, since sums over changing sets would reveal single clients.

    Attributes:
        standing: The groups that training has used so far, as they were dealt. They are saved with the run.
        thresholds: The threshold of each of those groups, which is saved too.
        min_clients: The `min_clients` of the present `fit`.
    """

    def __init__(self, settings: SecureAggregation, seed: int) -> None:
        self.settings, self.seed, self.min_clients = settings, seed, 0
        self.restore(())

    def restore(self, standing: Sequence[Sequence[Any]], thresholds: Sequence[int] = ()) -> None:
        self.standing, self.thresholds = [tuple(dealt) for dealt in standing], list(thresholds) or [0] * len(standing)
        self._recent: list[tuple[Sequence[Any], list[Group]]] = []  # the groups of the last few populations

    def for_training(self, ids: Sequence[Any]) -> list[Group]:
        """Returns the groups of these clients and keeps them. Raises if one is too small to give a sum."""
        groups = self.of(ids)
        for group in groups:
            if (left := len(group.members)) < group.threshold:
                way_out = f", or accept smaller sums with SecureAggregation(min_survivors={left})" * (left > 1)
                raise ArgumentError(
                    f"With `secure`, this run's sums are over at least {group.threshold} clients, but only {left} are "
                    f"left. Wait for the others, or add new ones{way_out}."
                )
        if (standing := [group.dealt for group in groups]) != self.standing:
            self.restore(standing, [group.threshold for group in groups])
            self._recent = [(ids, groups)]
        return groups

    def of(self, ids: Sequence[Any]) -> list[Group]:
        """Returns the groups of these clients, without changing the standing groups."""
        for population, groups in self._recent:
            if population is ids:
                return groups
        groups = self._grouped(ids)
        self._recent = [*self._recent[-3:], (ids, groups)]
        return groups

    def _grouped(self, ids: Sequence[Any]) -> list[Group]:
        """Forms the groups of a population.

        A standing group is kept if it still meets its threshold. All other clients form new groups, or join the
        smallest group if they are few.
        """
        present, size = set(ids), self.settings.group_size
        found = [
            self._group(dealt, tuple(client for client in dealt if client in present), threshold)
            for dealt, threshold in zip(self.standing, self.thresholds, strict=True)
        ]
        kept = [group for group in found if len(group.members) >= group.threshold]
        broken = [group for group in found if 0 < len(group.members) < group.threshold]
        rest = present.difference(*(group.members for group in kept))
        if kept and 0 < len(rest) < max(size // 2 + 1, self._floor(broken)):
            smallest = min(kept, key=lambda group: len(group.members))
            kept.remove(smallest)
            broken.append(smallest)
            rest.update(smallest.members)
        floor = self._floor(broken)
        shuffled = sorted(rest, key=lambda client: seeds.stable_hash(self.seed, "group", client))
        count = min(math.ceil(len(rest) / size), max(len(rest) // max(floor, 1), 1))
        new = [tuple(in_order(shuffled[number::count])) for number in range(count)]
        return kept + [self._group(members, members, floor) for members in new]

    def _group(self, dealt: tuple[Any, ...], members: tuple[Any, ...], floor: int) -> Group:
        """Returns a group whose threshold is at least `floor`, unless the user has set `min_survivors`."""
        return Group(
            dealt, members, max(self.settings._threshold(len(dealt)), 0 if self.settings.min_survivors else floor)
        )

    def _floor(self, broken: Sequence[Group]) -> int:
        """Returns the threshold that new groups inherit from groups that have lost members, now or earlier."""
        shrunk = [group for group in broken if group.threshold > self.settings._threshold(len(group.members))]
        return self.settings.min_survivors or max((group.threshold for group in shrunk), default=0)

    def check(self, ids: Sequence[Any]) -> None:
        """Raises if a group of this population is too small for a secure sum, or does not fit the settings."""
        for size in {len(group.members) for group in self.of(ids)}:
            self._check(size, len(ids))

    def _check(self, size: int, population: int) -> None:
        settings = self.settings
        said = f"With `group_size={settings.group_size}`, these {population} clients give a group of {size}"
        if population == 1:
            raise ArgumentError(
                "With `secure`, the server gets only sums over several clients, but there is only one. Pass at least "
                "two. For data that the server may see, use fed.model.evaluate, or `validation_data=(x, y)`."
            )
        if size == 1:
            raise ArgumentError(f"{said}, whose sum would hide nothing. Raise `group_size`.")
        if settings.min_survivors and not size / 2 < settings.min_survivors <= size:
            raise ArgumentError(
                f"{said}, so `min_survivors` must be from {size // 2 + 1} to {size}: above half of the group, and no "
                f"more than all of it. It is {settings.min_survivors}. Change it, or leave it out."
            )
        if settings.min_readers and settings.min_readers > size:
            raise ArgumentError(f"{said}, so no row could have {settings.min_readers} readers. Lower `min_readers`.")


class GroupCohorts:
    """Samples each round's cohort as whole groups: the fewest that always meet `clients_per_round`.

    Attributes:
        rate: The sampling rate for the privacy accountant. The rest of a client's group reveals that it was sampled,
            so sampling gains nothing, and every round counts as if all clients took part.
        expected: The expected number of clients in a round.
    """

    rate = 1.0

    def __init__(self, groups: Groups, private: bool) -> None:
        self._groups, self._private = groups, private
        self.expected = 0.0

    def start_fit(self, sampling: Sampling) -> Sampling:
        """Checks the sampling that `fit` asks for, and returns one that draws whole groups."""
        if sampling.client_sampler is not None:
            raise ArgumentError(
                "With `secure`, a `client_sampler` cannot be used: rounds take whole groups, since sums over changing "
                "sets of clients would give single ones away. Use `clients_per_round`."
            )
        if self._private:
            refuse_min_clients(sampling)
        self._groups.check(sampling.population)
        ids, groups = sampling.population, self._groups.for_training(sampling.population)
        sizes = sorted(len(group.members) for group in groups)
        count = _needed(groups, sampling.clients_per_round, ids)
        if sampling.min_clients > sum(sizes[-count:]):
            raise ArgumentError(
                f"`min_clients` is {sampling.min_clients}, but a round has at most {sum(sizes[-count:])} clients. "
                "Lower it."
            )
        self._groups.min_clients = sampling.min_clients
        self.expected = count * len(ids) / len(groups)
        sampler = functools.partial(self._cohort, sampling.clients_per_round)
        if self._private:  # its noise is fitted to this population, and every round must be released
            return Sampling(ids, client_sampler=sampler, min_clients=0, may_grow=False)
        return Sampling(ids, client_sampler=sampler, min_clients=sampling.min_clients)

    def _cohort(self, per_round: int | float | None, round_index: int, ids: Sequence[Any]) -> list[Any]:
        groups = self._groups.for_training(ids)
        return sample(groups, per_round, ids, seeds.generator(self._groups.seed, round_index, "groups"))


def sample(groups: list[Group], wanted: int | float | None, ids: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """Returns the members of enough random groups to meet `wanted`, a count or a fraction of the clients."""
    chosen = rng.choice(len(groups), _needed(groups, wanted, ids), replace=False)
    return [client for number in chosen.tolist() for client in groups[number].members]


def _needed(groups: list[Group], wanted: int | float | None, ids: Sequence[Any]) -> int:
    """Returns how many groups meet `wanted`, even if the smallest ones are drawn."""
    count = UniformClients(1.0 if wanted is None else wanted)._count(Population(ids))
    return int(np.searchsorted(np.cumsum(sorted(len(group.members) for group in groups)), count)) + 1
