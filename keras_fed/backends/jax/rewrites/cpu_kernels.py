"""Restates convolutions and max pooling in forms that XLA runs quickly on a CPU, also inside a loop."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

_MAX_WINDOW = 16  # values, each of which takes its own ops


def _convolution(x: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any) -> jax.Array:
    """Convolves with the channels last, which is the only layout that XLA has a fast kernel for.

    The gradients of a convolution have other layouts. XLA converts those by itself, but not inside a loop, where they
    then take up to a hundred times as long.
    """
    (of_x, of_kernel, of_result), last = dimension_numbers, x.ndim - 1
    image = 0, last, *range(1, last)
    result = lax.conv_general_dilated_p.bind(
        x.transpose(of_x[0], *of_x[2:], of_x[1]),
        kernel.transpose(*of_kernel[2:], of_kernel[1], of_kernel[0]),
        dimension_numbers=lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image),
        **params,
    )
    return result.transpose(np.argsort([of_result[0], *of_result[2:], of_result[1]]))


def _are_tiles(x: jax.Array, window_dimensions: Sequence[int], window_strides: Sequence[int], **params: Any) -> bool:
    """Whether the windows are small, and lie side by side without padding."""
    dilations = *params.get("base_dilation", ()), *params.get("window_dilation", ())
    is_plain = not np.any(params["padding"]) and set(dilations) <= {1} and jnp.issubdtype(x.dtype, jnp.floating)
    return is_plain and window_dimensions == window_strides and math.prod(window_dimensions) <= _MAX_WINDOW


def _tiles(x: jax.Array, window: Sequence[int]) -> list[jax.Array]:
    """Returns, for each position within a tile in reading order, the values of all tiles at that position."""
    ends = [size - size % side for size, side in zip(x.shape, window, strict=True)]
    return [lax.slice(x, position, ends, window) for position in itertools.product(*map(range, window))]


def _max_pool(x: jax.Array, **params: Any) -> jax.Array:
    if not _are_tiles(x, **params) or np.less(x.shape, params["window_dimensions"]).any():
        return lax.reduce_window_max_p.bind(x, **params)
    return functools.reduce(lax.max, _tiles(x, params["window_dimensions"]))


def _max_pool_gradient(gradient: jax.Array, x: jax.Array, **params: Any) -> jax.Array:
    """Returns the gradient of max pooling, all of which goes to the first maximum of each tile."""
    if params["select_prim"] is not primitives.ge_p or not gradient.size or not _are_tiles(x, **params):
        return lax.select_and_scatter_add_p.bind(gradient, x, **params)
    window = params["window_dimensions"]
    tiles = _tiles(x, window)
    pooled, first = functools.reduce(lax.max, tiles), jnp.zeros(gradient.shape, jnp.int32)
    for tile in reversed(tiles[:-1]):
        first = (first + 1) * (tile != pooled)
    # Each axis of the result is an axis of the tiles, followed by one within a tile.
    outer, inner = range(0, 2 * x.ndim, 2), range(1, 2 * x.ndim, 2)
    positions = np.expand_dims(np.arange(len(tiles), dtype=np.int32).reshape(window), tuple(outer))
    spread = jnp.where(jnp.expand_dims(first, inner) == positions, jnp.expand_dims(gradient, inner), 0)
    spread = spread.reshape(np.multiply(gradient.shape, window))
    return jnp.pad(spread, [(0, size - covered) for size, covered in zip(x.shape, spread.shape, strict=True)])


# By the name of a primitive. Each takes that primitive's inputs and parameters.
CPU_KERNELS: dict[str, Callable[..., jax.Array]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": _max_pool,
    "select_and_scatter_add": _max_pool_gradient,
}
