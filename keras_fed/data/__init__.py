"""Clients and their data, from the forms that users hold to batches. Not public: use `kf.Clients`."""
