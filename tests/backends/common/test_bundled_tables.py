"""Tables that share one array keep each client's rows and ids together."""

import numpy as np

from keras_fed.backends.common import bundled_tables


def test_compilations_are_bounded_whatever_the_sizes():
    table = type("Table", (), {"rows": 10**6})()
    (room,) = bundled_tables.capacities({table: np.arange(1, 10**6, 7)}, {table: 2.0}, {table: [table]})
    assert (room >= np.arange(1, 10**6, 7)).all() and len(set(room)) == 8
