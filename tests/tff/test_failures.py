import pytest

from keras_fed.errors import ClientWarning, DataError
from tests.backends.test_diagnostics import assertion, fit_with, kernel


def test_the_kind_of_a_failure_decides_as_on_the_local_engine():
    with pytest.warns(ClientWarning, match="client 1 "):
        assert fit_with(assertion, engine="tff")["num_failed"] == [1]
    with pytest.raises(DataError, match=r"Client 1: .*thirteen"):
        fit_with(kernel, engine="tff")
