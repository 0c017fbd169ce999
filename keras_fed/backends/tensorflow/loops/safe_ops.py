"""The ops on which XLA and stacked clients are known to give what TensorFlow's own kernels give for one client.

An op is listed with the conditions under which that holds. Its *layout* operands, such as sizes, axes and the bounds of
a slice, must follow from constants and shapes alone. Where a fast path would compute on with a value that the kernel
rejects, the op has a *guard*, and clients whose guard fails are run again without the fast path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf

from keras_fed.backends.tensorflow import tf_internals
from keras_fed.backends.tensorflow.tracing.graph import MARKER, Graph, Node, Output, Override

_MEASURES = ("Shape", "ShapeOfRows", "Size", "Rank")
_REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any", "ArgMax", "Cumsum")
_ALL, _NONE, _FIRST, _SECOND, _LAST, _REST = (
    slice(None),
    slice(0),
    slice(1),
    slice(1, 2),
    slice(-1, None),
    slice(1, None),
)

# Small ops that XLA is no slower on and that stacked clients can share, each with its layout operands.
SMALL: dict[str, slice] = {
    **dict.fromkeys(
        (
            *("Input", "Const", MARKER, *_MEASURES, "Pack", "Unpack", "ZerosLike", "OnesLike", "Squeeze", "Cast"),
            *("ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceGather"),
            *("AddV2", "AddN", "Sub", "Mul", "RealDiv", "DivNoNan", "MulNoNan", "FloorDiv", "FloorMod", "Neg", "Abs"),
            *("Sign", "Square", "SquaredDifference", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p"),
            *("Pow", "Erf", "Erfc", "Floor", "Ceil", "Round", "Maximum", "Minimum", "ClipByValue", "IsFinite"),
            *("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "Select", "SelectV2", "L2Loss"),
            *("LogicalAnd", "LogicalOr", "LogicalNot", "Bitcast", "BitwiseAnd", "StatelessRandomGetKeyCounter"),
            *("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softmax", "LogSoftmax"),
            *("ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SigmoidGrad", "TanhGrad"),
            *("SoftplusGrad", "SqrtGrad", "RsqrtGrad", "MatMul", "BatchMatMulV2", "Einsum", "BiasAdd", "BiasAddGrad"),
            *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
        ),
        _NONE,
    ),
    **dict.fromkeys(("Range", "ConcatOffset", "BroadcastGradientArgs", "DynamicStitch", "InvertPermutation"), _ALL),
    **dict.fromkeys(("Fill", "Split", "StatelessRandomUniformV2"), _FIRST),
    **dict.fromkeys(("Reshape", "ExpandDims", "Transpose", "BroadcastTo", "Tile", "Pad", "ReverseV2"), _SECOND),
    **dict.fromkeys(("OneHot", *_REDUCTIONS), _SECOND),
    **dict.fromkeys(("ConcatV2", "GatherV2", "UnsortedSegmentSum"), _LAST),
    **dict.fromkeys(("SplitV", "Slice", "StridedSlice"), _REST),
    "StridedSliceGrad": slice(4),
}
# XLA is right on these too, but not known to be faster.
_UNDER_XLA: dict[str, slice] = {
    **SMALL,
    **dict.fromkeys(
        (
            *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "MaxPoolGrad", "AvgPool", "VariableShape"),
            *("FusedBatchNormV3", "FusedBatchNormGradV3", "Sin", "Cos", "Softsign", "SoftsignGrad", "ReciprocalGrad"),
            *("IsNan", "IsInf", "Xlogy", "Xdivy", "BitwiseOr", "BitwiseXor"),
        ),
        _NONE,
    ),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"), _FIRST),
    **dict.fromkeys(("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter"), _SECOND),
    **dict.fromkeys(("ArgMin", "PadV2", "MirrorPad"), _SECOND),
    "AvgPoolGrad": _FIRST,
    "MatrixBandPart": _REST,
}
_IN_STACKS = {**SMALL, "RandomUniform": _FIRST}  # Keras 2's dropout, which gets each client's own seed
# On an accelerator, a stack also pays for large ops. A convolution must have a form in `rewrites/stacked_forms.py`.
_IN_DEVICE_STACKS = {
    **{
        kind: layout for kind, layout in _UNDER_XLA.items() if not kind.startswith(("Conv3D", "Fused", "Mirror", "Var"))
    },
    **_IN_STACKS,
    "Assert": _ALL,
}


def varying(graph: Graph) -> set[Output]:
    """Returns the values that depend on data, weights or draws, and not just on their shapes."""
    found: set[Output] = set()
    for node in graph.nodes:
        if node.type == "Input" or node.stateful or not found.isdisjoint(node.inputs):
            found.update(() if node.type in (*_MEASURES, "VariableShape") else node.outputs)
    return found


def under_xla(node: Node, varying: set[Output]) -> bool:
    return node.type in _UNDER_XLA and varying.isdisjoint(node.inputs[_UNDER_XLA[node.type]])


def in_stacks(node: Node, varying: set[Output], on_device: bool = False) -> bool:
    listed = _IN_DEVICE_STACKS if on_device else _IN_STACKS
    if node.type not in listed or not varying.isdisjoint(node.inputs[listed[node.type]]):
        return False
    if node.type == "Squeeze":  # without an axis, it would also take the axis of the clients from a stack of one
        return bool(node.attr("squeeze_dims"))
    if node.type.startswith(("BiasAdd", "Depthwise", "MaxPool", "AvgPool")):
        return node.attr("data_format") == b"NHWC"
    if node.type.endswith(("Gather", "GatherV2")):
        return node.attr("batch_dims") >= 0
    return True


def guarded(nodes: Iterable[Node], verdicts: list[tf.Tensor]) -> dict[Node, Override]:
    """Returns a replacement for each op that has a guard. It appends to `verdicts` whether the operands are valid."""

    def build(node: Node, guard: _Guard, *inputs: tf.Tensor) -> list[tf.Tensor]:
        verdicts.append(tf.reduce_all(guard(node, *inputs)))
        return tf_internals.copy_op(node.op, inputs)

    return {
        node: Override(node.inputs, functools.partial(build, node, guard)) for node in nodes if (guard := _guard(node))
    }


def assertion(verdicts: list[tf.Tensor]) -> tf.Operation:
    """Writes an op that raises unless all guards hold. XLA would drop it, so it must be outside XLA's function."""
    return tf.raw_ops.Assert(condition=tf.reduce_all(verdicts), data=["An index, a divisor or a cast is out of range."])


_Guard = Callable[..., tf.Tensor]


def _guard(node: Node) -> _Guard | None:
    """Returns the op's guard, or None if the op takes any operands or the trace shows that they are valid."""
    last = node.inputs[-1] if node.inputs else None
    if node.type in ("GatherV2", "ResourceGather"):
        ids, shape = node.inputs[1].constant(), node.inputs[0].shape
        picks_dimensions = ids is not None and node.inputs[0].node.type == "Shape" and shape and shape[0]
        return None if picks_dimensions and all(0 <= i < shape[0] for i in ids.flat) else _ids_in_range  # type: ignore
    if node.type == "UnsortedSegmentSum":
        return lambda _, values, ids, count: tf.cast(ids, tf.int64) < tf.cast(count, tf.int64)  # it drops negative ones
    if node.type == "SparseSoftmaxCrossEntropyWithLogits":
        return lambda _, logits, labels: _below(labels, tf.shape(logits)[1])
    if last is None:
        return None
    if node.type == "Cast" and last.dtype.is_floating and node.outputs[0].dtype.is_integer:
        return _fits_integer
    if node.type in ("FloorDiv", "FloorMod", "RealDiv", "Reciprocal") and last.dtype.is_integer:
        divisor = last.constant()
        return None if divisor is not None and divisor.all() else lambda _, *inputs: tf.not_equal(inputs[-1], 0)
    if node.type == "Pow" and last.dtype.is_integer:
        return lambda _, base, exponent: exponent >= 0
    return None


def _ids_in_range(node: Node, source: tf.Tensor, ids: tf.Tensor, axis: tf.Tensor | None = None) -> tf.Tensor:
    if axis is None:
        return _below(ids, tf.raw_ops.VariableShape(input=source)[node.attr("batch_dims")])
    return _below(ids, tf.shape(source)[axis])


def _below(ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    ids = tf.cast(ids, tf.int64)
    return (ids >= 0) & (ids < tf.cast(count, tf.int64))


def _fits_integer(node: Node, value: tf.Tensor) -> tf.Tensor:
    """Returns whether a cast is in range. Beyond it, XLA saturates and the kernel does what the processor does."""
    dtype, value = node.outputs[0].dtype, tf.cast(value, tf.float64)
    return (value > dtype.min - 1.0) & (value < dtype.max + 1.0)
