"""How a population's examples are put together into batches: by padding, or by the user's own function."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_fed.core import seeds
from keras_fed.data import columns, examples, jax_torch_values, tf_values, trees
from keras_fed.data.batches.signature import WEIGHT
from keras_fed.data.columns import STRING, Dense, Sequences
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError
from keras_fed.plumbing import checks


@dataclasses.dataclass(frozen=True)
class Collation:
    """The arguments of `Clients` that say how examples become a batch."""

    collate: Callable[..., Any] | None = None
    pad_value: Any = None  # None pads with 0 too, but says that the user did not ask for padding
    pad_side: str = "right"

    def __post_init__(self) -> None:
        if self.collate is not None and not _asks_for_rng(self.collate):
            checks.function("collate", self.collate, "from a list of examples, and perhaps `rng`, to a batch (x, y)")
        if not np.isscalar(self.fill):
            raise ArgumentTypeError(f"`pad_value` must be one number or string. Received: {self.pad_value!r}.")
        if self.pad_side not in ("left", "right"):
            raise ArgumentError(f'`pad_side` must be "left" or "right". Received: {self.pad_side!r}.')

    @property
    def fill(self) -> Any:
        return 0 if self.pad_value is None else self.pad_value

    @property
    def pads_by_default(self) -> bool:
        return bool(self.fill == 0 and self.pad_side == "right")

    def collator(self, seed: int) -> Callable[[list[Any]], Any]:
        """Returns `collate` for one client in one round. If it asks for `rng`, that derives from `seed`."""
        collate = self.collate
        assert collate is not None
        if not _asks_for_rng(collate):
            return collate
        rng = seeds.generator(seed, "collate")  # apart from the shuffling, which has the same seed
        return lambda chosen: collate(chosen, rng=rng)

    def padded(self, client: Any, matched: Examples) -> Examples:
        """Returns the examples with the user's padding set on their sequences.

        Sample weights are always padded with 0, and text with an empty string unless `pad_value` is text.
        """
        if self.pads_by_default:
            return matched
        changed = {}
        for name, column in matched.columns.items():
            if isinstance(column, Sequences):
                fits = isinstance(self.fill, str | bytes) == (column.values.dtype == STRING)
                value = self.fill if fits and not name.startswith(WEIGHT) else 0
                try:
                    if column.values.size and column.values.dtype != STRING:
                        columns.cast(Dense(np.array([value])), column.values.dtype)
                except ValueError as error:
                    raise DataError(f"Client {client!r}: the padding of {name} {error}.") from None
                changed[name] = dataclasses.replace(column, pad_value=value, pad_left=self.pad_side == "left")
        return matched._replace(columns=matched.columns | changed)

    def is_list_of_examples(self, data: Any) -> bool:
        return self.collate is not None and isinstance(data, list)

    def single_examples(self, client: Any, data: Any) -> Sequence[Any]:
        """Returns the examples that `collate` is called on: a client's own list, or its `(x, y)` taken apart."""
        if isinstance(data, list):
            return data
        count = examples.count_examples(client, data)
        whole = examples.map_data(lambda array, _: _Entries(array), client, data)
        return [trees.map_leaves(functools.partial(_entry, i), whole) for i in range(count)]


def _asks_for_rng(collate: Any) -> bool:
    """Returns whether `collate` has a parameter `rng` without a default. A default is the user's choice, and stays."""
    try:
        signature = inspect.signature(collate)
        signature.bind([], rng=None)
    except (TypeError, ValueError):
        return False
    rng = signature.parameters.get("rng")
    return rng is not None and rng.default is rng.empty and not isinstance(collate, type)


class _Entries:
    """An array of any kind, from which single examples can be taken."""

    def __init__(self, array: Any) -> None:
        array = jax_torch_values.plain(array)
        self.array = array.numpy() if tf_values.is_dense(array) else getattr(array, "iloc", array)
        self.is_sparse = (
            tf_values.is_sparse(array) or jax_torch_values.is_sparse(array) or columns.is_scipy_sparse(array)
        )


def _entry(index: int, entries: _Entries | None) -> Any:
    """Returns one example. That of a sparse array keeps its first axis, with a size of 1."""
    if entries is None:
        return None
    return examples.take_from_array(entries.array, np.array([index])) if entries.is_sparse else entries.array[index]
