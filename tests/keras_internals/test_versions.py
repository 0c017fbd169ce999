"""Which releases of Keras are taken."""

import keras
import pytest

import keras_fed as kf
from keras_fed.errors import ModelError
from tests.models import identity


@pytest.mark.parametrize("version", ["3.0.0", "3.6.0"])
def test_an_early_keras_3_is_refused_with_the_fix(version, monkeypatch):
    model = identity()
    monkeypatch.setattr(keras, "__version__", version)
    with pytest.raises(ModelError, match=rf'{version} is installed.*pip install "keras>=3.7"'):
        kf.FederatedModel.from_keras(model)
