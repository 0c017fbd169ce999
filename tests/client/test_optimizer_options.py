"""Each setting of the clients' optimizer takes effect, or is refused by name."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, ArgumentTypeError
from tests.frameworks import BACKEND, tf
from tests.models import QUIET, first_weight, keras3_only, lookup, pair, scalar, sgd, towards

optimizers = keras.optimizers
schedule_free = pytest.mark.skipif(not hasattr(optimizers, "ScheduleFreeAdamW"), reason="this Keras has none")


@pytest.mark.parametrize(
    "optimizer, words",
    [
        (lambda: keras.mixed_precision.LossScaleOptimizer(sgd(use_ema=True)), "`local_steps=300`"),
        (lambda: sgd(use_ema=True), "`use_ema` with `ema_momentum=0.99`"),
        (lambda: sgd(use_ema=True, ema_momentum=0.8), "`use_ema` with `ema_momentum=0.8`"),
        (lambda: sgd(nesterov=True), "ignores `nesterov`"),
        pytest.param(lambda: optimizers.ScheduleFreeAdamW(warmup_steps=9), "`warmup_steps=9`", marks=schedule_free),
    ],
)
def test_what_a_fresh_optimizer_makes_harmful_is_refused(optimizer, words):
    fed = kf.FederatedModel.from_keras(scalar(optimizer()), jit_compile=False)
    with pytest.raises(ArgumentError, match=words):
        fed.fit([towards(1)], rounds=0, **QUIET)


def test_an_average_is_taken_where_clients_have_the_steps_for_it():
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.5, use_ema=True, ema_momentum=0.9)), jit_compile=False)
    fed.fit([towards(1)], local_steps=30, **QUIET)
    assert first_weight(fed.model) == pytest.approx([1 - 0.9**30 * keras.__version__.startswith("2")], abs=1e-5)


def test_the_steps_for_an_average_are_those_of_the_clients_with_most_examples():
    fed = kf.FederatedModel.from_keras(scalar(sgd(0.5, use_ema=True, ema_momentum=0.9)), jit_compile=False)
    small, large = ((np.ones((n, 1)), np.ones(n)) for n in (20, 30))
    with pytest.raises(ArgumentError, match="`use_ema`"):
        fed.fit([small, small, large], batch_size=1, **QUIET)
    fed.fit([small, large], batch_size=1, **QUIET)
    assert first_weight(fed.model) == pytest.approx([1], abs=0.1)


def test_a_callback_that_cannot_set_a_scheduled_rate_is_refused():
    fed = kf.FederatedModel.from_keras(scalar(sgd(optimizers.schedules.CosineDecay(0.1, 3))), jit_compile=False)
    with pytest.raises(ArgumentError, match="ReduceLROnPlateau cannot set the clients' learning rate"):
        fed.fit([towards(1)], rounds=0, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")], **QUIET)


def with_hidden_update(optimizer):
    """Like `scalar`, but on the plain path."""
    if BACKEND != "tensorflow":
        return scalar(optimizer, run_eagerly=True)

    class Hidden(keras.Sequential):
        def train_step(self, data):
            return tf.function(super().train_step)(data)

    model = Hidden(scalar().layers)
    model.build((None, 1))
    model.compile(optimizer, "mse")
    return model


@schedule_free
@pytest.mark.parametrize("make", [scalar, with_hidden_update])
def test_a_schedule_free_optimizer_starts_from_the_global_weights(make):
    """Its first step is the rate times the sign of the gradient."""
    fed = kf.FederatedModel.from_keras(make(optimizers.ScheduleFreeAdamW(0.5)), jit_compile=False)
    fed.fit([towards(8)], rounds=3, **QUIET)
    assert first_weight(fed.model) == pytest.approx([1.5], abs=1e-4)


@pytest.mark.parametrize("make", [scalar, with_hidden_update])
def test_ftrl_starts_from_the_global_weights(make):
    """Without penalties it is then Adagrad, whose step is `rate * g / sqrt(0.1 + g**2)`."""
    fed = kf.FederatedModel.from_keras(make(optimizers.Ftrl(0.5)), jit_compile=False)
    fed.model.set_weights([np.full((1, 1), 5, "float32")])
    fed.fit([towards(6), towards(7)], **QUIET)
    assert first_weight(fed.model) == pytest.approx([5 + (1 / 4.1**0.5 + 2 / 16.1**0.5) / 2])


@keras3_only
@pytest.mark.parametrize("make", [scalar, with_hidden_update])
def test_a_client_takes_a_last_step_with_the_gradients_that_it_has_accumulated(make):
    """A step halves the distance to the mean of its labels."""
    fed = kf.FederatedModel.from_keras(make(sgd(0.25, gradient_accumulation_steps=3)), jit_compile=False)
    fed.fit([towards(2, 4, 6, 7, 9), towards(8), towards(1, 2, 3)], batch_size=1, **QUIET)
    assert first_weight(fed.model) == pytest.approx([(5 * 5 + 1 * 4 + 3 * 1) / 9])


@keras3_only
def test_accumulation_keeps_a_table_sparse():
    fed = kf.FederatedModel.from_keras(lookup(4), client_optimizer=sgd(0.5, gradient_accumulation_steps=2))
    fed.fit([pair([0, 1, 2], [2, 4, 6])], batch_size=1, **QUIET)
    assert first_weight(fed.model).tolist() == [1, 2, 6, 0] and fed.plan[0].sparse


def test_a_model_of_tf_keras_is_refused_with_the_fix():
    foreign = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    with pytest.raises(ArgumentTypeError, match=r"tf_keras.*`import keras`.*TF_USE_LEGACY_KERAS"):
        kf.FederatedModel.from_keras(type("Subclassed", (foreign,), {})())
