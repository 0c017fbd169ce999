"""Refuses, before its first round, a call that could not train as its settings say."""

import warnings
from typing import Any

import keras

from keras_fed import _backend
from keras_fed.compiler import optimizers, option_checks, schedules
from keras_fed.core import hooks
from keras_fed.errors import ArgumentError, SettingWarning
from keras_fed.server.local_work import LocalWork
from keras_fed.server.server import Server

_NEW_CLIENT_RATE = "Compile fed.model again, with an optimizer that has a longer schedule or a number as its rate."
_NEW_SERVER_RATE = (
    "Set a longer schedule as the server optimizer's `learning_rate`. For a stored run, pass another optimizer to "
    'load, as custom_objects={"server_optimizer": ...}.'
)


def check_fit(server: Server, work: LocalWork, rounds: int) -> None:
    """For each `fit`, since the model may have been compiled again."""
    optimizer, batching, algorithm = server.model.optimizer, work.batching, server.config.algorithm
    hooks.check_spelling(algorithm)
    inner = optimizer.inner_optimizer if _backend.is_loss_scaled(optimizer) else optimizer
    algorithm.check(inner, batching.epochs if batching.steps is None and work.function is None else None)
    _check_client_optimizers(server, batching.steps or batching.epochs)

    clients_end = schedules.end(_client_optimizers(server.model), server.round, rounds)
    _report_end("clients'", clients_end, server.round, _NEW_CLIENT_RATE)
    _report_end("server's", server.optimizer.schedule_end(rounds), server.round, _NEW_SERVER_RATE)


def check_reconstruction(server: Server, epochs: int) -> None:
    """All its steps have the rate of the next round, so a warm-up or a pause stops it too."""
    _check_client_optimizers(server, epochs)
    stepping = _client_optimizers(server.model)
    stands_still = not any(optimizers.rate_in_round(optimizer, server.round) for optimizer in stepping)
    if (stands_still and any(map(schedules.is_scheduled, stepping))) or schedules.end(stepping, server.round, 1) == 0:
        raise ArgumentError(
            f"The clients' learning-rate schedule is at 0 after {server.round} rounds, so `reconstruct` would fit "
            f"nothing. {_NEW_CLIENT_RATE}"
        )


def _check_client_optimizers(server: Server, fewest_steps: int) -> None:
    for optimizer in () if server.config.algorithm.plain_sgd else _client_optimizers(server.model):
        option_checks.check_client_settings(optimizer, fewest_steps)


def _client_optimizers(model: keras.Model) -> list[Any]:
    held = [getattr(model, "optimizer", None), *_backend.other_optimizers(model).values()]
    return [inner for optimizer in held if _backend.is_optimizer(optimizer) for inner in optimizers.inside(optimizer)]


def _report_end(whose: str, end: int | None, done: int, fix: str) -> None:
    if end is None:
        return
    said = f"The {whose} learning-rate schedule is at 0 from round {done + end + 1} on"
    if not end:
        raise ArgumentError(f"{said}, so this fit would train nothing. {fix}")
    warnings.warn(f"{said}, so only the first {end} of this fit's rounds train. {fix}", SettingWarning, stacklevel=2)
