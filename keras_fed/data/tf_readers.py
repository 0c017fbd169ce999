"""Reads clients from a dataset of any kind, from TensorFlow Datasets, and from a `ClientData` of TFF."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_fed.data import columns, datasets, examples, jax_torch_values, tf_values, trees
from keras_fed.data.tf_values import Dataset, tensorflow
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, MissingExtraError, gist, suggestion


def read(dataset: Any, client: Any, label: Any, wanted: Sequence[str] | None, batched: bool | None) -> tuple[Any, ...]:
    """Reads a whole dataset into memory, and returns it as `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    if datasets.yields_arrays(dataset) or jax_torch_values.is_dataset(dataset):
        return _read_arrays(dataset, client, label, wanted, batched)
    if not tf_values.is_dataset(dataset):
        raise ArgumentTypeError(
            "`dataset` must be a tf.data.Dataset, a PyDataset, or a torch Dataset or DataLoader. Received: "
            f"{type(dataset).__name__}."
        )
    if tf_values.is_infinite(dataset):
        raise DataError("The dataset never ends. Take out its .repeat(), or end it with .take(count).")
    dataset = _labelled(dataset, client, label, wanted)
    if batched is None and _is_batched(dataset):
        raise ArgumentError(
            "The dataset's elements could be batches, or single examples of varying length. "
            "Say which with `batched=True` or `batched=False`."
        )
    blocks = list((dataset.unbatch() if batched else dataset).ragged_batch(4096))
    if not blocks:
        raise DataError("The dataset is empty.")
    joined = tensorflow().nest.map_structure(_joined, *blocks)
    return joined if isinstance(joined, tuple) else (joined,)


def _read_arrays(dataset: Any, client: Any, label: Any, wanted: Any, batched: bool | None) -> tuple[Any, ...]:
    """Does `read` for a dataset that needs no TensorFlow. Only a torch `Dataset` is taken to yield single examples."""
    is_single = jax_torch_values.is_dataset(dataset)
    elements = list(jax_torch_values.elements(dataset) if is_single else datasets.batches("(all examples)", dataset))
    if not elements:
        raise DataError("The dataset is empty.")
    if labelling := _labelling(elements[0], client, label, wanted):
        elements = list(map(labelling, elements))
    joined = _stacked(elements, not is_single if batched is None else batched)
    return joined if isinstance(joined, tuple) else (joined,)


def _stacked(elements: Sequence[Any], batched: bool) -> Any:
    """Joins examples or batches that are nested alike into one nest of arrays."""
    first = elements[0]
    is_nest = isinstance(first, Mapping | tuple) or (isinstance(first, list) and not all(map(np.isscalar, first)))
    if is_nest:
        keys = [list(e) if isinstance(e, Mapping) else range(len(e)) if trees.is_nested(e) else () for e in elements]
        if odd := next((i for i, own in enumerate(keys) if set(own) != set(keys[0])), None):
            raise DataError(f"Element {odd} of the dataset has the parts {[*keys[odd]]}, but the first {[*keys[0]]}.")
        parts = {key: _stacked([element[key] for element in elements], batched) for key in keys[0]}
        return parts if isinstance(first, Mapping) else tuple(parts.values())
    if jax_torch_values.is_sparse(first) or columns.is_scipy_sparse(first):
        import scipy.sparse

        rows = [e if e.ndim > 1 or not hasattr(e, "unsqueeze") else e.unsqueeze(0) for e in elements]
        return scipy.sparse.vstack(list(map(jax_torch_values.plain, rows)), "csr")
    arrays = [np.asarray(jax_torch_values.to_numpy(element)) for element in elements]
    if batched and not all(array.ndim for array in arrays):
        raise ArgumentError("The dataset's elements are single examples, and no batches. Pass `batched=False`.")
    blocks = arrays if batched else [array[None] for array in arrays]
    if len({block.shape[1:] for block in blocks}) == 1:
        return np.concatenate(blocks)
    return np.fromiter((example for block in blocks for example in block), object)  # to be padded per batch


def _is_batched(dataset: Dataset) -> bool:
    """Returns whether the elements look like batches, since the first dimension of every tensor is unknown."""
    return all(spec.shape.rank and spec.shape[0] is None for spec in tf_values.specs_of(dataset))


def _labelled(dataset: Dataset, client: Any, label: Any, wanted: Sequence[str] | None) -> Dataset:
    """Returns the dataset with `(x, y)` in place of each dict of features."""
    labelling = _labelling(dataset.element_spec, client, label, wanted)
    return dataset if labelling is None else dataset.map(labelling)


def _labelling(like: Any, client: Any, label: Any, wanted: Sequence[str] | None) -> Callable[[Any], Any] | None:
    """Returns a function that turns a dict of features such as `like` into `(x, y)`, or None if that is no dict."""
    if label is None and wanted is None and examples.is_keyed(like, client):
        return lambda element: (dict(element),)  # only the model can tell whether `y` is an input
    if isinstance(like, Mapping):
        available = _flat(like)
        named = [name for name in (client, label, *(wanted or ())) if isinstance(name, str)]
        for name in set(named) - set(available):
            raise DataError(
                f"The dataset has no feature {name!r}; it has {list(available)}.{suggestion(name, available)}"
            )
        kept = [name for name in available if wanted is None or name in named]
        inputs = [name for name in dict.fromkeys([*(wanted or ()), *kept]) if name != label]
        return lambda e: ({n: _flat(e)[n] for n in inputs}, *([_flat(e)[label]] if label else []))
    if label is not None or wanted is not None:
        raise ArgumentError(
            "`label` and `columns` name features, but the dataset's elements are no dicts. Leave them out."
        )
    return None


def _flat(features: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested features into one dict, with names such as "objects/label"."""
    flat = {}
    for name, value in features.items():
        flat.update(_flat(value, f"{prefix}{name}/") if isinstance(value, Mapping) else {prefix + name: value})
    return flat


def _joined(*blocks: Any) -> Any:
    """Joins consecutive batches of one feature into an array, or into a sparse or ragged tensor."""
    tf = tensorflow()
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
    tf = tensorflow("from_tfds")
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
    """Loads a dataset from TFDS, and returns it with the names of its label and of its inputs."""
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
        return dataset, keys[1], wanted or trees.flatten(keys[0])
    return dataset, label, wanted


@dataclasses.dataclass(frozen=True)
class ClientDataReader:
    """The function that loads one client of a `ClientData`."""

    source: Any
    label: str | None
    columns: Sequence[str] | None
    batched: bool | None

    def __post_init__(self) -> None:
        if not hasattr(self.source, "create_tf_dataset_for_client"):
            hint = " load_data() returns a pair of them." * isinstance(self.source, tuple)
            raise ArgumentTypeError(
                "`client_data` must be a tff.simulation.datasets.ClientData. Received: "
                f"{type(self.source).__name__}.{hint}"
            )

    def __call__(self, client: Any) -> Any:
        dataset = self.source.create_tf_dataset_for_client(client)
        spec = dataset.element_spec
        if isinstance(spec, Mapping) and set(spec) == {"x", "y"} and self.label is None and self.columns is None:
            dataset = dataset.map(lambda element: (element["x"], element["y"]))  # as TFF's own models take it
        batched = tf_values.was_batched(dataset) if self.batched is None else self.batched
        dataset = _labelled(dataset, None, self.label, self.columns)
        if _is_batched(dataset) if batched is None else batched:
            return dataset
        if not tf_values.is_infinite(dataset) and not list(dataset.take(1)):
            return tensorflow().nest.map_structure(lambda _: np.zeros(0), dataset.element_spec)
        return read(dataset, None, None, None, batched=False)
