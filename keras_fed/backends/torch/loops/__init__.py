"""Runs the local steps of clients on PyTorch."""
