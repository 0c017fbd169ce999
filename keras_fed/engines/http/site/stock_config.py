"""Checks that a model's config has only Keras's own parts, within limits, before Keras gets to see it."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import keras

MAX_DEPTH, MAX_OBJECTS, MAX_CALLS = 48, 50_000, 5_000
MAX_EXAMPLE = 2**27  # values that one example has in an input, or in a layer's output
_MAX_SETTING, _MAX_WIDE = 2**16, 2**31

_LAYERS = """
    InputLayer Identity Activation Dense EinsumDense Embedding ReversibleEmbedding Masking ActivityRegularization
    ELU LeakyReLU PReLU ReLU Softmax Dropout AlphaDropout GaussianDropout GaussianNoise SpatialDropout#D
    Conv#D Conv#DTranspose DepthwiseConv#D SeparableConv#D ConvLSTM#D Cropping#D UpSampling#D ZeroPadding#D
    AveragePooling#D MaxPooling#D GlobalAveragePooling#D GlobalMaxPooling#D AdaptiveAveragePooling#D
    AdaptiveMaxPooling#D Flatten Permute RepeatVector Reshape Add Average Concatenate Dot Maximum Minimum Multiply
    Subtract BatchNormalization GroupNormalization LayerNormalization RMSNormalization UnitNormalization
    SpectralNormalization Attention AdditiveAttention MultiHeadAttention GroupQueryAttention GroupedQueryAttention
    RNN GRU GRUCell LSTM LSTMCell SimpleRNN SimpleRNNCell StackedRNNCells Bidirectional TimeDistributed
    CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup StringLookup TextVectorization Normalization
    Rescaling Resizing CenterCrop RandomBrightness RandomContrast RandomCrop RandomFlip RandomRotation
    RandomTranslation RandomZoom
"""
_OPS = """
    Add Subtract Multiply Divide TrueDivide FloorDivide Mod Negative Power Absolute Abs Sign Square Sqrt Exp Expm1 Log
    Log1p Log2 Log10 Sin Cos Tanh Floor Ceil Round Clip Maximum Minimum Sum Prod Mean Std Var Max Min Cumsum Matmul Dot
    Einsum Equal NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr LogicalNot Isnan Isfinite NanToNum
    Where GetItem Concatenate Stack Split Reshape Squeeze ExpandDims Transpose ZerosLike OnesLike
"""
_NN_OPS = "Relu Gelu Silu Sigmoid LogSigmoid Softplus Softmax LogSoftmax Normalize"
_OF_MATHS = "keras.losses", "keras.metrics", "keras.regularizers", "keras.constraints", "keras.initializers"
_CLASSES = {
    "keras.layers": {name.replace("#", str(rank)) for name in _LAYERS.split() for rank in (1, 2, 3)},
    "keras.src.ops.numpy": set(_OPS.split()),
    "keras.src.ops.nn": set(_NN_OPS.split()),
    "keras.src.ops.core": {"Cast", "StopGradient"},
    "keras.src.models.functional": {"Functional"},
    "keras": {"Sequential", "DTypePolicy"},
    **{module: {name for name in dir(importlib.import_module(module)) if name[0].isupper()} for module in _OF_MATHS},
}
_FUNCTIONS = {
    f"keras.{name}": {each for each in dir(getattr(keras, name)) if each.islower() and each[0] != "_"}
    - {"get", "serialize", "deserialize"}
    for name in ("activations", "losses", "metrics")
}
_VALUES = {  # Keras's own forms of values, with their arguments
    "__keras_tensor__": {"shape", "dtype", "keras_history"},
    "__numpy__": {"value", "dtype"},
    "__tensor__": {"value", "dtype"},
    "__tuple__": {"value"},
    "__slice__": {"start", "stop", "step"},
    "__ellipsis__": set(),
}
_OF_OBJECT = {"module", "class_name", "config", "registered_name"}
_OF_LAYER = {"build_config", "name", "inbound_nodes"}
# Arguments that are in a config, but not in a constructor's signature.
_FURTHER = {"name", "dtype", "trainable", "layers", "input_layers", "output_layers", "build_input_shape", "seed"}
_FURTHER |= {"vocabulary_size", "idf_weights", "zero_output_for_mask", "activity_regularizer", "reduction"}
_FURTHER |= {"rms_scaling"}
_TEXT = {"name", "keras_history", "input_layers", "output_layers", "equation", "subscripts", "vocabulary"}
_TEXT |= {"oov_token", "mask_token", "mask_value"}
_WIDE = {"input_dim", "units", "num_bins", "num_tokens", "max_tokens", "vocabulary_size", "num_oov_indices"}
_SHAPES = {"shape", "batch_shape", "input_shape", "build_input_shape", "target_shape", "newshape", "build_config"}
_NUMBERS = {"value", "args", "seed", "salt", "scale", "offset", "mean", "variance", "bin_boundaries", "x_min", "x_max"}
_NUMBERS |= {"vocabulary", "oov_token", "mask_token", "mask_value", "max_value", "nan", "delta"}
_DTYPE = re.compile(r"(mixed_)?b?float(16|32|64)|u?int(8|16|32|64)?|bool|string|float")


class NotStock(Exception):
    """The reason why a config is not allowed. It says nothing of the site, so the server may be told."""


def check(config: Any, max_weights: int) -> None:
    """Raises `NotStock` unless a config, of a model or of what it is compiled with, is made of what is allowed."""
    try:
        _Walk(max_weights).value(config, "", 0)
        if _calls(config) > MAX_CALLS:
            raise NotStock(f"it calls layers more than {MAX_CALLS:,} times")
    except (TypeError, LookupError, AttributeError):
        raise NotStock("its config is malformed") from None


class _Walk:
    """Visits each value of a config once."""

    def __init__(self, max_weights: int) -> None:
        self._max_weights, self._objects = max_weights, 0

    def value(self, value: Any, key: str, depth: int) -> None:
        """Checks a value of the argument `key`."""
        if depth > MAX_DEPTH:
            raise NotStock(f"its config is nested more than {MAX_DEPTH} deep")
        if isinstance(value, dict) and "class_name" in value:
            self._object(value, key, depth)
        elif isinstance(value, dict):  # its keys are the names of inputs, or the parts of a call
            for name, item in value.items():
                self.value(item, "args" if key == "inbound_nodes" and name == "args" else key, depth + 1)
        elif isinstance(value, list):
            if key in _SHAPES and math.prod(abs(size) for size in value[:32] if type(size) is int) > MAX_EXAMPLE:
                raise NotStock(f"it has the huge shape {value!r:.60}")
            for item in value:
                self.value(item, key, depth + 1)
        elif isinstance(value, str):
            _check_text(value, key)
        elif value is not None and key not in _NUMBERS:
            limit = _MAX_WIDE if key in _WIDE | _SHAPES else _MAX_SETTING
            if abs(value) > limit and (isinstance(value, int) or key in _WIDE | _SHAPES or key.startswith("num_")):
                raise NotStock(f"its `{key}` is {value!r:.30}, and at most {limit:,} is allowed")

    def _object(self, entry: dict[str, Any], key: str, depth: int) -> None:
        name, module, config = entry["class_name"], entry.get("module"), entry["config"]
        if (count := self._objects + 1) > MAX_OBJECTS:
            raise NotStock(f"its config has more than {MAX_OBJECTS:,} parts")
        self._objects = count
        if name == "function":
            if config not in _FUNCTIONS.get(module or "", ()) or entry.get("registered_name") not in (None, config):
                raise NotStock(f"it has the function {config!r:.60}, which is not one of Keras's own")
            return _check_keys("a function", entry, _OF_OBJECT)
        is_listed = name in _CLASSES.get(module or "", ()) and entry.get("registered_name") in (None, name)
        if not (is_listed or (name in _VALUES and module is None)):
            where = f" from {module!r:.60}" * (module not in (None, "keras.layers"))
            raise NotStock(f"it has {name!r:.60}{where}, which is not on the list of what a site builds")
        _check_keys(name, entry, _OF_OBJECT | _OF_LAYER)
        _check_keys(name, config, _VALUES[name] if name in _VALUES else _arguments(module, name))
        if isinstance(config.get("vocabulary"), str):
            raise NotStock(f"its {name} would read its vocabulary from a file. Give it the words themselves")
        for argument, item in (*config.items(), *((part, entry.get(part)) for part in _OF_LAYER)):
            self.value(item, key if name == "__tuple__" else argument, depth + 2)
        if (size := config.get("input_dim", 0) * config.get("output_dim", 0)) > self._max_weights:
            raise too_large(size, self._max_weights)


def too_large(size: int, max_weights: int) -> NotStock:
    return NotStock(f"it has {size:,} weights or more, and the site allows {max_weights:,} (`max_weights`)")


def _check_keys(name: str, found: Mapping[str, Any], allowed: set[str]) -> None:
    for key in sorted(found.keys() - allowed):
        raise NotStock(f"its {name} has the argument {key!r:.60}, which is not allowed")


def _check_text(text: str, key: str) -> None:
    """Refuses text that Keras could take for a path or a module. Names and words may be any text."""
    if key == "dtype" and not _DTYPE.fullmatch(text):
        raise NotStock(f"it has the type {text!r:.60}, which is not allowed")
    if not (len(text) <= 1000 if key in _TEXT else re.fullmatch(r"[\w-]{0,64}", text)):
        raise NotStock(f"its `{key}` is {text!r:.60}, which could name a file or a module")


@functools.cache
def _arguments(module: str, name: str) -> set[str]:
    kind = getattr(importlib.import_module(module), name)
    return _FURTHER.union(*(inspect.signature(base.__init__).parameters for base in kind.__mro__)) - {"args", "kwargs"}


def _calls(config: Any) -> int:
    """Returns how many layers one call of a model calls. Models that call each other multiply that."""
    if not isinstance(config, dict) or not isinstance(own := config.get("config"), dict):
        return 1
    inner = [*own.get("layers", ()), *(own[name] for name in ("layer", "backward_layer", "cell") if name in own)]
    return sum(_calls(each) * len(each.get("inbound_nodes") or [0]) for each in inner if each) or 1
