"""The weight store, which owns the global weights and the server optimizer's state. Start at `store.py`."""
