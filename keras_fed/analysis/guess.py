"""What the data for a model with declared inputs probably looks like, for showing a plan before any is given."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_fed.data import columns
from keras_fed.data.columns import Spec
from keras_fed.data.inputs import Inputs
from keras_fed.data.signature import Signature


def signatures(model: keras.Model) -> Iterator[Signature]:
    """With labels shaped like the outputs, then with class numbers."""
    declared = Inputs.of(model).declared
    if declared is None:
        return
    inputs = {f"input {item.name!r}": item.spec for item in tf.nest.flatten(declared)}
    inputs = {name: spec._replace(ragged_rank=int(spec.kind == "ragged")) for name, spec in inputs.items()}
    x = tf.nest.pack_sequence_as(declared, list(inputs))
    outputs = getattr(model, "_functional", model).output
    shapes = {f"y{i}": tuple(output.shape[1:]) for i, output in enumerate(tf.nest.flatten(outputs))}
    y = tf.nest.pack_sequence_as(outputs, list(shapes))
    for dtype, end in (columns.floatx(), None), (np.dtype("int32"), -1):
        yield Signature(
            (x, y, None), inputs | {name: Spec("dense", dtype, shape[:end]) for name, shape in shapes.items()}
        )
