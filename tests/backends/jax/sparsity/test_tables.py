"""The ways to read a table, and to write a step, that only JAX has. Models are also held against plain Keras."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import scipy.sparse
from keras import ops

import keras_fed as kf
from keras_fed.backends.jax.tracing import trace
from keras_fed.errors import DataError, DensifiedWarning, ModelError
from tests.backends.tables import TABLE, Own, check_dense, check_sparse, take
from tests.models import QUIET, compiled, equals_keras, first_weight, id_clients, pooled, scalar, towards
from tests.tiers import quick

tensor = ops.convert_to_tensor


@jax.custom_vjp
def steep(x):
    return x


steep.defvjp(lambda x: (x, x), lambda x, gradient: (gradient * jnp.abs(x),))


def unrolled(table, ids):
    """Makes as many lookups as there are examples."""
    return jnp.stack([take(table, ids[i]) for i in range(len(ids))])


SPARSE = {
    "indexing": lambda table, ids: tensor(table)[ids],
    "nested function": lambda table, ids: jax.jit(take)(tensor(table), ids),
    "checkpoint": lambda table, ids: jax.checkpoint(lambda t: jnp.sin(take(t, ids + 1)))(tensor(table)),
    "custom gradient": lambda table, ids: steep(take(table, ids)),
    "vmap": lambda table, ids: jax.vmap(take, (None, 0))(tensor(table), ids),
    "clipped ids": lambda table, ids: jnp.take(tensor(table), ids * 4 - 3, axis=0, mode="clip"),
    "unit rows": lambda table, ids: take(table / jnp.linalg.norm(tensor(table), axis=1, keepdims=True), ids),
    "halves swapped": lambda table, ids: take(jnp.concatenate([table[:, 2:], table[:, :2]], 1), ids),
    "in heads": lambda table, ids: take(ops.reshape(table, (30, 2, 2)), ids).reshape(*ids.shape, 4),
    "sparse product": lambda t, ids: ops.matmul(ops.one_hot(ids[:, 0], 30, sparse=True), t)[:, None] + take(t, ids),
    "branch on the batch size": lambda table, ids: take(table, ids + (5 if ids.shape[0] == 4 else 0)),
    "unrolled": unrolled,
}
DENSE = {
    "rows reversed": (lambda table, ids: take(tensor(table)[::-1], ids), "whole"),
    "running sum": (lambda table, ids: take(table, ids) + take(jnp.cumsum(tensor(table), 0), ids), "all its rows"),
    "scaled by row": (lambda table, ids: take(table * jnp.linspace(0, 1, 30)[:, None], ids), "each of its rows"),
    "filled": (lambda table, ids: jnp.take(tensor(table), ids * 4, axis=0, mode="fill", fill_value=0), "whole"),
    "in a branch": (
        lambda t, ids: jax.lax.cond(ids.sum() > 40, lambda: take(t, ids), lambda: take(t, ids + 1)),
        "inside a loop or branch",
    ),
    "ids from Python": (lambda table, ids: take(table, jax.pure_callback(np.abs, ids, ids)), "pure_callback"),
}


@pytest.mark.parametrize("name", quick(SPARSE, "checkpoint", "branch on the batch size"))
def test_row_reads_are_sparse(name):
    check_sparse(SPARSE[name])


@pytest.mark.parametrize("name", quick(DENSE, "scaled by row"))
def test_other_uses_are_dense_with_a_reason(name):
    check_dense(*DENSE[name])


@pytest.mark.parametrize("wrong", [30, -31, 2**32 + 3])
def test_an_id_that_indexing_would_clamp_raises(wrong):
    clients = [(x.astype("int64"), y) for x, y in id_clients()]
    clients[1][0][6, 2] = wrong
    with pytest.raises(DataError, match=rf"Client 1: .* {wrong}, but"):
        kf.FederatedModel.from_keras(compiled(Own(SPARSE["indexing"]))).fit(clients, batch_size=4, verbose=0)


def test_a_step_that_uses_a_table_whole_for_some_sizes_only_is_refused():
    model = Own(lambda table, ids: take(table - (ops.mean(table, 0) if ids.shape[0] == 1 else 0), ids))
    with pytest.raises(ModelError, match="differently for batches of different shapes"):
        kf.FederatedModel.from_keras(compiled(model)).fit(id_clients((4, 5)), batch_size=4, **QUIET)


def test_batches_of_all_sizes_and_lengths_share_one_trace(monkeypatch):
    """The labels have to be as long as the inputs, though the signature leaves both lengths open."""
    monkeypatch.setattr(trace.JaxprStep, "for_shapes", lambda *_: pytest.fail("a batch got a trace of its own"))
    ids = keras.Input((None,), dtype="int32")
    model = compiled(keras.Model(ids, keras.layers.Dense(1)(keras.layers.Embedding(*TABLE)(ids))))
    clients = [(x, x[..., None] / 9.0) for n in (2, 3, 5) for x, _ in id_clients((n + 4,), n)]
    assert equals_keras(model, clients)[TABLE].sparse


def test_planning_builds_no_slots_and_leaves_the_model_as_it_is():
    model = pooled(keras.layers.Dropout(0.5), optimizer=keras.optimizers.Adam())
    optimizer, before = model.optimizer, [variable.value for variable in model.variables]
    assert kf.FederatedModel.from_keras(model).plan[0].sparse
    assert model.optimizer is optimizer and not optimizer.built
    assert all(variable.value is value for variable, value in zip(model.variables, before, strict=True))


def test_an_array_that_the_model_has_kept_is_not_taken_for_the_weight():
    """The penalty is on the distance from the first weights, so it is zero for one step only."""
    model = scalar()
    kernel = model.layers[0].kernel
    first = kernel.value
    kernel.regularizer = lambda w: 0.5 * ops.sum(ops.square(w - first))
    kf.FederatedModel.from_keras(model).fit([towards(1, 1)], batch_size=1, **QUIET)
    assert first_weight(model) == pytest.approx([0.5])


def test_a_loss_that_holds_the_step_count_sees_the_clients_own():
    """The first step has no gradient, and the second moves the weight to its label."""

    class WarmedUp(keras.losses.Loss):
        def call(self, y, prediction):
            return ops.square(y - prediction) * ops.cast(self.count, "float32")

    optimizer, loss = keras.optimizers.SGD(0.5), WarmedUp()
    loss.count = optimizer.iterations
    model = scalar(optimizer, loss=loss)
    kf.FederatedModel.from_keras(model).fit([towards(7, 3)], batch_size=1, **QUIET)
    assert first_weight(model) == pytest.approx([3])


class Stepping(Own):
    """`step(optimizer, its state, gradients, weights)` gives the new weights and state."""

    def __init__(self, step):
        super().__init__(take)
        self.step = step

    def train_step(self, state, data):
        (weights, others, of_optimizer, of_metrics), (x, y) = state, data
        loss, gradients = jax.value_and_grad(lambda w: ops.mean((self.stateless_call(w, others, x)[0] - y) ** 2))(
            weights
        )
        weights, of_optimizer = self.step(self, of_optimizer, gradients, weights)
        return {"loss": loss}, (weights, others, of_optimizer, of_metrics)


def twice(model, state, gradients, weights):
    weights, state = model.optimizer.stateless_apply(state, gradients, weights)
    return model.optimizer.stateless_apply(state, gradients, weights)


def in_scope(model, state, gradients, weights):
    groups = model.trainable_variables, model.optimizer.variables
    with keras.StatelessScope(list(zip([*groups[0], *groups[1]], [*weights, *state], strict=True))) as scope:
        model.optimizer.apply(gradients)
    return ([scope.get_current_value(variable) for variable in group] for group in groups)


def changed(change):
    return lambda model, state, grads, weights: model.optimizer.stateless_apply(state, change(grads, state), weights)


def shrunk(model, state, gradients, weights):
    return model.optimizer.stateless_apply(state, gradients, [0.9 * weight for weight in weights])


def in_branch(model, state, gradients, weights):
    apply = model.optimizer.stateless_apply
    return jax.lax.cond(gradients[-1][0] > 0, lambda: apply(state, gradients, weights), lambda: (weights, state))


STEPS = {
    "twice": (twice, None),
    "in a scope of its own": (in_scope, None),
    "clipped by value": (changed(lambda grads, _: [jnp.clip(g, -0.01, 0.01) for g in grads]), None),
    "warmed up": (changed(lambda grads, state: [g * jnp.tanh(state[0] + 1.0) for g in grads]), None),
    "with a constant": (changed(lambda grads, _: [g + 0.01 for g in grads]), "reaches rows that are not read"),
    "shrunk": (shrunk, "other than through model.optimizer"),
    "in a branch": (in_branch, "inside a branch"),
    "by its slots": (changed(lambda grads, state: [g + state[-1].sum() for g in grads]), "slots"),
}


@pytest.mark.parametrize("name", quick(STEPS, "warmed up", "shrunk"))
def test_a_step_of_ones_own_keeps_a_table_sparse_or_says_why_not(name):
    step, reason = STEPS[name]
    entry = equals_keras(Stepping(step), id_clients(), lambda: keras.optimizers.SGD(0.1, 0.5), loss="mse")[TABLE]
    assert entry.sparse if reason is None else not entry.sparse and reason in entry.reason


def bags(sizes=(3, 9)):
    """Sparse counts, with as many entries as it happens, and none in the first batch of the last client."""
    rng = np.random.default_rng(0)
    dense = [(rng.random((n, 30)) < 0.1) * (np.arange(30) > 9) for n in sizes]
    dense[-1][:4] = 0
    return [(scipy.sparse.csr_matrix(x, dtype="float32"), rng.normal(size=(len(x), 1)).astype("f4")) for x in dense]


def test_a_sparse_input_reads_only_the_rows_of_its_entries():
    x, clients = keras.Input((30,), sparse=True), bags()
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(x, keras.layers.Dense(1, use_bias=False)(x))))
    history = fed.fit(clients, batch_size=4, **QUIET).history
    assert history["download_bytes"] == [4 * sum(len(set(x.indices)) for x, _ in clients)]


def test_a_sparse_input_that_the_model_makes_dense_warns():
    x = keras.Input((30,), sparse=True, name="words")
    dense = keras.layers.Lambda(lambda x: ops.convert_to_tensor(x, sparse=False), output_shape=(30,))(x)
    with pytest.warns(DensifiedWarning, match="'words'"):
        assert not equals_keras(compiled(keras.Model(x, keras.layers.Dense(1)(dense))), bags((3, 7)))[(30, 1)].sparse
