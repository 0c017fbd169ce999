"""A padded run gives what JAX itself computes from the unpadded arrays, whatever the padding holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from keras_fed.backends.jax.loops.padded_run import CannotPad, PaddedRun

KEY = jax.random.key(3)
KERNEL = np.linspace(-1, 1, 18, dtype="float32").reshape(3, 3, 2)
ROOMS = {"b": 5, "t": 7}


def convolved(x, kernel, stride=1, padding="SAME"):
    return lax.conv_general_dilated(x, kernel, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC"))


def recurrence(x, reverse):
    last, states = lax.scan(lambda h, row: (jnp.tanh(h + row), h), x[:, 0] * 0, x.swapaxes(0, 1), reverse=reverse)
    return last + states.sum(0)


def with_gradient(function):
    return lambda x, i: (function(x, i), jax.grad(lambda x: jnp.sin(function(x, i)).sum())(x))


# Each takes floats of shape (b, t, 3), and b integers from -1 to 5.
QUICK = {
    "moments": with_gradient(lambda x, i: (x - x.mean(0)) / (1 + x.var((0, 1)))),
    "pairs": with_gradient(lambda x, i: jax.nn.softmax(x[:, 0] @ x[:, -1].T) @ x.sum(1)),
    "flatten": with_gradient(lambda x, i: jnp.cumsum(x.reshape(-1, 3), 0).reshape(x.shape[1], -1)),
    "scan": with_gradient(lambda x, i: recurrence(x, False) * recurrence(x, True)),
    "draws": lambda x, i: (jax.random.uniform(KEY, x.shape), jax.random.normal(KEY, (x.shape[0], 2))),
    "take": with_gradient(lambda x, i: x.at[i].get(mode="fill", fill_value=2) * jnp.take(x, i, 0, mode="clip")),
}
OTHERS = {
    "extremes": lambda x, i: (x.max(0), x.min(1), x.argmax(0), x.argmin(1), x.prod(0), (x > 0).all(), (i > 4).any()),
    "cumulative": lambda x, i: (lax.cumsum(x, 0, True), lax.cummax(x, 1, True), lax.cumlogsumexp(x, 1, True)),
    "reverse": with_gradient(lambda x, i: x[::-1, ::-1] * x),
    "shift": with_gradient(lambda x, i: jnp.pad(x[1:, :-1], [(0, 1), (1, 0), (0, 0)], constant_values=3) * x),
    "spread": with_gradient(lambda x, i: lax.pad(x, 2.0, [(1, 1, 1), (0, 0, 0), (1, 0, 0)])),
    "join": with_gradient(lambda x, i: jnp.split(jnp.concatenate([x[:1], x, 2 * x, x[-1:]]), 2)[1]),
    "tile": with_gradient(lambda x, i: jnp.tile(x, (2, 1, 2))),
    "stack": with_gradient(lambda x, i: jnp.stack(jnp.unstack(x, axis=2)[::-1], 1)),
    "sort": lambda x, i: (jnp.sort(x, 0), jnp.argsort(-x, 1), jnp.sort(x, 2), lax.top_k(x[..., 0], 1)),
    "segments": with_gradient(lambda x, i: jax.ops.segment_sum(x, i, 3) + jnp.zeros((3, *x.shape[1:])).at[i].max(x)),
    "set": lambda x, i: (x.at[-1].set(7), x.at[1:].add(x[:-1]), x.at[:, 2].add(1, mode="clip")),
    "window": with_gradient(lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice_in_dim(x, i[0], 1), (9, 0, 0))),
    "diagonal": lambda x, i: jnp.diagonal(x[:, 0] @ x[:, 0].T) + jnp.eye(x.shape[0]).sum(),
    "convolve": lambda x, i: jax.value_and_grad(lambda x, k: jnp.sin(convolved(x, k)).sum(), (0, 1))(x, KERNEL),
    "pool": with_gradient(lambda x, i: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME")),
    "branch": lambda x, i: lax.cond(x.mean() > 0, lambda: x.sum(0), lambda: x.max(0) * x.shape[0]),
    "loop": lambda x, i: lax.while_loop(lambda y: jnp.abs(y).sum() < 300, lambda y: 2 * y, x),
}


def traced(function):
    b, t = jax.export.symbolic_shape("b, t")
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct((b, t, 3), "float32"), jax.ShapeDtypeStruct((b,), "int32"))


def example(b, t):
    """Returns the arrays, and the same with padding that would show in any result."""
    rng = np.random.default_rng(b)
    x, i = rng.normal(size=(b, t, 3)).astype("float32"), rng.integers(-1, 6, b, "int32")
    padded = np.pad(x, [(0, ROOMS["b"] - b), (0, ROOMS["t"] - t), (0, 0)], constant_values=np.nan)
    return (x, i), (padded, np.pad(i, (0, ROOMS["b"] - b)), {"b": np.int32(b), "t": np.int32(t)})


def assert_agrees(results, function, arrays):
    for ours, expected in zip(results, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_allclose(np.asarray(ours)[(*map(slice, expected.shape),)], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_padding_does_not_reach_a_result(name):
    function = (QUICK | OTHERS)[name]
    jaxpr = traced(function)
    run = jax.jit(lambda x, i, sizes: PaddedRun(ROOMS, sizes, {})(jaxpr, x, i))
    for b, t in [(3, 4)] if name in QUICK else [(1, 1), (3, 4)]:
        arrays, padded = example(b, t)
        assert_agrees(run(*padded), function, arrays)


def test_clients_with_other_sizes_can_share_a_stack():
    jaxpr, examples = traced(QUICK["scan"]), [example(1, 6), example(5, 2)]
    run = jax.vmap(lambda x, i, sizes: PaddedRun(ROOMS, sizes, {}, "clients")(jaxpr, x, i), axis_name="clients")
    results = jax.jit(run)(*jax.tree.map(lambda *same: np.stack(same), *(padded for _, padded in examples)))
    for number, (arrays, _) in enumerate(examples):
        assert_agrees([result[number] for result in results], QUICK["scan"], arrays)


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, i: jnp.linalg.cholesky(x[:, 0] @ x[:, 0].T), "cholesky"),
        (lambda x, i: jnp.ones(x.shape[0] % 3).sum(), "mod"),
        (lambda x, i: convolved(x, KERNEL, 2), "conv|mod"),
    ],
)
def test_an_op_without_a_rule_is_refused(function, reason):
    with pytest.raises(CannotPad, match=reason):
        jax.make_jaxpr(lambda x, i, sizes: PaddedRun(ROOMS, sizes, {})(traced(function), x, i))(*example(2, 2)[1])
