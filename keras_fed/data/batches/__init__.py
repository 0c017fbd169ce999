"""Cuts clients' examples into batches, and describes the form of a batch."""
