"""The private choice of the rows that are trained: each client's scores, and what the server makes of their sum."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_fed.core import settings
from keras_fed.errors import ArgumentTypeError
from keras_fed.plumbing import checks
from keras_fed.privacy.secret_random import SecretRandom

THRESHOLD = 3.72  # deviations of the noise
_BY_CHANCE = 1e-4  # the share of unread rows that pass that threshold
_BEYOND_CHANCE = 6.5  # deviations, which one unread row in 25 billion reaches


@settings.stores(noise_multiplier="noise_multiplier")
@dataclasses.dataclass(frozen=True)
class RowSelection:
    """Trains only the rows of embedding tables that many clients read, for `GaussianDP(select_rows=)`.

    Once, before the first round, each client adds `1 / sqrt(its number of rows)` to the score of each row that it
    reads. Every score gets Gaussian noise, and the rows above 3.72 deviations are kept (after DP-FEST, Ghazi et al.,
    2023). The others are frozen and need no noise. The choice counts in epsilon.

    Args:
        noise_multiplier: The standard deviation of the scores' noise. More costs less epsilon, and keeps fewer rows.
    """

    noise_multiplier: float = 5.0

    def __post_init__(self) -> None:
        checks.number("noise_multiplier", self.noise_multiplier, 0, ends="[)")


def check_argument(select_rows: object) -> None:
    if not isinstance(select_rows, RowSelection | None):
        raise ArgumentTypeError(f"`select_rows` must be a kf.privacy.RowSelection(...). Received: {select_rows!r}.")


class RowReaders(NamedTuple):
    """The rows of one table that some clients read: client number `readers[i]` reads row `rows[i]`."""

    rows: np.ndarray
    readers: np.ndarray


def no_scores(candidates: Mapping[int, range]) -> dict[int, np.ndarray]:
    """Returns a score of zero for each candidate. `candidates` has, for each table, the rows to choose among."""
    return {table: np.zeros(len(rows)) for table, rows in candidates.items()}


def add_scores(
    scores: Mapping[int, np.ndarray], candidates: Mapping[int, range], reads: Mapping[int, RowReaders], num_clients: int
) -> None:
    """Adds each client's scores. Whatever rows it names, they have a norm of at most 1 over all tables together."""
    counted, totals = {}, np.zeros(num_clients)
    for table, (rows, readers) in reads.items():
        among = candidates[table]
        inside = (rows >= among.start) & (rows < among.stop)
        pairs = np.unique(readers[inside].astype(np.int64) * len(among) + (rows[inside] - among.start))
        counted[table] = RowReaders(pairs % len(among), pairs // len(among))
        totals += np.bincount(counted[table].readers, minlength=num_clients)
    for table, (places, readers) in counted.items():
        np.add.at(scores[table], places, 1 / np.sqrt(totals[readers]))


def select(scores: np.ndarray, multiplier: float, random: SecretRandom) -> tuple[np.ndarray, bool]:
    """Adds noise, and returns the places of the scores that pass, and whether noise alone could explain them."""
    noisy = scores + random.normal(scores.shape, multiplier)
    passed = np.flatnonzero(noisy > THRESHOLD * multiplier)
    by_chance = _BY_CHANCE * len(scores)
    are_few = len(passed) <= by_chance + 3 * by_chance**0.5
    return passed, bool(are_few and noisy.max() <= _BEYOND_CHANCE * multiplier)


def coarse_score(rows: int) -> float:
    """Returns a client's score under secure aggregation: `1 / sqrt(rows)`, rounded down to a power of two.

    The exact one would be its fingerprint, by which a sum of scores could be taken apart.
    """
    return 0.5 ** (((max(rows, 1) - 1).bit_length() + 1) // 2)
