"""Says so, by name, where a setting of an optimizer would do nothing or do harm."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_fed import _backend
from keras_fed.compiler import optimizers
from keras_fed.errors import SettingWarning

_LONG_AVERAGE = 0.9  # from this `ema_momentum` on, an average goes over ten steps or more


def check_client_optimizer(model: keras.Model) -> None:
    """To be called at the start of each fit, since the model may have been compiled again."""
    for held in getattr(model, "optimizer", None), *_backend.other_optimizers(model).values():
        for optimizer in optimizers.inside(held) if _backend.is_optimizer(held) else ():
            for problem in *_idle_settings(optimizer), *_harm_of_starting_afresh(optimizer):
                _warn(f"The client optimizer {type(optimizer).__name__} {problem}")


def _harm_of_starting_afresh(optimizer: Any) -> Iterator[str]:
    """Each client has a fresh optimizer in each round, often for just a few steps."""
    if isinstance(optimizer, keras.optimizers.Ftrl):
        yield (
            "computes the weights from its state, which each client starts afresh. So every round discards the global "
            "weights, and sets the rows that no client reads to zero. Use Adagrad on clients, or pass Ftrl as "
            "`server_optimizer`."
        )
    if steps := getattr(optimizer, "gradient_accumulation_steps", None):
        yield (
            f"has `gradient_accumulation_steps={steps}`. A client with fewer than {steps} batches never takes a step, "
            f"and any other loses the batches after its last full {steps}. Raise `batch_size` instead."
        )
    if optimizer.use_ema and optimizer.ema_momentum >= _LONG_AVERAGE:
        yield (
            f"has `use_ema` with `ema_momentum={optimizer.ema_momentum}`. Each client returns the average over its own "
            "steps, which after a few steps has hardly moved. To average over rounds, set `use_ema` on the "
            "`server_optimizer`."
        )
    if steps := getattr(optimizer, "warmup_steps", None):
        yield (
            f"has `warmup_steps={steps}`, which start again on each client in each round. To warm up over rounds, give "
            "it a learning-rate schedule."
        )


def check_rate_can_be_set(model: keras.Model, callback: str) -> None:
    """With a schedule, such a callback does nothing under Keras 2, and under Keras 3 raises once it acts."""
    held = getattr(model, "optimizer", None)
    inner = optimizers.inside(held) if _backend.is_optimizer(held) else ()
    if not all(_backend.is_variable(_backend.rate_setting(optimizer)) for optimizer in inner):
        _warn(
            f"{callback} cannot set the clients' learning rate, which comes from a schedule or a function. Give the "
            "client optimizer a number as its rate, or leave out the callback."
        )


def check_server_optimizer(given: Any, by_name: bool) -> None:
    if by_name and optimizers.is_stock(given, "SGD"):
        _warn(
            "server_optimizer=\"sgd\" has Keras's default rate of 0.01, so it takes a hundredth of FedAvg's step. For "
            "FedAvg, leave out `server_optimizer`. For this rate, pass keras.optimizers.SGD(0.01)."
        )
    inner = optimizers.inside(given)
    if _backend.is_loss_scaled(given) or any(getattr(optimizer, "loss_scale_factor", None) for optimizer in inner):
        setting = "LossScaleOptimizer" if _backend.is_loss_scaled(given) else "`loss_scale_factor`"
        _warn(
            f"{setting} has no effect on the `server_optimizer`, since the server computes no loss. Scale the loss in "
            "the client optimizer."
        )
    for optimizer in inner:
        for problem in _idle_settings(optimizer):
            _warn(f"The server optimizer {type(optimizer).__name__} {problem}")


def check_first_server_step(given: Any, weights: Sequence[Any]) -> None:
    for weight in weights:
        is_ftrl = isinstance(optimizers.stepping(given, weight), keras.optimizers.Ftrl)
        if is_ftrl and _backend.view(_backend.read(weight)).any():
            _warn(
                "The server optimizer Ftrl computes the weights from its state, which starts at zero. So its first "
                f"step discards the present values of {_backend.path(weight)!r}, among others. Start the weights at "
                "zero, or use Adagrad."
            )
            return


def _idle_settings(optimizer: Any) -> Iterator[str]:
    frequency = optimizer.ema_overwrite_frequency
    if frequency and not optimizer.use_ema and frequency != _default(type(optimizer), "ema_overwrite_frequency"):
        yield "ignores `ema_overwrite_frequency` without `use_ema=True`. Set both, or neither."
    if optimizers.is_stock(optimizer, "SGD") and optimizer.nesterov and not optimizer.momentum:
        yield "ignores `nesterov` without a `momentum`. Set both, or neither."


def _default(kind: type, argument: str) -> Any:
    """That of the nearest constructor that names the argument. Keras 2's RMSprop has other defaults than the rest."""
    for base in kind.__mro__:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        if argument in parameters:
            return parameters[argument].default
    return None


def _warn(message: str) -> None:
    warnings.warn(message, SettingWarning, stacklevel=3)
