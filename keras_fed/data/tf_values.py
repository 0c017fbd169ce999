"""Recognises and takes apart the TensorFlow objects that can be a client's data: tensors and `tf.data` datasets.

No value can be such an object until the user's code has imported TensorFlow, so the `is_` functions never import it.
The other functions are for values that have passed such a test, except where they say that they import TensorFlow.
Every private name of TensorFlow that `data` uses is here.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from keras_fed.errors import MissingExtraError
from keras_fed.plumbing.frameworks import loaded_tensorflow

Dataset = Any  # a `tf.data.Dataset`

_LOOKUP_OPS = {"GatherV2", "GatherNd", "ResourceGather", "LookupTableFindV2"}  # their second input is the key


def tensorflow(user: str = "A model's preprocessor") -> Any:
    """Imports TensorFlow and returns it. If it is not installed, the error names the `user` that needs it."""
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{user} needs TensorFlow on every backend of Keras, and it cannot be imported ({error}). Run: pip install "
            "tensorflow. Keras can stay on its backend."
        ) from error
    return tf


# Another thread may be halfway through importing TensorFlow, so each test allows for a missing attribute.


def is_dense(value: Any) -> bool:
    return isinstance(value, getattr(loaded_tensorflow(), "Tensor", ()))


def is_sparse(value: Any) -> bool:
    return isinstance(value, getattr(loaded_tensorflow(), "SparseTensor", ()))


def is_ragged(value: Any) -> bool:
    return isinstance(value, getattr(loaded_tensorflow(), "RaggedTensor", ()))


def is_tensor(value: Any) -> bool:
    """Returns whether the value is a tensor of any kind, or a variable."""
    test = getattr(loaded_tensorflow(), "is_tensor", None)
    return test is not None and bool(test(value))


def is_dataset(value: Any) -> bool:
    return isinstance(value, getattr(getattr(loaded_tensorflow(), "data", None), "Dataset", ()))


def arrays_of(tensor: Any) -> list[np.ndarray]:
    """Returns the indices, values and shape of a sparse tensor, or the values and row splits of a ragged one."""
    return [part.numpy() for part in tensorflow().nest.flatten(tensor, expand_composites=True)]


def holds_text(tensor: Any) -> bool:
    return bool(tensor.dtype == tensorflow().string)


def constant(values: np.ndarray, row_splits: np.ndarray | None = None) -> Any:
    """Returns the values as a tensor, which is ragged if there are `row_splits`. This imports TensorFlow."""
    tf = tensorflow()
    tensor = tf.constant(values, tf.string if values.dtype == object else None)
    return tensor if row_splits is None else tf.RaggedTensor.from_row_splits(tensor, row_splits)


def sparse_like(tensor: Any, indices: np.ndarray, values: np.ndarray, shape: np.ndarray) -> Any:
    """Returns a `SparseTensor` with the dtype of `tensor`."""
    tf = tensorflow()
    return tf.SparseTensor(indices, tf.constant(values, tensor.dtype), shape)


def gather(tensor: Any, indices: np.ndarray) -> Any:
    return tensorflow().gather(tensor, indices)


def concatenated(batches: Sequence[Any]) -> Any:
    """Joins nests of tensors that have the same structure along their first axis. This imports TensorFlow."""
    tf = tensorflow()
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *batches)


def value_errors() -> tuple[type[Exception], ...]:
    """Returns the exceptions with which TensorFlow's ops refuse their inputs."""
    tf = loaded_tensorflow()
    return () if tf is None else (tf.errors.InvalidArgumentError,)


def specs_of(dataset: Any) -> list[Any]:
    """Returns the spec of each tensor in an element of a dataset, or of anything else with an `element_spec`."""
    return list(tensorflow().nest.flatten(dataset.element_spec))


def is_infinite(dataset: Dataset) -> bool:
    return bool(dataset.cardinality() == tensorflow().data.INFINITE_CARDINALITY)


def yields_scalars(dataset: Dataset) -> bool:
    """Returns whether some tensor of an element has no dimensions, which proves that the element is no batch."""
    return any(isinstance(spec, tensorflow().TensorSpec) and spec.shape.rank == 0 for spec in specs_of(dataset))


def sources(dataset: Dataset) -> list[Dataset]:
    """Returns the datasets that this one reads, as `ds.prefetch(1)` reads `ds`."""
    return list(dataset._inputs())


def was_batched(dataset: Dataset) -> bool | None:
    """Returns True if the dataset's last change of batching was a `batch`, False for `unbatch`, and else None."""
    kind = type(dataset).__name__
    if "batch" in kind.lower():
        return "Unbatch" not in kind
    read = sources(dataset)
    return was_batched(read[0]) if read and "FlatMap" not in kind else None


def keeps_labels(dataset: Dataset, source: Dataset) -> bool:
    """Returns whether a dataset yields its source's labels. A `map` may drop them, or look up other numbers."""
    tf, given = tensorflow(), source.element_spec
    if isinstance(given, tf.TypeSpec) and hasattr(source, "class_names"):  # a loader that yields inputs alone
        return False
    parts = given[:2] if isinstance(given, tuple) and len(given) > 1 else ((), given)
    inputs, labels = (len(tf.nest.flatten(part)) for part in parts)
    return _passes_on(dataset, range(inputs, inputs + labels))


def _passes_on(dataset: Dataset, positions: Collection[int]) -> bool:
    """Returns whether a dataset yields anything computed from these tensors of its source, other than by a lookup."""
    function = getattr(dataset, "_map_func", None)
    if function is None:
        return True
    graph = function.function.graph
    reached = {graph.inputs[i].name for i in positions}
    for op in graph.get_operations():
        inputs = op.inputs[:1] if op.type in _LOOKUP_OPS else op.inputs
        if op.type != "Shape" and any(tensor.name in reached for tensor in inputs):
            reached.update(tensor.name for tensor in op.outputs)
    return any(tensor.name in reached for tensor in graph.outputs)


def dataset_of(batches: Sequence[Any], element_spec: Any) -> Dataset:
    """Returns a dataset of these batches, which match `element_spec` in all but their number of examples."""
    tf = tensorflow()

    def generate() -> Iterator[Any]:
        return iter(batches)

    spec = tf.nest.map_structure(_with_any_batch_size, element_spec)
    return tf.data.Dataset.from_generator(generate, output_signature=spec)


def _with_any_batch_size(spec: Any) -> Any:
    tf = tensorflow()
    if not isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec):  # such as that of None
        return spec
    shape = tf.TensorShape([None]).concatenate(spec.shape[1:])
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return (tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec)(shape, spec.dtype)
