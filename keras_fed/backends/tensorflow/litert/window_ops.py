"""Rewrites the gradients of pooling and of convolutions, which LiteRT lacks, as gathers and segment sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override


def restated(graph: Graph) -> dict[Node, Override]:
    """Returns a replacement for each such op whose images have a known size and their channels last."""
    found = {}
    for node in (node for node in graph.nodes if node.type in _FORMS):
        image = (node.inputs if node.type == "Conv2DBackpropFilter" else node.outputs)[0].shape
        if node.type.startswith("Conv"):
            kernel = (node.outputs[0] if node.type == "Conv2DBackpropFilter" else node.inputs[1]).shape
            size, dilations = kernel and kernel[:2], node.attr("dilations")[1:3]
            usual = bool(image and kernel and kernel[2] == image[3])
        else:
            size, dilations, usual = node.attr("ksize")[1:3], (1, 1), node.attr("ksize")[3] == 1
        usual = usual and node.attr("data_format") == b"NHWC" and node.attr("padding") != b"EXPLICIT"
        if usual and image and None not in image[1:]:
            windows = _Windows(image[1:], size, node.attr("strides")[1:3], dilations, node.attr("padding") == b"SAME")
            found[node] = Override(node.inputs, functools.partial(_FORMS[node.type], windows))
    return found


class _Windows:
    """The pixels under each position of a sliding window. An extra pixel, after the last, stands for all padding."""

    def __init__(self, image: Any, size: Any, strides: Sequence[int], dilations: Sequence[int], same: bool) -> None:
        self._image, self.channels, self._count = list(image), image[2], image[0] * image[1]
        axes = zip(image, size, strides, dilations, strict=False)
        rows, columns = (_covered(*axis, same) for axis in axes)
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        inside = (rows >= 0) & (rows < image[0]) & (columns >= 0) & (columns < image[1])
        self.pixels = np.where(inside, rows * image[1] + columns, self._count).reshape(-1, size[0] * size[1])
        self.inside = self.pixels < self._count

    def patches(self, x: tf.Tensor, padding: float = 0.0) -> tf.Tensor:
        """Returns the values under the window, with the axes (example, position, place in the window, channel)."""
        x = tf.pad(tf.reshape(x, [-1, self._count, self.channels]), [(0, 0), (0, 1), (0, 0)], constant_values=padding)
        return tf.gather(x, self.pixels.astype(np.int32), axis=1)

    def summed(self, patches: tf.Tensor) -> tf.Tensor:
        """Adds the values of patches back onto their pixels. This is the transpose of `patches`."""
        by_entry = tf.transpose(tf.reshape(patches, [-1, self.pixels.size, self.channels]), [1, 0, 2])
        sums = tf.math.unsorted_segment_sum(by_entry, self.pixels.ravel().astype(np.int32), self._count + 1)
        return tf.reshape(tf.transpose(sums[:-1], [1, 0, 2]), [-1, *self._image])

    def per_position(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.reshape(gradient, [-1, len(self.pixels), 1, self.channels])


def _covered(length: int, size: int, stride: int, dilation: int, same: bool) -> np.ndarray:
    """Returns, for each position of the window along one axis, the coordinates that it covers."""
    span = (size - 1) * dilation + 1
    positions = -(-(length if same else length - span + 1) // stride)
    before = max((positions - 1) * stride + span - length, 0) // 2
    return np.arange(positions)[:, None] * stride + np.arange(size) * dilation - before


def _of_maximum(windows: _Windows, x: tf.Tensor, _: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of max pooling, all of which goes to the first maximum of each window."""
    first = tf.argmax(windows.patches(x, x.dtype.min), 2, tf.int32)[:, :, None]
    chosen = tf.equal(first, tf.range(windows.pixels.shape[1])[:, None])
    return windows.summed(tf.cast(chosen, x.dtype) * windows.per_position(gradient))


def _of_average(windows: _Windows, _: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    shares = windows.inside / windows.inside.sum(axis=1, keepdims=True)
    return windows.summed(windows.per_position(gradient) * shares[:, :, None].astype(np.float32))


def _of_kernel(windows: _Windows, x: tf.Tensor, shape: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    patches = tf.reshape(windows.patches(x), [-1, windows.pixels.shape[1] * windows.channels])
    return tf.reshape(tf.matmul(patches, tf.reshape(gradient, [-1, gradient.shape[3]]), transpose_a=True), shape)


def _of_image(windows: _Windows, _: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    by_filter = [-1, kernel.shape[3]]
    return windows.summed(tf.matmul(tf.reshape(gradient, by_filter), tf.reshape(kernel, by_filter), transpose_b=True))


_FORMS: dict[str, Callable[..., tf.Tensor]] = {
    "MaxPoolGrad": _of_maximum,
    "AvgPoolGrad": _of_average,
    "Conv2DBackpropFilter": _of_kernel,
    "Conv2DBackpropInput": _of_image,
}
