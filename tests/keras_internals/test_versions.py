"""Which releases of Keras are taken."""

import keras
import pytest

import keras_fed as kf
from keras_fed.errors import ModelError
from tests.frameworks import BACKEND, only_on
from tests.models import identity

OLDEST, TOO_EARLY = ("3.7", "3.6.0") if BACKEND == "tensorflow" else ("3.16", "3.15.1")


@pytest.mark.parametrize("version", ["3.0.0", TOO_EARLY])
def test_an_early_keras_3_is_refused_with_the_fix(version, monkeypatch):
    model = identity()
    monkeypatch.setattr(keras, "__version__", version)
    with pytest.raises(ModelError, match=rf'{version} is installed.*pip install "keras>={OLDEST}"'):
        kf.FederatedModel.from_keras(model)


@only_on("jax")
@pytest.mark.parametrize(
    "setting, value, fix", [("is_nnx_enabled", True, "KERAS_NNX_ENABLED"), ("x64_mode", "explicit_x64", "set_x64_mode")]
)
def test_an_untried_mode_is_refused_with_the_fix(setting, value, fix, monkeypatch):
    model = identity()
    monkeypatch.setattr(keras.config, setting, lambda: value)
    with pytest.raises(ModelError, match=fix):
        kf.FederatedModel.from_keras(model)
