"""Saves a whole run and loads it again. docs/reference/saving.md describes the format."""
