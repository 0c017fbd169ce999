import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NO_GCE_CHECK"] = "true"  # else TensorFlow asks a cloud metadata server for credentials
os.environ["MPLBACKEND"] = "agg"

import hypothesis
import keras
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def same_start():
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
