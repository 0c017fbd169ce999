"""Digests of clients' data, by which a later call can tell whether it has been given the same."""

import hashlib
from typing import Any

import numpy as np

from keras_fed.data import jax_torch_values, tf_values, trees
from keras_fed.data.clients import Clients
from keras_fed.data.columns import is_scipy_sparse

_LOADED = 8  # of clients whose data is made on demand
_HELD = 10_000  # of clients in memory


def of(data: Any) -> str | None:
    """Returns the digest of one client's data, or None if its values are not at hand, as in a dataset."""
    digest = hashlib.sha256()
    for leaf in map(jax_torch_values.plain, trees.flatten(data)):
        if is_scipy_sparse(leaf):
            entries = leaf.tocoo()
            parts = [entries.row, entries.col, entries.data]
        elif tf_values.is_sparse(leaf) or tf_values.is_ragged(leaf):
            parts = tf_values.arrays_of(leaf)
        elif jax_torch_values.is_sparse(leaf):
            parts = [*jax_torch_values.sparse_arrays(leaf)]
        elif hasattr(leaf, "__array__") or isinstance(leaf, str | bytes | int | float | None):
            parts = [leaf]
        else:
            return None
        for array in map(np.asarray, parts):
            if array.dtype.hasobject:  # text, or a sequence for each example
                text = repr([item.tolist() if hasattr(item, "tolist") else item for item in array.ravel()])
                digest.update(text.encode(errors="replace"))
            else:
                digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()[:32]


def of_population(clients: Clients) -> str | None:
    """Returns a digest of the data of evenly spaced clients, which are all of them unless they are many or lazy."""
    ids = clients._sorted_ids
    chosen = ids[:: -(-len(ids) // (_LOADED if clients._is_lazy else _HELD))]
    try:
        digests = [of(clients[client]) for client in chosen]
        if clients._is_lazy and digests != [of(clients[client]) for client in chosen]:
            return None  # the user's function gives other data each time, as augmentation does
    except Exception:  # a client that cannot be loaded is reported in its round
        return None
    if None in digests:
        return None
    return of(sorted(map(str, digests)) if ids[0] == 0 else digests)  # clients in a list may come in another order
