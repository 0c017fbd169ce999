"""Matches clients' data to the inputs of a model."""
