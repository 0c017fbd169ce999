"""What a client does to its update before it sends it, for `from_keras(update_transforms=)`."""

from keras_fed.core.geometry import inner_products
from keras_fed.core.rows import Rows
from keras_fed.core.update import Update
from keras_fed.updates.builtin import Clip, GaussianNoise, Quantize, TopK
from keras_fed.updates.transform import Transform
from keras_fed.updates.transform import TransformContext as Context

__all__ = ["Clip", "Context", "GaussianNoise", "Quantize", "Rows", "TopK", "Transform", "Update", "inner_products"]
