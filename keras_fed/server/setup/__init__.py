"""Turns the arguments of `from_keras` and `fit` into the parts of a server."""
