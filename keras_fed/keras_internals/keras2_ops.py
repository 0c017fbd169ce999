"""The functions of `keras.ops` that keras_fed uses, for Keras 2, which runs on TensorFlow alone."""

import importlib

tf = importlib.import_module("tensorflow")

cast, reshape, sqrt, square, where, zeros_like = tf.cast, tf.reshape, tf.sqrt, tf.square, tf.where, tf.zeros_like
