"""Replaces parts of a traced step with others that compute the same."""
