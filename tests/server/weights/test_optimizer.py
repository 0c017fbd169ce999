"""The aggregated change reaches the server's optimizer as a negative gradient."""

import keras
import numpy as np
import psutil
import pytest

import keras_fed as kf
from keras_fed import backends
from keras_fed.keras_internals import ops
from tests import reference
from tests.frameworks import BACKEND, only_on, tf
from tests.models import QUIET, compiled, first_weight, id_clients, lookup, pair, pooled, scalar, sgd, towards

optimizers = keras.optimizers


@pytest.mark.parametrize(
    "server, client",
    [
        pytest.param(lambda: sgd(0.5), sgd, marks=pytest.mark.slow),
        pytest.param(lambda: sgd(1.0, clipnorm=0.01), sgd, marks=pytest.mark.slow),
        (lambda: sgd(1.0, momentum=0.9), sgd),
        pytest.param(lambda: optimizers.Adam(0.01, epsilon=1e-3), sgd, marks=pytest.mark.slow),
        pytest.param(lambda: optimizers.Adagrad(0.1), sgd, marks=pytest.mark.slow),
        (lambda: optimizers.Adagrad(0.1), lambda: sgd(weight_decay=0.3)),
        pytest.param(
            lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.01, 4), weight_decay=0.5, epsilon=1e-3),
            sgd,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_equals_the_same_optimizer_on_dense_changes(server, client):
    """The cohort changes, so that momentum has to move rows that nobody reads."""
    model, clients = pooled(optimizer=client()), id_clients()
    start = model.get_weights()
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server(), jit_compile=False)
    fed.fit(clients, rounds=2, client_sampler=lambda r, _: [r, 2], batch_size=4, **QUIET)
    ours, optimizer = model.get_weights(), server()
    model.set_weights(start)
    for cohort in ([clients[0], clients[2]], clients[1:]):
        changes = zip(*reference.local_changes(model, cohort, client, batch_size=4), strict=True)
        means = (np.average(same, 0, [len(y) for _, y in cohort]) for same in changes)
        gradients = [ops.convert_to_tensor(-mean, "float32") for mean in means]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    reference.assert_close(ours, model.get_weights(), 1e-5)


def test_moving_statistics_bypass_the_optimizer():
    model = compiled(keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(momentum=0.5)]))
    fed = kf.FederatedModel.from_keras(model, server_optimizer="adam")
    fed.fit([(np.array([9.0, 11.0]), np.zeros(2))] * 2, rounds=4, verbose=0)
    assert model.get_weights()[2] == pytest.approx([10 - 10 / 2**4])


def test_momentum_survives_the_unfreezing_of_a_layer():
    model = scalar()
    second = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", trainable=False)
    fed = kf.FederatedModel.from_keras(
        compiled(keras.Sequential([keras.Input((1,)), model, second]), sgd(0.5)),
        server_optimizer=sgd(1.0, momentum=0.5),
    )
    fed.fit([towards(2)], verbose=0)
    second.trainable = True
    fed.fit([towards(2)], verbose=0)  # the clients have nothing left to change
    assert first_weight(model) == [3.0]


@only_on("tensorflow", "jax")  # torch gives the parameter itself
def test_earlier_reads_of_a_table_keep_their_values():
    model = lookup()
    convert = tf.convert_to_tensor if BACKEND == "tensorflow" else ops.convert_to_tensor  # which would keep a variable
    earlier, copy = convert(model.weights[0]), model.get_weights()[0]
    kf.FederatedModel.from_keras(model).fit([pair([2], [1])], rounds=2, verbose=0)
    assert first_weight(model)[2] == 1 and not np.any(np.array(earlier)) and not copy.any()


@pytest.mark.parametrize(
    "server, decay",
    [
        pytest.param(None, None, marks=pytest.mark.slow),
        pytest.param("adagrad", None, marks=pytest.mark.slow),
        ("lazy", None),
        (None, 0.1),
    ],
)
def test_no_round_copies_a_table(server, decay):
    """A copy would either move the table or keep 160 MB more."""
    server = kf.optimizers.LazyAdam() if server == "lazy" else server
    model = pooled(rows=10**7, optimizer=sgd(weight_decay=decay))
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server, jit_compile=False)
    fit = {"validation_data": id_clients(), "callbacks": [kf.callbacks.MetricsTransform(lambda m: m)], "verbose": 0}
    fed.fit(id_clients(), **fit)

    def address():
        variables = backends.active().variables
        return variables.view(variables.peek(model.weights[0])).ctypes.data

    where, memory = address(), psutil.Process().memory_info().rss
    for _ in range(3):
        fed.fit(id_clients(), **fit)
        assert address() == where
    assert psutil.Process().memory_info().rss - memory < 80e6


@pytest.mark.parametrize("aggregation", ["auto", pytest.param("dense", marks=pytest.mark.slow)])
def test_lazy_adam_leaves_rows_that_did_not_move(aggregation):
    """With both betas at 0.5, a row's first change of 4 has the moments 2 and 8."""
    optimizer = kf.optimizers.LazyAdam(0.1, beta_1=0.5, beta_2=0.5, epsilon=0.0)
    fed = kf.FederatedModel.from_keras(lookup(), server_optimizer=optimizer, aggregation=aggregation)
    fed.fit([pair([1], [4])], verbose=0)
    fed.fit([pair([2], [4])], verbose=0)
    second = 0.1 * (2 / 0.75) / (8 / 0.75) ** 0.5
    assert first_weight(fed.model)[:4] == pytest.approx([0, 0.1, second, 0])


@pytest.mark.slow
def test_lazy_adam_is_adam_while_the_same_rows_move():
    def trained(kind):
        keras.utils.set_random_seed(0)
        fed = kf.FederatedModel.from_keras(pooled(), server_optimizer=kind(0.01, amsgrad=True), jit_compile=False)
        fed.fit(id_clients(), rounds=3, verbose=0)
        return fed.model.get_weights()

    reference.assert_close(trained(kf.optimizers.LazyAdam), trained(optimizers.Adam), 1e-6)


@pytest.mark.parametrize("server, pointed", [("adam", True), ("adagrad", False), (None, False)])
def test_summary_points_to_lazy_adam_where_cost_follows_the_table(server, pointed, capsys):
    kf.FederatedModel.from_keras(pooled(), server_optimizer=server).summary()
    assert ("LazyAdam" in capsys.readouterr().out) == pointed


@pytest.mark.slow
@pytest.mark.parametrize("is_centered", [False, True])
def test_lazy_adam_leaves_other_rows_to_a_constraint_and_to_decay(is_centered):
    """A first step is the rate times the sign, here times the corrections at step 2: `0.1 * (2/3) / (2/3) ** 0.5`."""
    limit = {"embeddings_constraint": lambda table: table - ops.mean(table)} if is_centered else {}
    table = keras.layers.Embedding(4, 1, embeddings_initializer="zeros", **limit)
    model = compiled(keras.Sequential([keras.Input((), dtype="int32"), table]), sgd(0.5))
    server = kf.optimizers.LazyAdam(0.1, beta_1=0.5, beta_2=0.5, epsilon=1e-9, weight_decay=None if is_centered else 5)
    fed = kf.FederatedModel.from_keras(model, server_optimizer=server)
    fed.fit([pair([1], [4])], verbose=0)
    if is_centered:  # the client's constraint has moved all rows, so the step is [-0.1, 0.1, -0.1, -0.1] less its mean
        assert first_weight(model) == pytest.approx([-0.05, 0.15, -0.05, -0.05])
    else:
        fed.fit([pair([2], [4])], verbose=0)
        assert first_weight(model) == pytest.approx([0, 0.05, 0.1 * (2 / 3) ** 0.5, 0])


@pytest.mark.parametrize("call", ["fit", pytest.param("evaluate", marks=pytest.mark.slow), "predict"])
def test_a_round_is_taken_back_after_a_callback_has_run_the_model(call):
    """On JAX, each of these calls deletes the arrays that the variables held."""
    model, clients = pooled(), id_clients()
    fed = kf.FederatedModel.from_keras(model, server_optimizer=sgd(1.0, momentum=0.5), jit_compile=False)
    fed.fit(clients, **QUIET)
    before = reference.weights(model)

    def run_and_fail(metrics):
        getattr(model, call)(*clients[0][: 1 if call == "predict" else 2], verbose=0)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fed.fit(clients, callbacks=[kf.callbacks.MetricsTransform(run_and_fail)], **QUIET)
    reference.assert_same_bits(reference.weights(model), before)


@pytest.mark.slow
def test_a_step_that_raises_halfway_changes_nothing():
    class Broken(optimizers.SGD):
        def update_step(self, gradient, variable, *rate):
            super().update_step(gradient, variable, *rate)
            if len(variable.shape) == 1:
                raise ZeroDivisionError

    before = reference.weights(model := pooled())
    with pytest.raises(ZeroDivisionError):
        kf.FederatedModel.from_keras(model, server_optimizer=Broken(1.0)).fit(id_clients(), **QUIET)
    reference.assert_same_bits(reference.weights(model), before)
