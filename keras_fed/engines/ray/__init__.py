"""Runs clients on actors of a Ray cluster."""
