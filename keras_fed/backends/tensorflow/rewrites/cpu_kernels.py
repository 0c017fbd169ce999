"""Rewrites the convolutions and pooling that TensorFlow's own CPU kernels refuse as ones that they accept.

The kernels want channels last, one group and no dilation. `model.fit` gets round that because Keras hands such ops to
XLA, or because TensorFlow swaps in oneDNN's kernels. Neither reaches the inlined step in the loop over clients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_fed.backends.tensorflow.tracing.graph import Node

_DEPTHWISE = {
    "Conv2D": "DepthwiseConv2dNative",
    "Conv2DBackpropInput": "DepthwiseConv2dNativeBackpropInput",
    "Conv2DBackpropFilter": "DepthwiseConv2dNativeBackpropFilter",
}
_CONVOLUTIONS = {*_DEPTHWISE, *_DEPTHWISE.values(), "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"}
_POOLING = {
    *("MaxPool", "MaxPoolGrad", "MaxPoolGradGrad", "MaxPoolV2", "MaxPoolGradV2", "MaxPoolGradGradV2"),
    *("AvgPool", "AvgPoolGrad"),
}
TYPES = _CONVOLUTIONS | _POOLING

# The names that these ops give their arguments.
_IMAGES = ("input", "out_backprop", "value", "orig_input", "orig_output", "grad")
_PER_AXIS = ("input_sizes", "orig_input_shape", "ksize", "strides", "dilations")
_CHANNELS_LAST = {b"NCHW": "NHWC", b"NCDHW": "NDHWC"}


def form(node: Node) -> Callable[..., tf.Tensor] | None:
    """Returns a function to call on the node's inputs in its place, or None if its kernel accepts the node."""
    if node.type not in TYPES or tf.config.get_visible_devices("GPU"):
        return None
    channels_first = node.attr("data_format") in _CHANNELS_LAST
    if not channels_first and (node.type in _POOLING or node.type == "Conv2D"):  # only its gradients are limited
        return None
    groups = _groups(node, channels_first)
    if not channels_first and groups == 1 and set(node.attr("dilations")) == {1}:
        return None
    return functools.partial(_emit, node, groups)


def _groups(node: Node, channels_first: bool) -> int:
    if not node.type.startswith("Conv"):
        return 1
    image = (node.outputs[0] if "BackpropInput" in node.type else node.inputs[0]).shape
    kernel = _kernel_shape(node)
    channels = image[1 if channels_first else -1] if image else None
    return channels // kernel[-2] if channels and kernel and kernel[-2] else 1


def _kernel_shape(node: Node) -> Any:
    return (node.outputs[0] if "BackpropFilter" in node.type else node.inputs[1]).shape


@dataclasses.dataclass(frozen=True)
class _Call:
    """A call of a raw op, which gives an image or the gradient of a kernel."""

    type: str
    arguments: dict[str, Any]  # both inputs and attributes, by name

    @property
    def gives_kernel(self) -> bool:
        return "filter_sizes" in self.arguments

    def but(self, **arguments: Any) -> _Call:
        return _Call(self.type, self.arguments | arguments)

    def run(self) -> tf.Tensor:
        return getattr(tf.raw_ops, self.type)(**self.arguments)


def _emit(node: Node, groups: int, *inputs: tf.Tensor) -> tf.Tensor:
    assert node.op is not None
    definition = node.op.op_def
    arguments = {argument.name: tensor for argument, tensor in zip(definition.input_arg, inputs, strict=True)}
    arguments |= {attr.name: node.attr(attr.name) for attr in definition.attr if attr.type != "type"}
    arguments.pop("use_cudnn_on_gpu", None)
    call = _Call(node.type, arguments)
    if node.type in _POOLING:
        return _channels_last(call, _Call.run)
    if call.gives_kernel and node.outputs[0].is_static():
        call = call.but(filter_sizes=np.array(_kernel_shape(node), np.int32))
    return _channels_last(call, lambda last: _undilated(last, lambda plain: _ungrouped(plain, groups)))


def _channels_last(call: _Call, run: Callable[[_Call], tf.Tensor]) -> tf.Tensor:
    layout = _CHANNELS_LAST.get(call.arguments["data_format"])
    if layout is None:
        return run(call)
    rank = len(layout)
    order = [0, *range(2, rank), 1]
    moved: dict[str, Any] = {"data_format": layout}
    for name, value in call.arguments.items():
        if name in _IMAGES:
            moved[name] = tf.transpose(value, order)
        elif name in _PER_AXIS:
            moved[name] = tf.gather(value, order) if tf.is_tensor(value) else [value[axis] for axis in order]
        elif name == "explicit_paddings" and value:
            moved[name] = [amount for axis in order for amount in value[2 * axis : 2 * axis + 2]]
    result = run(call.but(**moved))
    return result if call.gives_kernel else tf.transpose(result, [0, rank - 1, *range(1, rank - 1)])


def _undilated(call: _Call, run: Callable[[_Call], tf.Tensor]) -> tf.Tensor:
    """Runs a dilated convolution as a plain one, whose larger kernel has zeros between its entries."""
    rates = call.arguments["dilations"][1:-1]
    if set(rates) == {1}:
        return run(call)
    call = call.but(dilations=[1] * (len(rates) + 2))
    if call.gives_kernel:
        larger = (call.arguments["filter_sizes"] - 1) * np.array([*rates, 1, 1], np.int32) + 1
        return run(call.but(filter_sizes=larger))[tuple(slice(None, None, rate) for rate in rates)]
    kernel = call.arguments["filter"]
    for axis, rate in enumerate(rates):
        size = tf.shape(kernel)[axis]
        places = tf.range((size - 1) * rate + 1)
        with_zeros = tf.pad(kernel, [(0, int(other == axis)) for other in range(len(rates) + 2)])
        kernel = tf.gather(with_zeros, tf.where(places % rate == 0, places // rate, size), axis=axis)
    return run(call.but(filter=kernel))


def _ungrouped(call: _Call, groups: int) -> tf.Tensor:
    """Runs one convolution per group. The last axis of images and of kernels alike is divided among the groups."""
    if groups == 1:
        return call.run()
    given = call.arguments
    kernel = tf.get_static_value(given["filter_sizes"]) if call.gives_kernel else given["filter"].shape
    if call.type in _DEPTHWISE and kernel is not None and kernel[2] == 1 and len(set(given["strides"][1:3])) == 1:
        return _depthwise(call, groups, kernel[3])
    sizes = {
        name: tf.concat([given[name][:-1], given[name][-1:] // groups], 0)
        for name in ("input_sizes", "filter_sizes")
        if name in given
    }
    parts = {name: tf.split(given[name], groups, -1) for name in ("input", "filter", "out_backprop") if name in given}
    results = [call.but(**sizes, **{name: part[i] for name, part in parts.items()}).run() for i in range(groups)]
    return tf.concat(results, -1)


def _depthwise(call: _Call, channels: int, filters: int) -> tf.Tensor:
    """Runs a convolution with a group per channel, as in ConvNeXt, as one depthwise op in place of hundreds."""
    call = _Call(_DEPTHWISE[call.type], call.arguments)
    sizes = call.arguments["filter_sizes"] if call.gives_kernel else tf.shape(call.arguments["filter"])
    by_channel = tf.concat([sizes[:2], [channels, int(filters) // channels]], 0)
    if call.gives_kernel:
        return tf.reshape(call.but(filter_sizes=by_channel).run(), sizes)
    return call.but(filter=tf.reshape(call.arguments["filter"], by_channel)).run()
