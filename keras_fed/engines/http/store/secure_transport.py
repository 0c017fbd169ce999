"""Moved. This goes when its users have followed."""
# ruff: noqa

from keras_fed.engines.http.store.secure import StoreTransport
