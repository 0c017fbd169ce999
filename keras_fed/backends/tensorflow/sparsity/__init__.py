"""Finds the embedding tables in a traced step, and the rows that batches read."""
