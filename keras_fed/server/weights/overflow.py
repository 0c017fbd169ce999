"""Keeps the server's step from making weights infinite or NaN.

Checking a step's result costs a pass over all that it wrote, and a copy to go back to. So the change is measured first,
which is cheap, and only a step that could go wrong is checked.
"""

from typing import Any

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common import optimizers
from keras_fed.backends.common.device.sums import DeviceChange
from keras_fed.core.rows import sum_of_pieces
from keras_fed.errors import RoundError
from keras_fed.server.weights import table_memory
from keras_fed.server.weights.table_memory import TableChange, WeightChange
from keras_fed.server.weights.undo import Undo

# The square of a smaller number is far from float32's 3e38, and adding such a number to a finite one never overflows.
_MODERATE = 1e12
_KEPT = "The weights are those of the last complete round."


def is_moderate(variable: Any, change: WeightChange, rate: float = 1.0) -> bool:
    """Returns whether the change, multiplied by the rate, is too small to make anything overflow."""
    if keras_internals.dtype_of(variable) == np.float16:  # in which ordinary numbers overflow
        return False
    limit = _MODERATE / max(1.0, abs(rate))
    if isinstance(change, DeviceChange):
        return change.norm < limit
    if not isinstance(change, TableChange):
        return _norm(change) < limit
    largest = sum(_norm(piece.values) * np.abs(piece.factors).max(initial=0) for piece in change.pieces)
    return bool(largest < limit) and abs(1 + change.shrink) <= 1


def holds_moderate_values(values: np.ndarray) -> bool:
    return _norm(values) < _MODERATE


def _norm(values: np.ndarray) -> float:
    """Returns the L2 norm, which is infinite if the sum of squares overflows."""
    # Unlike BLAS, `einsum` wakes no threads that would then spin.
    flat = np.ravel(values).astype(np.promote_types(values.dtype, np.float32), copy=False)
    return float(np.einsum("i,i->", flat, flat)) ** 0.5


def is_tame(optimizer: Any, rate: float) -> bool:
    """Returns whether the optimizer is known to keep moderate numbers finite, and so never divides by zero."""
    return (
        optimizers.acts_row_by_row(optimizer)
        and getattr(optimizer, "epsilon", 1) >= 1 / _MODERATE**2
        and getattr(optimizer, "beta_1", 0) < 1
        and getattr(optimizer, "beta_2", 0) < 1
        and not getattr(optimizer, "centered", False)  # rounding can make its variance negative
        and 0 <= rate * (optimizer.weight_decay or 0) <= 2
    )


def check_sum(weight: Any, change: WeightChange) -> None:
    """Raises if adding the change to the weight would overflow."""
    if not table_memory.holds_floats(weight) or is_moderate(weight, change):
        return
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(change, TableChange) and not change.shrink:
            rows, change, _ = sum_of_pieces(change.pieces)
            before = table_memory.read_rows(weight, rows)
        else:
            before = table_memory.current(weight)
            change = table_memory.as_dense(weight, change)
        after = (before + change).astype(before.dtype)
    if _is_spoiled(before, after):
        path = keras_internals.path(weight)
        raise RoundError(
            f"The round's change would make the weight {path!r} overflow {before.dtype.name}. "
            f"Lower the clients' learning rate, or limit their updates with kf.aggregation.Clipped. {_KEPT}"
        )


def check_step(undo: Undo, optimizer: Any) -> bool:
    """Undoes a step and raises if it made a value infinite or NaN. Otherwise returns whether all are moderate."""
    moderate = True
    for variable, before, after in undo.before_and_after():
        if table_memory.holds_floats(variable) and not holds_moderate_values(after):
            moderate = False
            if _is_spoiled(before, after):
                undo()
                path = keras_internals.path(variable)
                raise RoundError(
                    f"The step of the server's {type(optimizer).__name__} would make {path!r} "
                    "infinite or NaN. If the clients diverge, lower their learning rate or limit their updates with "
                    f"kf.aggregation.Clipped. Otherwise check that optimizer's `learning_rate` and `epsilon`. {_KEPT}"
                )
    return moderate


def _is_spoiled(before: np.ndarray, after: np.ndarray) -> bool:
    """Returns whether a value has stopped being finite. A weight may hold infinity on purpose, as a mask does."""
    return bool((np.isfinite(before) & ~np.isfinite(after)).any())
