"""Each restated primitive gives what JAX's own gives, in a layer's call and in its gradients."""

import functools

import jax
import numpy as np
import pytest
from keras import ops

from keras_fed.backends.jax.rewrites.cpu_kernels import CPU_KERNELS
from tests.tiers import quick

CASES = {
    "convolution": (functools.partial(ops.conv, strides=2, padding="same"), (2, 7, 6, 3), (3, 2, 3, 4)),
    "one dimension": (functools.partial(ops.conv, dilation_rate=2), (2, 9, 3), (3, 3, 4)),
    "channels first": (functools.partial(ops.conv, data_format="channels_first"), (2, 3, 5, 6), (2, 3, 3, 4)),
    "depthwise": (ops.depthwise_conv, (2, 5, 6, 3), (2, 3, 3, 2)),
    "transposed": (functools.partial(ops.conv_transpose, strides=2), (2, 4, 3, 3), (3, 2, 5, 3)),
    "tiles with a rest": (functools.partial(ops.max_pool, pool_size=(2, 3), strides=(2, 3)), (2, 7, 8, 3)),
    "overlapping": (functools.partial(ops.max_pool, pool_size=3, strides=2), (2, 7, 8, 3)),
    "padded": (functools.partial(ops.max_pool, pool_size=2, strides=2, padding="same"), (2, 5, 3)),
}


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if inner := equation.params.get("jaxpr"):
            yield from equations(inner)


@pytest.mark.parametrize("name", quick(CASES, "convolution", "tiles with a rest"))
def test_equals_the_primitive(name):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    gradients = jax.grad(lambda inputs: (function(*inputs) ** 2).sum())
    traced = jax.make_jaxpr(gradients)([np.zeros(shape, "float32") for shape in shapes])
    restated = [equation for equation in equations(traced) if equation.primitive.name in CPU_KERNELS]
    assert len(restated) == 1 + len(shapes)
    for equation in restated:
        inputs = [rng.integers(-2, 3, v.aval.shape).astype("float32") for v in equation.invars]  # with many ties
        ours = jax.jit(functools.partial(CPU_KERNELS[equation.primitive.name], **equation.params))(*inputs)
        np.testing.assert_array_equal(ours, equation.primitive.bind(*inputs, **equation.params))
