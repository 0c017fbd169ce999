"""Makes the weights' constraints hold on the server, where noise, rounding, a sum or an average can break them."""

from typing import Any

import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.variables_contract import Tensor
from keras_fed.keras_internals import ops


def constrained(weight: Any, value: Tensor) -> Tensor:
    """Returns a value under the weight's constraint. If the value satisfies it already, returns the same object.

    `MaxNorm` and the like add an epsilon to the norm, so they move any value a little, and as far again when they are
    applied twice. A move of that size does not count.
    """
    if (constraint := getattr(weight, "constraint", None)) is None:
        return value
    dtype = keras_internals.dtype_of(weight).name
    once = ops.cast(constraint(value), dtype)
    given, first, second = map(backends.active().variables.view, (value, once, ops.cast(constraint(once), dtype)))
    rounding = 2 * np.abs(second - first) + 4 * np.spacing(np.abs(given))
    return value if (np.abs(first - given) <= rounding).all() else once


def enforce(weight: Any, rows: np.ndarray | None) -> None:
    """Applies the constraint of a weight that has moved without an optimizer, to only these `rows` if any are given."""
    if getattr(weight, "constraint", None) is None:
        return
    variables = backends.active().variables
    value = variables.peek(weight)
    if (allowed := constrained(weight, value)) is value:
        return
    if rows is None:
        variables.write(weight, allowed)
    else:
        variables.write_rows(weight, rows, variables.take(allowed, rows))
