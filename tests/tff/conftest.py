"""These tests need the TFF stack. Elsewhere they are not collected, and on it none is skipped."""

import keras
import pytest

collect_ignore_glob = [] if keras.__version__.startswith("2.") else ["test_*.py"]


@pytest.fixture(scope="session")
def executor():
    """One executor for all tests, which ends with them."""
    import tensorflow_federated as tff

    from keras_fed.plumbing import parallel
    from keras_fed.tff import _internals as tff_backend

    with tff.framework.get_context_stack().install(tff_backend.local_context(parallel.cores())):
        yield
