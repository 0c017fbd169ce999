"""Divides examples that are held together in arrays among clients, by their ids or with a partitioner."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import columns, examples, grouping, jax_torch_values, tf_values
from keras_fed.data.examples import KeyedColumns, NamedColumns
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError
from keras_fed.plumbing import checks

Partitioner = Callable[[Any, Any], Any]
_POOL = "(all examples)"


def deal(data: tuple[Any, ...], client: Any, partitioner: Partitioner | None) -> dict[Any, Any]:
    """Returns each client's part of the data. `client` is the name of a column of `x`, or an id for each example."""
    require_one_way(client, partitioner)
    nests = examples.settled(examples.lists_are_nests([(_POOL, data)]))
    count = examples.count_examples(_POOL, data, nests)
    data = examples.map_data(lambda array, _: jax_torch_values.plain(array), _POOL, data, nests)
    x = examples.unpack(_POOL, data)[0]
    if partitioner is not None:
        checks.function("partitioner", partitioner, "(x, y) -> {client id: indices}, such as kf.partition.IID(10)", 2)
        y = examples.unpack(_POOL, examples.with_labels(data))[1]
        groups = _checked(partitioner(x, y), count)
        client = getattr(partitioner, "column", None)
    else:
        ids = grouping.column_of(x, client) if isinstance(client, str) else jax_torch_values.to_numpy(client)
        if examples.length(ids) != count:
            raise DataError(
                f"`client` must have one id for each of the {count} examples, but has {examples.length(ids)}."
            )
        groups = grouping.indices_by_id(ids)
    if isinstance(client, str):
        table = KeyedColumns if len(data) == 1 and examples.is_keyed(x, client) else NamedColumns
        data = (table(dict(x.items()), client), *data[1:])
    data = examples.map_data(_indexable, _POOL, data, nests)
    return {key: examples.take(key, data, indices, nests) for key, indices in groups.items()}


def require_one_way(client: Any, partitioner: Any) -> None:
    if (client is None) == (partitioner is None):
        raise ArgumentError(
            "Say whose each example is: pass either `client=`, for ids that are in the data, or `partitioner=`, "
            "such as kf.partition.IID(10)."
        )


def _indexable(array: Any, _: str) -> Any:
    """Converts an array to a form that is cheap to take rows from, once and not again for every client."""
    if columns.is_scipy_sparse(array):
        return array.tocsr()
    return array.numpy() if tf_values.is_dense(array) else array


def _checked(groups: Any, count: int) -> dict[Any, np.ndarray]:
    """Checks that a partitioner gave each example to exactly one client, and returns each client's indices."""
    wanted = f"A partitioner must give each index from 0 to {count - 1} to exactly one client"
    if not isinstance(groups, Mapping | Sequence):
        raise ArgumentTypeError(f"{wanted}, in a dict or list. It returned {groups!r:.80}.")
    found = {k: np.asarray(v) for k, v in (groups.items() if isinstance(groups, Mapping) else enumerate(groups))}
    for key, at in found.items():
        if at.ndim != 1 or (at.size and (at.dtype.kind not in "iu" or at.min() < 0 or at.max() >= count)):
            raise ArgumentError(f"{wanted}, but client {key!r} got {at.tolist()!r:.80}.")
    found = {key: at.astype(np.int64) for key, at in found.items()}
    uses = np.bincount(np.concatenate([np.zeros(0, np.int64), *found.values()]), minlength=count)
    for index in np.flatnonzero(uses != 1)[:1]:
        raise ArgumentError(f"{wanted}, but index {index} went to {uses[index]}.")
    return found
