"""A client does what `model.fit` would do."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.keras_internals import ops
from tests import reference
from tests.client.own_steps import Doubling, restated
from tests.data.forms import dataset
from tests.frameworks import BACKEND, only_on, tf
from tests.models import (
    QUIET,
    compiled,
    equals_keras,
    first_weight,
    id_clients,
    keras3_only,
    lookup,
    pair,
    pooled,
    scalar,
    sgd,
    towards,
)
from tests.tiers import quick, slow

optimizers = keras.optimizers
ROW_BY_ROW = {
    "momentum and clipnorm": lambda: sgd(0.5, momentum=0.9, clipnorm=0.2),
    "global_clipnorm": lambda: sgd(global_clipnorm=0.05),
    "clipvalue": lambda: sgd(clipvalue=0.01),
    "amsgrad": lambda: optimizers.Adam(0.01, amsgrad=True),
    "adagrad": lambda: optimizers.Adagrad(0.1, initial_accumulator_value=0.3),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "adadelta": lambda: optimizers.Adadelta(1.0),
    "adamax": lambda: optimizers.Adamax(0.01),
    "lion": lambda: optimizers.Lion(0.01),
}


@pytest.mark.parametrize(
    "name",
    [
        *quick(ROW_BY_ROW, "momentum and clipnorm", "adagrad"),
        pytest.param("nadam", marks=[keras3_only, pytest.mark.slow]),
    ],
)
def test_optimizers_equal_keras_on_sparse_tables(name):
    assert equals_keras(pooled(), id_clients(), ROW_BY_ROW.get(name, lambda: optimizers.Nadam(0.01)))[(30, 4)].sparse


def test_nadam_follows_its_formula():
    """Keras 2 is no reference for it: in `model.fit`, its step depends on how often it was traced."""
    fed = kf.FederatedModel.from_keras(lookup(), client_optimizer=optimizers.Nadam(0.1))
    fed.fit([pair([3, 3, 3], [1, 1, 1])], batch_size=1, **QUIET)
    w, m, v, product = 0, 0, 0, 1
    for t in 1, 2, 3:
        g, now, coming = 2 * (w - 1), *(0.9 * (1 - 0.5 * 0.96**step) for step in (t, t + 1))
        m, v, product = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, product * now
        w -= 0.1 * (coming * m / (1 - product * coming) + (1 - now) * g / (1 - product)) / (v / (1 - 0.999**t)) ** 0.5
    assert fed.plan[0].sparse and first_weight(fed.model)[3] == pytest.approx(w, abs=1e-5)


@keras3_only
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: sgd(use_ema=True, ema_momentum=0.5),
        slow(lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), dynamic_growth_steps=2)),
    ],
)
def test_wrapping_settings_equal_keras_on_sparse_tables(optimizer):
    assert equals_keras(pooled(), id_clients(), optimizer)[(30, 4)].sparse


@keras3_only
@pytest.mark.slow
def test_accumulating_gradients_equals_keras_where_none_are_left_over():
    plan = equals_keras(pooled(), id_clients((5, 8, 16)), lambda: sgd(gradient_accumulation_steps=2))
    assert plan[(30, 4)].sparse


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_an_optimizer_per_layer():
    def optimizer():
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(sgd(), {".*embeddings": optimizers.Adagrad(0.3)}))

    assert equals_keras(pooled(), id_clients(), optimizer)[(30, 4)].sparse


@keras3_only
@pytest.mark.parametrize("name", [slow("Adafactor"), "Lamb"])
def test_optimizers_that_look_at_whole_weights_are_dense(name):
    assert not equals_keras(pooled(), id_clients(), lambda: getattr(optimizers, name)(0.01))[(30, 4)].sparse


@keras3_only
def test_an_optimizer_of_ones_own_keeps_settings_that_its_config_omits():
    class Signs(optimizers.Optimizer):
        def __init__(self, learning_rate=0.1, boost=1.0, **settings):
            super().__init__(learning_rate=learning_rate, **settings)
            self.boost = boost

        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, self.boost * learning_rate * ops.sign(gradient))

    model = scalar(Signs(0.25, boost=3.0))
    kf.FederatedModel.from_keras(model).fit([towards(5)], verbose=0)
    assert first_weight(model) == [0.75]


@pytest.mark.slow
def test_exclusions_from_weight_decay_are_kept():
    model = pooled()

    def optimizer():
        decaying = sgd(weight_decay=0.5)
        decaying.exclude_from_weight_decay(var_list=[model.weights[0]], var_names=["bias"])
        return decaying

    assert "shrink" not in equals_keras(model, id_clients(), optimizer)[(30, 4)].reason


def test_a_schedule_counts_rounds():
    """Two steps a round from w = 0 on a constant gradient of -1."""
    schedule = optimizers.schedules.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.5)
    fed = kf.FederatedModel.from_keras(scalar(sgd(schedule), loss="mae"))
    reached = []
    for _ in range(3):
        fed.fit([towards(9, 9)], batch_size=1, verbose=0)
        reached.append(first_weight(fed.model)[0])
    assert np.diff([0, *reached]) / 2 == pytest.approx([0.1, 0.05, 0.025])


def test_class_weights_and_local_epochs_equal_keras():
    clients = [(x, (y > 0).astype("int32")) for x, y in id_clients()]
    equals_keras(pooled(), clients, fit={"class_weight": {0: 0.5, 1: 3.0}, "local_epochs": 3})


def test_metrics_are_those_of_the_last_local_epoch():
    """SGD(0.25) halves the distance to the label: the losses are 16, 4, 1."""
    history = kf.FederatedModel.from_keras(scalar(sgd(0.25))).fit([towards(4)], local_epochs=3, verbose=0).history
    assert history["loss"] == [1.0] and history["num_examples"] == [1]


class InABranch(Doubling):
    def step(self, gradients):
        tf.cond(
            tf.size(gradients[-1]) > tf.cast(gradients[-1][0] * 0, tf.int32),
            lambda: (Doubling.step(self, gradients), 0)[1],
            lambda: 0,
        )


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_step_that_doubles_the_gradient_doubles_the_update(run_eagerly):
    model = restated(Doubling, scalar(), optimizer=sgd(0.125), run_eagerly=run_eagerly)
    history = kf.FederatedModel.from_keras(model).fit([towards(4), towards(1, 2, 3)], verbose=0).history
    assert first_weight(model) == [(2 * 1 + 1 * 3) / 4]
    assert history["own"] == pytest.approx([(16 + 14) / 4]) and history["largest"] == [(4 + 3 * 3) / 4]


def test_a_custom_step_keeps_tables_sparse():
    assert equals_keras(restated(Doubling, pooled()), id_clients())[(30, 4)].sparse


@only_on("tensorflow")
@keras3_only
def test_a_step_that_cannot_be_cut_runs_on_the_plain_path(capsys):
    model = restated(InABranch, pooled())
    assert "inside a branch" in equals_keras(model, id_clients(), lambda: sgd(momentum=0.9))[(30, 4)].reason


@only_on("tensorflow")
def test_a_model_that_needs_a_static_batch_size_runs_on_the_plain_path(capsys):
    class Static(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = pooled()

        def call(self, x):
            return self.inner(tf.reshape(x, [int(x.shape[0]), 3]))

    fed = kf.FederatedModel.from_keras(compiled(Static()))
    fed.fit(id_clients(), batch_size=4, verbose=0)
    fed.summary()
    assert "plain, dense path" in capsys.readouterr().out
    if keras.__version__.startswith("3"):
        equals_keras(fed.model, id_clients((4, 8)))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_optimizers_that_a_model_keeps_itself_start_afresh(run_eagerly):
    class Keeping(Doubling):
        def step(self, gradients):
            self.second.apply_gradients(zip(gradients, self.trainable_variables, strict=True))

    model = restated(Keeping, scalar(), run_eagerly=run_eagerly)
    model.second = sgd(0.125, momentum=0.9)
    model.second.apply_gradients([(ops.zeros((1, 1)) + 1, model.trainable_variables[0])])
    model.set_weights([np.zeros((1, 1))])
    kf.FederatedModel.from_keras(model).fit([towards(4)] * 3, rounds=2, verbose=0)
    assert first_weight(model) == [3.0]  # half the distance to 4 in each round, with no momentum carried over


def has_values(tensor):
    if BACKEND == "tensorflow":
        return tf.executing_eagerly()
    return not tensor.is_meta if BACKEND == "torch" else getattr(tensor, "to_concrete_value", int)() is not None


def test_run_eagerly_runs_python_on_values_and_equals_keras():
    seen = []
    spy = keras.layers.Lambda(lambda h: (seen.append(has_values(h)), h)[1], output_shape=(4,))
    model = pooled(spy, keras.layers.BatchNormalization(), run_eagerly=True)
    seen.clear()
    assert "run_eagerly" in equals_keras(model, id_clients(), lambda: optimizers.Adam(0.01))[(30, 4)].reason
    # On JAX and PyTorch, Keras builds the loss by a symbolic call: once for `fit`, and once for the reference.
    assert seen.count(True) >= 24 and seen.count(False) <= (0 if BACKEND == "tensorflow" else 2)


def test_a_frozen_base_with_batch_norm_stays_bit_identical_and_is_sent_once():
    base = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.BatchNormalization()])
    base.set_weights([np.random.default_rng(0).uniform(0.5, 1, w.shape) for w in base.get_weights()])
    base.trainable = False
    model = compiled(keras.Sequential([keras.Input((2,)), base, keras.layers.Dense(1)]))
    x = np.arange(8.0).reshape(4, 2)
    before, predicted = base.get_weights(), model.predict(x, verbose=0)
    fed = kf.FederatedModel.from_keras(model, server_optimizer=optimizers.AdamW(weight_decay=0.5))
    np.testing.assert_array_equal(fed.predict(x), predicted)
    history = fed.fit([(x, np.ones(4))], rounds=2, verbose=0).history
    reference.assert_same_bits(base.get_weights(), before)
    assert history["download_bytes"] == [4 * (14 + 3), 4 * 3] and history["upload_bytes"] == [4 * 3, 4 * 3]


@pytest.mark.slow
def test_weights_of_one_shape_each_get_their_own_value():
    stack = [keras.Input((3,)), keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    rng = np.random.default_rng(0)
    equals_keras(
        compiled(keras.Sequential(stack)), [(rng.normal(size=(n, 3)), rng.normal(size=(n, 3))) for n in (4, 7)]
    )


def test_each_fit_reads_the_model_afresh():
    model = pooled()
    fed = kf.FederatedModel.from_keras(model, server_optimizer="adam")
    model.get_layer("table").trainable = False
    start = model.get_weights()
    fed.fit(id_clients(), **QUIET)
    reference.assert_same_bits(model.get_weights()[:1], start[:1])
    model.get_layer("table").trainable = True
    model.compile(optimizer=sgd(), loss="mae", metrics=["mse"])
    assert fed.plan[0].rule == "mean"
    history = fed.fit(id_clients(), **QUIET).history
    assert (model.get_weights()[0] != start[0]).any() and "mse" in history


def test_giving_some_compile_settings_keeps_the_others():
    model = scalar(sgd(0.25), metrics=["mae"])
    history = kf.FederatedModel.from_keras(model, loss="mae").fit([towards(4)], verbose=0).history
    assert (history["loss"], history["mae"], first_weight(model)) == ([4.0], [4.0], [0.25])


def test_statistics_that_were_loaded_since_are_used():
    normalize = keras.layers.Normalization()
    fed = kf.FederatedModel.from_keras(compiled(keras.Sequential([keras.Input((1,)), normalize])))
    normalize.adapt(np.array([[1.0], [3.0]]))
    assert fed.evaluate([towards(0)], verbose=0)["loss"] == 1
    normalize.adapt(np.array([[2.0], [4.0]]))
    assert fed.evaluate([towards(0)], verbose=0)["loss"] == 4


def test_what_an_evaluation_writes_is_discarded():
    x = keras.Input((1,))
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(x, keras.layers.BatchNormalization()(x, training=True))))
    before = fed.model.get_weights()
    assert fed.evaluate([towards(2, 2)], verbose=0)["loss"] == 4
    reference.assert_same_bits(fed.model.get_weights(), before)


@pytest.mark.parametrize("run_eagerly", [False, slow(True)])
def test_no_client_gets_the_state_of_a_stateful_rnn_from_another(run_eagerly):
    def trained(copies):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2, 1), batch_size=4), keras.layers.SimpleRNN(1, stateful=True)])
        batches = dataset([(np.ones((4, 2, 1), "float32"), np.zeros((4, 1), "float32"))])
        kf.FederatedModel.from_keras(compiled(model, run_eagerly=run_eagerly)).fit([batches] * copies, verbose=0)
        return model.get_weights()

    reference.assert_close(trained(3), trained(1), 1e-6)


def test_build_uses_the_batch_size_that_the_inputs_fix():
    rnn = keras.layers.SimpleRNN(1, stateful=True)
    fed = kf.FederatedModel.from_keras(compiled(keras.Sequential([keras.Input(batch_shape=(4, 3, 2)), rnn])))
    fed.build([(np.ones((12, 3, 2)), np.ones(12))])
    assert [weight.shape for weight in fed.plan] == [(2, 1), (1, 1), (1,)]
