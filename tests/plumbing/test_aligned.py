import numpy as np
import pytest

from keras_fed.plumbing import aligned

FLOAT = np.dtype("float32")


def test_arrays_that_are_lent_at_one_time_are_aligned_and_apart():
    scratch = aligned.Scratch(1000)
    with scratch.lent() as empty, scratch.lent() as other:
        arrays = [make((size, 3), FLOAT) for size in (1, 0, 7, 500, 20, 40, 5) for make in (empty, other)]
        for number, array in enumerate(arrays):
            array[:] = number
        assert all((array == number).all() for number, array in enumerate(arrays))
        assert all(array.ctypes.data % 64 == 0 for array in arrays if array.size)


def test_memory_is_lent_again_unless_an_error_may_have_left_it_in_use():
    scratch = aligned.Scratch(1000)
    with scratch.lent() as empty:
        first = empty((8,), FLOAT)
    with pytest.raises(KeyboardInterrupt), scratch.lent() as empty:
        assert np.shares_memory(empty((8,), FLOAT), first)
        raise KeyboardInterrupt
    with scratch.lent() as empty:
        assert not np.shares_memory(empty((8,), FLOAT), first)
