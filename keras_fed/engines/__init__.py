"""Where clients run, for `from_keras(engine=)`."""

from keras_fed.engines.http.store.engine import TaskStore
from keras_fed.engines.ray.engine import Ray

__all__ = ["Ray", "TaskStore"]
