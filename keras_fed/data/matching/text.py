"""Passes raw text or images through a model's own preprocessor, such as that of a KerasHub task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_fed.data import columns, examples, jax_torch_values, tf_values
from keras_fed.errors import DataError, gist

_PARTS = "tokenizer", "image_converter", "audio_converter"  # that a preprocessor of KerasHub may have


def has_preprocessor(model: keras.Model) -> bool:
    """Returns whether the model's `fit` and `predict` pass data through `preprocess_samples`, outside of the step."""
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def raw_inputs(model: keras.Model, client: Any, x: Any) -> Any:
    """Returns `x` as the tensors that the preprocessor takes, or None if it is tokenized already."""
    if examples.is_frame(x) or isinstance(x, examples.NamedColumns):
        client_column = x.client if isinstance(x, examples.NamedColumns) else None
        features = {name: values for name, values in x.items() if name != client_column}
        x = next(iter(features.values())) if len(features) == 1 else features
    parts = {part for part in _PARTS if getattr(model.preprocessor, part, None) is not None}
    takes_numbers = bool(parts) and "tokenizer" not in parts
    return _tensors(client, x, "x") if takes_numbers or _holds_text(x) else None


def preprocessed(model: keras.Model, client: Any, data: Any) -> Any:
    """Returns a client's data, or one batch, as the model's step takes it, or None if it has no examples."""
    if isinstance(data, list) and all(isinstance(item, str | bytes) for item in data):
        data = (data,)  # two or three texts are not (x, y)
    x, y, weight = examples.unpack(client, data)
    if examples.length(x) == 0:
        return None
    if (raw := raw_inputs(model, client, x)) is None:
        return data
    parts = raw, _tensors(client, y, "y"), _tensors(client, weight, "sample_weight")
    if not examples.count_examples(client, parts):
        return None
    refusals: tuple[type[Exception], ...] = ValueError, TypeError, LookupError, *tf_values.value_errors()
    try:
        return model.preprocess_samples(*parts)
    except refusals as error:
        form = f"the columns {list(raw)}" if isinstance(raw, dict) else "its inputs"
        raise DataError(
            f"Client {client!r}: the model's preprocessor cannot take {form} ({gist(error)}). Give `x` the form that "
            "model.fit takes. Of a table, keep only the text, as with `columns=`."
        ) from error


def _holds_text(x: Any) -> bool:
    if isinstance(x, Mapping | tuple):
        return any(map(_holds_text, x.values() if isinstance(x, Mapping) else x))
    if isinstance(x, list):
        return not x or _holds_text(x[0])
    if tf_values.is_tensor(x):
        return tf_values.holds_text(x)
    if x is None or columns.is_scipy_sparse(x) or jax_torch_values.is_dense(x) or jax_torch_values.is_sparse(x):
        return False
    values = np.asarray(x)
    return values.dtype.kind in "US" or (values.dtype == columns.STRING and _holds_any_text(values))


def _holds_any_text(values: np.ndarray) -> bool:
    return not values.size or any(isinstance(item, str | bytes) for item in values.flat)


def _tensors(client: Any, value: Any, name: str) -> Any:
    def convert(array: Any, at: str) -> Any:
        if tf_values.is_tensor(array):
            return array
        try:
            column = columns.to_column(array)
        except ValueError as error:
            raise DataError(f"Client {client!r}: {at} {error}.") from None
        row_splits = column.starts if isinstance(column, columns.Sequences) else None
        return tf_values.constant(np.asarray(column.values), row_splits)

    count = len(value) if isinstance(value, list) else None  # to a preprocessor, a list is always one array
    return examples.map_arrays(convert, value, name, count, False)
