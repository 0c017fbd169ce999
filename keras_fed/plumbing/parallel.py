"""Runs work on as many threads as this process has cores."""

import collections
import concurrent.futures
import os
import queue
from collections.abc import Callable, Generator, Sequence
from typing import Any

_AHEAD = 4  # results per thread that may wait to be taken


def cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Any, int], Any], items: Sequence[Any], threads: int) -> Generator[Any, None, None]:
    """Yields `function(item, replica)` for each item, in order.

    `replica` is a number below `threads`, and calls that run at the same time have different ones.
    """
    if threads == 1 or len(items) == 1:
        yield from (function(item, 0) for item in items)
        return
    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for replica in range(threads):
        free.put(replica)

    def on_a_replica(item: Any) -> Any:
        replica = free.get()
        try:
            return function(item, replica)
        finally:
            free.put(replica)

    pool = concurrent.futures.ThreadPoolExecutor(threads, "keras_fed")
    try:
        running: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        for item in items:
            running.append(pool.submit(on_a_replica, item))
            if len(running) > threads * _AHEAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
