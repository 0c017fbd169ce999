"""Finds the rows that batches read, and runs a traced step on just those rows."""
