"""Rewrites the ops of gradients and losses that LiteRT lacks in terms of ops that it has.

`FORMS` has a function for each type of op. It takes the op's node and inputs, and returns the op's outputs.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_fed.backends.tensorflow.tracing.graph import Node

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_ERFC = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368)


def _only_where(condition: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, values, tf.zeros((), values.dtype))


def _log1p(x: tf.Tensor) -> tf.Tensor:
    """Returns `log(1 + x)`, from a series where `x` is so small that the sum would lose it."""
    return tf.where(tf.abs(x) < 1e-2, x * (1 - x * (0.5 - x / 3)), tf.math.log(1 + x))


def _erfc(x: tf.Tensor) -> tf.Tensor:
    """Returns erfc by the Chebyshev fit of Numerical Recipes, whose relative error is below 1.2e-7."""
    t = 1 / (1 + 0.5 * tf.abs(x))
    polynomial = functools.reduce(lambda total, factor: (total + factor) * t, _ERFC, 0.0)
    tail = t * tf.exp(polynomial - 1.26551223 - x * x)
    return tf.where(x < 0, 2 - tail, tail)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the softmax cross-entropy and its gradient."""
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    logs = shifted - tf.math.log(tf.reduce_sum(tf.exp(shifted), -1, keepdims=True))
    return [-tf.reduce_sum(labels * logs, -1), tf.exp(logs) - labels]


def _sparse_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    classes = tf.range(logits.shape[1] or tf.shape(logits)[1])
    return _cross_entropy(logits, tf.cast(tf.equal(tf.cast(labels, tf.int32)[:, None], classes), logits.dtype))


def _broadcast_axes(*shapes: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each operand of a broadcasting op, the axes that its gradient is summed over.

    The converter needs them as constants, so a size that is unknown here is assumed not to be 1. If it is 1 and is
    broadcast, the reshape after the sum fails, so the result is never silently wrong.
    """
    known = [tf.zeros(shape).shape.as_list() for shape in shapes]
    padded = [[1] * (max(map(len, known)) - len(sizes)) + sizes for sizes in known]
    return [tf.constant([i for i, size in enumerate(sizes) if size == 1], shapes[0].dtype) for sizes in padded]


def _concat_offsets(axis: tf.Tensor, *shapes: tf.Tensor) -> list[tf.Tensor]:
    rank = shapes[0].shape[0]
    along = tf.one_hot(axis % rank, rank, dtype=shapes[0].dtype)
    return list(itertools.accumulate((shape * along for shape in shapes[:-1]), initial=tf.zeros_like(along)))


def _slice_gradient(node: Node, shape: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of a strided slice. Slicing the entries' own indices shows where each value belongs."""
    *bounds, gradient = inputs
    masks = {f"{m}_mask": node.attr(f"{m}_mask") for m in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    size = tf.cast(tf.reduce_prod(shape), tf.int32)
    taken = tf.strided_slice(tf.reshape(tf.range(size), shape), *bounds, **masks)
    return tf.reshape(tf.math.unsorted_segment_sum(tf.reshape(gradient, [-1]), tf.reshape(taken, [-1]), size), shape)


def _inverse(permutation: tf.Tensor) -> tf.Tensor:
    known = tf.get_static_value(permutation)
    return tf.math.invert_permutation(permutation) if known is None else tf.constant(known.argsort(), permutation.dtype)


def _sign_bit(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Rewrites a `BitwiseAnd` that takes the sign bit, as Keras's `argmax` does. Any other stays, and is refused."""
    only_sign = mask.shape == () and x.dtype == tf.int32 and tf.get_static_value(mask) == x.dtype.min
    return _only_where(x < 0, mask) if only_sign else tf.bitwise.bitwise_and(x, mask)


def _einsum(node: Node, *operands: tf.Tensor) -> tf.Tensor:
    """Rewrites an einsum as a batched matrix product. The converter's own rewrite needs all sizes to be known."""
    given, wanted = node.attr("equation").decode().split("->")
    rank = node.outputs[0].shape and len(node.outputs[0].shape)
    wanted = _without_ellipsis(wanted, rank or 0)
    names = [_without_ellipsis(axes, x.shape.rank) for axes, x in zip(given.split(","), operands, strict=True)]
    if len(operands) != 2 or any(len(set(axes)) < len(axes) for axes in names):
        return tf.raw_ops.Einsum(inputs=operands, equation=node.attr("equation"))
    sizes = {
        axis: x.shape[i] or tf.shape(x)[i]
        for axes, x in zip(names, operands, strict=True)
        for i, axis in enumerate(axes)
    }
    first, second = names
    batch, summed = ([a for a in first if a in second and (a in wanted) == kept] for kept in (True, False))
    rows, columns = ([a for a in own if a in wanted and a not in batch] for own in names)

    def as_matrices(x: tf.Tensor, axes: str, *groups: list[str]) -> tf.Tensor:
        order = [axes.index(axis) for group in groups for axis in group]
        unused = [i for i in range(len(axes)) if i not in order]
        x = tf.transpose(x, order + unused)
        x = tf.reduce_sum(x, list(range(len(order), len(axes)))) if unused else x
        return tf.reshape(x, [math.prod(sizes[axis] for axis in group) for group in groups])

    left, right = operands
    product = as_matrices(left, first, batch, rows, summed) @ as_matrices(right, second, batch, summed, columns)
    axes = batch + rows + columns
    return tf.transpose(tf.reshape(product, [sizes[axis] for axis in axes]), [axes.index(axis) for axis in wanted])


def _without_ellipsis(axes: str, rank: int) -> str:
    """Replaces "..." with a digit for each axis that it stands for, counted from the right as axes broadcast."""
    return axes.replace("...", "".join(map(str, reversed(range(rank - len(axes) + 3)))))


def _bias_gradient(node: Node, gradient: tf.Tensor) -> tf.Tensor:
    channels = 1 if node.attr("data_format") == b"NCHW" else gradient.shape.rank - 1
    return tf.reduce_sum(gradient, [axis for axis in range(gradient.shape.rank) if axis != channels])


_WITHOUT_NODE: dict[str, Callable[..., Any]] = {
    "ReluGrad": lambda g, x: _only_where(x > 0, g),
    "Relu6Grad": lambda g, x: _only_where((x > 0) & (x < 6), g),
    "EluGrad": lambda g, y: tf.where(y < 0, g * (y + 1), g),
    "Selu": lambda x: _SELU_SCALE * tf.where(x < 0, _SELU_ALPHA * (tf.exp(x) - 1), x),
    "SeluGrad": lambda g, y: g * tf.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "Softplus": lambda x: tf.maximum(x, 0) + _log1p(tf.exp(-tf.abs(x))),
    "SoftplusGrad": lambda g, x: g * tf.sigmoid(x),
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "SoftsignGrad": lambda g, x: g / tf.square(1 + tf.abs(x)),
    "SigmoidGrad": lambda y, g: g * y * (1 - y),
    "TanhGrad": lambda y, g: g * (1 - y * y),
    "SqrtGrad": lambda y, g: 0.5 * g / y,
    "RsqrtGrad": lambda y, g: -0.5 * g * y * y * y,
    "ReciprocalGrad": lambda y, g: -g * y * y,
    "Log1p": _log1p,
    "Erfc": _erfc,
    "Erf": lambda x: 1 - _erfc(x),
    "DivNoNan": lambda x, y: _only_where(y != 0, x / y),
    "MulNoNan": lambda x, y: _only_where(y != 0, x * y),
    "IsFinite": lambda x: tf.abs(x) <= x.dtype.max,
    "L2Loss": lambda x: 0.5 * tf.reduce_sum(x * x),
    "BitwiseAnd": _sign_bit,
    "EnsureShape": lambda x: x,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "BroadcastGradientArgs": _broadcast_axes,
    "ConcatOffset": _concat_offsets,
    "InvertPermutation": _inverse,
}
FORMS: dict[str, Callable[..., Any]] = {
    **{name: (lambda node, *inputs, form=form: form(*inputs)) for name, form in _WITHOUT_NODE.items()},
    "LeakyReluGrad": lambda node, g, x: tf.where(x > 0, g, g * node.attr("alpha")),
    "BiasAddGrad": _bias_gradient,
    "StridedSliceGrad": _slice_gradient,
    "Einsum": _einsum,
}
