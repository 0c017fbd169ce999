"""Fresh copies of a Keras optimizer, and what is known about the rows that one moves."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.errors import ModelError, gist
from keras_fed.keras_internals.optimizers import complete_accumulation

# From a fresh state, each of these leaves a row without gradient as it is, and treats the others one by one.
_ROW_BY_ROW = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Adamax", "Nadam", "Adadelta", "Lion")


class FreshOptimizer:
    """An optimizer with all the settings of the user's, none of its state, and rates that are set from outside.

    Args:
        original: The user's optimizer.
        stand_ins: Each variable that the copy will train, paired with the model's weight that it stands for.
        plain_sgd: Keep only the rates and the scaling of the loss.
        fuse: Makes an unbuilt copy take its steps in fewer ops. Its slots may then differ from the original's.
    """

    def __init__(
        self,
        original: Any,
        stand_ins: Sequence[tuple[Any, Any]] = (),
        plain_sgd: bool = False,
        fuse: Callable[[Any], None] | None = None,
    ) -> None:
        self._stand_ins, self._plain_sgd, self._fuse = stand_ins, plain_sgd, fuse
        self.pairs: list[tuple[Any, Any]] = []  # (original, copy) of each optimizer that takes steps
        self.optimizer = self._copy(original)

    def build(self, variables: Sequence[Any]) -> None:
        keras_internals.build_optimizer(self.optimizer, variables)
        for _, copy in self.pairs:
            keras_internals.clear_accumulators_by_value(copy)

    def start(self, variables: Sequence[Any]) -> None:
        """Sets the slots that start from the weights. Call it before a client's first step, on the global weights."""
        for _, copy in self.pairs:
            if isinstance(copy, keras.optimizers.Ftrl) and not keras_internals.is_built(copy):
                # The plain loop leaves building to the first step, which is too late to set the slots.
                keras_internals.build_optimizer(copy, [variable for variable in variables if variable.trainable])
            for variable in variables:
                keras_internals.start_copies(copy, variable)

    def set_rates(self, rate: Callable[[Any], float]) -> None:
        for original, copy in self.pairs:
            variable = keras_internals.storage(keras_internals.rate_setting(copy))
            backends.active().variables.write(variable, np.asarray(rate(original), keras_internals.dtype_of(variable)))

    def _copy(self, original: Any) -> Any:
        if keras_internals.is_loss_scaled(original):
            return keras_internals.wrap_loss_scale(original, self._copy(original.inner_optimizer))
        choose = keras_internals.optimizer_map(original)
        if choose is not None:
            weights = {id(variable): weight for variable, weight in self._stand_ins}
            return type(original)(
                lambda variable: self._copy(choose(weights.get(id(variable), variable))),
                loss_scale_factor=original.loss_scale_factor,
                name=original.name,
            )
        known = next((copy for source, copy in self.pairs if source is original), None)
        if known is None:
            known = plain_sgd_like(original) if self._plain_sgd else _from_settings(original)
            if self._fuse:
                self._fuse(known)
            complete_accumulation(known)
            if known.weight_decay:
                exempt = [
                    variable for variable, weight in self._stand_ins if not keras_internals.decays(original, weight)
                ]
                keras_internals.exempt_from_decay(known, exempt)
            self.pairs.append((original, known))
        return known


def plain_sgd_like(original: Any) -> Any:
    scale = getattr(original, "loss_scale_factor", None)
    return keras.optimizers.SGD(0.01, name=original.name, **({"loss_scale_factor": scale} if scale else {}))


def _from_settings(original: Any) -> Any:
    try:
        copy = type(original).from_config(keras_internals.config_without_rate(original))
    except Exception as error:
        raise ModelError(
            f"Each client needs a fresh copy of the optimizer {type(original).__name__}, but making one from its "
            f"config failed ({gist(error)}). Give it a get_config() that returns the arguments of its constructor."
        ) from error
    # A config can be incomplete, and attributes can have been set since.
    vars(copy).update(
        {name: value for name, value in keras_internals.plain_attributes(original).items() if name in vars(copy)}
    )
    return copy


def rate_in_round(optimizer: Any, round_index: int) -> float:
    """Returns the learning rate, where a schedule counts rounds."""
    rate = keras_internals.rate_setting(optimizer)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return float(rate(np.int64(round_index)))
    if keras_internals.is_variable(rate):
        return float(backends.active().variables.read(rate))
    return float(rate() if callable(rate) else rate)


@contextlib.contextmanager
def rates_of_copies(pairs: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Lends each copy's rate to an original that has a schedule, which counts rounds and not the client's steps."""
    with contextlib.ExitStack() as swaps:
        for original, copy in pairs:
            if not keras_internals.is_variable(keras_internals.rate_setting(original)):
                swaps.enter_context(keras_internals.rate_of(copy, lent_to=original))
        yield


def stepping(optimizer: Any, weight: Any) -> Any:
    """Returns the optimizer that moves this weight, inside any wrappers."""
    if keras_internals.is_loss_scaled(optimizer):
        optimizer = optimizer.inner_optimizer
    choose = keras_internals.optimizer_map(optimizer)
    return optimizer if choose is None else choose(weight)


def all_stepping(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """Returns each optimizer that moves any of these weights, once."""
    inner = optimizer.inner_optimizer if keras_internals.is_loss_scaled(optimizer) else optimizer
    if keras_internals.optimizer_map(inner) is None:
        return [] if inner is None else [inner]
    return list(dict.fromkeys(stepping(optimizer, weight) for weight in weights))


def inside(optimizer: Any) -> list[Any]:
    """Returns the optimizers inside any wrappers. Those that a function chooses are known only once it is built."""
    inner = optimizer.inner_optimizer if keras_internals.is_loss_scaled(optimizer) else optimizer
    return [inner] if keras_internals.optimizer_map(inner) is None else list(inner.optimizers) or [inner]


def settings(optimizer: Any) -> tuple[Any, ...]:
    """Returns the settings that a trace holds as constants, to tell whether any has changed since."""
    rate = keras_internals.rate_setting(optimizer)
    is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    return keras_internals.plain_attributes(optimizer), id(rate), type(rate), repr(vars(rate)) if is_schedule else None


def is_stock(optimizer: Any, *names: str) -> bool:
    return any(keras_internals.stock_class(optimizer) is getattr(keras.optimizers, name, None) for name in names)


def is_elementwise(optimizer: Any) -> bool:
    """Whether it treats each number of a weight by itself, and all steps alike."""
    return is_stock(optimizer, *_ROW_BY_ROW) and has_elementwise_settings(optimizer)


def has_elementwise_settings(optimizer: Any) -> bool:
    others = ("clipnorm", "global_clipnorm", "use_ema", "gradient_accumulation_steps")
    return not any(getattr(optimizer, name, None) for name in others)


def acts_row_by_row(optimizer: Any) -> bool:
    return is_stock(optimizer, *_ROW_BY_ROW) or "_acts_row_by_row" in vars(type(optimizer))


def is_linear(optimizer: Any) -> bool:
    """Whether gradients that are a common multiple of the rows shrink them all by a common factor."""
    return is_stock(optimizer, "SGD") and not optimizer.clipvalue
