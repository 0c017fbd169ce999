"""Fits Keras's preprocessing layers from statistics that merge. Not public, apart from `kf.adapt`."""
