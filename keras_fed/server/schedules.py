"""Tells a learning-rate schedule that has run down to 0 from one that warms up or pauses."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.errors import ArgumentError

_NEGLIGIBLE = 1e-8  # as a share of a schedule's highest rate; a step that is this much shorter is lost in float32
_ROUNDING = 1e-6  # the share of the highest rate by which a formula in float32 may miss 0
_AHEAD = np.unique([*range(16), *np.geomspace(16, 1e6, 60).astype(int)]).tolist()  # the steps at which to look


def end(stepping: Sequence[Any], first: int, count: int) -> int | None:
    """Returns how many of `count` steps from step `first` are taken before schedules stop these optimizers for good.

    Returns None if they do not all stop within those steps. A rate that the user has set to 0 is no stop by itself.
    """
    scheduled = [optimizer for optimizer in stepping if is_scheduled(optimizer)]
    if not (count and scheduled) or any(fixed_rate(other) != 0 for other in stepping if other not in scheduled):
        return None
    ends = [_end(optimizer, first, count) for optimizer in scheduled]
    return None if count in ends else max(ends)


def rises_again(schedule: Callable[..., Any], step: int) -> bool:
    """Returns whether the function of a `LearningRateScheduler`, which is 0 at this step, rises again later."""

    def rate(later: int) -> float:
        for arguments in (later, 0.0), (later,):  # as Keras calls it
            with contextlib.suppress(Exception):  # it takes other arguments, or is not defined that far
                return float(schedule(*arguments))
        return 0.0

    return any(rate(step + ahead) > 0 for ahead in _AHEAD[1:])


def fixed_rate(optimizer: Any) -> float | None:
    """Returns the optimizer's rate, or None if that comes from a schedule or a function."""
    rate = keras_internals.rate_setting(optimizer)
    return float(backends.active().variables.read(rate)) if keras_internals.is_variable(rate) else None


def is_scheduled(optimizer: Any) -> bool:
    return isinstance(keras_internals.rate_setting(optimizer), keras.optimizers.schedules.LearningRateSchedule)


def _end(optimizer: Any, first: int, count: int) -> int:
    """Returns how many of the steps have a rate above 0 or are followed by one. Raises for a negative rate."""

    @functools.cache
    def rate(step: int) -> float:
        try:
            return optimizers.rate_in_round(optimizer, step)
        except Exception:
            if step == first:
                raise
            return 0.0  # a schedule of the user's, such as a list of rates, need not reach that far

    last = first + count - 1
    if (lowest := min(rate(first), rate(last))) < -_ROUNDING * max(rate(0), rate(1), 0):
        name = type(keras_internals.rate_setting(optimizer)).__name__
        raise ArgumentError(
            f"The learning-rate schedule {name} goes down to {lowest:.3g} "
            "in this call, which would undo training. Train for fewer rounds, or use a schedule that stays above 0."
        )
    if rate(last) > _NEGLIGIBLE * max(rate(0), rate(1)):
        return count
    bends = [int(step) + 1 for step in getattr(keras_internals.rate_setting(optimizer), "boundaries", ())]
    steps = {*bends, *(start + ahead for start in (0, first, last) for ahead in _AHEAD)}
    floor = _NEGLIGIBLE * max(0, *(rate(step) for step in steps if step <= last))
    alive = max((step for step in steps if step >= first and rate(step) > floor), default=None)
    if alive is None or alive >= last:
        return 0 if alive is None else count
    return alive - first + bisect.bisect(range(alive, last + 1), False, key=lambda step: rate(step) <= floor)
