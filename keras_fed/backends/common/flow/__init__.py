"""A traced step as a flat graph of ops that knows no framework, and what can be proved from it."""
