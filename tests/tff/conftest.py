"""These tests need the TFF stack. Elsewhere they are not collected, and on it none is skipped."""

import keras
import pytest

collect_ignore_glob = [] if keras.__version__.startswith("2.") else ["test_*.py"]


@pytest.fixture(scope="session")
def executor():
    """One executor for all tests, which ends with them."""
    import tensorflow_federated as tff

    from keras_fed.engines.tff import loop

    with tff.framework.get_context_stack().install(loop._context()):
        yield
