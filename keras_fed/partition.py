"""Ways to divide examples among clients, for `Clients.from_arrays`, `from_dataset` and `from_tfds`.

A partitioner is any function `(x, y) -> {client id: indices}` that uses every example exactly once. Except for
`ByColumn`, the ones here give the ids `0..num_clients - 1`, and each client's examples in random order.
"""

import dataclasses
from typing import Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.data import examples, grouping, trees
from keras_fed.data.info import class_numbers
from keras_fed.errors import ArgumentError, DataError
from keras_fed.plumbing import checks, sorting

__all__ = ["IID", "ByColumn", "Dirichlet", "Shards", "SizeSkew"]

_DRAWS = 100


@dataclasses.dataclass(frozen=True)
class _Random:
    """The base of partitioners that divide examples among `num_clients` clients at random."""

    num_clients: int
    seed: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        checks.whole_number("num_clients", self.num_clients)
        checks.whole_number("seed", self.seed, 0)

    def __call__(self, x: Any, y: Any = None) -> dict[int, np.ndarray]:
        count, rng = examples.count_examples("(all examples)", (x, y)), seeds.generator(self.seed, "partition")
        if count < self.num_clients * self._least():
            raise ArgumentError(
                f"{self} needs at least {self.num_clients * self._least()} examples, but there are {count}. "
                "Ask for fewer clients, or for less of each."
            )
        shuffled = rng.permutation(count)
        owners = self._owners(shuffled, y, rng)
        cuts = np.bincount(owners, minlength=self.num_clients).cumsum()[:-1]
        return dict(enumerate(np.split(shuffled[sorting.sort_with_order(owners)[1]], cuts)))

    def _least(self) -> int:
        """Returns the number of examples that each client needs."""
        return 1

    def _owners(self, shuffled: np.ndarray, y: Any, rng: np.random.Generator) -> np.ndarray:
        """Returns the client of each example, in the order of the indices `shuffled`."""
        raise NotImplementedError

    def _classes(self, y: Any) -> np.ndarray:
        try:
            if y is None or (trees.is_nested(y) and not isinstance(y, list)):
                raise ValueError("it needs one array of labels as y")
            return class_numbers(np.asarray(y))[1]
        except ValueError as error:
            raise DataError(f"{type(self).__name__} goes by class: {error}. Pass such labels, or use IID.") from None


@dataclasses.dataclass(frozen=True)
class IID(_Random):
    """Gives every client the same number of random examples, give or take one."""

    def _owners(self, shuffled: np.ndarray, y: Any, rng: np.random.Generator) -> np.ndarray:
        return np.arange(len(shuffled)) % self.num_clients


@dataclasses.dataclass(frozen=True)
class Dirichlet(_Random):
    """Label skew: each class is shared among the clients in proportions drawn from Dirichlet(`alpha`).

    A small `alpha`, such as 0.1, gives each client few classes, and a large one is close to IID. The proportions are
    drawn again until every client has `min_examples`.
    """

    alpha: float = 0.5
    min_examples: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("alpha", self.alpha, 0)
        checks.whole_number("min_examples", self.min_examples, 0)

    def _least(self) -> int:
        return self.min_examples

    def _owners(self, shuffled: np.ndarray, y: Any, rng: np.random.Generator) -> np.ndarray:
        classes = self._classes(y)[shuffled]
        sizes = np.bincount(classes)
        if len(sizes) > max(1000, len(classes) // 2):
            raise DataError(
                f"Dirichlet goes by class, but the labels have {len(sizes):,} distinct values. Bin them first."
            )
        for _ in range(_DRAWS):
            counts = rng.multinomial(sizes, rng.dirichlet(np.full(self.num_clients, self.alpha), len(sizes)))
            if counts.sum(axis=0).min() >= self.min_examples:
                owners = np.empty(len(classes), np.int64)
                owners[sorting.sort_with_order(classes)[1]] = np.repeat(
                    np.arange(counts.size) % self.num_clients, counts.ravel()
                )
                return owners
        raise ArgumentError(
            f"In {_DRAWS} draws, {self} always left a client with fewer than {self.min_examples} of the {len(classes)} "
            "examples. Raise `alpha`, or lower `num_clients` or `min_examples`."
        )


@dataclasses.dataclass(frozen=True)
class Shards(_Random):
    """Sorts by label, cuts into equal shards, and gives each client some at random (McMahan et al., 2017)."""

    shards_per_client: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("shards_per_client", self.shards_per_client)

    def _least(self) -> int:
        return self.shards_per_client

    def _owners(self, shuffled: np.ndarray, y: Any, rng: np.random.Generator) -> np.ndarray:
        count, shards = len(shuffled), self.num_clients * self.shards_per_client
        owners = np.empty(count, np.int64)
        by_label = sorting.sort_with_order(self._classes(y)[shuffled])[1]
        owners[by_label] = (rng.permutation(shards) % self.num_clients)[np.arange(count) * shards // count]
        return owners


@dataclasses.dataclass(frozen=True)
class SizeSkew(_Random):
    """Gives each client `min_examples` random examples, and a share of the rest that is log-normal with `sigma`."""

    sigma: float = 1.0
    min_examples: int = dataclasses.field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("sigma", self.sigma, 0, ends="[)")
        checks.whole_number("min_examples", self.min_examples, 0)

    def _least(self) -> int:
        return self.min_examples

    def _owners(self, shuffled: np.ndarray, y: Any, rng: np.random.Generator) -> np.ndarray:
        logs = rng.normal(0, self.sigma, self.num_clients)
        shares = np.exp(logs - logs.max()).cumsum()
        ends = np.rint(shares / shares[-1] * (len(shuffled) - self.num_clients * self.min_examples)).astype(np.int64)
        return np.repeat(np.arange(self.num_clients), self.min_examples + np.diff(ends, prepend=0))


@dataclasses.dataclass(frozen=True)
class ByColumn:
    """Makes a client of each value of a column of `x`, with that value as its id. Examples keep their order."""

    column: str

    def __call__(self, x: Any, y: Any = None) -> dict[Any, np.ndarray]:
        return grouping.indices_by_id(grouping.column_of(x, self.column, "column"))
