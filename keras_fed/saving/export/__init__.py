"""Writes a trained model for inference."""
