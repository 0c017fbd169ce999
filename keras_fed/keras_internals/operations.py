"""`keras.ops` and `keras.tree`, and what stands in for them in Keras 2."""

from typing import Any

import keras

from keras_fed.keras_internals.version import KERAS3

ops: Any
tree: Any

if KERAS3:
    ops, tree = keras.ops, keras.tree
else:
    from keras_fed.keras_internals import keras2_ops as ops

    tree = ops.tf.nest
