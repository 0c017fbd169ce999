"""When a `fit` validates, and on which clients."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Collection
from typing import Any

from keras_fed.backends.config import Config
from keras_fed.core import seeds
from keras_fed.data.clients import Clients
from keras_fed.errors import ArgumentError
from keras_fed.plumbing import checks

_NAME = "validation_clients_per_round"


@dataclasses.dataclass(frozen=True)
class Validation:
    """The arguments of `fit` whose names begin with `validation_`."""

    clients: Clients | None
    frequency: int | Collection[int]
    per_round: int | float | None
    seed: int

    @classmethod
    def of(cls, clients: Clients | None, frequency: Any, per_round: Any, config: Config) -> Validation:
        """Checks the arguments of `fit`, and returns them as a `Validation`."""
        if not isinstance(frequency, Collection):
            frequency = checks.whole_number("validation_freq", frequency)
        if per_round is None:
            return cls(clients, frequency, None, config.seed)
        if clients is None:
            raise ArgumentError(f"`{_NAME}` samples from `validation_data`. Pass that too, or leave it out.")
        if config.secure is not None:
            raise ArgumentError(
                f"With `secure`, `{_NAME}` cannot be used: sums over changing sets of clients would give single ones "
                "away. Validate less often with `validation_freq`."
            )
        if not isinstance(per_round, numbers.Integral):
            return cls(clients, frequency, checks.number(_NAME, per_round, 0, 1, ends="(]"), config.seed)
        if checks.whole_number(_NAME, per_round) > len(clients):
            raise ArgumentError(f"`{_NAME}` is {per_round}, but `validation_data` has {len(clients)}. Lower it.")
        return cls(clients, frequency, int(per_round), config.seed)

    def is_due(self, index: int) -> bool:
        """Returns whether round `index` is followed by a validation."""
        every = self.frequency
        return self.clients is not None and ((index + 1) % every == 0 if isinstance(every, int) else index + 1 in every)

    def sample(self, index: int) -> tuple[Clients, list[Any] | None]:
        """Returns all validation clients, and the ids of those to evaluate after round `index`, or None for all."""
        assert self.clients is not None
        clients, wanted = self.clients._current(), self.per_round
        if wanted is None:
            return clients, None
        ids = clients._sorted_ids
        count = min(wanted, len(ids)) if isinstance(wanted, int) else max(1, round(wanted * len(ids)))
        chosen = seeds.generator(self.seed, index, "validation").choice(len(ids), count, replace=False)
        return clients, [ids[i] for i in sorted(chosen.tolist())]
