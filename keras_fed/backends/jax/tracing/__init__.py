"""Traces a model's step to a flow graph."""
