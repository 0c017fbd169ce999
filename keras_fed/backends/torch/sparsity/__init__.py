"""Decides which tables are sparse on PyTorch, and finds the rows that clients read."""
