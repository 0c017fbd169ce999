"""Saves a whole run and loads it again. docs/saving.md describes the format."""
