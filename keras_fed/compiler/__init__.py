"""A Keras model in, a plan out: which weights are tables, and by which ids. Not public."""
