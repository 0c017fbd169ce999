import gc
import os

import hypothesis
import pytest

# Tracing makes millions of objects, and with the default threshold a sixth of the time goes into looking at them.
gc.set_threshold(50_000, 20, 100)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["NO_GCE_CHECK"] = "true"  # else TensorFlow asks a cloud metadata server for credentials
os.environ.pop("RAY_ADDRESS", None)  # which may name the cluster of whoever runs the tests
os.environ["MPLBACKEND"] = "agg"

# What belongs to one framework is not collected under another. Keras is not asked, since importing it takes seconds.
_FOLDERS = {
    "tensorflow": ["backends/tensorflow", "browser", "hub"],
    "jax": ["backends/jax"],
    "torch": ["backends/torch"],
}
_BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
collect_ignore = [folder for backend, folders in _FOLDERS.items() if backend != _BACKEND for folder in folders]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def same_start():
    import keras  # not at the top, where the process that only hands out tests would wait for it

    keras.backend.clear_session()
    gc.freeze()  # `clear_session` collects, and need not go through the imports and TensorFlow's caches again
    keras.utils.set_random_seed(0)
