"""Forms of convolutions and dropout that run for a whole stack of clients at once, on an accelerator.

TensorFlow's vectorization has none: it loops over the clients wherever each has a kernel or a seed of its own. Here a
convolution is a product of an image's patches with the kernel, which for a stack is one batched matrix product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing import randomness
from keras_fed.backends.tensorflow.tracing.graph import Node, Override

CONVOLUTIONS = ("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput")
_MAX_TAPS = 64  # positions in a kernel, each of which takes an op or two
_POWERS_OF_TWO = 2 ** np.arange(31, dtype=np.int32)

OfAll = Callable[[tf.Tensor], tf.Tensor]  # turns one client's tensor into the stack of all clients'


class Taps:
    """For each position in a kernel, the part of the padded image that it meets."""

    def __init__(self, node: Node, image: Sequence[Any], kernel: Sequence[Any]) -> None:
        self.image, self.kernel = list(image), list(kernel)
        self.output, self.padding, along = [], [], []
        is_same = node.attr("padding") == b"SAME"
        for size, k, stride in zip(image[:2], kernel, node.attr("strides")[1:], strict=False):
            count = -(-(size if is_same else size - k + 1) // stride)
            extra = max((count - 1) * stride + k - size, 0)
            self.output.append(count)
            self.padding.append((extra // 2, extra - extra // 2))
            along.append([slice(i, i + (count - 1) * stride + 1, stride) for i in range(k)])
        self.slices = [(rows, columns) for rows in along[0] for columns in along[1]]
        self.width = math.prod(kernel[:3])  # of a patch

    @classmethod
    def of(cls, node: Node) -> Taps | None:
        """Returns the taps of one of the `CONVOLUTIONS`, or None if it has groups, dilation or an unusual layout."""
        image = (node.outputs[0] if node.type == "Conv2DBackpropInput" else node.inputs[0]).shape
        kernel: Any = (node.outputs[0] if node.type == "Conv2DBackpropFilter" else node.inputs[1]).shape
        if image is None or kernel is None or None in (*image[1:], *kernel) or kernel[2] != image[3]:
            return None
        is_usual = node.attr("data_format") == b"NHWC" and node.attr("padding") != b"EXPLICIT"
        is_usual = is_usual and set(node.attr("dilations")) == {1}
        return cls(node, image[1:], kernel) if is_usual and kernel[0] * kernel[1] <= _MAX_TAPS else None

    def patches(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a matrix with a row for each position of the output, which holds the patch under the kernel."""
        x = tf.pad(x, [(0, 0), *self.padding, (0, 0)]) if np.any(self.padding) else x
        return tf.reshape(tf.concat([x[:, rows, columns] for rows, columns in self.slices], 3), [-1, self.width])


def convolution(node: Node) -> Override:
    """Returns a convolution, or one of its gradients, as a matrix product. It must have `Taps`."""
    form: Any = {"Conv2D": _convolution, "Conv2DBackpropFilter": _kernel_gradient}.get(node.type, _image_gradient)
    return Override(node.inputs, functools.partial(form, Taps.of(node)))


def patch_bytes(nodes: Sequence[Node]) -> int:
    """Returns the bytes of all patches that the convolutions among these nodes make of one example."""
    each = ((node, Taps.of(node)) for node in nodes if node.type in CONVOLUTIONS)
    return sum(node.outputs[0].dtype.size * math.prod(taps.output) * taps.width for node, taps in each if taps)


def _as_matrix(taps: Taps, tensor: tf.Tensor) -> tf.Tensor:
    """Returns a kernel or an output with a column for each filter."""
    return tf.reshape(tensor, [-1, taps.kernel[3]])


def _convolution(taps: Taps, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.reshape(taps.patches(x) @ _as_matrix(taps, kernel), [-1, *taps.output, taps.kernel[3]])


def _kernel_gradient(taps: Taps, x: tf.Tensor, _: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.matmul(taps.patches(x), _as_matrix(taps, gradient), transpose_a=True), taps.kernel)


def _image_gradient(taps: Taps, _: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    spread = tf.matmul(_as_matrix(taps, gradient), _as_matrix(taps, kernel), transpose_b=True)
    parts = tf.split(tf.reshape(spread, [-1, *taps.output, taps.width]), len(taps.slices), 3)
    sides = [size + sum(padding) for size, padding in zip(taps.image, taps.padding, strict=False)]
    shape = tf.stack([tf.shape(gradient)[0], *sides, taps.image[2]])
    total = tf.add_n(
        [
            tf.raw_ops.StridedSliceGrad(
                shape=shape,
                begin=[0, rows.start, columns.start],
                end=[0, rows.stop, columns.stop],
                strides=[1, rows.step, columns.step],
                dy=part,
                begin_mask=1,
                end_mask=1,
            )
            for (rows, columns), part in zip(taps.slices, parts, strict=True)
        ]
    )
    (top, _), (left, _) = taps.padding
    return total[:, top : top + taps.image[0], left : left + taps.image[1]]


def bitcasts(nodes: Sequence[Node], client: tf.Tensor, of_all: OfAll) -> dict[Node, Override]:
    """Returns replacements that cast the bits of all clients at once. Keras's `argmax`, and so accuracy, has one."""

    def bitcast(dtype: tf.DType, x: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.bitcast(of_all(x), dtype), client)

    found = (node for node in nodes if node.type == "Bitcast")
    return {node: Override(node.inputs, functools.partial(bitcast, node.outputs[0].dtype)) for node in found}


def draws(nodes: Sequence[Node], client: tf.Tensor, of_all: OfAll) -> dict[Node, Override]:
    """Returns replacements by which one call of XLA draws for all clients the numbers that each would draw alone."""

    def uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        seeds, count = of_all(seed), tf.cast(tf.reduce_prod(shape), tf.int32)
        depth = tf.shape(seeds)[0]
        # XLA compiles for each shape. A longer draw begins with the numbers of a shorter one.
        drawn = _uniforms(tf.pad(seeds, [(0, _rounded_up(depth) - depth), (0, 0)]), _rounded_up(count))
        return tf.reshape(tf.gather(drawn[:depth, :count], client), shape)

    return {node: Override(form.inputs, uniform) for node, form in randomness.for_xla(nodes).items()}


def _rounded_up(number: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(tf.where(number <= _POWERS_OF_TWO, _POWERS_OF_TWO, tf.maximum(number, 2**30)))


@tf.function(jit_compile=True, autograph=False)
def _uniforms(seeds: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.map_fn(lambda seed: randomness.uniform(count[None], seed), seeds, fn_output_signature=tf.float32)
