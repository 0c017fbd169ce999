"""Small convolutions as matrix products and max pooling as plain maxima.

On a CPU, XLA runs these forms several times faster than TensorFlow runs its kernels, and its own forms of the same
ops ten times slower.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.compiler.graph import Node, Override

_MAX_PATCH_VALUES = 2**17  # per example; beyond this the patches of a batch fall out of the cache


def restated(node: Node) -> Override | None:
    """The node in another form, if it is of a kind that has one. Its shapes must be static where it is written."""
    if node.type not in _FORMS or node.attr("data_format") != b"NHWC" or node.attr("padding") == b"EXPLICIT":
        return None
    image = node.outputs[0] if node.type == "Conv2DBackpropInput" else node.inputs[0]
    if image.shape is None or None in image.shape[1:] or image.dtype != tf.float32:
        return None
    strides = node.attr("strides")[1:3]
    if node.type.startswith("MaxPool"):
        tiles = node.attr("padding") == b"VALID" and node.attr("ksize") == node.attr("strides") == [1, *strides, 1]
        return Override(node.inputs, functools.partial(_FORMS[node.type], strides)) if tiles else None
    kernel = (node.outputs[0] if node.type == "Conv2DBackpropFilter" else node.inputs[1]).shape
    if kernel is None or None in kernel or kernel[2] != image.shape[3] or set(node.attr("dilations")) != {1}:
        return None
    window = _Window(image.shape[1:3], kernel, strides, same=node.attr("padding") == b"SAME")
    return Override(node.inputs, functools.partial(_FORMS[node.type], window)) if window.is_small() else None


class _Window:
    """Where a kernel lies on an image, at each of its positions."""

    def __init__(self, image: Sequence[Any], kernel: Sequence[Any], strides: Sequence[int], same: bool) -> None:
        self.image, self.kernel, self.strides = image, list(kernel), strides
        sides = list(zip(image, kernel, strides, strict=False))
        self.output = [-(-(size if same else size - k + 1) // s) for size, k, s in sides]
        extra = [max((out - 1) * s + k - size, 0) for out, (size, k, s) in zip(self.output, sides, strict=True)]
        self.padding = [(total // 2, total - total // 2) for total in extra]
        self.offsets = list(itertools.product(range(kernel[0]), range(kernel[1])))

    def is_small(self) -> bool:
        values = self.output[0] * self.output[1] * len(self.offsets) * self.kernel[2]
        return values <= _MAX_PATCH_VALUES and len(self.offsets) <= 25 and list(self.strides) == [1, 1]

    def patches(self, x: tf.Tensor) -> tf.Tensor:
        """One row per position of the window."""
        x, (height, width) = tf.pad(x, [(0, 0), *self.padding, (0, 0)]), self.output
        shifted = [x[:, i : i + height, j : j + width] for i, j in self.offsets]
        return tf.reshape(tf.concat(shifted, -1), [-1, len(self.offsets) * self.kernel[2]])


def _convolution(window: _Window, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    product = window.patches(x) @ tf.reshape(kernel, [-1, window.kernel[3]])
    return tf.reshape(product, [-1, *window.output, window.kernel[3]])


def _kernel_gradient(window: _Window, x: tf.Tensor, _: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(gradient, [-1, window.kernel[3]])
    return tf.reshape(tf.matmul(window.patches(x), flat, transpose_a=True), window.kernel)


def _image_gradient(window: _Window, _: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    height, width, channels, filters = window.kernel
    spread = tf.matmul(tf.reshape(gradient, [-1, filters]), tf.reshape(kernel, [-1, filters]), transpose_b=True)
    spread = tf.reshape(spread, [-1, *window.output, len(window.offsets), channels])
    total = tf.add_n(
        [
            tf.pad(spread[:, :, :, n], [(0, 0), (i, height - 1 - i), (j, width - 1 - j), (0, 0)])
            for n, (i, j) in enumerate(window.offsets)
        ]
    )
    (top, _), (left, _) = window.padding
    return total[:, top : top + window.image[0], left : left + window.image[1]]


def _tiles(size: Sequence[int], x: tf.Tensor) -> list[tf.Tensor]:
    """For each position within a tile, in reading order, that position of every tile."""
    height, width = x.shape[1] // size[0] * size[0], x.shape[2] // size[1] * size[1]
    return [x[:, i : height : size[0], j : width : size[1]] for i in range(size[0]) for j in range(size[1])]


def _max_pool(size: Sequence[int], x: tf.Tensor) -> tf.Tensor:
    return functools.reduce(tf.maximum, _tiles(size, x))


def _max_pool_gradient(size: Sequence[int], x: tf.Tensor, pooled: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """All of it goes to the first maximum of each tile."""
    first = tf.zeros_like(pooled)
    for position, tile in reversed(list(enumerate(_tiles(size, x)))):
        first = tf.where(tf.equal(tile, pooled), float(position), first)
    positions = tf.reshape(tf.range(size[0] * size[1], dtype=tf.float32), [size[0], 1, size[1], 1])
    spread = tf.where(tf.equal(first[:, :, None, :, None], positions), gradient[:, :, None, :, None], 0.0)
    height, width = pooled.shape[1] * size[0], pooled.shape[2] * size[1]
    spread = tf.reshape(spread, [-1, height, width, x.shape[3]])
    return tf.pad(spread, [(0, 0), (0, x.shape[1] - height), (0, x.shape[2] - width), (0, 0)])


_FORMS: dict[str, Callable[..., tf.Tensor]] = {
    "Conv2D": _convolution,
    "Conv2DBackpropFilter": _kernel_gradient,
    "Conv2DBackpropInput": _image_gradient,
    "MaxPool": _max_pool,
    "MaxPoolGrad": _max_pool_gradient,
}
