"""The server: one round, the state of a run, and the weight store. Start at `round.py`. Not public."""
