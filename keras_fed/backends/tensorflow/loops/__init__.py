"""The loops that run clients' local steps."""
