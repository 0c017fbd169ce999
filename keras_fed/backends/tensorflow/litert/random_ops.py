"""Rewrites TensorFlow's stateless uniform draws, bit for bit, in LiteRT's integer ops.

Dropout and sampled ids use these draws. The generator is Philox 4x32-10 (Salmon et al., 2011). Words are held as int32,
whose sums and products wrap as those of unsigned words do.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing.graph import Graph, Node, Override

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_SCRAMBLING_KEY = np.array([0x3EC8F720, 0x02461E29], np.uint32)


def restated(graph: Graph) -> dict[Node, Override]:
    """Returns a replacement for each draw of float32 or int32 values in the graph."""
    found = {}
    for node in (node for node in graph.nodes if node.type.startswith("StatelessRandomUniform")):
        shape, seed, *rest = node.inputs
        if node.type.endswith("V2"):
            if seed.node.type != "StatelessRandomGetKeyCounter":
                continue
            seed, rest = seed.node.inputs[0], rest[2:]
        dtype = node.outputs[0].dtype
        if dtype == (tf.int32 if rest else tf.float32):
            found[node] = Override([shape, seed, *rest], functools.partial(_integers if rest else _uniform))
    return found


def _uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.cast(_low(_words(shape, seed), 23), tf.float32) * 2.0**-23


def _integers(shape: tf.Tensor, seed: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    words = _words(shape, seed)
    unsigned = tf.cast(_shifted(words, 16), tf.int64) * 2**16 + tf.cast(_low(words, 16), tf.int64)
    return low + tf.cast(unsigned % tf.cast(high - low, tf.int64), tf.int32)


def _words(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns random 32-bit words. As in TensorFlow, the seed is scrambled into a key and a counter's upper half."""
    seed = tf.bitcast(tf.cast(seed, tf.int64), tf.int32)
    mixed = tf.reshape(_philox(seed[None, :, 0], seed[None, :, 1], _signed(_SCRAMBLING_KEY)), [4])
    size = tf.cast(tf.reduce_prod(shape), tf.int32)
    blocks = tf.range((size + 3) // 4)[:, None]
    even, odd = blocks * [1, 0] + mixed[2] * [0, 1], mixed[3] * [0, 1]
    return tf.reshape(tf.reshape(_philox(even, odd, mixed[:2]), [-1])[:size], shape)


def _philox(even: tf.Tensor, odd: tf.Tensor, key: Any) -> tf.Tensor:
    """Returns a block of four words per row. `even` has each counter's words 0 and 2, and `odd` its words 1 and 3."""
    multipliers = _MULTIPLIERS[::-1].copy()
    for _ in range(10):
        swapped = tf.gather(even, [1, 0], axis=1)
        even = tf.bitwise.bitwise_xor(tf.bitwise.bitwise_xor(_high_product(swapped, multipliers), odd), key)
        odd, key = swapped * _signed(multipliers), key + _signed(_KEY_STEPS)
    return tf.stack([even, odd], axis=2)


def _high_product(words: tf.Tensor, factors: np.ndarray) -> tf.Tensor:
    """Returns the upper word of each 64-bit product, computed from halves whose products fit into one word."""
    high, low = _shifted(words, 16), _low(words, 16)
    factor_high, factor_low = _signed(factors >> 16), _signed(factors & 0xFFFF)
    first = high * factor_low + _shifted(low * factor_low, 16)
    second = low * factor_high + _low(first, 16)
    return high * factor_high + _shifted(first, 16) + _shifted(second, 16)


def _shifted(words: tf.Tensor, bits: int) -> tf.Tensor:
    """Shifts words to the right, and fills them with zeros."""
    return tf.bitcast(tf.bitwise.right_shift(tf.bitcast(words, tf.uint32), tf.constant([bits], tf.uint32)), tf.int32)


def _low(words: tf.Tensor, bits: int) -> tf.Tensor:
    """Returns the lowest bits of each word. LiteRT has no bitwise `and`."""
    return words - _shifted(words, bits) * 2**bits


def _signed(words: np.ndarray) -> np.ndarray:
    return words.astype(np.uint32).view(np.int32)
