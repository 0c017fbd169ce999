"""The clients' side of a payload with `mean_of`. `server/payload_means.py` is the server's.

The server keeps a weighted sum of what the clients keep, and gets only each client's change to its term, so this works
under secure aggregation too. A term that the server never saw by itself cannot be taken out again. Instead the server
starts a new *generation*, in which the sum is zero, and so is what any client kept in an earlier one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.core.plan import PayloadSpec
from keras_fed.core.update import Key
from keras_fed.keras_internals.operations import ops

TERMS = "mean_terms"  # down: the generation, and 1 if all clients weigh the same
STAMP = "mean_stamp"  # on the client: the generation and the weight of its term
EXAMPLES = "mean_examples"  # on the client: its number of examples, which whoever runs it fills in
COUNTS = "mean_counts"  # up: 1 for a report, 1 if that is the first of its generation, and the change of its weight

_FORMS = {TERMS: ("down", (2,)), STAMP: ("client", (2,)), EXAMPLES: ("client", ()), COUNTS: ("up", (3,))}
BOOKKEEPING: dict[Key, PayloadSpec] = {
    name: PayloadSpec(route, shape, np.dtype(np.float32), "uniform") for name, (route, shape) in _FORMS.items()
}


def change_of(key: Key) -> Key:
    """Returns the key under which a client uploads the change of its term."""
    return (f"{key[0]}_change", key[1]) if isinstance(key, tuple) else f"{key}_change"


def current(specs: Mapping[Key, PayloadSpec], payloads: Mapping[Key, Any]) -> Mapping[Key, Any]:
    """Returns a client's payloads, with zeros for terms that it kept in an earlier generation."""
    if TERMS not in specs:
        return payloads
    holds = _is_current(payloads)
    return {**payloads, **{key: payloads[key] * ops.cast(holds, payloads[key].dtype) for key in _terms(specs)}}


def reported(
    specs: Mapping[Key, PayloadSpec], before: Mapping[Key, Any], after: Mapping[Key, Any], rate: Any
) -> dict[Key, Any]:
    """Returns what a client keeps and sends, once its algorithm has turned the payloads `before` into `after`.

    Steps at a learning rate of 0 measure nothing, so the client then keeps what it had.
    """
    generation, uniform = before[TERMS][0], before[TERMS][1]
    weight = uniform + (1 - uniform) * ops.maximum(ops.cast(before[EXAMPLES], "float32"), 1.0)
    old_weight, old = before[STAMP][1] * _is_current(before), current(specs, before)
    reports = ops.cast(ops.not_equal(rate, 0.0), "float32")

    def kept(key: Key, new: Any) -> Any:
        return ops.cast(reports, new.dtype) * new + ops.cast(1 - reports, new.dtype) * before[key]

    arrays: dict[Key, Any] = {
        STAMP: kept(STAMP, ops.stack([generation, weight])),
        EXAMPLES: before[EXAMPLES],
        COUNTS: reports * ops.stack([1.0, ops.cast(ops.equal(old_weight, 0.0), "float32"), weight - old_weight]),
    }
    for key in _terms(specs):
        new = after[key]
        now, gained = (ops.cast(reports * factor, new.dtype) for factor in (weight, weight - old_weight))
        arrays |= {key: kept(key, new), change_of(key): now * (new - old[key]) + gained * old[key]}
    return arrays


def _terms(specs: Mapping[Key, PayloadSpec]) -> list[Key]:
    """Returns the keys of the client payloads of which the server keeps a mean."""
    return [spec.mean_of for spec in specs.values() if spec.mean_of is not None]


def _is_current(payloads: Mapping[Key, Any]) -> Any:
    """Returns 1.0 if the client's terms belong to the present generation, and otherwise 0.0."""
    return ops.cast(ops.equal(payloads[STAMP][0], payloads[TERMS][0]), "float32")
