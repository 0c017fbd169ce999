"""The paths of the JAX loop give the weights of plain Keras, from few compilations."""

import gc
import weakref

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import scipy.sparse

import keras_fed as kf
from keras_fed.backends.common import stacks
from keras_fed.backends.jax.loops import capacities, compiled_loop
from tests import reference
from tests.models import QUIET, compiled, equals_keras, first_weight, id_clients, pooled, scalar, sgd, towards
from tests.tiers import quick, slow

layers, ops, optimizers = keras.layers, keras.ops, keras.optimizers
OPTIMIZERS = {
    "sgd": sgd,
    "adam": lambda: optimizers.Adam(0.01, epsilon=1e-2),
    "adagrad with clipping": lambda: optimizers.Adagrad(0.1, global_clipnorm=0.3),
    "decay": lambda: sgd(momentum=0.5, weight_decay=0.1),
}


@pytest.fixture
def forms(monkeypatch):
    """The forms that are compiled."""
    made, stock = [], compiled_loop.ClientFunction
    monkeypatch.setattr(compiled_loop, "ClientFunction", lambda *given: made.append(given[1]) or stock(*given))
    return made


def described(fed):
    return next(iter(fed._server.cache._programs)).last_loop.describe()


def test_batches_of_every_size_share_one_compilation_and_never_see_padding(forms):
    def in_batch(y, p):
        return ops.mean(ops.tanh(p @ ops.transpose(y)), -1)

    model = pooled(layers.BatchNormalization(epsilon=0.1), loss=keras.losses.Huber(reduction="sum"))
    model.layers[-1].activation = lambda h: h + in_batch(h, h)[:, None]
    equals_keras(model, id_clients((1, 6, 7, 12)), lambda: sgd(0.02))
    assert [form.phase for form in forms] == ["whole"]


@pytest.mark.slow
def test_whole_clients_as_batches_share_a_few_compilations(forms):
    model, clients = pooled(), id_clients((2, 31, 33, 100))
    start = reference.weights(model)
    kf.FederatedModel.from_keras(model).fit(clients, batch_size="all", **QUIET)
    ours = reference.weights(model)
    reference.set_weights(model, start)
    reference.assert_close(ours, reference.fedavg(model, clients, sgd, batch_size=100))
    assert len(forms) == 2


def test_a_schedule_and_other_cohorts_compile_nothing_new(forms):
    model = pooled(optimizer=optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 9)))
    kf.FederatedModel.from_keras(model).fit(
        id_clients(range(1, 40)), rounds=6, clients_per_round=5, batch_size=4, verbose=0
    )
    assert len(forms) == 1


@pytest.mark.parametrize("optimizer", quick(OPTIMIZERS, "adagrad with clipping"))
@pytest.mark.parametrize("stacked", [False, slow(True)])
def test_clients_that_overflow_every_capacity_equal_keras(optimizer, stacked, forms, monkeypatch):
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    small = {"_MAX_STEPS": 8, "_MAX_CLIENTS": 2, "_RESULT_BYTES": 200, "_LEAST_EXAMPLES": 2, "_LEAST_ROW_BYTES": 0}
    for name, value in {**small, "_CHEAP": np.inf}.items():
        monkeypatch.setattr(capacities, name, value)
    clients = id_clients((1, 4, 5, 1, 21, 4, 9, 8))
    equals_keras(pooled(), clients, OPTIMIZERS[optimizer], rounds=1, fit={"local_epochs": 2})
    assert {form.phase for form in forms} == {"whole", "begin", "steps", "end"}
    assert (max(form.depth for form in forms) > 1) == stacked


@pytest.mark.parametrize("stacked", [slow(False), slow(True)])
def test_sequences_of_any_length_take_few_compilations_and_equal_keras(stacked, forms, monkeypatch):
    """The model has no mask, so any padding but that of the batch itself would show."""
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    monkeypatch.setattr(compiled_loop, "_CPU_STACK_BYTES", 2**30)
    recurrent = layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True))
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(30, 4), recurrent])
    model = compiled(keras.Sequential([model, layers.GlobalAveragePooling1D(), layers.Dense(1)]))
    clients = [id_clients((size,), length)[0] for size, length in [(3, 1), (4, 7), (2, 40), (8, 20)]]
    equals_keras(model, clients, rounds=1)
    assert {dict(form.shapes.rooms)["t0"] for form in forms} == {32, 128} and len(forms) == 2


def needs_its_size(h):
    return h * sum(1 / (1 + i) for i in range(h.shape[0]))


def has_no_rule(h):
    return jnp.linalg.cholesky(h @ h.T + jnp.eye(h.shape[0])) @ h


@pytest.mark.parametrize("function, reason", [(needs_its_size, "needs to know"), slow(has_no_rule, "cholesky op")])
def test_a_step_that_cannot_be_padded_is_compiled_for_each_shape_and_stays_sparse(function, reason):
    model, clients = pooled(layers.Lambda(function, output_shape=(4,))), id_clients((3, 7))
    start, fed = reference.weights(model), kf.FederatedModel.from_keras(model)
    fed.fit(clients, batch_size=4, local_epochs=2, **QUIET)
    assert reason in described(fed) and fed.plan[0].sparse
    ours = reference.weights(model)
    reference.set_weights(model, start)
    reference.assert_close(ours, reference.fedavg(model, clients, sgd, batch_size=4, epochs=2))


def test_the_entries_of_a_sparse_input_are_padded_even_if_there_are_none(forms):
    rng, bag = np.random.default_rng(0), keras.Input((40,), sparse=True)
    model = compiled(keras.Model(bag, layers.Dense(1)(layers.Dense(2)(bag))))
    dense = [(rng.random((8, 40), "f4") * (rng.random((8, 40)) < p), rng.random((8, 1), "f4")) for p in (0, 0.03, 0.1)]
    start = reference.weights(model)
    kf.FederatedModel.from_keras(model).fit([(scipy.sparse.csr_matrix(x), y) for x, y in dense], batch_size=4, **QUIET)
    ours = reference.weights(model)
    reference.set_weights(model, start)
    reference.assert_close(ours, reference.fedavg(model, dense, sgd, batch_size=4))
    assert len(forms) == 1


@pytest.mark.slow
def test_dropout_and_each_clients_metrics_are_the_same_on_every_path(monkeypatch):
    model, outcomes = pooled(layers.Dropout(0.5), metrics=["mae"]), []
    start = reference.weights(model)
    for stacked, steps, batch_size in [(False, 4096, 32), (True, 4096, 32), (False, 1, 32), (False, 4096, 40)]:
        monkeypatch.setattr(stacks, "is_worthwhile", lambda *_, stacked=stacked: stacked)
        monkeypatch.setattr(capacities, "_MAX_STEPS", steps)
        reference.set_weights(model, start)
        fed = kf.FederatedModel.from_keras(model, seed=1)
        logs = fed.fit(id_clients((3, 20, 9)), batch_size=batch_size, local_epochs=3, verbose=0).history
        assert ("together" in described(fed)) == stacked
        outcomes.append([*reference.weights(model), logs["mae"]])
        reference.assert_close(outcomes[-1], outcomes[0], 1e-6)


@pytest.mark.slow
def test_without_jit_compile_steps_run_op_by_op_and_tables_stay_sparse(monkeypatch):
    seen, stock = [], compiled_loop.ClientFunction._step
    monkeypatch.setattr(compiled_loop.ClientFunction, "_step", lambda *a: seen.append(int(a[3][0])) or stock(*a))
    plan = equals_keras(pooled(), id_clients((7,)), rounds=1, jit_compile=False)
    assert seen == [4, 3] and plan[30, 4].sparse


def test_a_step_of_sgd_copies_no_table(monkeypatch):
    calls, stock = [], compiled_loop.ClientFunction.__call__
    monkeypatch.setattr(compiled_loop.ClientFunction, "__call__", lambda *given: calls.append(given) or stock(*given))
    kf.FederatedModel.from_keras(pooled(rows=5000)).fit(id_clients(), batch_size=4, **QUIET)
    function, given, *others = calls[0]
    lines = function._function.lower(given, *others).compile().as_text().splitlines()
    in_loops = lines[: next(i for i, line in enumerate(lines) if line.startswith("ENTRY"))]
    table = f"= f32[{len(given.rows[0])},4]"
    assert any(table in line for line in in_loops)
    assert not [line for line in in_loops if table in line and (" copy(" in line or " subtract(" in line)]


def test_functions_that_are_no_longer_used_are_freed(monkeypatch):
    made, stock = [], compiled_loop.ClientFunction
    monkeypatch.setattr(compiled_loop, "_KEPT_FUNCTIONS", 1)
    monkeypatch.setattr(stock, "__init__", lambda *a, init=stock.__init__: made.append(weakref.ref(a[0])) or init(*a))
    fed = kf.FederatedModel.from_keras(scalar())
    for batch_size in 1, 2:
        fed.fit([towards(1, 2)], batch_size=batch_size, **QUIET)
    gc.collect()
    assert [function() is None for function in made] == [True, False]


class Logging(keras.Sequential):
    """Also logs the batch's mean label, which is no metric."""

    def train_step(self, state, data):
        logs, state = super().train_step(state, data)
        return {**logs, "label": jnp.mean(data[1])}, state


@pytest.mark.parametrize("stacked, steps", [(False, 4096), slow(True, 4096), slow(False, 2)])
def test_a_plain_number_is_averaged_over_the_examples_of_the_last_epoch(stacked, steps, monkeypatch):
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    monkeypatch.setattr(capacities, "_MAX_STEPS", steps)
    fed = kf.FederatedModel.from_keras(compiled(Logging([keras.Input((1,)), layers.Dense(1)])))
    logs = fed.fit([towards(1, 2, 3, 4, 10), towards(7), towards(2, 3)], batch_size=2, local_epochs=3, **QUIET).history
    assert logs["label"] == pytest.approx([4])


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_only_the_clients_that_overflow_run_again_from_a_lower_loss_scale(stacked, monkeypatch):
    """At the first scale, the gradient of the second client is infinite. One step moves a weight to its label."""
    monkeypatch.setattr(stacks, "is_worthwhile", lambda *_: stacked)
    model = scalar(optimizers.LossScaleOptimizer(sgd(0.5), initial_scale=2.0**120))
    kf.FederatedModel.from_keras(model).fit([towards(1), towards(2**10 + 1), towards(4)], **QUIET)
    assert first_weight(model) == pytest.approx([1030 / 3])
