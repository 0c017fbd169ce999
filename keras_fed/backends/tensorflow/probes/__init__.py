"""Answers questions about a model's forward pass by tracing it."""
