"""Clients whose data is loaded only when it is asked for."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import jax_torch_values, tf_values

_AHEAD_BYTES = 2**27  # of data that has been loaded and not yet asked for


class Lazy(Mapping[Any, Any]):
    """A mapping from client id to data that loads a client each time it is asked for."""

    def __init__(self, ids: Sequence[Any], load: Callable[[Any], Any], prefetch: bool = False) -> None:
        self.ids, self._load, self.prefetch = ids, load, prefetch

    @functools.cached_property
    def _members(self) -> Any:
        return self.ids if isinstance(self.ids, range) else frozenset(self.ids)

    def __contains__(self, client: Any) -> bool:
        return client in self._members

    def __getitem__(self, client: Any) -> Any:
        if client not in self:
            raise KeyError(client)
        return self._load(client)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class OneAtATime:
    """Wraps a user's `load` in a lock, since validation may load a client while the next cohort is prefetched."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load, self._lock = load, threading.RLock()

    def __call__(self, client: Any) -> Any:
        with self._lock:
            return self._load(client)

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAtATime, (self._load,)


class ReadAhead:
    """Loads the next clients on a thread of its own, and forgets each once it has been handed over.

    Clients that do not fit within `_AHEAD_BYTES` are loaded only when they are asked for.
    """

    def __init__(self, clients: Mapping[Any, Any]) -> None:
        self._clients = clients
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "keras_fed_loader")
        self._loading: dict[Any, collections.deque[concurrent.futures.Future[Any]]] = {}
        self._held, self._lock = 0, threading.Lock()

    def expect(self, ids: Sequence[Any]) -> None:
        """Starts to load these clients."""
        for client in ids:
            self._loading.setdefault(client, collections.deque()).append(self._pool.submit(self._if_room, client))

    def _if_room(self, client: Any) -> tuple[Any, int] | None:
        if self._held >= _AHEAD_BYTES:
            return None
        data = self._clients[client]
        size = _bytes_of(data)
        with self._lock:
            self._held += size
        return data, size

    def load(self, client: Any) -> Any:
        if client in self._loading:
            future = self._loading[client].popleft()
            if not self._loading[client]:
                del self._loading[client]
            if (loaded := future.result()) is not None:
                with self._lock:
                    self._held -= loaded[1]
                return loaded[0]
        return self._pool.submit(self._clients.__getitem__, client).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _bytes_of(data: Any) -> int:
    """Estimates the memory of a client's data. In a long list, the first entry stands for all."""
    if isinstance(data, list) and len(data) > 16:
        return len(data) * _bytes_of(data[0])
    if isinstance(data, tuple | list | Mapping):
        return sum(map(_bytes_of, data.values() if isinstance(data, Mapping) else data))
    if tf_values.is_dense(data):
        return data.shape.num_elements() * data.dtype.size
    if isinstance(data, np.ndarray) or jax_torch_values.is_dense(data):
        return data.nbytes
    return sys.getsizeof(data)  # pandas counts its values there
