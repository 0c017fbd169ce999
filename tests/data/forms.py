"""Data in the forms that are native to the backend under test."""

import keras
import numpy as np

from tests.frameworks import BACKEND, tf


class Listed(keras.utils.Sequence):
    """A `PyDataset` of some batches."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def dataset(batches):
    """Returns a `tf.data.Dataset` of these batches, or on the other backends a `DataLoader`, which both take."""
    if BACKEND != "tensorflow":
        import torch

        return torch.utils.data.DataLoader(batches, batch_size=None)
    spec = tf.nest.map_structure(lambda array: tf.TensorSpec([None] * array.ndim, array.dtype), batches[0])
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)


def sparse_tensor(array):
    """Returns an array as the backend's sparse tensor. That of JAX has entries that are padding."""
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        return BCOO.fromdense(array, nse=np.count_nonzero(array) + 2)
    if BACKEND == "torch":
        import torch

        return torch.as_tensor(array).to_sparse()
    return tf.sparse.from_dense(array)
