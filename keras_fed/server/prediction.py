"""Runs `model.predict` so that, on any backend, a failure leaves the weights and an id out of range is an error."""

import contextlib
from typing import Any

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.backends.common.plan import owner
from keras_fed.errors import DataError
from keras_fed.keras_internals import ops, tree
from keras_fed.keras_internals.version import ON_TENSORFLOW

_CHUNK = 1024  # the number of examples in which ids are looked for at a time


def run(model: keras.Model, inputs: Any, options: dict[str, Any]) -> Any:
    """Returns `model.predict(inputs, **options)`."""
    accelerators = backends.active().accelerators
    with accelerators.together(model) if accelerators else contextlib.nullcontext():
        if ON_TENSORFLOW:  # whose own error names the id
            return model.predict(inputs, **options)
        try:
            with keras_internals.keeping_values(model):
                predictions = model.predict(inputs, **options)
        except IndexError:  # PyTorch's does not name it
            _check_ids(model, inputs)
            raise
        if any(np.any(part != part) for part in tree.flatten(predictions)):  # JAX reads a missing row as NaN
            _check_ids(model, inputs)
        return predictions


def _check_ids(model: keras.Model, inputs: Any) -> None:
    """Calls the model op by op, and raises if it looks up an id for which there is no row."""
    wrong: list[tuple[Any, int, int]] = []

    def watch(table: Any, rows: int, ids: Any) -> None:
        ids = ops.convert_to_numpy(ids)
        wrong.extend((table, rows, int(value)) for value in ids[(ids < -rows) | (ids >= rows)][:1])

    # This only explains a result, so it may fail, as it does on inputs that are no arrays.
    with contextlib.suppress(Exception), keras.StatelessScope(), keras_internals.watching_take(watch):
        for start in range(0, tree.flatten(inputs)[0].shape[0], _CHUNK):
            if not wrong:
                model(tree.map_structure(lambda part: part[start : start + _CHUNK], inputs))  # noqa: B023
    for table, rows, value in wrong:
        holder = f"layer {owner(model, table)!r}" if table is not None else "the tensor that it is looked up in"
        raise DataError(f"`x` has id {value}, but {holder} has {rows} rows. Pass the ids that the model trained on.")
