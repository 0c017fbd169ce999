"""The former home of `Traffic`."""

from keras_fed.server.state import Traffic

__all__ = ["Traffic"]
