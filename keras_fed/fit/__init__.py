"""The loops of `fit` and `evaluate`, and what feeds their callbacks. Not public."""
