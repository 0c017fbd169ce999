"""Says why a model and a client's data do not go together."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

from keras_fed import backends, keras_internals
from keras_fed.algorithms.algorithm import overrides
from keras_fed.backends.common.plan import ModelPlan
from keras_fed.backends.config import Config
from keras_fed.data import names
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, Sparse
from keras_fed.data.matching import shared
from keras_fed.data.matching.inputs import Examples
from keras_fed.errors import DataError, DensifiedWarning, Error, ModelError, gist

T = TypeVar("T")
_NOT_FINITE = "its update is not finite"


def check_signatures(model: keras.Model, signatures: list[Signature], training: bool) -> None:
    """Refuses data without labels, and a form of data that the model cannot take, which a shared trace would hide."""
    first = signatures[0]
    step = "train_step" if training else "test_step"
    has_custom_loss = keras_internals.overrides(model, "compute_loss") or keras_internals.overrides(model, step)
    if first.structure[1] is None and getattr(model, "loss", None) is not None and not has_custom_loss:
        raise DataError(
            f"Client {first.source!r} has no labels, but the model's loss needs them. "
            "Give each client's data as (x, y), or name a column with `label=`."
        )
    compiler = backends.active().compiler
    if len(signatures) > 1 and not compiler.runs_eagerly(model):
        verdicts = [compiler.accepts(model, signature) for signature in signatures]
        if any(verdicts) and not all(verdicts):
            bad, good = signatures[verdicts.index(False)], signatures[verdicts.index(True)]
            raise DataError(
                f"Client {bad.source!r}: the model cannot take its data, where {bad}. For client {good.source!r}, "
                f"{good}. Give the inputs that shape and type."
            )


def check_class_weight(model: keras.Model, client_batches: ClientBatches) -> None:
    """Refuses `class_weight` for labels with a class for each step, whose last axis Keras would read as one-hot."""
    for run in client_batches.epochs[-1]:
        labels = run.examples.labels()[0].values
        if labels.ndim < 2 or labels.shape[-1] < 2:
            continue
        loss = getattr(model, "loss", None)
        loss_name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        outputs = getattr(model, "outputs", None)
        lacks_class_axis = bool(outputs) and len(model.outputs[0].shape) > labels.ndim
        if lacks_class_axis or loss_name.lower().startswith("sparse") or (labels > 1).any():
            raise DataError(
                f"Client {client_batches.client!r}: `class_weight` would take the last axis of y for one-hot classes, "
                f"but y, of shape {(None, *labels.shape[1:])}, has a label for each step. Leave `class_weight` out, "
                "and give each step its weight in the data: (x, y, np.take(weights, y))."
            )


def not_finite(client_batches: ClientBatches) -> FloatingPointError:
    """Returns the error for an update that is not finite. It quotes no values, since workers send it to the server."""
    if not (places := where_not_finite(client_batches)):
        return FloatingPointError(f"{_NOT_FINITE}, though its data is; lower the learning rate, or scale the data")
    return FloatingPointError(
        f"{_NOT_FINITE}, and there is NaN or infinity in {places}; fill in those values, or drop those examples"
    )


def where_not_finite(client_batches: ClientBatches) -> str:
    """Names the inputs and columns of a client's data that hold NaN or infinity. It is empty if none does."""
    found: dict[str, dict[Any, None]] = {}
    for examples in client_batches.all_examples():
        for name, column in examples.columns.items():
            if column.values.dtype.kind == "f" and (bad := ~np.isfinite(column.values)).any():
                found.setdefault(name, {}).update(dict.fromkeys(_table_columns(examples, name, bad)))
    return " and ".join(_described(name, list(columns)) for name, columns in list(found.items())[:12])


def _table_columns(examples: Examples, name: str, marked: np.ndarray) -> list[Any]:
    """Returns the columns that the marked values came from: by name for a DataFrame, and by number for a matrix."""
    matrix = examples.matrices.get(name)
    if matrix is None:
        return np.flatnonzero(marked.any(axis=0)).tolist() if marked.ndim == 2 and marked.shape[1] > 1 else []
    if len(matrix.names) == 1:
        return list(matrix.names)
    sources = np.repeat(np.arange(len(matrix.names)), matrix.widths)
    column = examples.columns[name]
    positions = column.coordinates[marked, 0] if isinstance(column, Sparse) else np.nonzero(marked)[1]
    return [matrix.names[source] for source in np.unique(sources[positions])]


def _described(name: str, columns: list[Any]) -> str:
    return f"the column{'s' * (len(columns) > 1)} {names.listed(columns)} of {name}" if columns else name


def explain(client_batches: ClientBatches, error: BaseException) -> Error:
    """Turns what the model raised on a client's data into an error that names the likely cause and its fix."""
    if re.search("No loss (to compute|found)", str(error)):
        return no_loss()
    examples = next(run.examples for epoch in client_batches.epochs for run in epoch)
    for name in filter(None, keras_internals.tree.flatten(examples.signature.structure[1])):
        if examples.columns[name].values.dtype == STRING:
            columns = list(examples.matrices[name].names) if name in examples.matrices else []
            return DataError(
                f"Client {client_batches.client!r}: the model cannot take its data ({gist(error)}). The labels, "
                f"{_described(name, columns)}, are text, and Keras's losses and metrics need numbers. Number the "
                "classes from 0, in the same way for every client, as with keras.layers.StringLookup(vocabulary=..., "
                "num_oov_indices=0) in clients.map."
            )
    uneven = (run.examples for epoch in client_batches.epochs for run in epoch)
    if batch := next((b for b in uneven if any(spec.shared for spec in b.signature.specs.values())), None):
        return shared.mismatch(
            client_batches.client,
            {name: len(column) for name, column in batch.columns.items()},
            f"If the model is meant to share an input among the examples, look at why it failed: {gist(error)}.",
        )
    return DataError(
        f"Client {client_batches.client!r}: the model cannot take its data, where {client_batches.signatures()[0]}. "
        f"{gist(error)}. Check the shapes and dtypes of inputs and labels, and the range of ids and classes, against "
        "the model."
    )


def id_out_of_range(client: Any, source: str, value: int, holder: str, rows: int) -> DataError:
    return DataError(
        f"Client {client!r}: {source} has id {value}, but {holder} has {rows} rows. "
        "Raise input_dim, or map the ids with IntegerLookup or Hashing."
    )


def label_out_of_range(client: Any, value: int, classes: int) -> DataError:
    return DataError(
        f"Client {client!r}: the model cannot take its data, which has the label {value}, but the model has {classes} "
        f"classes. Number them from 0 to {classes - 1}, or give the loss an `ignore_class`."
    )


def no_loss() -> ModelError:
    return ModelError(
        "The model has no loss. Call model.compile(optimizer=..., loss=...) first, or pass `loss=` to from_keras."
    )


def warn_if_densified(plan: ModelPlan, batch_size: int) -> None:
    """Warns of each sparse input that the step makes dense."""
    specs, inputs = plan.signature.specs, keras_internals.tree.flatten(plan.signature.structure[0])
    densified = [name for name, spec in specs.items() if spec.kind == "sparse"]
    if keras.backend.backend() == "torch":
        densified = [name for name in densified if name in inputs]
        cause, fix = "Keras on PyTorch", "Pass ids to an Embedding, or set KERAS_BACKEND=tensorflow or jax."
    elif plan.analysis is None or plan.why_plain:
        return
    else:
        densified = plan.analysis.densified_inputs(densified)
        # Lists of ids, and their weights, are only as wide as a list, and the table that they read is sparse.
        list_shapes = {specs[name].shape for name in plan.analysis.sparse_id_lists()} if densified else set()
        densified = [name for name in densified if specs[name].shape not in list_shapes]
        cause = "the model"
        fix = (
            "Declare it as keras.Input(..., sparse=True), and give it a Dense layer of its own before joining it with "
            "other inputs."
        )
    for name in densified:
        size = batch_size * specs[name].dtype.itemsize * math.prod(filter(None, specs[name].shape))
        warnings.warn(
            f"The data of {name} is sparse, but {cause} makes it dense, which takes {size / 1e6:,.1f} MB for each "
            f"batch of {batch_size}, and its weights then travel whole. {fix}",
            DensifiedWarning,
            stacklevel=2,
        )


def check_other_optimizers(model: keras.Model, config: Config) -> None:
    """Refuses a method that acts through `model.optimizer` for a model that trains with other optimizers too."""
    others = list(keras_internals.other_optimizers(model))
    if others and (config.only_local or overrides(config.algorithm, "gradients", "last_gradients", "end")):
        what = "reconstruct" if config.only_local else type(config.algorithm).__name__
        raise ModelError(
            f"{what} acts through model.optimizer, but the model also keeps the optimizers {others}. Train with "
            "model.optimizer alone, or use FedAvg."
        )


class AllFailed(Exception):
    """Every client that was tried broke down."""

    def __init__(self, first: Exception) -> None:
        self.first = first


def on_any(group: Sequence[ClientBatches], function: Callable[[ClientBatches], T]) -> T:
    """Returns the function's result for the first client on which it does not fail."""
    errors = []
    for client_batches in group:
        try:
            return function(client_batches)
        except (Error, MemoryError):
            raise
        except Exception as error:
            errors.append(error)
    raise AllFailed(errors[0])
