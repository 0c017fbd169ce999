"""Recognises the objects of JAX and PyTorch that can be a client's data, and converts them to NumPy and SciPy.

No value can be such an object until the user's code has imported its framework, so the `is_` functions import none.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_JAX_SPARSE, _TORCH_DATA = "jax.experimental.sparse", "torch.utils.data"


def is_instance(value: Any, module: str, name: str) -> bool:
    """Does `isinstance` without importing the class's module. If that was never imported, the answer is False."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dense(value: Any) -> bool:
    if is_instance(value, "torch", "Tensor"):
        return bool(value.layout == sys.modules["torch"].strided)
    return is_instance(value, "jax", "Array")


def is_sparse(value: Any) -> bool:
    if is_instance(value, "torch", "Tensor"):
        return str(value.layout).startswith("torch.sparse")
    return is_instance(value, _JAX_SPARSE, "BCOO") or is_instance(value, _JAX_SPARSE, "BCSR")


def is_loader(value: Any) -> bool:
    return is_instance(value, _TORCH_DATA, "DataLoader")


def is_dataset(value: Any) -> bool:
    """Returns whether the value is a `torch.utils.data.Dataset`, whose elements are single examples."""
    return is_instance(value, _TORCH_DATA, "Dataset")


def to_numpy(value: Any) -> Any:
    """Returns a dense tensor as an array that may share its memory, and any other value as it is."""
    if not is_dense(value):
        return value
    if "bfloat16" in str(value.dtype):  # NumPy has no such type of its own
        value = value.float() if hasattr(value, "float") else value.astype("float32")
    return value.numpy(force=True) if hasattr(value, "numpy") else np.asarray(value)


def plain(value: Any) -> Any:
    """Does `to_numpy`, and also returns a sparse matrix as SciPy's, from which rows are cheap to take."""
    if not is_sparse(value) or value.ndim != 2:
        return to_numpy(value)
    import scipy.sparse

    indices, values, shape = sparse_arrays(value)
    values = values.astype(np.float32) if values.dtype == np.float16 else values  # which SciPy lacks
    return scipy.sparse.csr_matrix((values, tuple(indices.T)), tuple(shape))


def sparse_blocks(tensor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct indices of a sparse tensor in order, and its values, which may be rows or other blocks."""
    if is_instance(tensor, "torch", "Tensor"):
        entries = tensor.detach().to_sparse_coo().coalesce()
        return to_numpy(entries.indices()).T, to_numpy(entries.values())
    entries = tensor.to_bcoo() if hasattr(tensor, "to_bcoo") else tensor
    entries = entries.update_layout(n_batch=0) if entries.n_batch else entries
    indices, values = to_numpy(entries.indices).astype(np.int64), to_numpy(entries.data)
    within = (indices < tensor.shape[: indices.shape[1]]).all(axis=1)  # JAX pads with indices that are out of range
    return summed(indices[within], values[within])


def summed(indices: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each index once and in order, with the sum of its values."""
    distinct, at = np.unique(indices, axis=0, return_inverse=True)
    sums = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
    np.add.at(sums, at.ravel(), values)
    return distinct, sums


def sparse_arrays(tensor: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the index of each number in a sparse tensor, those numbers, and its shape."""
    indices, values = sparse_blocks(tensor)
    inner = np.argwhere(np.ones(values.shape, bool))
    return np.hstack([indices[inner[:, 0]], inner[:, 1:]]), values.ravel(), np.array(tensor.shape, np.int64)


def sparse_like(tensor: Any, indices: np.ndarray, values: np.ndarray, shape: Any) -> Any:
    """Returns a sparse tensor with the framework and the dtype of `tensor`. Its indices must be distinct and sorted."""
    sizes = tuple(map(int, shape))
    if is_instance(tensor, "torch", "Tensor"):
        options = {"dtype": tensor.dtype, "device": tensor.device, "check_invariants": True, "is_coalesced": True}
        return sys.modules["torch"].sparse_coo_tensor(indices.T, values, sizes, **options)
    from jax.experimental.sparse import BCOO

    return BCOO((values.astype(tensor.dtype), indices), shape=sizes, indices_sorted=True, unique_indices=True)


def elements(source: Any) -> Iterator[Any]:
    """Yields copies of the batches of a `DataLoader`, or of the examples of a `Dataset`, as nests of arrays."""
    is_indexed = is_dataset(source) and not hasattr(source, "__iter__") and hasattr(source, "__len__")
    for element in map(source.__getitem__, range(len(source))) if is_indexed else source:
        yield _arrays(tuple(element) if isinstance(element, list) else element)  # a loader lists x and y


def class_names(loader: Any) -> list[str] | None:
    """Returns the classes of a loader's dataset, such as an `ImageFolder`, in the order of their numbers."""
    dataset = loader.dataset
    while is_instance(dataset, _TORCH_DATA, "Subset"):
        dataset = dataset.dataset
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or getattr(dataset, "target_transform", None) is not None:
        return None
    in_order = sorted(numbers, key=numbers.__getitem__)
    # A site that lacks a class may skip its number.
    return in_order if sorted(numbers.values()) == list(range(len(numbers))) else None


def _arrays(nest: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _arrays(item) for key, item in nest.items()}
    if not isinstance(nest, tuple | list):
        value = to_numpy(nest)
        return value.copy() if isinstance(value, np.ndarray) else value  # its source may reuse the memory
    if nest and all(isinstance(item, str | bytes) for item in nest):  # as a loader collates text
        return np.array(nest, object)
    items = list(map(_arrays, nest))
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
