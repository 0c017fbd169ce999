"""Which weights the server sends to another process."""

import pytest

from keras_fed import backends
from keras_fed.engines import remote
from tests.frameworks import tf


@pytest.mark.parametrize(
    "write",
    [lambda v: v.assign([1, 5]), lambda v: v.assign_add([0, 3]), lambda v: v.scatter_nd_add([[1]], [3])],
    ids=["assign", "add", "scatter"],
)
def test_a_variable_is_sent_again_only_after_it_has_changed(write):
    variables, versions = [tf.Variable([1.0, 2.0])], remote.Versions(backends.active().variables.read)
    first = versions.serve(variables, {0: ""})[0][1]
    assert versions.serve(variables, {0: first}) == {}
    write(variables[0])
    value, second = versions.serve(variables, {0: first})[0]
    assert value.tolist() == [1, 5] and second != first
