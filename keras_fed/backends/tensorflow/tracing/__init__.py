"""Traces a model's step into a graph that can be walked, rewritten and run by several threads."""
