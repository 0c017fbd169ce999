"""What the contract promises of reads and writes holds on every backend."""

import threading

import keras
import numpy as np
import pytest

import keras_fed as kf
from keras_fed import backends, keras_internals
from keras_fed.backends.common.server_steps import SortedRowMap
from keras_fed.errors import ModelError
from keras_fed.plumbing import aligned
from tests.frameworks import only_on
from tests.models import first_weight, keras3_only, lookup, pair

variables = backends.active().variables
ROW, ONES = np.array([2]), np.ones((1, 1), "float32")
WRITES = {
    "whole": lambda model: variables.write(model.weights[0], np.eye(10, 1, -2, "float32")),
    "rows": lambda model: variables.write_rows(model.weights[0], ROW, ONES),
    "sum": lambda model: variables.add(model.weights[0], np.eye(10, 1, -2, "float32")),
    "sum of rows": lambda model: variables.add(model.weights[0], ONES, ROW),
    "memory": lambda model: variables.memory(model.weights[0]).put(2, 1),
    "set_weights": lambda model: model.set_weights([np.eye(10, 1, -2)]),
    "fit": lambda model: model.fit(*pair([2], [1]), verbose=0),
}


def address(weight):
    return variables.view(variables.peek(weight)).ctypes.data


@pytest.mark.parametrize("write", WRITES)
def test_reads_and_snapshots_keep_their_values(write):
    for hold in variables.read, variables.snapshot, lambda weight: weight.numpy():
        model = lookup()
        held = hold(model.weights[0])
        WRITES[write](model)
        assert not (held if isinstance(held, np.ndarray) else variables.view(held)).any()
        assert first_weight(model).tolist() == [0, 0, 1, *[0] * 7]


def test_a_snapshot_can_be_put_back_more_than_once():
    model = lookup()
    held = variables.snapshot(model.weights[0])
    for write in "rows", "fit", "memory":
        WRITES[write](model)
        variables.write(model.weights[0], held)
        assert not first_weight(model).any()


@pytest.mark.parametrize("write", ["rows", "memory"])
def test_writing_rows_leaves_the_table_where_it_is(write):
    model = lookup()
    WRITES[write](model)
    where = address(model.weights[0])
    for _ in range(3):
        assert variables.take(variables.peek(model.weights[0]), ROW) == 1
        WRITES[write](model)
        assert address(model.weights[0]) == where


@only_on("jax")
@pytest.mark.parametrize("write", ["rows", "sum of rows", "memory"])
def test_arrays_that_share_a_tables_memory_outlast_a_write(write):
    import jax

    for share in lambda value: value, lambda value: jax.device_put(value, jax.devices()[0]), jax.device_get:
        model = lookup()
        held = share(model.weights[0].value)
        WRITES[write](model)
        assert first_weight(model)[2] == 1 and not np.asarray(held).any()


@only_on("jax")
def test_a_failed_prediction_keeps_the_weights_and_lost_ones_are_named():
    class Fail(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            raise KeyboardInterrupt

    fed = kf.FederatedModel.from_keras(lookup())
    WRITES["rows"](fed.model)
    with pytest.raises(KeyboardInterrupt):
        fed.predict(ROW, callbacks=[Fail()])
    fed.model.call, fed.model.predict_function = lambda x, **_: 1 / 0, None
    with pytest.raises(ZeroDivisionError):
        fed.predict(ROW)
    assert first_weight(fed.model)[2] == 1
    with pytest.raises(ZeroDivisionError):
        fed.model.predict(ROW, verbose=0)
    with pytest.raises(ModelError, match=r"has no value.*set_weights"):
        variables.read(fed.model.weights[0])


@keras3_only
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int32", "uint32"])
def test_a_variable_is_read_in_its_own_type(dtype):
    variable = keras.Variable("zeros", (3, 2), dtype, trainable=False)
    variables.write(variable, np.full((3, 2), 3, keras_internals.dtype_of(variable)))
    if "float" in dtype:
        variables.write_rows(variable, ROW, np.full((1, 2), 5, keras_internals.dtype_of(variable)))
    value = variables.read(variable)
    assert value.dtype.name == dtype and value[:, 1].tolist() == [3, 3, 5 if "float" in dtype else 3]


def test_a_new_variable_lives_in_the_array_that_it_is_given():
    array, others = aligned.shareable((10, 1), np.dtype("float32"), np.zeros), []

    def table():
        return keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(10, 1, "ones")]).weights[0]

    with variables.allocating(lambda shape, dtype: array if shape == (10, 1) else None) as made:
        mapped = table()
        (thread := threading.Thread(target=lambda: others.append(table()))).start()
        thread.join()
    assert address(mapped) == array.ctypes.data and not variables.read(mapped).any()
    ((storage, initializer),) = made
    assert storage is keras_internals.storage(mapped) and variables.view(initializer()).all()
    assert all(variables.read(weight).all() for weight in (*others, table()))


def test_a_new_variable_is_measured_before_it_takes_memory():
    def measure(shape):
        if shape == (10**9, 10**3):
            raise MemoryError("measured")
        return shape == (2, 3)

    with variables.measuring(measure):
        (layer := keras.layers.Dense(3, kernel_initializer="ones", bias_initializer="ones")).build((None, 2))
        with pytest.raises(MemoryError, match="measured"):
            keras.layers.Dense(10**3).build((None, 10**9))
    assert not variables.read(layer.kernel).any() and variables.read(layer.bias).all()


def test_a_row_map_is_a_dict():
    rng, ours, theirs = np.random.default_rng(0), SortedRowMap(), {}
    for rows in np.array_split(rng.permutation(500)[:400], [0, 100, 101, 110, 115, 130, 130, 300, 399]):
        numbers = np.arange(len(ours), len(ours) + len(rows))
        ours.insert(rows, numbers)
        theirs.update(zip(rows, numbers, strict=True))
        assert ours.lookup(np.arange(-1, 501)).tolist() == [theirs.get(row, -1) for row in range(-1, 501)]
    assert dict(zip(*ours.export(), strict=True)) == theirs
