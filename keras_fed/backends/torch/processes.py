"""Sets PyTorch up in another process that runs clients, and pickles its objects for the way there."""

import secrets
from collections.abc import Container
from typing import Any

import keras
import numpy as np
import torch

from keras_fed import keras_internals
from keras_fed.backends.torch import variables


def environment(has_gpu: bool) -> dict[str, str]:
    return {} if has_gpu else {"CUDA_VISIBLE_DEVICES": "-1", "KERAS_TORCH_DEVICE": "cpu"}


def limit_threads(count: int) -> None:
    torch.set_num_threads(count)


def reseed(model: keras.Model) -> None:
    keras_internals.reseed_global_generator(secrets.randbits(62))
    torch.manual_seed(secrets.randbits(62))
    for held in (held for module in model.modules() for held in vars(module).values()):
        if isinstance(held, torch.Generator):
            held.manual_seed(secrets.randbits(62))


def reduce(value: Any, without_values: Container[int]) -> Any:
    """Pickles tensors as arrays, so that they arrive on the other process's device, and without their gradients."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    if value.is_meta:  # left over from a symbolic call, and copied as None
        return type(None), ()
    array = None if id(value) in without_values else variables.view(value)
    dtype = variables.view(value.new_empty(0)).dtype
    return _tensor, (array, tuple(value.shape), dtype, isinstance(value, torch.nn.Parameter), value.requires_grad)


def _tensor(array: Any, shape: tuple[int, ...], dtype: np.dtype, is_parameter: bool, trains: bool) -> torch.Tensor:
    """Makes a tensor again. Without an array it is zeros, which on a CPU take no memory until they are written."""
    value = variables.tensor(np.zeros(shape, dtype) if array is None else array)
    return torch.nn.Parameter(value, trains) if is_parameter else value
