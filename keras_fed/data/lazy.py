"""Clients whose data is loaded only when it is asked for."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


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
    """Validation may load a client while the next cohort is being loaded."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load, self._lock = load, threading.RLock()

    def __call__(self, client: Any) -> Any:
        with self._lock:
            return self._load(client)

    def __reduce__(self) -> tuple[Any, ...]:
        return OneAtATime, (self._load,)


class ReadAhead:
    """Loads clients that will be needed on a thread of its own, and forgets each once it has been handed over."""

    def __init__(self, clients: Mapping[Any, Any]) -> None:
        self._clients = clients
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "keras_fed_loader")
        self._loading: dict[Any, collections.deque[concurrent.futures.Future[Any]]] = {}

    def expect(self, ids: Sequence[Any]) -> None:
        for client in ids:
            self._loading.setdefault(client, collections.deque()).append(
                self._pool.submit(self._clients.__getitem__, client)
            )

    def load(self, client: Any) -> Any:
        if client not in self._loading:
            self.expect([client])
        future = self._loading[client].popleft()
        if not self._loading[client]:
            del self._loading[client]
        return future.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
