"""Runs the algorithm's part of a round on the server, and checks the changes that users' code returns there."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_fed.aggregation.aggregator import AggregationContext
from keras_fed.algorithms import ServerContext
from keras_fed.algorithms import payloads as payload_arrays
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.client import named_arrays, validation
from keras_fed.client.named_arrays import InvalidUpdate
from keras_fed.core import settings
from keras_fed.core.rows import Rows
from keras_fed.core.update import SHRINK, Change, Key, Update, position_of
from keras_fed.engines.round_result import RoundResult
from keras_fed.errors import ArgumentError

_ON_SERVER = ("down", "server")


def run(
    plan: ModelPlan,
    change: Mapping[Key, Change],
    payloads: Mapping[Key, np.ndarray],
    result: RoundResult,
    context: AggregationContext,
    population: int,
) -> tuple[Mapping[Key, Change], Mapping[Key, np.ndarray]]:
    """Calls `Algorithm.server_update`. Returns the change to apply, and the server's payloads for the next round."""
    algorithm, positions = plan.config.algorithm, {i for i, weight in enumerate(plan.weights) if weight.in_algorithm}
    if not positions or not overrides(algorithm, "server_update"):
        return change, payloads
    method = f"{type(algorithm).__name__}.server_update"
    specs = payload_arrays.own(algorithm, plan.payloads_by(*_ON_SERVER))
    # Copies, so that an algorithm that writes into them cannot change the state that undo goes back to.
    before = {key: payloads[key].copy() if key in payloads else spec.zeros() for key, spec in specs.items()}
    totals = {"examples": context.num_examples, "uniform": context.num_clients}
    means = {key: total / totals[plan.payloads[key].weighting] for key, total in result.payloads.items()}
    given = Update({key: value for key, value in change.items() if position_of(key) in positions}, context.tables)

    returned = algorithm.server_update(
        given,
        payload_arrays.by_name(algorithm, (*_ON_SERVER, "up"), before | means),
        ServerContext(context.round, context.num_clients, population),
    )

    ours, named = payload_arrays.pair(method, returned, given)
    after = payload_arrays.by_key(method, named, specs, before, list(payload_arrays.by_name(algorithm, _ON_SERVER, {})))
    after = {key: np.asarray(value, specs[key].dtype) for key, value in after.items()}
    for key, value in after.items():
        if not np.isfinite(value).all():
            raise ArgumentError(f"{method} returned the payload {key!r} with values that are not finite.")
    return {**change, **(ours if settings.is_stock(algorithm) else checked(method, ours, plan))}, {**payloads, **after}


def checked(who: str, change: Any, plan: ModelPlan) -> dict[Key, Change]:
    """Validates a change of the global weights that users' code has returned, and returns it in the usual types.

    Any weight may be left out, and an embedding table may come as rows or whole.
    """
    try:
        arrays = named_arrays.flatten(change)
        expected: dict[Key, validation.ExpectedEntry] = {}
        for key, value in change.items():
            position = position_of(key)
            weight = plan.weights[position] if position is not None and position < len(plan.weights) else None
            if weight is not None and weight.returns and isinstance(key, int):
                by_rows = isinstance(value, Rows) and weight.is_table
                expected[key] = validation.ExpectedEntry(weight.shape, weight.dtype, by_rows, weight.path)
            elif weight is not None and weight.shrinks and key == (SHRINK, position):
                expected[key] = validation.ExpectedEntry((1,), np.dtype(np.float64))
        arrays = validation.converted(arrays, expected)
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise InvalidUpdate(f"{name!r} is not finite")
        return validation.read_update(arrays, expected)
    except InvalidUpdate as error:
        raise ArgumentError(f"{who} must return a change with the keys and shapes of an update, but {error}.") from None
