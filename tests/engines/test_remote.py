"""Which weights the server sends to another process."""

import numpy as np
import pytest

from keras_fed import backends
from keras_fed.engines import remote
from tests.engines.agreement import variable


@pytest.mark.parametrize(
    "write",
    [
        lambda v: v.assign([1, 5]),
        lambda v: v.assign_add([0, 3]),
        lambda v: backends.active().variables.add(v, np.float32([3]), np.array([1])),
    ],
    ids=["assign", "add", "scatter"],
)
def test_a_variable_is_sent_again_only_after_it_has_changed(write):
    variables, versions = [variable(np.float32([1, 2]))], remote.Versions(backends.active().variables.read)
    first = versions.serve(variables, {0: ""})[0][1]
    assert versions.serve(variables, {0: first}) == {}
    write(variables[0])
    value, second = versions.serve(variables, {0: first})[0]
    assert value.tolist() == [1, 5] and second != first
