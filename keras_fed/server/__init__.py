"""One round, the state of a run, the global weights and the server optimizer. Not public."""
