from keras_fed.engines.http.protocol.wire import Limits

__all__ = ["Limits"]
