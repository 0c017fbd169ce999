"""Deals pooled examples, in arrays or in a `tf.data.Dataset`, out to clients."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.data import columns, examples, grouping
from keras_fed.data.examples import KeyedColumns, NamedColumns
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, MissingExtraError, gist, suggestion
from keras_fed.plumbing import checks

Partitioner = Callable[[Any, Any], Any]
_POOL = "(all examples)"


def deal(data: tuple[Any, ...], client: Any, partitioner: Partitioner | None) -> dict[Any, Any]:
    """`client` is the name of a column of `x`, or an array with each example's client id."""
    require_one_way(client, partitioner)
    nests = examples.settled(examples.lists_are_nests([(_POOL, data)]))
    count = examples.count_examples(_POOL, data, nests)
    x = examples.unpack(_POOL, data)[0]
    if partitioner is not None:
        checks.function("partitioner", partitioner, "(x, y) -> {client id: indices}, such as kf.partition.IID(10)", 2)
        y = examples.unpack(_POOL, examples.with_labels(data))[1]
        groups = _checked(partitioner(x, y), count)
        client = getattr(partitioner, "column", None)
    else:
        ids = grouping.column_of(x, client) if isinstance(client, str) else client
        if examples.length(ids) != count:
            raise DataError(
                f"`client` must have one id for each of the {count} examples, but has {examples.length(ids)}."
            )
        groups = grouping.indices_by_id(ids)
    if isinstance(client, str):
        table = KeyedColumns if len(data) == 1 and examples.is_keyed(x, client) else NamedColumns
        data = (table(dict(x.items()), client), *data[1:])
    data = examples.map_data(_indexable, _POOL, data, nests)
    return {key: examples.take(key, data, indices, nests) for key, indices in groups.items()}


def require_one_way(client: Any, partitioner: Any) -> None:
    if (client is None) == (partitioner is None):
        raise ArgumentError(
            "Say whose each example is: pass either `client=`, for ids that are in the data, or `partitioner=`, "
            "such as kf.partition.IID(10)."
        )


def _indexable(array: Any, _: str) -> Any:
    """Converts once what would otherwise be converted for every client."""
    return array.tocsr() if columns.is_scipy_sparse(array) else array.numpy() if isinstance(array, tf.Tensor) else array


def _checked(groups: Any, count: int) -> dict[Any, np.ndarray]:
    wanted = f"A partitioner must give each index from 0 to {count - 1} to exactly one client"
    if not isinstance(groups, Mapping | Sequence):
        raise ArgumentTypeError(f"{wanted}, in a dict or list. It returned {groups!r:.80}.")
    found = {k: np.asarray(v) for k, v in (groups.items() if isinstance(groups, Mapping) else enumerate(groups))}
    for key, at in found.items():
        if at.ndim != 1 or (at.size and (at.dtype.kind not in "iu" or at.min() < 0 or at.max() >= count)):
            raise ArgumentError(f"{wanted}, but client {key!r} got {at.tolist()!r:.80}.")
    found = {key: at.astype(np.int64) for key, at in found.items()}
    uses = np.bincount(np.concatenate([np.zeros(0, np.int64), *found.values()]), minlength=count)
    for index in np.flatnonzero(uses != 1)[:1]:
        raise ArgumentError(f"{wanted}, but index {index} went to {uses[index]}.")
    return found


def read(dataset: Any, client: Any, label: Any, wanted: Sequence[str] | None, batched: bool | None) -> tuple[Any, ...]:
    """All of a dataset in memory, as `(x, y)`."""
    if not isinstance(dataset, tf.data.Dataset):
        raise ArgumentTypeError(f"`dataset` must be a tf.data.Dataset. Received: {type(dataset).__name__}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise DataError("The dataset never ends. Take out its .repeat(), or end it with .take(count).")
    dataset = labelled(dataset, client, label, wanted)
    if batched is None and is_batched(dataset):
        raise ArgumentError(
            "The dataset's elements could be batches, or single examples of varying length. "
            "Say which with `batched=True` or `batched=False`."
        )
    blocks = list((dataset.unbatch() if batched else dataset).ragged_batch(4096))
    if not blocks:
        raise DataError("The dataset is empty.")
    joined = tf.nest.map_structure(_joined, *blocks)
    return joined if isinstance(joined, tuple) else (joined,)


def is_batched(dataset: tf.data.Dataset) -> bool:
    """As far as shapes tell."""
    return all(spec.shape.rank and spec.shape[0] is None for spec in tf.nest.flatten(dataset.element_spec))


def labelled(dataset: tf.data.Dataset, client: Any, label: Any, wanted: Sequence[str] | None) -> tf.data.Dataset:
    """With `(x, y)` in place of dicts of features."""
    if label is None and wanted is None and examples.is_keyed(dataset.element_spec, client):
        return dataset.map(lambda element: (dict(element),))  # only the model can tell whether `y` is an input
    if isinstance(dataset.element_spec, Mapping):
        available = _flat(dataset.element_spec)
        named = [name for name in (client, label, *(wanted or ())) if isinstance(name, str)]
        for name in set(named) - set(available):
            raise DataError(
                f"The dataset has no feature {name!r}; it has {list(available)}.{suggestion(name, available)}"
            )
        kept = [name for name in available if wanted is None or name in named]
        inputs = [name for name in dict.fromkeys([*(wanted or ()), *kept]) if name != label]
        dataset = dataset.map(lambda e: ({n: _flat(e)[n] for n in inputs}, *([_flat(e)[label]] if label else [])))
    elif label is not None or wanted is not None:
        raise ArgumentError(
            "`label` and `columns` name features, but the dataset's elements are no dicts. Leave them out."
        )
    return dataset


def _flat(features: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested features under names such as "objects/label"."""
    flat = {}
    for name, value in features.items():
        flat.update(_flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


def _joined(*blocks: Any) -> Any:
    if isinstance(blocks[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(blocks), expand_nonconcat_dims=True)
    whole = tf.concat(blocks, 0)
    if not isinstance(whole, tf.RaggedTensor):
        return whole.numpy()
    if whole.ragged_rank > 1:
        return whole
    sequences = np.empty(whole.nrows(), object)  # to be padded per batch
    for i, values in enumerate(np.split(whole.values.numpy(), whole.row_splits.numpy()[1:-1])):
        sequences[i] = values
    return sequences


def _import_tfds() -> Any:
    try:
        import tensorflow_datasets as tfds

        importlib.import_module("tensorflow_datasets.public_api")  # the package itself only logs why this fails
    except Exception as error:
        raise MissingExtraError(
            f"from_tfds needs tensorflow-datasets, which cannot be imported beside TensorFlow {tf.__version__} "
            f"({gist(error)}). If it is missing, run: pip install tensorflow-datasets importlib_resources. Otherwise "
            "the usual cause is a tensorflow-metadata that needs a newer protobuf than this TensorFlow allows: "
            'upgrade TensorFlow, or run: pip install "tensorflow-metadata<1.17"'
        ) from error
    return tfds


def load_tfds(name: str, split: str, label: Any, wanted: Any, options: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The dataset, its label and its inputs."""
    tfds = _import_tfds()
    if not isinstance(split, str):
        raise ArgumentTypeError(f'`split` must name one split, such as "train" or "train[:10%]". Received: {split!r}.')
    try:
        dataset, info = tfds.load(name, split=split, with_info=True, **options)
    except (tfds.core.registered.DatasetNotFoundError, ValueError, AssertionError) as error:
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t- ")]
        raise DataError(f"TFDS cannot load split {split!r} of {name!r}: {' '.join(lines)[:700]}") from error
    keys = info.supervised_keys
    if keys and label is None and isinstance(keys[1], str) and isinstance(dataset.element_spec, Mapping):
        return dataset, keys[1], wanted or tf.nest.flatten(keys[0])
    return dataset, label, wanted
