"""Runs the step of the server's optimizer."""
