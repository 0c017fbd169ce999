"""Faster forms of the ops of a traced step."""
