"""What `use_ema` on the server's optimizer does to the model between fits."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed import backends, keras_internals
from keras_fed.backends.tensorflow import tf_internals
from keras_fed.server.weights import constraints


class AverageSwap:
    """Leaves the moving averages in the model after a fit, as Keras does, but lets training go on from where it was.

    If the next fit started from the averages, a loop of short fits would lose most of every round, and a run that is
    resumed and trained further would differ from one that was never stopped.

    Attributes:
        set_aside: The weights as training left them, by `id` of the variable, while the model holds their averages.
    """

    def __init__(self) -> None:
        self.set_aside: dict[int, tf.Tensor] = {}

    def to_averages(self, pairs: Sequence[tuple[Any, tf.Variable]], frozen: Collection[int]) -> None:
        """Each pair is a weight and its average. `frozen` has the `id`s of weights that must stay as they are."""
        for weight, average in pairs:
            self.set_aside.setdefault(id(weight), tf_internals.read(weight))
            if id(weight) not in frozen:
                keras_internals.storage(weight).assign(_shown(weight, average))
                backends.active().devices.mirror([weight])

    def to_training(self, pairs: Sequence[tuple[Any, tf.Variable]], frozen: Collection[int]) -> None:
        """A weight that has been set or frozen in the meantime stays as it is, and its average starts again there."""
        for weight, average in pairs:
            if id(weight) not in self.set_aside:
                continue
            present = tf_internals.read(weight)
            if id(weight) in frozen or not np.array_equal(present, _shown(weight, average), equal_nan=True):
                average.assign(present)
            else:
                keras_internals.storage(weight).assign(self.set_aside[id(weight)])
                backends.active().devices.mirror([weight])
        self.set_aside = {}


def _shown(weight: Any, average: tf.Variable) -> tf.Tensor:
    return constraints.constrained(weight, tf_internals.read(average))
