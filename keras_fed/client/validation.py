"""Checks the form and the values of an update, whether it comes from a thread, a transform or a worker."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_fed import keras_internals
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.contract import Program
from keras_fed.client.named_arrays import InvalidUpdate, name_of
from keras_fed.client.results import ClientResults
from keras_fed.core.rows import Rows, as_matrix
from keras_fed.core.update import SHRINK, Change, Key, RowBatch


class ExpectedEntry(NamedTuple):
    """The form of one entry of an update."""

    shape: tuple[int, ...]
    dtype: np.dtype
    by_rows: bool = False
    path: str = ""  # of its weight, for errors


def expected_update(plan: ModelPlan, as_rows: Collection[int]) -> dict[Key, ExpectedEntry]:
    """Returns the form of each entry of an update. The tables in `as_rows` come back by rows even if sent whole."""
    expected: dict[Key, ExpectedEntry] = {}
    for i, weight in enumerate(plan.weights):
        if weight.returns:
            by_rows = weight.sparse or (weight.is_table and i in as_rows)
            expected[i] = ExpectedEntry(weight.shape, weight.dtype, by_rows, weight.path)
            if by_rows and weight.shrinks:
                expected[SHRINK, i] = ExpectedEntry((1,), np.dtype(np.float64), path=weight.path)
    return expected


def converted(arrays: Mapping[str, np.ndarray], expected: Mapping[Key, ExpectedEntry]) -> dict[str, np.ndarray]:
    """Casts arrays from users' code to the expected types, since NumPy's arithmetic often widens them."""
    result = dict(arrays)
    for key, form in expected.items():
        for part, dtype in ("", form.dtype), (".values", form.dtype), (".rows", np.dtype(np.int64)):
            array = arrays.get(name_of(key) + part)
            if array is not None and (np.can_cast(array.dtype, dtype, "same_kind") or not array.size):
                with np.errstate(over="ignore"):
                    result[name_of(key) + part] = array.astype(dtype, copy=False)
    return result


def read_update(arrays: Mapping[str, np.ndarray], expected: Mapping[Key, ExpectedEntry]) -> dict[Key, Change]:
    """Builds an update from named arrays, which must be exactly the expected ones."""
    update: dict[Key, Change] = {}
    names = set()
    for key, (shape, dtype, by_rows, path) in expected.items():
        name = name_of(key)
        try:
            if by_rows:
                rows = read_rows(arrays, f"{name}.rows", shape[0])
                update[key] = Rows(rows, read_array(arrays, f"{name}.values", dtype, (len(rows), *shape[1:])))
            else:
                update[key] = read_array(arrays, name, dtype, shape)
        except InvalidUpdate as error:
            raise InvalidUpdate(f"{error} (for the weight {path!r})" if path else str(error)) from None
        names |= {f"{name}.rows", f"{name}.values"} if by_rows else {name}
    for name in arrays.keys() - names:
        raise InvalidUpdate(f"the tensor {name!r:.60} was not asked for")
    return update


def read_array(arrays: Mapping[str, np.ndarray], name: str, dtype: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    if (array := arrays.get(name)) is None:
        raise InvalidUpdate(f"the tensor {name!r} is missing")
    fits = array.ndim == len(shape) and all(n in (None, size) for n, size in zip(shape, array.shape, strict=True))
    if array.dtype != dtype or not fits:
        raise InvalidUpdate(
            f"{name!r} must be {np.dtype(dtype)} of shape {shape}, but is {array.dtype} of shape {array.shape}"
        )
    return array


def read_rows(arrays: Mapping[str, np.ndarray], name: str, num_rows: int) -> np.ndarray:
    rows = read_array(arrays, name, np.int64, (None,))
    if len(rows) and (rows[0] < 0 or rows[-1] >= num_rows or (rows[1:] <= rows[:-1]).any()):
        raise InvalidUpdate(f"{name!r} must be rising row numbers from 0 to {num_rows - 1}")
    return rows


def faults(results: ClientResults, program: Program, trusted: bool = True) -> dict[int, str]:
    """Returns the name of what is not finite, for each such client by its number in `results`.

    Values count as not finite if their squared norm overflows float32, so from about 1e19 on. Below that, no weighted
    sum of them can overflow.

    Args:
        trusted: Whether the metrics come from this process, where one that is NaN only says so of the data.
    """
    found: dict[int, str] = {}
    plan = program.plan

    def note(bad: Any, name: str) -> None:
        for number in np.flatnonzero(bad).tolist():
            found.setdefault(number, name)

    for key, change in (*results.updates.changes.items(), *results.payloads.items()):
        if not isinstance(change, RowBatch):
            note(_overflows(change), name_of(key))
        elif _overflows(change.values[None])[0]:
            each = (change.values[None, change.span(number)] for number in range(len(results.clients)))
            note([_overflows(values)[0] for values in each], f"{name_of(key)}.values")
    note([not state.is_finite() for state in results.states], "the client's state")
    if plan.training and not trusted:
        note(~np.isfinite(results.metrics).all(axis=1), "metrics")
    elif plan.training and keras_internals.is_loss_scaled(plan.model.optimizer):
        # Loss scaling skips steps that are not finite, so only the metrics show them.
        note(np.isnan(results.metrics).any(axis=1), "metrics")
    return found


def has_negative_count(metrics: np.ndarray, program: Program) -> bool:
    return bool((metrics[program.metrics.counts(weighted=program.plan.signature.structure[2] is not None)] < 0).any())


def _overflows(values: np.ndarray) -> np.ndarray:
    """Whether the squared norm of each entry along the first axis is NaN or too large for float32."""
    flat = as_matrix(values)
    return ~(np.einsum("ij,ij->i", flat, flat) <= np.finfo(np.float32).max)
