"""A weight keeps to its constraint, whatever is done to the clients' changes."""

import keras
import numpy as np
import pytest

import keras_fed as kf
from tests import reference
from tests.models import QUIET, compiled, sgd

rng = np.random.default_rng(0)
CLIENTS = [(rng.normal(size=(8, 20)).astype("float32"), rng.normal(size=8)) for _ in range(4)]


def kernel(constraint, **options):
    layer = keras.layers.Dense(1, kernel_constraint=constraint, kernel_initializer=keras.initializers.Constant(0.01))
    model = compiled(keras.Sequential([keras.Input((20,)), layer]))
    kf.FederatedModel.from_keras(model, jit_compile=False, **options).fit(CLIENTS, rounds=2, batch_size=4, **QUIET)
    return layer.get_weights()[0]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(lambda: {"privacy": kf.privacy.GaussianDP(1.0, 1.0, 1e-5)}, marks=pytest.mark.slow),
        pytest.param(lambda: {"update_transforms": [kf.updates.Quantize(1)]}, marks=pytest.mark.slow),
        lambda: {"update_transforms": [kf.updates.GaussianNoise(1.0)], "server_optimizer": sgd(0.5, momentum=0.5)},
    ],
)
def test_it_holds_after_noise_and_rounding(options):
    assert kernel("non_neg", **options()).min() == 0


@pytest.mark.parametrize(
    "server", [lambda: None, pytest.param(lambda: sgd(1.0, use_ema=True, ema_momentum=0.5), marks=pytest.mark.slow)]
)
def test_an_average_of_unit_vectors_is_one_again(server):
    assert np.linalg.norm(kernel("unit_norm", server_optimizer=server())) == pytest.approx(1, abs=1e-6)


def test_an_average_that_keeps_to_it_is_left_as_it_is(monkeypatch):
    ours = kernel(keras.constraints.MaxNorm(0.05))
    monkeypatch.setattr("keras_fed.server.weights.constraints.enforce", lambda *_: None)
    reference.assert_same_bits([ours], [kernel(keras.constraints.MaxNorm(0.05))])
