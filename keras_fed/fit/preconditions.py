"""Refuses, before its first round, a call that could not train as its settings say."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.client import option_checks
from keras_fed.core import hooks
from keras_fed.data.clients import Clients
from keras_fed.data.datasets import is_dataset
from keras_fed.data.examples import count_examples, lists_are_nests
from keras_fed.errors import ArgumentError, SettingWarning
from keras_fed.server import schedules
from keras_fed.server.server import Server
from keras_fed.server.setup.local_work import LocalWork

_ROUNDING = 1e-12  # by which a formula for a rate may miss 0
_NEW_CLIENT_RATE = "Compile fed.model again, with an optimizer that has a longer schedule or a number as its rate."
_NEW_SERVER_RATE = (
    "Set a longer schedule as the server optimizer's `learning_rate`. For a stored run, pass another optimizer to "
    'load, as custom_objects={"server_optimizer": ...}.'
)


def check_fit(server: Server, clients: Clients, work: LocalWork, rounds: int) -> None:
    """Raises if the algorithm, optimizers or schedules would not work in this fit, and warns if a schedule ends.

    It runs for each `fit`, since the model may have been compiled again.
    """
    optimizer, batching, algorithm = server.model.optimizer, work.batching, server.config.algorithm
    hooks.check_spelling(algorithm)
    inner = optimizer.inner_optimizer if keras_internals.is_loss_scaled(optimizer) else optimizer
    algorithm.check(inner, batching.epochs if batching.steps is None and work.function is None else None)
    _check_client_optimizers(server, lambda: _usual_steps(clients, work))

    clients_end = schedules.end(_client_optimizers(server.model), server.round, rounds)
    _report_end("clients'", clients_end, server.round, _NEW_CLIENT_RATE)
    _report_end("server's", server.optimizer.schedule_end(rounds), server.round, _NEW_SERVER_RATE)


def check_reconstruction(server: Server, epochs: int) -> None:
    """Raises if `reconstruct` would fit nothing.

    All its steps have the rate of the next round, so a warm-up or a pause in the schedule stops it too.
    """
    _check_client_optimizers(server, lambda: epochs)
    stepping = _client_optimizers(server.model)
    stands_still = not any(optimizers.rate_in_round(optimizer, server.round) for optimizer in stepping)
    if (stands_still and any(map(schedules.is_scheduled, stepping))) or schedules.end(stepping, server.round, 1) == 0:
        raise ArgumentError(
            f"The clients' learning-rate schedule is at 0 after {server.round} rounds, so `reconstruct` would fit "
            f"nothing. {_NEW_CLIENT_RATE}"
        )


class SchedulerWatch:
    """Notices when a `LearningRateScheduler` has run down to 0, which shows only once it has set a round's rate."""

    def __init__(self, server: Server, callbacks: Sequence[Any]) -> None:
        self._server, self._first = server, server.round
        self._schedules = [c.schedule for c in callbacks if isinstance(c, keras.callbacks.LearningRateScheduler)]
        self._has_warned = False

    def check(self) -> None:
        """Raises or warns if the rate that `on_epoch_begin` has just set is negative, or will stay at 0."""
        if not self._schedules:
            return
        at, fix = self._server.round, "Give it a longer schedule, or one that ends above 0."
        rate = max(optimizers.rate_in_round(optimizer, at) for optimizer in _client_optimizers(self._server.model))
        if rate < -_ROUNDING:
            raise ArgumentError(
                f"LearningRateScheduler has set the rate {rate:.3g} for round {at + 1}, which would undo training. "
                f"{fix}"
            )
        if rate <= 0 and at and not self._has_warned and not schedules.rises_again(self._schedules[-1], at):
            self._has_warned = True
            _report_end("clients'", at - self._first, self._first, fix)


def _usual_steps(clients: Clients, work: LocalWork) -> int:
    """Returns a number of steps that the clients with at least half of all examples take, as far as that is known."""
    batching = work.batching
    is_unknown = work.function or batching.sampler or clients._is_lazy or clients._is_elsewhere
    is_unknown = is_unknown or any(map(is_dataset, clients.values()))
    if batching.steps or not batching.batch_size or is_unknown:
        return batching.steps or batching.epochs
    if None in (nests := lists_are_nests(clients.items())):
        return batching.epochs
    sizes = np.sort([count_examples(client, data, nests) for client, data in clients.items()])
    size = int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])
    return batching.epochs * math.ceil(size / batching.batch_size)


def _check_client_optimizers(server: Server, steps: Callable[[], int]) -> None:
    for optimizer in () if server.config.algorithm.plain_sgd else _client_optimizers(server.model):
        option_checks.check_client_settings(optimizer, steps)


def _client_optimizers(model: keras.Model) -> list[Any]:
    """Returns the optimizers that take steps on clients: the compiled one and any others, without their wrappers."""
    held = [getattr(model, "optimizer", None), *keras_internals.other_optimizers(model).values()]
    return [
        inner for optimizer in held if keras_internals.is_optimizer(optimizer) for inner in optimizers.inside(optimizer)
    ]


def _report_end(whose: str, end: int | None, done: int, fix: str) -> None:
    """Raises if a schedule is at 0 for all of this fit, and warns if that is so after `end` of its rounds."""
    if end is None:
        return
    said = f"The {whose} learning-rate schedule is at 0 from round {done + end + 1} on"
    if not end:
        raise ArgumentError(f"{said}, so this fit would train nothing. {fix}")
    warnings.warn(f"{said}, so only the first {end} of this fit's rounds train. {fix}", SettingWarning, stacklevel=2)
