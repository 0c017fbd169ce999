"""Makes up signatures and batches from a model's declared inputs, to plan a model before there is any data."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_fed import keras_internals
from keras_fed.core.task import Batching
from keras_fed.data import columns, trees
from keras_fed.data.batches.batching import Batcher
from keras_fed.data.batches.client_batches import ClientBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.columns import STRING, Column, ColumnSpec, Dense, Ragged, Sparse
from keras_fed.data.matching.inputs import Examples
from keras_fed.data.matching.model_inputs import inputs_of


def signatures(model: keras.Model) -> Iterator[Signature]:
    """Yields the likely signatures of a model's data, if it declares its inputs.

    The first has labels that are shaped like the outputs, and the second has class numbers.
    """
    declared = inputs_of(model).declared
    if declared is None:
        return
    inputs = {f"input {item.name!r}": item.spec for item in trees.flatten(declared)}
    inputs = {name: spec._replace(ragged_rank=int(spec.kind == "ragged")) for name, spec in inputs.items()}
    x = trees.map_leaves(lambda item: f"input {item.name!r}", declared)
    outputs = keras_internals.outputs(model)
    shapes = {f"y{i}": tuple(output.shape[1:]) for i, output in enumerate(keras_internals.tree.flatten(outputs))}
    y = keras_internals.tree.pack_sequence_as(outputs, list(shapes))
    for dtype, end in (columns.floatx(), None), (np.dtype("int32"), -1):
        yield Signature(
            (x, y, None), inputs | {name: ColumnSpec("dense", dtype, shape[:end]) for name, shape in shapes.items()}
        )


def client_batches(signature: Signature) -> ClientBatches:
    """Returns one batch with a single example of zeros."""
    examples = Examples({name: _zeros(spec.of_rows()) for name, spec in signature.specs.items()}, signature, 1)
    return Batcher(Batching()).of_examples(signature.source, examples, 0)


def _zeros(spec: ColumnSpec) -> Column:
    shape, starts = tuple(1 if size is None else size for size in spec.shape), np.array([0, 1])

    def values(*sizes: int) -> np.ndarray:
        return np.full((1, *sizes), "" if spec.dtype == STRING else 0, spec.dtype)

    if spec.kind == "sparse":
        return Sparse(values(), starts, np.zeros((1, len(shape)), np.int64), shape)
    if spec.kind == "ragged":
        return Ragged(values(*shape[spec.ragged_rank :]), starts, (starts,) * (spec.ragged_rank - 1))
    return Dense(values(*shape))
