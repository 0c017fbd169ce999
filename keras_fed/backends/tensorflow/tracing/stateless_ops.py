"""TensorFlow's stateful random ops, each in a form that draws from the same distribution by a key alone.

A form takes the op's node, the key and the op's inputs, and returns the op's outputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing.graph import Node


def subkey(key: tf.Tensor, number: Any) -> tf.Tensor:
    """Derives a key from `key` and a number. Derived keys are independent of each other and of `key`."""
    seed = tf.random.stateless_uniform([], key, 0, 2**62, tf.int64, alg="philox")
    return tf.stack([seed, tf.cast(number, tf.int64)])


def _of_shape(op: Callable[..., tf.Tensor], node: Node, key: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return op(shape=shape, seed=key, dtype=node.outputs[0].dtype)


def _integers(node: Node, key: tf.Tensor, shape: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformInt(shape=shape, seed=key, minval=low, maxval=high)


def _shuffle(node: Node, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(value, key, alg="philox")


def _categorical(node: Node, key: tf.Tensor, logits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_categorical(logits, count, key, node.outputs[0].dtype)


def _gamma(node: Node, key: tf.Tensor, shape: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    shape = tf.concat([shape, tf.shape(alpha, shape.dtype)], 0)
    return tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=key, alpha=alpha)


def _poisson(node: Node, key: tf.Tensor, shape: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    shape = tf.concat([shape, tf.shape(rate, shape.dtype)], 0)
    return tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=key, lam=rate, dtype=node.outputs[0].dtype)


def _bounded_normal(node: Node, key: tf.Tensor, shape: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
    """Draws transposed: the stateful op spreads its parameters along the first axis, the stateless along the last."""
    turned = tf.stack([tf.reduce_prod(shape[1:]), shape[0]])
    spread = [tf.broadcast_to(parameter, shape[:1]) for parameter in parameters]
    return tf.reshape(tf.transpose(tf.random.stateless_parameterized_truncated_normal(turned, key, *spread)), shape)


def _bounding_box(node: Node, key: tf.Tensor, size: tf.Tensor, boxes: tf.Tensor, *covered: tf.Tensor) -> list[Any]:
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    return list(
        tf.raw_ops.StatelessSampleDistortedBoundingBox(
            image_size=size,
            bounding_boxes=boxes,
            min_object_covered=covered[0] if covered else node.attr("min_object_covered"),
            seed=key,
            **{name: node.attr(name) for name in names},
        )
    )


class _Classes(Protocol):
    """A distribution over the class numbers below a candidate sampler's `range_max`."""

    def quantile(self, fractions: tf.Tensor) -> tf.Tensor:
        """Turns uniform numbers in [0, 1) into draws."""

    def probability(self, classes: tf.Tensor) -> tf.Tensor:
        """Returns the probability of each class, in float64."""


class _Uniform:
    """Classes that are equally likely."""

    def __init__(self, node: Node) -> None:
        self._count = node.attr("range_max")

    def quantile(self, fractions: tf.Tensor) -> tf.Tensor:
        return tf.cast(fractions * self._count, tf.int64)

    def probability(self, classes: tf.Tensor) -> tf.Tensor:
        return tf.ones_like(classes, tf.float64) / self._count


class _LogUniform:
    """Classes that follow Zipf's law."""

    def __init__(self, node: Node) -> None:
        self._count = node.attr("range_max")

    def quantile(self, fractions: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.math.expm1(fractions * math.log1p(self._count)), tf.int64) % self._count

    def probability(self, classes: tf.Tensor) -> tf.Tensor:
        return tf.math.log1p(1 / tf.cast(classes + 1, tf.float64)) / math.log1p(self._count)


class _FixedUnigram:
    """Classes that are as likely as the counts in a list or a file say."""

    def __init__(self, node: Node) -> None:
        counts = node.attr("unigrams")
        if path := node.attr("vocab_file"):
            with tf.io.gfile.GFile(path, "rb") as file:
                counts = [float(line.rpartition(b",")[2]) for line in file if line.strip()]
        weights = np.concatenate([np.zeros(node.attr("num_reserved_ids")), np.power(counts, node.attr("distortion"))])
        weights = weights[node.attr("shard") :: node.attr("num_shards")]
        totals = np.cumsum(weights)
        self._probabilities, self._cumulative = tf.constant(weights / totals[-1]), tf.constant(totals / totals[-1])

    def quantile(self, fractions: tf.Tensor) -> tf.Tensor:
        return tf.searchsorted(self._cumulative, fractions, side="right", out_type=tf.int64)

    def probability(self, classes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._probabilities, classes)


def _candidates(kind: Callable[[Node], _Classes], node: Node, key: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the candidates, and how often the labels and the candidates are expected among them."""
    classes, count = kind(node), node.attr("num_sampled")

    def draw(number: Any) -> tf.Tensor:
        return classes.quantile(
            tf.random.stateless_uniform([count], subkey(key, number), dtype=tf.float64, alg="philox")
        )

    if node.attr("unique"):
        with tf.control_dependencies([_assert_enough_classes(count, node.attr("range_max"))]):
            candidates, tries = _first_distinct(draw, count)
    else:
        candidates, tries = draw(0), count

    def expected(which: tf.Tensor) -> tf.Tensor:
        """Returns the expected count of each class, estimated as TensorFlow's kernels do."""
        chance = classes.probability(which)
        at_least_once = -tf.math.expm1(tf.cast(tries, tf.float64) * tf.math.log1p(-chance))
        return tf.cast(tf.where(tf.equal(tries, count), chance * count, at_least_once), tf.float32)

    return [candidates, expected(labels), expected(candidates)]


def _assert_enough_classes(wanted: int, classes: int) -> Any:
    message = f"A sampler cannot draw {wanted} unique candidates from {classes} classes. Lower num_sampled."
    return tf.no_op() if wanted <= classes else tf.debugging.Assert(False, [message])


def _first_distinct(draw: Callable[[tf.Tensor], tf.Tensor], count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the first `count` distinct values of `draw(0)`, `draw(1)`, ..., and how many values that took."""

    def draw_more(number: tf.Tensor, found: tf.Tensor, tries: tf.Tensor) -> tuple[tf.Tensor, ...]:
        distinct, ranks = tf.unique(tf.concat([found, draw(number)], 0))
        last_needed = tf.argmax(ranks[tf.size(found) :] == count - 1, output_type=tf.int32)
        return number + 1, distinct[:count], tries + tf.where(tf.size(distinct) < count, count, last_needed + 1)

    _, found, tries = tf.while_loop(
        lambda number, found, tries: tf.size(found) < count,
        draw_more,
        (0, tf.zeros([0], tf.int64), 0),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([])),
    )
    return found, tries


FORMS: dict[str, Callable[..., Any]] = {
    "RandomUniform": functools.partial(_of_shape, tf.raw_ops.StatelessRandomUniform),
    "RandomStandardNormal": functools.partial(_of_shape, tf.raw_ops.StatelessRandomNormal),
    "TruncatedNormal": functools.partial(_of_shape, tf.raw_ops.StatelessTruncatedNormal),
    "RandomUniformInt": _integers,
    "RandomShuffle": _shuffle,
    "Multinomial": _categorical,
    "RandomGamma": _gamma,
    "RandomPoisson": _poisson,
    "RandomPoissonV2": _poisson,
    "ParameterizedTruncatedNormal": _bounded_normal,
    "SampleDistortedBoundingBox": _bounding_box,
    "SampleDistortedBoundingBoxV2": _bounding_box,
    "UniformCandidateSampler": functools.partial(_candidates, _Uniform),
    "LogUniformCandidateSampler": functools.partial(_candidates, _LogUniform),
    "FixedUnigramCandidateSampler": functools.partial(_candidates, _FixedUnigram),
}
LEARNING = {"LearnedUnigramCandidateSampler", "ThreadUnsafeUnigramCandidateSampler"}  # they learn from labels
WITHOUT_FORM = {"FractionalMaxPool", "FractionalAvgPool"}  # TensorFlow has no stateless kernel for these
