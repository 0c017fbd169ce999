"""Rewrites small convolutions as matrix products, and max pooling as plain maxima.

On a CPU, XLA runs these forms several times faster than TensorFlow runs its kernels, and its own forms of the same
ops ten times slower.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import Node, Override

_MAX_PATCH_VALUES = 2**17  # per example; beyond this the patches of a batch fall out of the cache
_MAX_COLUMNS = 72  # of a product that gives several positions at once


def restated(node: Node) -> Override | None:
    """Returns the node's faster form, or None if it has none. Its shapes must be static where it is written."""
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
    """Where a kernel lies on an image.

    A product with few columns is slow. So with few filters, one row of the product gives a *run* of neighbouring
    positions: it takes the wider patch under all of them, and a kernel with a shifted copy for each.
    """

    def __init__(self, image: Sequence[Any], kernel: Sequence[Any], strides: Sequence[int], same: bool) -> None:
        self.image, self.kernel, self.strides = image, list(kernel), strides
        sides = list(zip(image, kernel, strides, strict=False))
        self.output = [-(-(size if same else size - k + 1) // s) for size, k, s in sides]
        extra = [max((out - 1) * s + k - size, 0) for out, (size, k, s) in zip(self.output, sides, strict=True)]
        self.padding = [(total // 2, total - total // 2) for total in extra]
        self.run = max(n for n in range(1, max(_MAX_COLUMNS // kernel[3], 1) + 1) if self.output[1] % n == 0)
        self.span = self.run + kernel[1] - 1  # the columns of the image under a run
        self.runs = self.output[1] // self.run  # in a row
        # With the image cut into blocks as wide as a run, a patch has these numbers of values from each in a row.
        self.blocks = [min(self.run, self.span - j) * kernel[2] for j in range(0, self.span, self.run)]

    def is_small(self) -> bool:
        height, width, channels, _ = self.kernel
        values = self.output[0] * self.output[1] * height * width * channels
        return values <= _MAX_PATCH_VALUES and height * width <= 25 and list(self.strides) == [1, 1]

    def patches(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a matrix with one row for each run, which holds the patch of the image under that run."""
        (height, _, channels, _), (rows, (left, _)) = self.kernel, self.padding
        blocks = self.runs + len(self.blocks) - 1
        x = tf.pad(x, [(0, 0), rows, (left, blocks * self.run - left - self.image[1]), (0, 0)])
        x = tf.reshape(x, [-1, x.shape[1], blocks, self.run * channels])
        parts = [
            x[:, i : i + self.output[0], j : j + self.runs, :size]
            for i in range(height)
            for j, size in enumerate(self.blocks)
        ]
        return tf.reshape(tf.concat(parts, -1), [-1, height * self.span * channels])

    def matrix(self, kernel: tf.Tensor) -> tf.Tensor:
        """Returns the matrix that the patches are multiplied by: a shifted kernel for each position of a run."""
        copies = [tf.pad(kernel, [(0, 0), (j, self.run - 1 - j), (0, 0), (0, 0)]) for j in range(self.run)]
        return self.by_run(tf.concat(copies, -1))

    def by_run(self, output: tf.Tensor) -> tf.Tensor:
        return tf.reshape(output, [-1, self.run * self.kernel[3]])


def _convolution(window: _Window, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.reshape(window.patches(x) @ window.matrix(kernel), [-1, *window.output, window.kernel[3]])


def _kernel_gradient(window: _Window, x: tf.Tensor, _: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    height, width, channels, filters = window.kernel
    copies = tf.matmul(window.by_run(gradient), window.patches(x), transpose_a=True)
    copies = tf.reshape(copies, [window.run, filters, height, window.span, channels])
    return tf.transpose(tf.add_n([copies[j, :, :, j : j + width] for j in range(window.run)]), [1, 2, 3, 0])


def _image_gradient(window: _Window, _: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    (height, _, channels, _), blocks = window.kernel, window.blocks
    spread = tf.matmul(window.by_run(gradient), window.matrix(kernel), transpose_b=True)
    spread = tf.reshape(spread, [-1, window.output[0], window.runs, height * window.span * channels])
    parts = iter(tf.split(spread, blocks * height, -1))
    total = tf.add_n(
        [
            tf.pad(next(parts), [(0, 0), (i, height - 1 - i), (j, len(blocks) - 1 - j), (0, blocks[0] - size)])
            for i in range(height)
            for j, size in enumerate(blocks)
        ]
    )
    (top, _), (left, _) = window.padding
    total = tf.reshape(total, [-1, total.shape[1], total.shape[2] * window.run, channels])
    return total[:, top : top + window.image[0], left : left + window.image[1]]


def _tiles(size: Sequence[int], x: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each position within a tile in reading order, the values of all tiles at that position."""
    height, width = x.shape[1] // size[0] * size[0], x.shape[2] // size[1] * size[1]
    return [x[:, i : height : size[0], j : width : size[1]] for i in range(size[0]) for j in range(size[1])]


def _max_pool(size: Sequence[int], x: tf.Tensor) -> tf.Tensor:
    return functools.reduce(tf.maximum, _tiles(size, x))


def _max_pool_gradient(size: Sequence[int], x: tf.Tensor, pooled: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of max pooling, all of which goes to the first maximum of each tile.

    This masks bits where it could select: with few channels XLA selects by branches, which a CPU cannot predict. A
    product with zero would turn an infinite gradient into NaN.
    """
    first = tf.zeros_like(pooled)
    for tile in reversed(_tiles(size, x)[:-1]):
        first = (first + 1) * tf.cast(tf.not_equal(tile, pooled), tf.float32)
    positions = tf.reshape(tf.range(size[0] * size[1], dtype=tf.float32), [size[0], 1, size[1], 1])
    is_first = tf.maximum(1 - tf.abs(first[:, :, None, :, None] - positions), 0.0)
    bits = tf.bitcast(tf_internals.unfused(gradient), tf.int32)[:, :, None, :, None]
    spread = tf.bitcast(tf.bitwise.bitwise_and(bits, -tf.cast(is_first, tf.int32)), tf.float32)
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
