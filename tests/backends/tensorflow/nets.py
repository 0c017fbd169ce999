"""A model that is any function of ids and weights."""

import keras
import tensorflow as tf

from tests.models import sgd


class Net(keras.Model):
    """The mean of `function(ids, *weights)`. Weights start between 1 and 2."""

    def __init__(self, function, shapes=((30, 3),)):
        super().__init__()
        self.tables = [
            self.add_weight(shape=shape, initializer=keras.initializers.RandomUniform(1, 2, seed=i + 1))
            for i, shape in enumerate(shapes)
        ]
        self.function, self.built = function, True
        self.compile(sgd(), "mse")

    def call(self, ids):
        h = self.function(ids, *self.tables)
        return tf.reduce_mean(tf.reshape(h, [tf.shape(h)[0], -1]), 1, keepdims=True)
