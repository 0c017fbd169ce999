"""Reads the user's model and code, to tell whether they have changed or what they can reach. Not public."""
