"""Tells a learning-rate schedule that has run down to 0 from one that warms up or pauses."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.errors import ArgumentError

_NEGLIGIBLE = 1e-8  # as a share of a schedule's highest rate; float32 loses a step that is so much shorter
_ROUNDING = 1e-6  # as such a share, by which a formula in float32 may miss 0
_AHEAD = np.unique([*range(16), *np.geomspace(16, 1e6, 60).astype(int)]).tolist()  # where a schedule is looked at


def end(stepping: Sequence[Any], first: int, count: int) -> int | None:
    """How many of `count` steps from the step `first` come before schedules have stopped all these optimizers for good.

    None if they do not stop within those steps. Rates of 0 that the user has set do not count as a stop by themselves.
    """
    scheduled = [optimizer for optimizer in stepping if is_scheduled(optimizer)]
    others = (keras_internals.rate_setting(optimizer) for optimizer in stepping if optimizer not in scheduled)
    if not (count and scheduled) or any(
        not keras_internals.is_variable(r) or float(tf_internals.read(r)) for r in others
    ):
        return None
    ends = [_end(optimizer, first, count) for optimizer in scheduled]
    return None if count in ends else max(ends)


def rises_again(schedule: Callable[..., Any], step: int) -> bool:
    """Whether the function of a `LearningRateScheduler`, which has come to 0 at this step, gives a rate later."""

    def rate(later: int) -> float:
        for arguments in (later, 0.0), (later,):  # as Keras calls it
            with contextlib.suppress(Exception):  # or it does not reach that far
                return float(schedule(*arguments))
        return 0.0

    return any(rate(step + ahead) > 0 for ahead in _AHEAD[1:])


def is_scheduled(optimizer: Any) -> bool:
    return isinstance(keras_internals.rate_setting(optimizer), keras.optimizers.schedules.LearningRateSchedule)


def _end(optimizer: Any, first: int, count: int) -> int:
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
        raise ArgumentError(
            f"The learning-rate schedule {type(keras_internals.rate_setting(optimizer)).__name__} goes down to {lowest:.3g} "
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
