"""The weight store, which makes every read and write of the global weights. Start at `store.py`."""
