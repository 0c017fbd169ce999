"""Each setting of the clients' optimizer takes effect, or is named in a warning."""

import keras
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import ArgumentTypeError, SettingWarning
from tests.models import QUIET, first_weight, scalar, sgd, towards

optimizers = keras.optimizers
schedule_free = pytest.mark.skipif(not hasattr(optimizers, "ScheduleFreeAdamW"), reason="this Keras has none")


@pytest.mark.parametrize(
    "optimizer, words",
    [
        (optimizers.Ftrl, "Ftrl.*sets the rows that no client reads to zero"),
        (lambda: keras.mixed_precision.LossScaleOptimizer(optimizers.Ftrl()), "Ftrl"),
        (lambda: sgd(use_ema=True), "`use_ema` with `ema_momentum=0.99`"),
        (lambda: sgd(nesterov=True), "ignores `nesterov`"),
        pytest.param(lambda: optimizers.ScheduleFreeAdamW(warmup_steps=9), "`warmup_steps=9`", marks=schedule_free),
    ],
)
def test_what_a_fresh_optimizer_makes_harmful_gets_a_warning(optimizer, words):
    fed = kf.FederatedModel.from_keras(scalar(optimizer()), jit_compile=False)
    with pytest.warns(SettingWarning, match=words):
        fed.fit([towards(1)], rounds=0, **QUIET)


def test_a_callback_that_cannot_set_a_scheduled_rate_is_named():
    fed = kf.FederatedModel.from_keras(scalar(sgd(optimizers.schedules.CosineDecay(0.1, 3))), jit_compile=False)
    with pytest.warns(SettingWarning, match="ReduceLROnPlateau cannot set the clients' learning rate"):
        fed.fit([towards(1)], rounds=0, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")], **QUIET)


def with_hidden_update(optimizer):
    """Like `scalar`, but on the plain path."""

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


def test_a_model_of_tf_keras_is_refused_with_the_fix():
    foreign = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    with pytest.raises(ArgumentTypeError, match=r"tf_keras.*`import keras`.*TF_USE_LEGACY_KERAS"):
        kf.FederatedModel.from_keras(type("Subclassed", (foreign,), {})())
