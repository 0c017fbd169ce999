"""Runs the local steps of many clients in compiled JAX functions."""
