"""Refuses, by name, a setting of an optimizer that would do nothing or do harm."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.errors import ArgumentError

_SHORT_AVERAGE = 0.5  # up to this `ema_momentum`, an average lags by one step at most
_SPANS = 3  # of `1 / (1 - ema_momentum)` steps, after which a twentieth of an average is still its start


def check_client_settings(optimizer: Any, count_steps: Callable[[], int]) -> None:
    """Checks a client optimizer without its wrappers. `count_steps` estimates how many steps a client takes."""
    for problem in *_idle_settings(optimizer), *_harm_of_starting_afresh(optimizer, count_steps):
        raise ArgumentError(f"The client optimizer {type(optimizer).__name__} {problem}")


def _harm_of_starting_afresh(optimizer: Any, count_steps: Callable[[], int]) -> Iterator[str]:
    """Yields the settings that go wrong since each client has a fresh optimizer, often for just a few steps."""
    if optimizer.use_ema and optimizer.ema_momentum > _SHORT_AVERAGE:
        needed = math.ceil(round(_SPANS / max(1 - optimizer.ema_momentum, 1e-9), 6))
        if count_steps() < needed:
            yield (
                f"has `use_ema` with `ema_momentum={optimizer.ema_momentum}`. Each client would return the average "
                "over its own steps, which after a few steps has hardly moved. To average over rounds, set `use_ema` "
                f"on the `server_optimizer` instead. Or lower `ema_momentum` to {_SHORT_AVERAGE}, or pass "
                f"`local_steps={needed}` or more."
            )
    if (steps := getattr(optimizer, "warmup_steps", None)) and count_steps() < steps:
        yield (
            f"has `warmup_steps={steps}`, which start again on each client in each round, so a client may never reach "
            "its rate. To warm up over rounds, give it a learning-rate schedule instead. Or pass "
            f"`local_steps={steps}` or more."
        )


def check_rate_can_be_set(model: keras.Model, callback: str) -> None:
    """Refuses a callback that sets a scheduled rate. Keras 2 would ignore it, and Keras 3 raise once it acts."""
    held = getattr(model, "optimizer", None)
    inner = optimizers.inside(held) if keras_internals.is_optimizer(held) else ()
    if not all(keras_internals.is_variable(keras_internals.rate_setting(optimizer)) for optimizer in inner):
        raise ArgumentError(
            f"{callback} cannot set the clients' learning rate, which comes from a schedule or a function. Give the "
            "client optimizer a number as its rate, or leave out the callback."
        )


def check_server_optimizer(given: Any) -> None:
    inner = optimizers.inside(given)
    if keras_internals.is_loss_scaled(given) or any(
        getattr(optimizer, "loss_scale_factor", None) for optimizer in inner
    ):
        setting = "LossScaleOptimizer" if keras_internals.is_loss_scaled(given) else "`loss_scale_factor`"
        raise ArgumentError(
            f"{setting} has no effect on the `server_optimizer`, since the server computes no loss. Leave it out, and "
            "scale the loss in the client optimizer."
        )
    for optimizer in inner:
        for problem in _idle_settings(optimizer):
            raise ArgumentError(f"The server optimizer {type(optimizer).__name__} {problem}")


def _idle_settings(optimizer: Any) -> Iterator[str]:
    frequency = optimizer.ema_overwrite_frequency
    if frequency and not optimizer.use_ema and frequency != _default(type(optimizer), "ema_overwrite_frequency"):
        yield "ignores `ema_overwrite_frequency` without `use_ema=True`. Set both, or neither."
    if optimizers.is_stock(optimizer, "SGD") and optimizer.nesterov and not optimizer.momentum:
        yield "ignores `nesterov` without a `momentum`. Set both, or neither."


def _default(kind: type, argument: str) -> Any:
    """Returns an argument's default in the nearest constructor that names it. Keras 2's RMSprop has its own."""
    for base in kind.__mro__:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        if argument in parameters:
            return parameters[argument].default
    return None
