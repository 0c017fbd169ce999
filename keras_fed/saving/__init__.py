"""Checkpoints and exports. docs/saving.md and docs/shipping.md are their guides."""
