"""The TensorFlow backend, for Keras 3 and Keras 2."""
