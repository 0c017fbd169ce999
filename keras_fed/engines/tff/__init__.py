"""Runs each round as a computation of TensorFlow Federated."""
