"""Answers questions about a model's forward pass. `graph_probes.py` does so for any backend that has a `Tracer`."""
