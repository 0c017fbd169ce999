import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_fed as kf
from tests.frameworks import BACKEND, only_on, tf


@only_on("tensorflow")
@given(
    st.booleans(),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.integers(0, 6), min_size=1, max_size=4),
)
def test_operations_equal_dense_numpy(sliced, shape, counts):
    rng, operands = np.random.default_rng(counts), []
    dense, reads, weights = (
        np.zeros((len(counts), *shape)),
        np.zeros((len(counts), shape[0])),
        rng.uniform(1, 3, len(counts)),
    )
    for i, count in enumerate(counts):
        indices = rng.integers(0, shape, (count, len(shape)))
        values = rng.normal(size=(count, *shape[1:]) if sliced else count)
        operands.append(
            tf.IndexedSlices(tf.constant(values), tf.constant(indices[:, 0]), tf.constant(shape))
            if sliced
            else tf.SparseTensor(indices, values, shape)
        )
        np.add.at(dense[i], indices[:, 0] if sliced else tuple(indices.T), values)
        reads[i, indices[:, 0]] = 1
    total = np.tensordot(weights, dense, 1)
    by_row = (total.T / np.maximum(weights @ reads, 1e-9)).T
    for operation, expected in (
        (kf.sparse.sum, total),
        (kf.sparse.mean, total / weights.sum()),
        (kf.sparse.row_mean, by_row),
    ):
        np.testing.assert_allclose(operation(operands, weights, dense=True), expected, atol=1e-12)
        result = operation(operands, weights)
        assert type(result) is type(operands[0])
        np.testing.assert_array_equal(result.indices, np.unique(result.indices, axis=0))
    again = kf.sparse.from_tensors(kf.sparse.to_tensors(operands[0]))
    assert type(again) is type(operands[0]) and all(
        np.array_equal(getattr(again, n), getattr(operands[0], n)) for n in ("indices", "values", "dense_shape")
    )


@only_on("jax", "torch")
def test_the_sparse_arrays_of_jax_and_torch():
    def rows(indices, values, count=4):
        return kf.sparse.from_tensors((indices, np.float32(values), [count, 2]))

    def entries(indices, values):
        return kf.sparse.from_tensors((indices, np.float32(values), [4, 2]))

    by_rows = [rows([3, 0, 3], [[1, 0], [2, 2], [1, 4]]), rows([3], [[0, 0]]), rows([], np.zeros((0, 2)))]
    by_entries = [entries([[3, 0], [0, 0], [0, 1], [3, 1]], [2, 2, 2, 4]), entries([[3, 1]], [0])]
    total = np.float32([[2, 2], [0, 0], [0, 0], [2, 4]])
    for operands in by_rows, [*by_entries, entries(np.zeros((0, 2), int), [])]:
        for operation, divisor in (kf.sparse.sum, 1), (kf.sparse.mean, 8), (kf.sparse.row_mean, [[2], [1], [1], [5]]):
            np.testing.assert_allclose(operation(operands, [2, 3, 3], dense=True), 2 * total / divisor, rtol=1e-6)
    result = kf.sparse.sum(by_rows)
    assert type(result).__module__.startswith(BACKEND)
    assert [part.tolist() for part in kf.sparse.to_tensors(result)] == [[0, 3], [[2, 2], [2, 4]], [4, 2]]
    for call, message in (
        (lambda: kf.sparse.sum([result, rows([0], [[1, 1]], 5)]), "one dense shape"),
        (lambda: kf.sparse.sum([result, by_entries[0]]), "number of sparse axes"),
        (lambda: kf.sparse.sum([result, total]), "all Sparse"),
        (lambda: kf.sparse.sum([result], [1, 2]), "`weights`"),
        (lambda: rows([4], [[1, 1]]), "within the dense shape"),
    ):
        with pytest.raises(kf.Error, match=message):
            call()


def test_inside_a_function_and_without_a_shape():
    one, other = (
        tf.IndexedSlices(tf.constant([1.0, 2.0]), tf.constant([7, 7])),
        tf.IndexedSlices(tf.constant([5.0, 4.0]), tf.constant([7, 0])),
    )
    result = tf.function(lambda a, b: kf.sparse.row_mean([a, b]))(one, other)
    assert (list(result.indices), list(result.values)) == ([0, 7], [4, 4])
    assert kf.sparse.from_tensors(kf.sparse.to_tensors(one)).dense_shape is None


def test_operands_that_do_not_go_together():
    a, b = tf.sparse.eye(2), tf.sparse.eye(3)
    for arguments, message in (
        (([],), "at least one"),
        (([a, b],), "one dense shape"),
        (([a, tf.eye(2)],), "all Sparse"),
        (([a], [1, 2]), "`weights`"),
    ):
        with pytest.raises(kf.Error, match=message):
            kf.sparse.sum(*arguments)


def test_importing_it_does_not_load_tensorflow():
    code = "import sys, keras_fed.sparse; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
