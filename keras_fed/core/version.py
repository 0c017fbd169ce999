"""The version of keras_fed. It is here so that the command can read it without importing from above."""

__version__ = "0.3.0"
