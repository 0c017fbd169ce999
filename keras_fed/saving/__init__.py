"""Checkpoints and exports. docs/saving.md describes the format."""
